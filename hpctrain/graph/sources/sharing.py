"""Reading a source on all ranks. They take turns to read the chunks of its edges and features."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.sources.ids import rows_among
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.source import Edges, EdgeSet, Source
from hpctrain.graph.sources.turns import failing_together, in_rounds, numbered_rounds
from hpctrain.guard import Guard
from hpctrain.tables.values import as_numpy
from hpctrain.text import counted

_STAND_INS = {
    "weights": (1.0, "its edges weigh 1"),
    "features": (0.0, "they are 0"),
    "times": (np.nan, "its edges count as older than all others"),
}


def read_edges(
    guard: Guard, source: Source, indexes: Sequence[NodeIds], layout: Mapping[str, int]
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
    ends: Sequence[NodeIds],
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
            remedy = f"An array's edges name the rows 0 to {ids.count - 1}, not ids. Correct them"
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
    for first, chunk, done in numbered_rounds(guard, source.features):
        raw = np.empty((0, width)) if chunk is None else chunk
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
