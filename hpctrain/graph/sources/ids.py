"""The user's own node ids, and the row of each."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.numerics import keyed
from hpctrain.numerics.hashing import hash_texts
from hpctrain.tables.values import as_numpy, as_text, canonical, is_text, matches

ID_NAMES = ("id", "node_id", "node", "nid", "_id", "paper_id", "node_idx", "name", "index")
LABEL_NAMES = ("label", "labels", "y", "class", "target", "category", "class_label", "node_label")
_WHOLE = r"0|-?[1-9]\d{0,17}"  # An id such as "007" stays text.


class IdIndex:
    """Finds ids among `values`, which are int64 or text.

    `repeated` has the two positions of the first id that occurs again, if one does.
    """

    def __init__(self, values: pa.Array) -> None:
        self.values = values
        for self._salt in itertools.count():  # Try salts until no two texts have the same hash.
            keys = self._keys(values)
            self._rows = np.argsort(keys, kind="stable")
            self._sorted = keys[self._rows]
            same = np.flatnonzero(self._sorted[1:] == self._sorted[:-1])
            earlier, later = self._rows[same], self._rows[same + 1]
            if not len(same) or values.take(earlier).equals(values.take(later)):
                break
        self.repeated = (int(earlier[later.argmin()]), int(later.min())) if len(same) else None

    def find(self, cells: pa.Array | np.ndarray) -> np.ndarray:
        """Return the position of each id, or -1."""
        if not len(self.values) or not len(cells):
            return np.full(len(cells), -1)
        if is_text(self.values):
            rows = self._search(self._keys(texts := as_text_ids(cells)))
            fits = as_numpy(pc.equal(self.values.take(rows), texts).fill_null(False))
            return np.where(fits, rows, -1)
        numbers, is_whole = whole_numbers(cells)
        rows = self._search(numbers)
        return np.where(is_whole & (as_numpy(self.values)[rows] == numbers), rows, -1)

    def _keys(self, values: pa.Array) -> np.ndarray:
        return hash_texts(values, self._salt) if is_text(values) else as_numpy(values)

    def _search(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)  # A search in sorted order makes better use of the cache.
        places = np.empty(len(keys), np.int64)
        places[order] = np.searchsorted(self._sorted, keys[order])
        return self._rows[np.minimum(places, len(self._rows) - 1)]


def rows_among(count: int, cells: pa.Array | np.ndarray) -> np.ndarray:
    """Return the numbers from 0 to `count - 1` that the cells hold, and -1 for any other cell."""
    is_plain = isinstance(cells, np.ndarray) and cells.dtype.kind == "i"
    if is_plain and cells.min(initial=0) >= 0 and cells.max(initial=0) < count:
        return cells
    numbers, is_whole = whole_numbers(cells)
    return np.where(is_whole & (numbers >= 0) & (numbers < count), numbers, -1)


def as_text_ids(cells: pa.Array | np.ndarray) -> pa.Array:
    return as_text(pa.array(cells)).cast(pa.large_string())


def by_owner(ids: pa.Array, ranks: int) -> list[np.ndarray]:
    """Return for each rank the positions of the text or integer ids whose hash it owns."""
    keys = hash_texts(ids) if is_text(ids) else as_numpy(ids)
    owners = keyed.mix(keys.astype(np.uint64)) % np.uint64(ranks)
    owners = owners.astype(np.min_scalar_type(ranks))  # NumPy sorts short integers in linear time.
    ends = np.bincount(owners, minlength=ranks).cumsum()
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def show_id(value: object) -> str:
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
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
