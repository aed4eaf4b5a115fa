"""Reading the weights, features and times of edges, from a table's columns or from arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources import split_columns
from hpctrain.tables import values
from hpctrain.tables.cells import Batch
from hpctrain.tables.table import Table, is_position, listed

FLAGS = {"weights": "--edge-weight", "features": "--edge-features", "times": "--edge-time"}
MARKED = ""  # Among the names of what edges have, this stands for marks of their splits.
_NOUNS = {"weights": "weight", "features": "feature", "times": "time"}
_LARGEST = float(np.finfo(np.float32).max)

Carried = dict[str, np.ndarray]  # Each of an edge's columns has a row for each edge.


def requested(settings: SourceSettings) -> dict[str, list[str]]:
    """Return the names that the flags give for each of "weights", "features" and "times"."""
    given = [settings.edge_weight], settings.edge_features, [settings.edge_time]
    names = {role: list(filter(None, names)) for role, names in zip(FLAGS, given, strict=True)}
    return {role: found for role, found in names.items() if found}


def requested_names(settings: SourceSettings) -> list[str]:
    return [name for names in requested(settings).values() for name in names]


def has_column(table: Table, name: str) -> bool:
    if is_position(name):
        return -table.width <= int(name) < table.width
    return table.guess([name]) is not None


def require_finite(role: str, rows: np.ndarray, describe: Callable[[int, int], str]) -> None:
    """`describe` gives a value's place and text, from its row and its position in the row."""
    if not (fits := np.abs(rows) <= _LARGEST).all():
        row, entry = np.argwhere(~fits)[0].tolist()
        raise InputError(
            f"{describe(row, entry)} is not a finite {_NOUNS[role]}.\n"
            f"Correct it or remove the edge, or leave out {FLAGS[role]}."
        )


class EdgeColumns:
    """The columns of a table that the flags name. Unless `is_required`, it may lack them.

    With `reads_splits`, its columns may also say which split each edge is in.
    """

    def __init__(
        self, table: Table, settings: SourceSettings, is_required: bool, reads_splits: bool = False
    ) -> None:
        self._table, self._columns = table, dict[str, list[int]]()
        for role, names in requested(settings).items():
            if found := [name for name in names if is_required or has_column(table, name)]:
                self._columns[role] = [table.column(name, FLAGS[role]) for name in found]
        self._split = table.guess(split_columns.SPLIT_NAMES[:1]) if reads_splits else None
        self._masks = split_columns.mask_columns(table) if reads_splits else {}
        if self._split is not None or set(self._masks) - {"train"}:
            self._columns["splits"] = (
                [*self._masks.values()] if self._split is None else [self._split]
            )
        self.taken = {column for columns in self._columns.values() for column in columns}
        self.names = {name for name in requested_names(settings) if has_column(table, name)}
        self.names |= {MARKED} if "splits" in self._columns else set()
        features = self._columns.get("features", [])
        self._widths = [values.vector_width(table.evidence[column]) for column in features]
        self.feature_width = sum(width or 1 for width in self._widths)

    def read(self, batch: Batch) -> Carried:
        return {role: self._read(batch, role, columns) for role, columns in self._columns.items()}

    def _read(self, batch: Batch, role: str, columns: list[int]) -> np.ndarray:
        if role == "splits":
            masks = dict(split_columns.splits_of(batch, self._split, self._masks))
            return split_columns.edge_splits(masks, len(batch))
        widths = self._widths if role == "features" else [0]
        if role == "times" and self._table.kind(columns[0]) != "number":
            order = batch.notation.date_order or values.date_order_of(
                self._table.evidence[columns[0]]
            )
            notation = batch.notation._replace(date_order=order)
            rows = dataclasses.replace(batch, notation=notation).seconds(columns[0])[:, None]
        else:
            rows = batch.matrix(columns, widths)

        def describe(row: int, entry: int) -> str:
            column = np.repeat(columns, np.maximum(widths, 1))[entry]
            cell = str(batch.columns[column][row].as_py())[:60]
            return f"{batch.place(row)}: {cell!r} in {batch.titles[column]}"

        require_finite(role, rows, describe)
        return rows

    def first_negative(self, batch: Batch, ends: Collection[int]) -> str | None:
        """Return the place of a row that a column of labels marks as not being an edge."""
        column = self._table.guess(("label", "y", "edge_label", "is_edge", "is_link", "exists"))
        if column is None or column in self.taken or column in ends:
            return None
        texts = batch.verbatim(column)
        is_negative = values.matches(texts, r"(0|-1)(\.0)?|false")
        if is_negative.any() and (is_negative | values.matches(texts, r"1(\.0)?|true")).all():
            return f"{batch.place(int(is_negative.argmax()))} is negative in {batch.titles[column]}"
        return None

    def uses(self) -> list[str]:
        return [
            f"{role}: {listed([self._table.titles[column] for column in columns], 8)}"
            for role, columns in self._columns.items()
        ]
