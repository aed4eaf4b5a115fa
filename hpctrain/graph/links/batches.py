"""The training edges of each step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hpctrain.exchange import Route
from hpctrain.graph.links.edges import edges_at
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed
from hpctrain.runs.position.loader import ResumableLoader


class EdgeSpan(NamedTuple):
    """The positions from `start` up to `stop` in an epoch's order of the edges."""

    epoch: int
    start: int
    stop: int


class EdgeBatches(ResumableLoader):
    """A loader that takes each link once an epoch. Creating it is collective.

    The edges are numbered by their destination's row in the source, and then by their place in its
    neighbour list, so the numbers do not depend on the partition. Each rank can resolve the numbers
    of one range of those rows. An epoch's order is computed a batch at a time, and never stored.

    Each item is a list. It has the span of the current step, and then those of up to
    `prefetch_steps` later steps of the same epoch.
    """

    def __init__(
        self, shard: Shard, ends: Ends, global_batch_size: int, seed: int, prefetch_steps: int
    ) -> None:
        self._shard, self._size, self._seed = shard, global_batch_size, seed
        self._prefetch_steps = prefetch_steps
        guard, keys = shard.guard, shard.own_keys
        route = Route(guard, keys, keys.astype(np.int64) * guard.size // shard.nodes)
        order = np.argsort(route.asked)
        nodes = np.arange(shard.first, shard.first + shard.count, dtype=keys.dtype)
        self._nodes = route.push(nodes)[order]
        self._indptr = self._offsets = shard.own_edges()[0]
        self._places, self._keeps_loops = None, ends.are_triples
        if (relations := shard.own_edge_data("relations")) is None:
            degrees = np.diff(self._offsets) * ends.is_link(keys * 0, keys)
        else:  # A node's links are only some of its edges.
            self._places = np.flatnonzero(ends.is_link(relations, keys))
            self._offsets = np.searchsorted(self._places, self._indptr)
            degrees = np.diff(self._offsets)
        degrees = route.push(degrees)[order]
        totals = np.array(guard.allgather(int(degrees.sum())))
        self._first_numbers = np.append(0, degrees.cumsum()) + totals[: guard.rank].sum()
        self._count = int(totals.sum())

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def settings(self) -> dict[str, Any]:
        return {"edges": self._count, "global_batch_size": self._size, "seed": self._seed}

    def batches(self, epoch: int, start: int) -> Iterator[list[EdgeSpan]]:
        firsts = range(0, self._count, self._size)
        for index in range(start, len(firsts)):
            yield [
                EdgeSpan(epoch, first, min(first + self._size, self._count))
                for first in firsts[index : index + 1 + self._prefetch_steps]
            ]

    def edges(self, span: EdgeSpan) -> np.ndarray:
        """Return the whole batch's links on every rank. Collective."""
        shard, firsts = self._shard, self._first_numbers
        stream = keyed.key(self._seed, "edge order", span.epoch)
        numbers = keyed.shuffled(stream, self._count, np.arange(span.start, span.stop))
        # One rank fills in each entry, and the others leave it 0.
        found = np.zeros((2, len(numbers)), np.int64)
        mine = (numbers >= firsts[0]) & (numbers < firsts[-1])
        rows = np.searchsorted(firsts, numbers[mine], "right") - 1
        found[:, mine] = self._nodes[rows], numbers[mine] - firsts[rows]
        dst, places = shard.guard.allreduce(found)

        mine = (dst >= shard.first) & (dst < shard.first + shard.count)
        places = self._offsets[dst[mine] - shard.first] + places[mine]
        edges = np.zeros((len(dst), 3), self._nodes.dtype)
        edges[mine] = edges_at(
            shard, self._indptr, places if self._places is None else self._places[places]
        )
        edges = shard.guard.allreduce(edges)
        return edges[(edges[:, 0] != edges[:, 1]) | self._keeps_loops]
