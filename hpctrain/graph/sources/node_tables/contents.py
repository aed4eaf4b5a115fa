"""The ids, labels and splits in a table of nodes. Each rank parses and keeps a share of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.sources.node_tables.columns import Columns
from hpctrain.graph.sources.nodes.labels import Labels, node_labels
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.split_columns import splits_of
from hpctrain.graph.sources.turns import read_chunks
from hpctrain.graph.store import SPLITS
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats.array_tables import ArrayTable
from hpctrain.tables.table import Turns


class Contents(NamedTuple):
    """This rank's share of a table's rows, without their features."""

    columns: Columns
    ids: NodeIds
    labels: Labels | None
    splits: dict[str, np.ndarray]  # Each split has a mask of the rows.


@dataclass
class _Piece:
    """The cells of one batch that are not features."""

    rows: int
    ids: pa.Array | None
    labels: Batch
    splits: dict[str, np.ndarray]

    def __len__(self) -> int:
        return self.rows


def read_contents(guard: Guard, columns: Columns, task: str | None) -> Contents:
    """Read a table, and infer its labels. Collective."""
    table, counts = columns.table, Counter[tuple[str, str]]()
    if columns.role == "features" and isinstance(table, ArrayTable) and not table.names:
        table.counts = counts
        rows = NodeIds(table.name, Shares.even(guard, table.array.shape[0]))
        return Contents(columns, rows, None, {})

    def read(mine: Turns) -> Iterator[_Piece | None]:
        for batch in table.turns(mine):
            counts.update(() if batch is None else batch.counts)
            yield _piece_of(batch, columns) if batch else None

    pieces, count = read_chunks(guard, read)
    table.counts, shares = sum(guard.allgather(counts), Counter()), Shares.even(guard, count)
    ids, labels = NodeIds(table.name, shares), None
    if count and columns.labels:
        names = [table.names[column] for column in columns.labels] if table.names else []
        batches = [(first, piece.labels) for first, piece in pieces]
        labels = node_labels(table.name, shares, batches, task, names)
    if columns.id is not None:
        ids = NodeIds.of(table.name, shares, [(first, piece.ids) for first, piece in pieces])
    splits = columns.masks if columns.split is None else SPLITS
    masks = {
        split: shares.collect([(at, one.splits[split]) for at, one in pieces], np.empty(0, bool))
        for split in (splits if count else ())
    }
    return Contents(columns, ids, labels, masks)


def _piece_of(batch: Batch, columns: Columns) -> _Piece:
    ids = None if columns.id is None else _ids_of(batch, columns.id)
    # A column may be a view that would keep all of the batch's memory, so it is copied.
    cells = [pa.concat_arrays([batch.columns[column]]) for column in columns.labels]
    titles = [batch.titles[column] for column in columns.labels]
    splits = dict(splits_of(batch, columns.split, columns.masks))
    return _Piece(len(batch), ids, Batch(cells, titles, batch.place, batch.notation), splits)


def _ids_of(batch: Batch, column: int) -> pa.Array:
    ids = batch.verbatim(column).fill_null("").cast(pa.large_string())
    if (row := pc.index(ids, "").as_py()) >= 0:
        raise InputError(f"{batch.place(row)} has no id.\nGive it one, or remove the row.")
    return pa.concat_arrays([ids])
