"""The ids, labels and splits in a table of nodes. All ranks parse it, and rank 0 collects them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.sources.ids import NodeIds
from hpctrain.graph.sources.node_tables.columns import Columns
from hpctrain.graph.sources.sharing import in_rounds
from hpctrain.graph.sources.split_columns import splits_of
from hpctrain.guard import Guard
from hpctrain.guard.limits import BULK_SECONDS
from hpctrain.tables import labels
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats.array_tables import ArrayTable
from hpctrain.tables.formats.arrays import Array
from hpctrain.tables.table import Table, Turns
from hpctrain.tables.values import Notation


class Contents(NamedTuple):
    """What has been read from a table: everything except its features."""

    columns: Columns
    ids: NodeIds
    labels: labels.Labels | None
    splits: dict[str, np.ndarray]  # Each split has a mask of the table's rows.


class Piece(NamedTuple):
    """The cells of one batch that are not features."""

    turn: int
    counts: Counter[tuple[str, str]]
    notation: Notation
    ids: pa.Array | None
    labels: list[pa.Array]
    splits: dict[str, np.ndarray]

    @property
    def rows(self) -> int:
        return self.counts["rows", "used"]


def read_pieces(guard: Guard, columns: Columns) -> list[Piece]:
    """Return a table's pieces on rank 0, in order, and none on the other ranks. Collective."""

    def read(mine: Turns) -> Iterator[Piece | None]:
        for turn, batch in enumerate(columns.table.turns(mine)):
            yield None if batch is None else _piece_of(turn, batch, columns)

    pieces: list[Piece] = []
    if not _features_alone(columns):
        with guard.internals.busy(f"reading {columns.table.name}", BULK_SECONDS):
            for piece in in_rounds(guard, read):
                pieces += filter(None, guard.internals.gather(piece))
    return pieces


def _features_alone(columns: Columns) -> Array | None:
    """Return the table's array if it holds nothing but features."""
    table = columns.table
    is_alone = columns.role == "features" and not table.names
    return table.array if is_alone and isinstance(table, ArrayTable) else None


def _piece_of(turn: int, batch: Batch, columns: Columns) -> Piece:
    if not len(batch):
        return Piece(turn, batch.counts, batch.notation, None, [], {})
    ids = None if columns.id is None else _ids_of(batch, columns.id)
    # A slice would be pickled with all of its array's memory.
    cells = [pa.concat_arrays([batch.columns[column]]) for column in columns.labels]
    splits = dict(splits_of(batch, columns.split, columns.masks))
    return Piece(turn, batch.counts, batch.notation, ids, cells, splits)


def _ids_of(batch: Batch, column: int) -> pa.Array:
    ids = batch.verbatim(column).fill_null("").cast(pa.large_string())
    if (row := pc.index(ids, "").as_py()) >= 0:
        raise InputError(f"{batch.place(row)} has no id.\nGive it one, or remove the row.")
    return pa.concat_arrays([ids])


def contents_of(columns: Columns, pieces: list[Piece], task: str | None) -> Contents:
    """Join the result of `read_pieces`, and infer the labels."""
    table, found = columns.table, None
    if array := _features_alone(columns):
        return Contents(columns, NodeIds(table.name, array.shape[0]), None, {})
    table.counts = sum((piece.counts for piece in pieces), Counter())
    pieces = [piece for piece in pieces if piece.rows]
    if pieces and columns.labels:
        titles = [table.titles[column] for column in columns.labels]
        batches = [
            Batch(one.labels, titles, functools.partial(_place, table, one.turn), one.notation)
            for one in pieces
        ]
        names = [table.names[column] for column in columns.labels] if table.names else []
        found = labels.node_labels(table.name, batches, task, names)
    ids = NodeIds(table.name, sum(piece.rows for piece in pieces))
    if pieces and columns.id is not None:
        ids = NodeIds.of(table.name, pa.concat_arrays([piece.ids for piece in pieces]))
    splits = pieces[0].splits if pieces else ()
    masks = {split: np.concatenate([one.splits[split] for one in pieces]) for split in splits}
    return Contents(columns, ids, found, masks)


def _place(table: Table, turn: int, row: int) -> str:
    """Name a row's file and line for a message. Another rank may have read it, so read it again."""
    return next(filter(None, table.turns(lambda other: other == turn))).place(row)
