"""The loaders that `Graph.loader` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpctrain.exchange import sorted_positions
from hpctrain.graph.links.batches import EdgeBatches
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.evaluation import negatives_of
from hpctrain.graph.own.batches import Batch, GraphBatch, Hop, by_type, places_in_types
from hpctrain.graph.own.view import GraphView
from hpctrain.graph.sampling.sampler import Sampler
from hpctrain.graph.sampling.seeds import SeedBatches
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import ByType
from hpctrain.numerics import keyed
from hpctrain.runs.position.loader import ResumableLoader


class NodeLoader(ResumableLoader):
    def __init__(self, view: GraphView, seeds: SeedBatches, fan_out: list[int], seed: int) -> None:
        self._view, self._seeds, self._fan_out = view, seeds, fan_out
        self._sampler = view.sampler(fan_out, seed)

    def __len__(self) -> int:
        return len(self._seeds)

    def settings(self) -> dict[str, Any]:
        return self._seeds.settings() | {"fan_out": self._fan_out}

    def batches(self, epoch: int, start: int) -> Iterator[Batch | GraphBatch | None]:
        types, device = self._view.types, self._view.shard.indices.device
        is_plain = not types.shapes_messages and types.node_types[0].features > 0
        steps = enumerate(self._seeds.batches(epoch, start), epoch * len(self) + start + 1)
        for step, ((nodes, labels),) in steps:
            batch, _ = _sample(self._view, self._sampler, nodes, step, None, not is_plain)
            y = torch.from_numpy(labels.astype(np.int64) if labels.dtype.kind == "i" else labels)
            batch.y = y = y.to(device)
            if len(nodes) and is_plain:
                yield Batch(
                    batch.x, [Hop(hop.edge_index, hop.size) for hop in batch.hops], y, batch.rows
                )
            else:
                yield batch if len(nodes) else None


def _sample(
    view: GraphView,
    sampler: Sampler,
    nodes: np.ndarray,
    step: int,
    hidden: np.ndarray | None,
    with_ids: bool = True,
) -> tuple[GraphBatch, torch.Tensor]:
    """Return the batch whose output nodes are the sorted `nodes`, and their keys. Collective."""
    shard, types, sampled = view.shard, view.types, sampler.sample(nodes, step, hidden)
    hops, inputs = view.hops(sampled)
    keys = sampled.blocks[-1].dst_keys
    outputs = ByType.of(shard, types.starts, shard.to_ids(nodes), keys)
    x = by_type(types, view.gather(view.features, inputs))
    ids = view.ids(outputs) if with_ids else None
    return GraphBatch(x, view.rows(inputs), hops, view.rows(outputs), ids), keys


class _LinkLoader(ResumableLoader):
    def __init__(self, view: GraphView, ends: Ends, fan_out: list[int], seed: int) -> None:
        self._view, self._ends, self._fan_out, self._seed = view, ends, fan_out, seed
        self._sampler = view.sampler(fan_out, seed)

    def _batch(
        self, edges: np.ndarray, negatives: np.ndarray, step: int, hidden: np.ndarray | None
    ) -> GraphBatch | None:
        types, shard = self._view.types, self._view.shard
        pairs = np.concatenate([edges, negatives])
        nodes, inverse = np.unique(pairs[:, :2].ravel(), return_inverse=True)
        batch, keys = _sample(self._view, self._sampler, nodes, step, hidden)
        places, indexes, labels = places_in_types(shard, types, keys)[0], {}, {}
        for number in self._ends.targets:
            own, name = np.flatnonzero(pairs[:, 2] == number), tuple(types.relations[number])
            indexes[name] = places[shard.to_ids(inverse.reshape(-1, 2)[own].T)]
            labels[name] = shard.to_ids(own < len(edges)).to(shard.dtype)
        batch.edge_label_index, batch.edge_label = indexes, labels
        if not types.is_typed:
            (batch.edge_label_index,), (batch.edge_label,) = indexes.values(), labels.values()
        return batch if len(edges) else None


class TrainingLinkLoader(_LinkLoader):
    """Each training edge once an epoch, with random negatives. A batch's edges pass no messages."""

    def __init__(
        self, view: GraphView, ends: Ends, fan_out: list[int], seed: int, size: int, negatives: int
    ) -> None:
        super().__init__(view, ends, fan_out, seed)
        self._edges, self._negatives = EdgeBatches(view.shard, ends, size, seed, 0), negatives

    def __len__(self) -> int:
        return len(self._edges)

    def settings(self) -> dict[str, Any]:
        return self._edges.settings() | {"fan_out": self._fan_out, "negatives": self._negatives}

    def batches(self, epoch: int, start: int) -> Iterator[GraphBatch | None]:
        shard, count = self._view.shard, self._negatives
        for step, (span,) in enumerate(
            self._edges.batches(epoch, start), epoch * len(self) + start + 1
        ):
            edges, guard = self._edges.edges(span), shard.guard
            low, high = (len(edges) * rank // guard.size for rank in (guard.rank, guard.rank + 1))
            draws = keyed.bits(
                keyed.key(self._seed, "negatives", step), np.arange(low * count, high * count)
            )
            negatives = edges[low:high].repeat(count, axis=0)
            negatives[:, 1] = self._ends.draw(shard, draws, negatives[:, 2])
            yield self._batch(edges[low:high], negatives, step, self._ends.copies(edges, True))


class HeldOutLinks:
    """One split's edges into this rank's nodes, each with negatives that are not real edges.

    Creating it is collective, and the shard must still have its held-out edges.
    """

    def __init__(self, shard: Shard, ends: Ends, edges: np.ndarray, count: int, seed: int) -> None:
        streams = keyed.bits(keyed.key(seed, "held-out links"), shard.keys_of(edges[:, 0].copy()))
        draws = keyed.bits(
            keyed.bits(streams, edges[:, 2]), shard.own_keys[edges[:, 1] - shard.first]
        )
        positions = sorted_positions(shard.guard, draws, 1 << 64)
        order = np.argsort(positions)
        self.edges, self.positions = edges[order], positions[order]
        self.count = shard.guard.allreduce(len(edges))
        each = keyed.bits(draws[order, None], np.arange(count)).ravel()
        found = negatives_of(shard, ends, self.edges.repeat(count, axis=0), each)
        self.negatives = found.reshape(len(edges), count, 3)


class HeldOutLinkLoader(_LinkLoader):
    def __init__(
        self,
        view: GraphView,
        ends: Ends,
        fan_out: list[int],
        seed: int,
        size: int,
        links: HeldOutLinks,
    ) -> None:
        super().__init__(view, ends, fan_out, seed)
        self._size, self._links = size, links

    def __len__(self) -> int:
        return -(-self._links.count // self._size)

    def settings(self) -> dict[str, Any]:
        sizes = {"edges": self._links.count, "global_batch_size": self._size}
        return sizes | {"seed": self._seed, "fan_out": self._fan_out}

    def batches(self, epoch: int, start: int) -> Iterator[GraphBatch | None]:
        links = self._links
        for index in range(start, len(self)):
            span = slice(
                *np.searchsorted(links.positions, np.array([index, index + 1]) * self._size)
            )
            negatives = links.negatives[span].reshape(-1, 3)
            step = epoch * len(self) + index + 1
            yield self._batch(links.edges[span], negatives[negatives[:, 1] >= 0], step, None)
