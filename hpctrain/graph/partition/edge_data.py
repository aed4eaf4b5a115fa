"""Sorting edges that carry something: a relation, a weight, features, a time or a split."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import EDGE_COLUMNS, MOST_RELATIONS, Relation
from hpctrain.graph.partition import workspace
from hpctrain.graph.partition.adjacency import EdgeStats, Graph, id_type
from hpctrain.graph.partition.shuffle import Shuffle
from hpctrain.graph.partition.workspace import ArrayFile, Ranges, Workspace
from hpctrain.numerics import keyed
from hpctrain.numerics.compiled import kernel, mix
from hpctrain.numerics.keyed import GAMMA


def word_type(column: str) -> np.dtype[Any]:
    """Return the type in which a column is sent. Its size is a whole number of int32 words."""
    stored = np.dtype(EDGE_COLUMNS[column])
    return stored if stored.itemsize >= 4 else np.dtype(np.int32)


def words_of(layout: Mapping[str, int]) -> dict[str, int]:
    """Return the number of words that an edge has in each column."""
    return {name: width * word_type(name).itemsize // 4 for name, width in layout.items()}


class SortedEdges(NamedTuple):
    graph: Graph
    stats: EdgeStats
    columns: dict[str, Graph]  # A node's list has the words of its edges, in the edges' order.
    relations: list[dict[str, Any]]  # These are the manifest's entries.
    digest: int


def build(
    work: Workspace,
    ranges: Ranges,
    chunks: Iterable[Sequence[np.ndarray]],
    layout: Mapping[str, int],
    given: Sequence[Relation],
    undirected: bool,
    files: Mapping[str, ArrayFile | None],
) -> SortedEdges:
    """Sort the edges to the owners of their destinations, by relation and source. Collective.

    A chunk has the sources, the destinations, and an array for each column of `layout`. With
    `undirected` or with splits, edges that are equal in all columns are stored once.
    """
    relations, reverses = _with_reverses(given, undirected)
    bits, relation_bits = (ranges.count - 1).bit_length(), (len(relations) - 1).bit_length()
    if len(relations) > MOST_RELATIONS or ranges.shift + bits + relation_bits > 63:
        raise InputError(
            f"the graph has {len(relations):,} relations, which is too many.\n"
            "Check that the right column names the relations, or merge the rare ones."
        )
    words = {name: count for name, count in words_of(layout).items() if name != "relations"}
    width, shuffle, read = 2 + sum(words.values()), Shuffle(work, ranges, np.int32), 0
    for sources, targets, *values in chunks:
        read += len(sources)
        columns = dict(zip(layout, values, strict=True))
        numbers = columns.pop("relations", np.zeros((len(sources), 1), np.int32))[:, 0]
        for batch in work.batches(len(sources), width):
            edges = np.stack([sources[batch], targets[batch], numbers[batch]]).astype(np.int64)
            rows = np.empty((edges.shape[1], width), np.int32)
            if columns:
                rows[:, 2:] = np.hstack([_as_words(name, columns[name][batch]) for name in words])
            back = np.stack([edges[1], edges[0], reverses[edges[2]]])
            is_new = (back[2] >= 0) & (back != edges).any(axis=0)
            (src, dst, relation), rows = (
                np.hstack([edges, back[:, is_new]]),
                np.r_[rows, rows[is_new]],
            )
            keys = ((dst & ((1 << ranges.shift) - 1)) << relation_bits | relation) << bits | src
            rows[:, :2] = keys[:, None].view(np.int32)
            buckets = (dst >> ranges.shift).astype(np.min_scalar_type(ranges.buckets[-1]))
            counts = np.bincount(buckets, minlength=ranges.buckets[-1]) * width
            shuffle.send(rows.take(np.argsort(buckets, kind="stable"), 0).reshape(-1), counts)

    graph = Graph(work, ranges, id_type(ranges.count), files["indices"])
    lists = {name: Graph(work, ranges, np.dtype(np.int32), files[name]) for name in layout}
    sums, duplicates, loops, digest = np.zeros((len(relations), 4), np.uint64), 0, 0, 0
    for bucket, first, count in ranges.own_buckets():
        work.progress(f"sorting the edges, {(first - ranges.first) / ranges.size:.0%} done")
        if (length := shuffle.length(bucket)) > workspace.BATCH_VALUES:
            what = f"sorting the edges of nodes {first:,} to {first + count - 1:,}"
            work.budget.require(40 * length, what, "Give each rank more memory.")
        keys, rows, repeats = _in_order(shuffle.take(bucket).reshape(-1, width))
        if undirected or "splits" in layout:
            keys, rows = keys[~repeats], rows[~repeats]
        src, places = keys & ((1 << bits) - 1), keys >> (bits + relation_bits)
        dst, relation = places + first, (keys >> bits) & ((1 << relation_bits) - 1)
        columns = dict(zip(words, np.split(rows, np.cumsum(list(words.values())), 1), strict=False))
        columns["relations"] = relation.astype(np.int32)[:, None]
        is_training = columns["splits"][:, 0] == 1 if "splits" in layout else keys >= 0
        _add_up(src, dst, relation, is_training, sums)
        duplicates, loops = duplicates + int(repeats.sum()), loops + int((src == dst).sum())
        marks = keyed.row_sums(np.hstack([columns["relations"], rows]))
        digest += keyed.digest(keyed.bits(marks, src), dst)
        degrees = np.bincount(places, minlength=count)
        graph.append(degrees, src.astype(graph.dtype))
        for name, column in lists.items():
            column.append(degrees * columns[name].shape[1], columns[name].reshape(-1))
    everyone = work.guard.allgather((read, graph.edges, duplicates, loops, digest))
    read, stored, duplicates, loops, digest = map(sum, zip(*everyone, strict=True))
    entries = _entries(relations, np.sum(work.guard.allgather(sums), axis=0).tolist())
    is_symmetric = all(any(back for _, back in entry["twins"]) for entry in entries)
    # A reverse edge repeats another whenever its original does.
    stats = EdgeStats(read, stored, duplicates // (1 + undirected), loops, is_symmetric)
    return SortedEdges(graph, stats, lists, entries, digest % 2**64)


def _with_reverses(
    given: Sequence[Relation], undirected: bool
) -> tuple[list[Relation], np.ndarray]:
    """Return all relations, and for each given one the number of its added reverse, or -1."""
    if not given:  # Without types, the one relation is its own reverse.
        return [Relation("", "", "")], np.array([0 if undirected else -1])
    relations, reverses, known = list(given), np.full(len(given), -1), set(given)
    for number, relation in enumerate(given if undirected else ()):
        if relation.reversed() not in known:
            reverses[number] = len(relations)
            relations.append(relation.reversed())
    return relations, reverses


def _as_words(name: str, values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, word_type(name)).view(np.int32)


def _in_order(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted keys, their words, and which edges are equal to the one before them.

    Edges with the same key are sorted by their words, since they arrived in an arbitrary order.
    """
    keys, rows = np.ascontiguousarray(records[:, :2]).view(np.int64)[:, 0], records[:, 2:]
    if rows.shape[1]:
        order = np.argsort(keys)
        keys, rows = keys[order], rows[order]
    else:
        keys.sort()
    repeats = np.diff(keys, prepend=-1) == 0
    if rows.shape[1] and repeats.any():
        tied = np.flatnonzero(repeats | np.roll(repeats, -1))
        rows[tied] = rows[tied[np.lexsort((*rows[tied].T, keys[tied]))]]
        repeats[tied] &= (rows[tied] == rows[tied - 1]).all(axis=1)
    return keys, rows, repeats


@kernel
def _add_up(
    src: np.ndarray,
    dst: np.ndarray,
    relation: np.ndarray,
    is_training: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add up each relation's edges, the hashes of its training pairs and of their reverses, and
    its held-out edges.
    """
    last = -1
    for edge in range(len(src)):
        source, target, number = np.uint64(src[edge]), np.uint64(dst[edge]), relation[edge]
        sums[number, 0] += np.uint64(1)
        sums[number, 3] += np.uint64(not is_training[edge])
        is_repeat = (last >= 0 and src[last] == src[edge] and dst[last] == dst[edge]) and relation[
            last
        ] == number
        if is_training[edge] and not is_repeat:
            sums[number, 1] += mix(mix(source + GAMMA) + target)
            sums[number, 2] += mix(mix(target + GAMMA) + source)
            last = edge


def _entries(relations: Sequence[Relation], sums: list[list[int]]) -> list[dict[str, Any]]:
    """Find each relation's twins by their edges, since a user's reverse may have any name."""
    numbers = {relation: number for number, relation in enumerate(relations)}
    by_hash: dict[int, list[int]] = {}
    for number, (_, forward, _, _) in enumerate(sums):
        if forward:
            by_hash.setdefault(forward, []).append(number)
    entries = []
    for number, (relation, (edges, *hashes, held_out)) in enumerate(
        zip(relations, sums, strict=True)
    ):
        twins = {(twin, back) for back in (False, True) for twin in by_hash.get(hashes[back], ())}
        twins.add((number, False))
        if relation.reversed() in numbers:
            twins.add((numbers[relation.reversed()], True))
        entries.append(
            relation._asdict() | {"edges": edges, "held_out": held_out, "twins": sorted(twins)}
        )
    return entries
