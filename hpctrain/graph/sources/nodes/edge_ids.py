"""The nodes of a graph that has no table of nodes. They are the ids that its edges name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import MOST_RELATIONS
from hpctrain.graph.sources.ids import as_text_ids, whole_numbers
from hpctrain.graph.sources.nodes.id_sets import in_order, share_out, union
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.turns import failing_together
from hpctrain.guard import Guard
from hpctrain.guard.limits import BULK_SECONDS
from hpctrain.tables.files import is_turn_of
from hpctrain.tables.values import as_text

_LEAST_BYTES_TO_MERGE = 1 << 23


class EdgeIds(NamedTuple):
    """The ids are sorted. In a bipartite graph, all sources come before the destinations."""

    ids: NodeIds
    shared: int  # The number of ids that occur both as a source and as a destination.
    unlinked: int  # The number of ids that occur in no edge.
    sources: int | None  # The number of sources, if the graph is bipartite.


class _Distinct:
    """The distinct ids of many batches: as integers while all are written as such, or as text."""

    def __init__(self) -> None:
        self._merged, self._pending = union([]), list[pa.Array]()

    def add(self, cells: pa.Array | np.ndarray, describe: Callable[[int], str]) -> None:
        """`describe` gives the place and the text of a cell."""
        cells = pa.array(cells) if isinstance(cells, np.ndarray) else cells
        ids = as_text_ids(pc.unique(cells))
        if ids.null_count or pc.index(ids, "").as_py() >= 0:
            row = pc.index(as_text(cells).fill_null(""), "").as_py()
            raise InputError(
                f"{describe(row)} is not an id.\nGive each edge two ends, or remove it."
            )
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = ids.cast(pa.int64())
            ids = numbers if numbers.cast(ids.type).equals(ids) else ids
        self._pending.append(ids)
        if sum(one.nbytes for one in self._pending) > max(
            self._merged.nbytes, _LEAST_BYTES_TO_MERGE
        ):
            self._merge()

    def _merge(self) -> None:
        self._merged = union([self._merged, *self._pending])
        self._pending.clear()

    def take(self) -> pa.Array:
        """Return the ids, and forget them."""
        self._merge()
        ids, self._merged = self._merged, union([])
        return ids


class Found(NamedTuple):
    ids: list[pa.Array]  # This is this rank's share of each end's distinct ids.
    firsts: list[str]  # This is the place of each end's first id.
    relations: set[str]  # These are the names of the relations, if the edges name theirs.


def search_edges(guard: Guard, reader: Source, sides: Sequence[int]) -> Found:
    """Find the ids of the sources (0) or destinations (1) of a source's edges. Collective."""
    ends, names, firsts = [_Distinct() for _ in sides], set[str](), [""] * len(sides)
    mine = functools.partial(is_turn_of, guard.rank, guard.size)
    with failing_together(guard), guard.internals.busy("finding the edges' nodes", BULK_SECONDS):
        for edges in filter(None, reader.edges(mine, 0)):
            for place, side in enumerate(sides):
                ends[place].add(edges.ends[side], functools.partial(edges.describe, side))
                firsts[place] = firsts[place] or edges.describe(side, 0)
            if edges.relations is not None:
                names.update(pc.unique(edges.relations).to_pylist())
            if len(names) > MOST_RELATIONS:
                raise InputError(
                    f"{reader.name} has more than {MOST_RELATIONS:,} relations.\n"
                    "Check that its columns are the head, the relation and the tail."
                )
    reader.forget_edges()
    ids = [share_out(guard, [end.take()])[0] for end in ends]
    firsts = [
        next(filter(None, places), "") for places in zip(*guard.allgather(firsts), strict=True)
    ]
    return Found(ids, firsts, names.union(*guard.allgather(names)))


def ids_of_edges(
    guard: Guard, origin: str, ends: Sequence[pa.Array], labelled: pa.Array
) -> EdgeIds:
    """Number all ranks' sources and destinations, and their `labelled` ids. Collective."""
    groups = [*ends, labelled]
    parsed = [whole_numbers(group) for group in groups]
    if guard.allreduce(all(is_whole.all() for _, is_whole in parsed), "min"):
        groups = [pa.array(numbers) for numbers, _ in parsed]
    del parsed
    sources, destinations, _ = groups = share_out(guard, groups)
    sizes = len(sources), len(destinations), len(union(groups[:2])), len(every := union(groups))
    first, second, linked, count = guard.allreduce(np.array(sizes)).tolist()
    shared, unlinked, shares = first + second - linked, count - linked, Shares.even(guard, count)
    if shared or unlinked or not linked:
        return EdgeIds(NodeIds.of(origin, shares, [in_order(guard, every)]), shared, unlinked, None)
    chunks = [in_order(guard, sources), in_order(guard, destinations, first)]
    return EdgeIds(NodeIds.of(origin, shares, chunks), 0, 0, first)
