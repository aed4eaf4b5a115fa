"""Sorting the nodes' edges, features and labels to the ranks that write their parts' files."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctrain.graph import store
from hpctrain.graph.graph_types import EDGE_COLUMNS, NodeType
from hpctrain.graph.partition.adjacency import Graph
from hpctrain.graph.partition.edge_data import word_type, words_of
from hpctrain.graph.partition.shuffle import ListShuffle, gather
from hpctrain.graph.partition.workspace import (
    NodeTable,
    Ranges,
    Workspace,
    bucket_shift,
    offsets_of,
)
from hpctrain.graph.sources import sharing
from hpctrain.graph.sources.nodes.joining import NodeShare
from hpctrain.graph.sources.source import Source
from hpctrain.numerics import keyed
from hpctrain.numerics.hashing import text_buffers
from hpctrain.storage import hdf5
from hpctrain.storage.files import Receipt
from hpctrain.tables.cells import as_numpy, is_text

_HELD_BYTES = 1 << 27  # A rank keeps at most this much of a column in memory.


class Contents(NamedTuple):
    """What this rank has of the graph. The features are still in the source."""

    graph: Graph
    nodes: NodeShare
    types: list[NodeType]
    layout: Mapping[str, int]  # This is the width of each column of the edges.
    columns: Mapping[str, Graph]


class _Column:
    """A list or a row for each node, on its way into the parts' files.

    Each part begins a new bucket, so a node's place in the shuffle is its id plus some padding.
    """

    def __init__(self, work: Workspace, bounds: np.ndarray, values: int, dtype: Any) -> None:
        guard, self._work, self._bounds = work.guard, work, bounds
        shift = bucket_shift(int(bounds[-1]), values, guard.size)
        self._buckets = offsets_of(-(-np.diff(bounds) >> shift))  # Each part has a range of them.
        self._padding = (self._buckets << shift) - bounds
        owned = self._buckets[_first_parts(len(bounds) - 1, guard.size)]
        ranges = Ranges(int(self._buckets[-1]) << shift, shift, owned, guard.rank)
        # With fewer parts than ranks, a writer gets much more than an even share.
        share = values * np.dtype(dtype).itemsize / guard.size
        self._shuffle = ListShuffle(work, ranges, dtype, min(1.1 * share, _HELD_BYTES))

    def send_lists(
        self, ids: np.ndarray, parts: np.ndarray, indptr: np.ndarray, values: np.ndarray
    ) -> None:
        self._shuffle.send_lists(ids + self._padding.take(parts), indptr, values)

    def send_rows(self, ids: np.ndarray, parts: np.ndarray, rows: np.ndarray) -> None:
        words = np.ascontiguousarray(rows).view(self._shuffle.dtype)
        self._shuffle.send_rows(ids + self._padding.take(parts), words)

    def lists(self, part: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the offsets and the values of a part's lists, in order. It works only once."""
        left, size = int(np.diff(self._bounds)[part]), 1 << self._shuffle.ranges.shift
        for bucket in range(*self._buckets[part : part + 2]):
            self._work.progress(f"writing part {part + 1:,} of {len(self._bounds) - 1:,}")
            yield self._shuffle.take_lists(bucket, min(left, size))
            left -= size

    def values(self, part: int) -> Iterator[np.ndarray]:
        return (values for _, values in self.lists(part))

    def dataset(
        self, part: int, name: str, shape: tuple[int, ...], sent: Any, stored: Any
    ) -> hdf5.Dataset:
        """Return a part's dataset of the type `stored`, for words that were sent as `sent`."""
        return hdf5.Dataset(
            name, np.dtype(stored), shape, lambda: (words.view(sent) for words in self.values(part))
        )


def _first_parts(parts: int, ranks: int) -> np.ndarray:
    """Return the first part that each rank writes, followed by the number of parts."""
    return -(-np.arange(ranks + 1) * parts // ranks)


def write_parts(
    work: Workspace,
    folder: Path,
    source: Source,
    contents: Contents,
    assignment: np.ndarray,
    new_ids: np.ndarray,
    parts: int,
) -> tuple[list[dict[str, int]], dict[str, Receipt], int]:
    """Write the parts' files, and discard the edges of `contents`. Collective.

    Returns:
        On rank 0, each part's counts, each file's receipt, and a digest of the features.
    """
    graph, nodes, types, layout, _ = contents
    guard, count, degrees = work.guard, graph.ranges.count, graph.degrees()

    def by_part(weights: np.ndarray | None) -> np.ndarray:
        return guard.allreduce(np.bincount(assignment, weights, parts).astype(np.int64))

    sizes = {"nodes": by_part(None), "edges": by_part(degrees), "train": by_part(nodes.split == 1)}
    bounds, table = offsets_of(sizes["nodes"]), NodeTable(work, graph.ranges, new_ids)
    lists = _Column(work, bounds, int(sizes["edges"].sum()) + 2 * count, graph.dtype)
    for rows, piece in graph.rounds():
        work.progress(
            f"sending the edges to their parts, {rows.start / max(1, len(degrees)):.0%} done"
        )
        indices = gather(table.values, piece.indices)
        lists.send_lists(new_ids[rows], assignment[rows], piece.indptr, indices)
    graph.discard()
    carried = {}
    for name, words in words_of(layout).items():
        carried[name] = _Column(
            work, bounds, words * int(sizes["edges"].sum()) + 2 * count, np.int32
        )
        for rows, piece in contents.columns[name].rounds():
            carried[name].send_lists(new_ids[rows], assignment[rows], piece.indptr, piece.indices)
        contents.columns[name].discard()

    fields = {"indptr": degrees, "split": nodes.split}
    fields["source_ids"] = np.arange(graph.ranges.first, graph.ranges.stop)
    if nodes.labels is not None:
        fields["labels"] = nodes.labels
    texts = None
    if nodes.user_ids is not None and is_text(nodes.user_ids):
        ends, text = text_buffers(nodes.user_ids)
        fields["user_id_ends"], text_bytes = np.diff(ends), by_part(np.diff(ends))
        texts = _Column(work, bounds, int(text_bytes.sum()) + 2 * count, np.int32)
        for rows in work.batches(len(new_ids), 16):
            indptr = ends[rows.start : rows.stop + 1]
            letters = text[indptr[0] : indptr[-1]]
            texts.send_lists(new_ids[rows], assignment[rows], indptr - indptr[0], letters)
    elif nodes.user_ids is not None:
        fields["user_ids"] = as_numpy(nodes.user_ids)
    records, record_type = _send_records(work, bounds, new_ids, assignment, fields)
    del fields, degrees

    features, start = {}, 0
    for number, (_, size, width, _) in enumerate(types):
        own = slice(*(max(0, key - graph.ranges.first) for key in (start, start + size)))
        rows_by_part = guard.allreduce(np.bincount(assignment[own], minlength=parts))
        column = _Column(work, bounds, size * (width + 2), np.int32)
        features[store.feature_dataset(number, len(types))] = column, rows_by_part, width
        start += size

    def begin(part: int) -> tuple[dict[str, int], hdf5.FileWriter]:
        """Write a part up to its features. The disk then works while those are being sent."""
        counts = {name: int(totals[part]) for name, totals in sizes.items()} | {"cut_edges": 0}

        def indices() -> Iterator[np.ndarray]:
            first, stop = bounds[part : part + 2].tolist()
            for ids in lists.values(part):
                counts["cut_edges"] += int(np.count_nonzero((ids < first) | (ids >= stop)))
                yield ids

        record_file = work.new_path()
        datasets = _record_datasets(records.values(part), record_type, counts["nodes"], record_file)
        if texts:
            shape, chunks = (int(text_bytes[part]),), functools.partial(texts.values, part)
            datasets.append(hdf5.Dataset("user_id_text", np.dtype(np.uint8), shape, chunks))
        datasets.append(hdf5.Dataset("indices", graph.dtype, (counts["edges"],), indices))
        for name, (column, rows_by_part, width) in features.items():
            size = int(rows_by_part[part]), width
            datasets.append(column.dataset(part, name, size, np.float32, np.float32))
        for name, column in carried.items():
            length = counts["edges"], *[layout[name]] * (name == "features")
            kinds = word_type(name), EDGE_COLUMNS[name]
            datasets.append(column.dataset(part, f"edge_{name}", length, *kinds))
        file = hdf5.FileWriter(folder / store.part_file(part), datasets, format=2 if layout else 1)
        file.write(unready=features)
        return counts, file

    begun = list(map(begin, range(*_first_parts(parts, guard.size)[guard.rank :][:2])))
    columns = [column for column, _, _ in features.values()]
    digest = _send_features(work, source, types, columns, table, bounds)
    for _, file in begun:
        file.write()
    written = [(counts, file.sync()) for counts, file in begun]
    written = [pair for theirs in guard.internals.gather(written) for pair in theirs]
    receipts = {store.part_file(part): receipt for part, (_, receipt) in enumerate(written)}
    return [counts for counts, _ in written], receipts, sum(guard.allgather(digest)) % 2**64


def _send_features(
    work: Workspace,
    source: Source,
    types: list[NodeType],
    columns: list[_Column],
    new_ids: NodeTable,
    bounds: np.ndarray,
) -> int:
    """Read each type's features into its column. Return the digest of this rank's. Collective."""
    digest, start = 0, 0
    for (name, size, width, _), column in zip(types, columns, strict=True):
        blocks = sharing.read_features(work.guard, source.of_type(name), size, width)
        for row, block in blocks if width else ():
            work.progress(f"reading the features, {(first := start + row) / bounds[-1]:.0%} done")
            digest += keyed.digest(keyed.row_sums(block), np.arange(first, first + len(block)))
            ids = new_ids.values[first : first + len(block)]
            parts = bounds.searchsorted(ids, "right") - 1
            for rows in work.batches(len(block), width):
                column.send_rows(ids[rows], parts[rows], block[rows])
        start += size
    return digest


def write_negatives(path: Path, source: Source, ids: np.dtype[Any]) -> Receipt:
    """Write the held-out edges and the negatives that came with a link split."""
    datasets = []
    for split, arrays in source.negatives.items():
        edges = arrays["edges"].copy()
        if own := source.negative_relations.get(split):
            edges[:, 2] = np.array(list(map(source.relations.index, own)))[edges[:, 2]]
        for name, array in (arrays | {"edges": edges}).items():
            datasets.append(hdf5.Dataset.of(f"{split}/{name}", array.astype(ids)))
    return hdf5.write_file(path, datasets, format=2)


def _send_records(
    work: Workspace,
    bounds: np.ndarray,
    new_ids: np.ndarray,
    assignment: np.ndarray,
    fields: dict[str, np.ndarray],
) -> tuple[_Column, np.dtype[Any]]:
    """Send the nodes' small arrays together, as one record for each node. Collective."""
    packed = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
    words = -(-packed.itemsize // 4)
    padded = np.dtype([*packed.descr, ("padding", f"V{4 * words - packed.itemsize}")])
    column = _Column(work, bounds, int(bounds[-1]) * (words + 2), np.int32)
    for rows in work.batches(len(new_ids), words):
        records = np.zeros((rows.stop - rows.start, 1), padded)
        for name, array in fields.items():
            records[name][:, 0] = array[rows]
        column.send_rows(new_ids[rows], assignment[rows], records)
    return column, padded


def _record_datasets(
    chunks: Iterator[np.ndarray], record_type: np.dtype[Any], count: int, path: Path
) -> list[hdf5.Dataset]:
    """Return a dataset for each field of a part's records, which wait in the file at `path`."""
    with path.open("wb") as file:
        lengths = [file.write(chunk.data) // record_type.itemsize for chunk in chunks]

    def values(name: str) -> Iterator[np.ndarray]:
        with path.open("rb") as file:
            yield from (np.fromfile(file, record_type, length)[name] for length in lengths)

    def offsets(name: str) -> Iterator[np.ndarray]:
        yield (ends := np.zeros(1, np.int64))
        for chunk in values(name):
            yield (ends := ends[-1] + chunk.cumsum())

    datasets = []
    for name in (record_type.names or ())[:-1]:  # The last field is padding.
        field, are_lengths = record_type[name], name in ("indptr", "user_id_ends")
        read = functools.partial(offsets if are_lengths else values, name)
        datasets.append(hdf5.Dataset(name, field.base, (count + are_lengths, *field.shape), read))
    return datasets
