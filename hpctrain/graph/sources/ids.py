"""The user's own node ids, and the row of each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.numerics import keyed
from hpctrain.numerics.hashing import hash_texts
from hpctrain.tables.values import as_numpy, as_text, canonical, is_text, matches

ID_NAMES = ("id", "node_id", "node", "nid", "_id", "paper_id", "node_idx", "name", "index")
LABEL_NAMES = ("label", "labels", "y", "class", "target", "category", "class_label", "node_label")
_WHOLE = r"0|-?[1-9]\d{0,17}"  # An id such as "007" stays text.


class NodeIds:
    """`values` is int64 or text, or None if a node's id is its row. `origin` names their file."""

    def __init__(self, origin: str, count: int, values: pa.Array | None = None) -> None:
        self.origin, self.count, self.values = origin, count, values
        if values is None:
            return
        for self._salt in itertools.count():  # Try salts until no two texts have the same hash.
            keys = self._keys(values)
            self._rows = np.argsort(keys, kind="stable")
            self._sorted = keys[self._rows]
            same = np.flatnonzero(self._sorted[1:] == self._sorted[:-1])
            if len(same) == 0:
                return
            first, second = self._rows[same[0] : same[0] + 2].tolist()
            if values[first] == values[second]:
                raise InputError(
                    f"{origin} has node {self.show(first)} twice (rows {first} and {second}).\n"
                    "Give each node one row, or name the column of ids with --id."
                )

    @classmethod
    def of(cls, origin: str, values: pa.Array) -> NodeIds:
        numbers, is_whole = whole_numbers(values)
        if not is_whole.all():
            return cls(origin, len(values), as_text(values).cast(pa.large_string()))
        in_order = np.array_equal(numbers, np.arange(len(numbers)))
        return cls(origin, len(values), None if in_order else pa.array(numbers))

    @classmethod
    def joined(cls, origin: str, types: Sequence[NodeIds]) -> NodeIds:
        """Return the ids of several node types, end to end. They may repeat, so `find` fails."""
        if len(types) == 1:
            return types[0]
        own = [
            pa.array(np.arange(ids.count)) if ids.values is None else ids.values for ids in types
        ]
        kind = pa.large_string() if any(map(is_text, own)) else pa.int64()
        every = cls(origin, sum(ids.count for ids in types))
        every.values = pa.concat_arrays([values.cast(kind) for values in own])
        return every

    @property
    def are_shuffled_rows(self) -> bool:
        """Whether the ids are 0, 1, 2, ... in another order."""
        if self.values is None or is_text(self.values):
            return False
        return bool(self._sorted[0] == 0 and self._sorted[-1] == self.count - 1)

    def find(self, cells: pa.Array | np.ndarray) -> np.ndarray:
        """Return the row of each id, or -1."""
        if self.values is not None and is_text(self.values):
            texts = as_text(pa.array(cells)).cast(pa.large_string())
            rows = self._search(self._keys(texts))
            fits = as_numpy(pc.equal(self.values.take(rows), texts).fill_null(False))
            return np.where(fits, rows, -1)
        numbers, is_whole = whole_numbers(cells)
        if self.values is None:
            return np.where(is_whole & (numbers >= 0) & (numbers < self.count), numbers, -1)
        rows = self._search(numbers)
        return np.where(is_whole & (as_numpy(self.values)[rows] == numbers), rows, -1)

    def show(self, row: int) -> str:
        return str(row) if self.values is None else show_id(self.values[int(row)].as_py())

    def _keys(self, values: pa.Array) -> np.ndarray:
        return hash_texts(values, self._salt) if is_text(values) else as_numpy(values)

    def _search(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)  # A search in sorted order makes better use of the cache.
        places = np.empty(len(keys), np.int64)
        places[order] = np.searchsorted(self._sorted, keys[order])
        return self._rows[np.minimum(places, self.count - 1)]


def owners_of(ids: pa.Array, ranks: int) -> np.ndarray:
    """Return a rank for each text or integer id, by its hash."""
    keys = hash_texts(ids) if is_text(ids) else as_numpy(ids)
    return (keyed.mix(keys.astype(np.uint64)) % np.uint64(ranks)).astype(np.int64)


def show_id(value: object) -> str:
    text = "" if value is None else str(value)[:100]
    return text if text.lstrip("-").replace(".", "", 1).isdigit() else f'"{text}"'


def whole_numbers(cells: pa.Array | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int64 values, and which cells hold one."""
    if isinstance(cells, np.ndarray):
        if cells.dtype.kind in "biu":
            return cells.astype(np.int64, copy=False), cells < 2**63
        if cells.dtype.kind == "f":
            is_whole = (cells == np.floor(cells)) & (np.abs(cells) <= 2.0**53)
            return np.where(is_whole, cells, 0).astype(np.int64), is_whole
        cells = pa.array(cells)
    if pa.types.is_integer(cells.type) and not cells.null_count:
        return whole_numbers(as_numpy(cells))
    cells = cells if is_text(cells) else as_text(cells)
    try:
        numbers = cells.cast(pa.int64())
        if not cells.null_count and numbers.cast(cells.type).equals(cells):
            return as_numpy(numbers), np.ones(len(cells), bool)
    except pa.ArrowInvalid:
        pass
    fits = matches(cells := canonical(cells), _WHOLE)
    return as_numpy(pc.if_else(fits, cells, "0").cast(pa.int64())), fits
