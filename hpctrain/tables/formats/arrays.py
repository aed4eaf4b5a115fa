"""Arrays read a chunk at a time, from memory or from a file. Nothing is unpickled."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.zip_members import StoredMember

CHUNK_BYTES = 1 << 24
_COLUMN_COPIES = 4  # Chunks of columns are smaller, because they are copied several times.
_MOST_SEEKS = 1 << 14  # With more columns, reading a piece of each for every chunk is too slow.
NPY_MARK = b"\x93NUMPY"

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class Array(abc.ABC):
    """An array that may be larger than memory. `name` says where it is, for messages."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[Callable[[int, int], np.ndarray]]:
        """Yield a function `read(start, stop)` that returns rows. Call it in rising order."""

    def allow_seeking(self, guard: Guard) -> None:  # noqa: B027
        """Verify the array's checksum now, so that a rank need only read its turns. Collective."""

    def columns(self) -> Iterator[np.ndarray]:
        """Yield consecutive chunks of the columns of a 2-D array that has few rows."""
        return (chunk for _, chunk in self.column_turns(lambda _: True) if chunk is not None)

    def column_turns(self, mine: Callable[[int], bool]) -> Iterator[tuple[int, np.ndarray | None]]:
        """Yield each chunk of `columns` after its first column, or None if it is not `mine`."""
        yield 0, self.read() if mine(0) else None

    def turns(self, mine: Callable[[int], bool]) -> Iterator[np.ndarray | None]:
        """Yield consecutive chunks of rows, with None for those that are not `mine`."""
        step = self.chunk_length(math.prod(self.shape[1:]))
        with self.reading() as read:
            for turn, start in enumerate(range(0, self.shape[0], step)):
                yield read(start, min(start + step, self.shape[0])) if mine(turn) else None

    def rows(self) -> Iterator[np.ndarray]:
        return (rows for rows in self.turns(lambda _: True) if rows is not None)

    def read(self) -> np.ndarray:
        with self.reading() as read:
            return read(0, self.shape[0])

    def chunk_length(self, width: int) -> int:
        return max(1, CHUNK_BYTES // max(1, width * max(4, self.dtype.itemsize)))


class Sliced(Array):
    """An array in memory, or an object such as an HDF5 dataset that can be sliced like one."""

    def __init__(self, name: str, array: Any) -> None:
        self._array = array if array.shape else np.atleast_1d(array[()])
        self.name, self.shape, self.dtype = name, self._array.shape, array.dtype

    def _slice(self, *index: slice) -> np.ndarray:
        with streams.explaining(self.name):
            return self._array[index]

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        yield lambda start, stop: self._slice(slice(start, stop))

    def column_turns(self, mine: Callable[[int], bool]) -> Iterator[tuple[int, np.ndarray | None]]:
        step = self.chunk_length(_COLUMN_COPIES * self.shape[0])
        for turn, first in enumerate(range(0, self.shape[1], step)):
            columns = slice(first, first + step)
            yield first, self._slice(slice(None), columns) if mine(turn) else None


class Npy(Array):
    """A .npy file. `size` is its length in bytes, if that is known without decompressing it."""

    def __init__(
        self, name: str, opener: Opener, size: int | None, member: StoredMember | None = None
    ) -> None:
        self.name, self._open, self._member = name, opener, member
        self.is_seekable = False  # If it is true, a seek neither decompresses nor skips a checksum.
        with opener() as file:
            try:
                version = np.lib.format.read_magic(file)
                read = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
                shape, self._by_column, self.dtype = read(file)
            except (ValueError, AttributeError, SyntaxError, TokenError, TypeError) as error:
                raise InputError(f"{name} is not a NumPy array.\nWrite it again.") from error
            self.shape, self._start = shape or (1,), file.tell()
            needed = self._start + math.prod(shape) * self.dtype.itemsize
            if size not in (None, needed) and not self.dtype.hasobject:
                raise EOFError(f"its shape needs {needed:,} bytes, and it has {size:,}")

    def allow_seeking(self, guard: Guard) -> None:
        if self._member:
            self._member.verify(guard)
            with self._member.open() as file:
                self._start += file.tell()
            self._open, self._member, self.is_seekable = self._member.open, None, True

    def _values(self, file: Any, start: int, count: int, out: Any = None) -> np.ndarray:
        if self.dtype.hasobject:
            raise InputError(
                f"{self.name} holds pickled objects, which are never loaded.\n"
                "Save it as a plain array of numbers or text."
            )
        file.seek(self._start + start * self.dtype.itemsize)
        out = np.empty(count, self.dtype) if out is None else out
        if file.readinto(out.view(np.uint8)) < out.nbytes:
            raise EOFError("it ends early")
        if start + count == math.prod(self.shape):
            file.read(1)  # Reading to the end verifies a compressed file's checksum.
        return out

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        (height, *shape), width = self.shape, math.prod(self.shape[1:])

        def by_row(start: int, stop: int) -> np.ndarray:
            values = self._values(file, start * width, (stop - start) * width)
            return values.reshape(stop - start, *shape)

        def by_column(start: int, stop: int) -> np.ndarray:
            columns = np.empty((width, stop - start), self.dtype)
            for column, values in enumerate(columns):
                self._values(file, column * height + start, len(values), values)
            return columns.T.reshape((stop - start, *shape), order="F")

        with self._open() as file:
            if not self._by_column or width <= 1:
                yield by_row
            elif self.is_seekable and width <= _MOST_SEEKS:
                yield by_column
            else:  # No row is complete before the last column.
                whole = by_column(0, height)
                yield lambda start, stop: whole[start:stop]

    def column_turns(self, mine: Callable[[int], bool]) -> Iterator[tuple[int, np.ndarray | None]]:
        height, count = self.shape
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(self._open()) for _ in range(height)]
            for first in range(0, count, step := self.chunk_length(_COLUMN_COPIES * height)):
                length = min(step, count - first)
                if not mine(first // step):
                    yield first, None
                elif self._by_column:
                    values = self._values(files[0], first * height, length * height)
                    yield first, values.reshape(-1, height).T
                else:
                    chunk = np.empty((height, length), self.dtype)
                    for row, file in enumerate(files):
                        self._values(file, row * count + first, length, chunk[row])
                    yield first, chunk


def open_npy(path: streams.AnyPath) -> Array:
    with streams.explaining(path), path.open("rb") as file:
        size = file.seek(0, 2) if file.read(len(NPY_MARK)) == NPY_MARK else None
    array = Npy(str(path), lambda: streams.opened(path), size)
    array.is_seekable = size is not None and isinstance(path, Path)
    return array


class Sparse(Array):
    """A CSR matrix, read as dense rows. Without `values` its entries are 1."""

    def __init__(
        self, name: str, indptr: Array, indices: Array, values: Array | None, width: int | None
    ) -> None:
        self.name, self.dtype = name, np.dtype(np.float32)
        self._indptr, self._indices, self._values = indptr, indices, values
        parts, count, last = (indptr, indices), indices.shape[0], None
        fits = all(part.dtype.kind in "iu" and len(part.shape) == 1 for part in parts)
        for ends in indptr.rows() if fits else ():
            fits &= ends[0] == 0 if last is None else ends[0] >= last
            fits &= (ends[1:] >= ends[:-1]).all()
            last = ends[-1]
        if not fits or last != count or (values and values.shape != (count,)):
            raise InputError(f"{name} is not a CSR matrix: its parts do not fit.\nWrite it again.")
        if width is None:
            width = 1 + max((int(chunk.max()) for chunk in indices.rows()), default=0)
        self.shape = indptr.shape[0] - 1, width

    def entries(self) -> Iterator[np.ndarray]:
        """Yield the entries' row and column indices, as arrays of shape (2, n)."""
        done, row, step = 0, -1, self._indices.chunk_length(1)
        with self._indices.reading() as indices:
            for ends in self._indptr.rows():
                while done < (last := int(ends[-1])):
                    start, done = done, min(done + step, last)
                    rows = row + ends.searchsorted(np.arange(start, done), "right")
                    yield np.stack([rows, indices(start, done)])
                row += len(ends)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        def read(start: int, stop: int) -> np.ndarray:
            # A compressed file would start again if it had to go back for the first offset.
            first = [known.pop(start)] if start in known else []
            ends = np.append(first, offsets(start + len(first), stop + 1)).astype(np.int64)
            known[stop] = ends[-1]
            columns, dense = indices(ends[0], ends[-1]), np.zeros((stop - start, width), np.float32)
            if len(columns) and not 0 <= columns.min() <= columns.max() < width:
                raise InputError(f"{self.name} has a column out of range.\nWrite it again.")
            places = np.repeat(np.arange(stop - start), np.diff(ends)), columns
            np.add.at(dense, places, values(ends[0], ends[-1]) if self._values else 1)
            return dense

        width, known = self.shape[1], dict[int, int]()
        with (
            self._indptr.reading() as offsets,
            self._indices.reading() as indices,
            (self._values or self._indices).reading() as values,
        ):
            yield read


def saved_by_scipy(name: str, parts: dict[str, Array]) -> Array | None:
    """Return the matrix in a file that `scipy.sparse.save_npz` wrote, or None for another file."""
    if not {"format", "shape", "data"} <= set(parts):
        return None
    if parts["format"].read()[0] not in ("csr", b"csr"):
        raise InputError(f"{name} is a sparse matrix that is not CSR.\nSave matrix.tocsr().")
    width = int(parts["shape"].read()[-1])
    return Sparse(name, parts["indptr"], parts["indices"], parts["data"], width)


class Joined(Array):
    """Several arrays, read as their concatenation."""

    def __init__(self, parts: list[Array]) -> None:
        self._parts, first = parts, parts[0]
        if odd := next((part for part in parts if part.shape[1:] != first.shape[1:]), None):
            raise InputError(
                f"{odd.name} has the shape {odd.shape}, and {first.name} {first.shape}.\n"
                "Give their rows the same shape."
            )
        self._ends = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))
        self.name, self.shape = first.name, (self._ends[-1], *first.shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in parts))

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        def read(start: int, stop: int) -> np.ndarray:
            pieces = [np.empty((0, *self.shape[1:]), self.dtype)]
            for part, (first, end) in zip(self._parts, itertools.pairwise(self._ends), strict=True):
                if max(start, first) < min(stop, end):
                    with part.reading() as rows:
                        pieces.append(rows(max(start, first) - first, min(stop, end) - first))
            return np.concatenate(pieces)

        yield read
