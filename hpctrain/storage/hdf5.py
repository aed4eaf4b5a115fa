"""Writing an HDF5 file in one sequential pass, and opening one without file locks.

HDF5 only lays the file out, in memory. The bytes then go to disk by plain writes, so the checksum
costs no second pass, a full disk is an ordinary OSError, no lock is taken, and a background save
holds neither the GIL nor h5py's global lock.
"""

from __future__ import annotations

import ctypes
import io
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hpctrain.storage.files import Receipt, writing

_PAGE_BYTES = 4096
_WRITE_BYTES = 1 << 22
_SYNC_RANGE, _WITHOUT_WAITING = getattr(ctypes.CDLL(None), "sync_file_range", None), 2


@dataclass
class Dataset:
    """An array to be written. `chunks` yields its contents in C order when it is written."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, array: np.ndarray, **attributes: Any) -> Dataset:
        return cls(name, array.dtype, array.shape, lambda: [array], attributes)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


def open_file(path: Path) -> h5py.File:
    return h5py.File(path, "r", locking=False)


def write_file(path: Path, datasets: Sequence[Dataset], **attributes: Any) -> Receipt:
    """Write and sync a new file."""
    writer = FileWriter(path, datasets, **attributes)
    writer.write()
    return writer.sync()


class FileWriter:
    """Writes a new file in several steps, between which it is closed and the disk catches up."""

    def __init__(self, path: Path, datasets: Sequence[Dataset], **attributes: Any) -> None:
        self._path, self._skeleton = path, _SparseFile()
        self._waiting = deque(_lay_out(self._skeleton, datasets, attributes))
        self._digest, self._size, self._started = xxhash.xxh3_128(), 0, 0

    def write(self, unready: Collection[str] = ()) -> None:
        """Write the rest of the file, or stop before the first of the `unready` datasets."""
        with writing(self._path), self._path.open("ab" if self._size else "wb") as file:
            for data in self._contents(unready):
                for start in range(0, len(data), _WRITE_BYTES):
                    block = data[start : start + _WRITE_BYTES]
                    self._digest.update(block)
                    self._size += file.write(block)
                    if self._size - self._started >= _WRITE_BYTES:
                        _start_writing_back(file.fileno(), self._started, _WRITE_BYTES)
                        self._started += _WRITE_BYTES

    def sync(self) -> Receipt:
        """Wait until the file is on the disk. Call it once all has been written."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())
        return Receipt(bytes=self._size, xxh3_128=self._digest.hexdigest())

    def _contents(self, unready: Collection[str]) -> Iterator[memoryview]:
        while self._waiting:
            offset, dataset = self._waiting[0]
            yield self._layout_up_to(offset)
            if dataset.name in unready:
                return
            for chunk in dataset.chunks():
                yield np.asarray(chunk, dataset.dtype, order="C").reshape(-1).view(np.uint8).data
            if self._size != offset + dataset.nbytes:
                raise RuntimeError(f"{dataset.name} changed size while it was being written.")
            self._waiting.popleft()
        yield self._layout_up_to(self._skeleton.size)

    def _layout_up_to(self, offset: int) -> memoryview:
        self._skeleton.seek(self._size)
        return memoryview(self._skeleton.read(max(0, offset - self._size)))


def _start_writing_back(descriptor: int, start: int, length: int) -> None:
    """Have Linux put a block on the disk while the next is written, so fsync has less to do."""
    if _SYNC_RANGE:
        _SYNC_RANGE(descriptor, ctypes.c_int64(start), ctypes.c_int64(length), _WITHOUT_WAITING)


def _lay_out(
    skeleton: _SparseFile, datasets: Sequence[Dataset], attributes: Mapping[str, Any]
) -> list[tuple[int, Dataset]]:
    reserve = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    reserve.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    reserve.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    reserve.set_obj_track_times(False)  # Equal contents must give equal files.
    offsets = []
    with h5py.File(skeleton, "w") as file:
        file.attrs.update(attributes)
        for dataset in datasets:
            parent, _, name = dataset.name.rpartition("/")
            made = h5py.h5d.create(
                (file.require_group(parent) if parent else file).id,
                name.encode(),
                h5py.h5t.py_create(dataset.dtype, logical=True),
                h5py.h5s.create_simple(dataset.shape),
                dcpl=reserve,
            )
            if dataset.attributes:
                h5py.Dataset(made).attrs.update(dataset.attributes)
            if dataset.nbytes:
                offsets.append((made.get_offset(), dataset))
    return sorted(offsets, key=lambda pair: pair[0])


class _SparseFile(io.RawIOBase):
    """A file in memory. The parts that were never written take no space."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for page, inside, outside in self._spans(len(view)):
            self._pages.setdefault(page, bytearray(_PAGE_BYTES))[inside] = view[outside]
        self.size = max(self.size, self._position)
        return len(view)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        for page, inside, outside in self._spans(len(view)):
            view[outside] = self._pages.get(page, bytes(_PAGE_BYTES))[inside]
        return len(view)

    def _spans(self, length: int) -> Iterator[tuple[int, slice, slice]]:
        done = 0
        while done < length:
            page, start = divmod(self._position, _PAGE_BYTES)
            count = min(length - done, _PAGE_BYTES - start)
            yield page, slice(start, start + count), slice(done, done + count)
            done += count
            self._position += count
