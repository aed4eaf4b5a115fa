"""Reading a source on all ranks. They take turns to read the chunks of its edges and features."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.sources.ids import NodeIds, owners_of, whole_numbers
from hpctrain.graph.sources.source import Edges, EdgeSet, Nodes, Source
from hpctrain.guard import Guard
from hpctrain.tables.files import is_turn_of
from hpctrain.tables.table import Turns
from hpctrain.tables.values import as_numpy, as_text, is_text
from hpctrain.text import counted

T = TypeVar("T")

_STAND_INS = {
    "weights": (1.0, "its edges weigh 1"),
    "features": (0.0, "they are 0"),
    "times": (np.nan, "its edges count as older than all others"),
}


class IdIndex:
    """Finds the rows of users' ids. Each rank holds the ids whose hash it owns.

    The constructor is collective. `own_ids` are those of the rows from `first` on, or None if a
    node's id is its row.
    """

    def __init__(
        self,
        guard: Guard,
        origin: str,
        count: int,
        first: int,
        own_ids: pa.Array | None,
        node_type: str = "",
    ) -> None:
        self.origin, self.count, self.are_rows = origin, count, own_ids is None
        self._guard, self.node_type = guard, node_type
        if own_ids is not None:
            self._is_text = is_text(own_ids)
            places, received = self._send(own_ids)
            rows = guard.internals.exchange([first + rows for rows in places])[0]
            self._rows = np.append(rows, -1)  # An unknown id has the position -1.
            self._ids = NodeIds(origin, len(rows), pa.concat_arrays(received))

    def _send(self, ids: pa.Array) -> tuple[list[np.ndarray], list[pa.Array]]:
        """Return the positions of the ids that went to each rank, and the ids from each rank."""
        ranks = self._guard.size
        if ranks == 1:
            return [np.arange(len(ids))], [ids]
        owners = owners_of(ids, ranks)
        order = np.argsort(owners.astype(np.min_scalar_type(ranks)), kind="stable")
        places = np.split(order, np.bincount(owners, minlength=ranks).cumsum()[:-1])
        return places, self._guard.alltoall([ids.take(rows) for rows in places])

    def find(self, cells: pa.Array | np.ndarray) -> np.ndarray:
        """Return the row of each id, or -1. Collective, unless the ids are the rows."""
        if self.are_rows:
            return rows_among(self.count, cells)
        if self._is_text:
            ids, is_valid = as_text(pa.array(cells)).cast(pa.large_string()), np.array(True)
        else:
            numbers, is_valid = whole_numbers(cells)
            ids = pa.array(numbers)
        places, received = self._send(ids)
        asked = pa.concat_arrays(received)
        found = self._ids.find(asked) if self._ids.count and len(asked) else np.full(len(asked), -1)
        counts = np.array([len(theirs) for theirs in received])
        rows = np.empty(len(ids), np.int64)
        answers, _ = self._guard.internals.exchange_rows(self._rows[found], counts)
        rows[np.concatenate(places)] = answers
        return np.where(is_valid, rows, -1)


def rows_among(count: int, cells: pa.Array | np.ndarray) -> np.ndarray:
    """Return the numbers from 0 to `count - 1` that the cells hold, and -1 for any other cell."""
    is_plain = isinstance(cells, np.ndarray) and cells.dtype.kind == "i"
    if is_plain and cells.min(initial=0) >= 0 and cells.max(initial=0) < count:
        return cells
    return NodeIds("", count).find(cells)


class NodeShare(NamedTuple):
    """The arrays of this rank's nodes."""

    split: np.ndarray
    labels: np.ndarray | None
    user_ids: pa.Array | None


def deal_nodes(guard: Guard, nodes: Nodes | None, bounds: np.ndarray) -> NodeShare:
    """Give each rank its range of the nodes that rank 0 has read. Collective."""
    counts = np.diff(bounds) * (guard.rank == 0)

    def deal(array: np.ndarray | None) -> Any:
        none = guard.broadcast(None if array is None else [array[:0]])
        if none is None:
            return None
        return guard.internals.exchange_rows(none[0] if array is None else array, counts)[0]

    ids, slices = nodes.ids.values if nodes else None, [None] * guard.size
    if ids is not None:  # A slice would be pickled with all of its array's memory.
        slices = [pa.concat_arrays([ids[start:stop]]) for start, stop in itertools.pairwise(bounds)]
    labels = nodes.labels.values if nodes and nodes.labels else None
    return NodeShare(deal(nodes.split if nodes else None), deal(labels), guard.alltoall(slices)[0])


@contextlib.contextmanager
def failing_together(guard: Guard) -> Iterator[None]:
    """If the block raises an InputError, raise the lowest rank's on all ranks. Collective."""
    error = None
    try:
        yield
    except InputError as raised:
        error = raised
    if guard.allreduce(np.array(error is not None), "max"):
        first = next(filter(None, guard.allgather(error and str(error))))
        raise error if error and str(error) == first else InputError(first)


def in_rounds(guard: Guard, read: Callable[[Turns], Iterator[T | None]]) -> Iterator[T | None]:
    """Yield a chunk or None in each round, so that rank order is file order. Collective."""
    turns = read(functools.partial(is_turn_of, guard.rank, guard.size))
    while True:
        with failing_together(guard):
            chunks = list(itertools.islice(turns, guard.size))
        if not guard.allreduce(np.array(bool(chunks)), "max"):
            return
        yield next((chunk for chunk in chunks if chunk is not None), None)


def read_edges(
    guard: Guard, source: Source, indexes: Sequence[IdIndex], layout: Mapping[str, int]
) -> Iterator[Sequence[np.ndarray]]:
    """Yield some edges in each round. Collective.

    They are the rows of the sources and of the destinations, and then each column of `layout`.
    `indexes` has the ids of each node type.
    """
    starts, kept = np.cumsum([0, *(ids.count for ids in indexes)]).tolist(), 0
    for edge_set in source.edge_sets():
        ends, before = [indexes[node_type] for node_type in edge_set.types], kept
        for rows in _read_set(guard, source, edge_set, ends, layout):
            for side, node_type in enumerate(edge_set.types):
                if starts[node_type]:
                    rows[side] = rows[side].astype(np.int64) + starts[node_type]
            kept += len(rows[0])
            yield rows
        if (reader := edge_set.reader) is not source:
            if not guard.allreduce(kept > before, "max"):
                source.notes.append(f"warning: {reader.name} has no edges.")
            reader.note_unused(0)
            source.add_notes_of(reader)
    if not guard.allreduce(kept):
        source.notes.append(f"warning: {source.name} has no edges, so no node has a neighbour.")
    source.note_unused(starts[-1])


def _read_set(
    guard: Guard,
    source: Source,
    edge_set: EdgeSet,
    ends: Sequence[IdIndex],
    layout: Mapping[str, int],
) -> Iterator[list[np.ndarray]]:
    reader, nothing = edge_set.reader, Edges([np.empty(0, np.int64)] * 2, lambda side, edge: "")
    firsts, dangling, lacking = [], 0, set[str]()
    rounds = in_rounds(guard, lambda mine: reader.edges(mine, ends[0].count))
    for number, found in enumerate(rounds):
        edges = found or nothing
        rows = [
            ids.find(cells) if by_id else rows_among(ids.count, cells)
            for ids, cells, by_id in zip(ends, edges.ends, edge_set.by_id, strict=True)
        ]
        rows += [_column(name, width, edge_set, edges) for name, width in layout.items()]
        lacking.update(set(layout).difference(edges.carried or ()) if found else ())
        if min(side.min(initial=0) for side in rows[:2]) < 0:
            wrong = (rows[0] < 0) | (rows[1] < 0)
            if not dangling:
                edge = int(wrong.argmax())
                side = int(rows[0][edge] >= 0)
                firsts.append((number, guard.rank, side, edges.describe(side, edge)))
            dangling, rows = dangling + int(wrong.sum()), [column[~wrong] for column in rows]
        yield rows
    dangling = guard.allreduce(dangling)
    reader.account_for_edges(guard)
    if layout and edge_set.split == 1:
        lacking = lacking.union(*guard.allgather(lacking))
        reader.notes += [
            f"{reader.name} has no edge {name}, so {_STAND_INS[name][1]}"
            for name in sorted(lacking.intersection(_STAND_INS))
        ]
    if dangling and not source.settings.drop_dangling:
        *_, side, first = min(itertools.chain(*guard.allgather(firsts)))
        ids, remedy = ends[side], "Add the nodes"
        problem = f"is not in {ids.origin}"
        if ids.are_rows or not edge_set.by_id[side]:
            problem = "is out of range"
        if ids.are_rows:
            remedy = f"The ids go from 0 to {ids.count - 1}. Correct the edges"
        if ids.node_type:
            problem += f", so it is not of the type {ids.node_type}"
            remedy += ", check the order of the relation's types"
        raise InputError(
            f"{first} {problem} ({counted(dangling, 'such edge')}).\n"
            f"{remedy}, or pass --drop-dangling."
        )
    if dangling:
        reader.notes.append(f"left out {counted(dangling, 'edge')} with an unknown node")


def _column(name: str, width: int, edge_set: EdgeSet, edges: Edges) -> np.ndarray:
    """Return a row for each edge. Features that a relation lacks are 0."""
    shape, numbers = (len(edges.ends[0]), width), edge_set.relations or {}
    if name == "relations" and edges.relations is not None:
        places = pc.index_in(edges.relations, pa.array(list(numbers), pa.string()))
        return np.array(list(numbers.values()), np.int32)[as_numpy(places)][:, None]
    if name in ("relations", "splits") and name not in (edges.carried or ()):
        value = edge_set.split if name == "splits" else next(iter(numbers.values()), 0)
        return np.full(shape, value, np.int32)
    if (rows := (edges.carried or {}).get(name)) is None:
        return np.full(shape, _STAND_INS[name][0])
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])


def read_features(
    guard: Guard, source: Source, nodes: int, width: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield some float32 rows in each round, after the number of the first. Collective."""
    done = 0
    for chunk in in_rounds(guard, source.features):
        raw = np.empty((0, width)) if chunk is None else chunk
        counts = guard.allgather(len(raw))
        first, done = done + sum(counts[: guard.rank]), done + sum(counts)
        if done > nodes:
            break
        with failing_together(guard):
            rows = _as_float32(source, raw.reshape(-1, width), first)
        yield first, rows
    if done != nodes:
        found = f"{done:,}" if done < nodes else "more"
        raise InputError(
            f"{source.name} has {nodes:,} nodes, but features for {found}.\n"
            "Copy it again, and leave it unchanged while it is read."
        )


def _as_float32(source: Source, raw: np.ndarray, first: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(raw, np.float32)
    if not (finite := np.isfinite(rows)).all():
        row, column = np.argwhere(~finite)[0]
        raise InputError(
            f"{source.name}, row {first + row} of the features: feature {column} is "
            f"{raw[row, column]}.\nReplace it with a number that float32 can hold."
        )
    return rows
