"""Arrays as tables, and tables of numbers as arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats.arrays import Array
from hpctrain.tables.table import Table, Turns, chained, listed
from hpctrain.tables.values import vector_width

BATCH_CELLS = 1 << 20


def to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 2:
        flat, width = to_arrow(values.reshape(-1)), values.shape[1]
        return flat if width == 1 else pa.FixedSizeListArray.from_arrays(flat, width)
    if values.dtype.kind in "SO":
        cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in values]
        try:
            return pa.array(cells, from_pandas=True)  # pandas has NaN for missing text.
        except (pa.ArrowException, OverflowError):  # It mixes numbers and text.
            return pa.array([None if cell is None or cell != cell else str(cell) for cell in cells])
    dtype = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return pa.array(np.ascontiguousarray(values, dtype))


class ArrayTable(Table):
    form = "an array"

    def __init__(self, array: Array, first_row: int = 0) -> None:
        if len(array.shape) > 2 or (array.dtype.kind not in "biufUSO" and not array.dtype.names):
            raise InputError(
                f"{array.name} is {array.dtype} of shape {array.shape}.\n"
                "Give one or two dimensions of numbers or text."
            )
        self.name, self.array, self._first_row = array.name, array, first_row
        self.names = list(array.dtype.names or ()) or None
        self.width = len(self.names) if self.names else (*array.shape, 1)[1]

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        first, fields = self._first_row, self.array.dtype.names or ()
        for turn, rows in enumerate(self.array.rows()):
            columns = [rows[name] for name in fields] or rows.reshape(len(rows), -1).T
            yield self._numbered(list(map(to_arrow, columns)), first) if mine(turn) else None
            first += len(rows)


class NamedArrayTable(Table):
    """The longest arrays of an HDF5 or .npz file, as columns. A 2-D array holds vectors."""

    def __init__(self, name: str, arrays: Mapping[str, Array]) -> None:
        lengths = {
            key: array.shape[0]
            for key, array in arrays.items()
            if len(array.shape) <= 2 and array.dtype.kind in "biufUSO" and all(array.shape[1:])
        }
        if not lengths:
            raise InputError(f"{name} holds no plain arrays.\nSave an array for each column.")
        self.name, self._count = name, max(lengths.values())
        self.names = [key for key, length in lengths.items() if length == self._count]
        self._arrays, self.width = [arrays[key] for key in self.names], len(self.names)
        unused = [key for key in arrays if key not in self.names]
        self.form = "named arrays" + f" (unused: {listed(unused)})" * bool(unused)

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        step = max(1, BATCH_CELLS // sum((*array.shape, 1)[1] for array in self._arrays))
        with contextlib.ExitStack() as stack:
            readers = [stack.enter_context(array.reading()) for array in self._arrays]
            for turn, first in enumerate(range(0, self._count, step)):
                chunks = (read(first, min(first + step, self._count)) for read in readers)
                yield self._numbered(list(map(to_arrow, chunks)), first) if mine(turn) else None


class Matrix(Array):
    """The rows of several tables of numbers, as an array. Giving their `count` saves a pass."""

    def __init__(self, tables: list[Table], count: int | None = None) -> None:
        self._tables, self._count = tables, count
        self.name, self.dtype = tables[0].name, np.dtype(np.float64)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        count = sum(map(len, self.rows())) if self._count is None else self._count
        return count, next((rows.shape[1] for rows in self.rows() if len(rows)), 1)

    def turns(self, mine: Turns) -> Iterator[np.ndarray | None]:
        return chained((functools.partial(self._rows, table) for table in self._tables), mine)

    @staticmethod
    def _rows(table: Table, mine: Turns) -> Iterator[np.ndarray | None]:
        columns = [column for column in range(table.width) if column not in table.index]
        widths = [vector_width(table.evidence[column]) for column in columns]
        return (
            None if rows is None else rows.matrix(columns, widths) for rows in table.turns(mine)
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        chunks, held, end = filter(len, self.rows()), np.empty((0, self.shape[1])), 0

        def read(start: int, stop: int) -> np.ndarray:
            nonlocal held, end  # The rows that are held are those up to `end`.
            pieces = [held]
            while end < stop or stop == self.shape[0]:
                if (rows := next(chunks, None)) is None:
                    require_rows(self, end)
                    break
                end += len(rows)
                pieces = [*pieces, rows] if end > start else [held[:0]]
            held = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            return (held := held[len(held) - (end - start) :])[: stop - start]

        yield read


def require_rows(array: Array, found: int) -> None:
    if found != array.shape[0]:
        raise InputError(
            f"{array.name} has {found:,} rows, where {array.shape[0]:,} are declared.\n"
            "Copy it again."
        )
