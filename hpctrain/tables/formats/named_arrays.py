"""The named arrays of an .npz, HDF5 or torch file, or of an object in memory."""

from __future__ import annotations

import contextlib
import functools
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from hpctrain.errors import InputError
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.arrays import Array, Npy, Sliced, Sparse
from hpctrain.tables.formats.zip_members import StoredMember

NamedArrays = dict[str, Array]

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
ZIP_MARK = b"PK"
_LIST_ENTRY = b"PK\x01\x02"


def open_arrays(path: streams.AnyPath) -> NamedArrays:
    if streams.first_bytes(path) == HDF5_MARK:
        return _open_hdf5(path)
    if streams.suffix_of(path) in (".pt", ".pth"):
        return _open_torch(path)
    return _open_npz(path)


def _open_npz(path: streams.AnyPath) -> NamedArrays:
    @contextlib.contextmanager
    def member(name: str, key: str) -> Iterator[IO[bytes]]:
        with (
            streams.explaining(name),
            path.open("rb") as file,
            zipfile.ZipFile(file) as archive,
            archive.open(key) as inner,
        ):
            yield inner

    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename[:8] != "__MACOSX"]
            # No checksum covers the list of members, and a split lost from it would go unnoticed.
            for entry in entries:
                archive.open(entry).close()  # This compares the two copies of the member's name.
                if _LIST_ENTRY in entry.comment + entry.extra:
                    raise zipfile.BadZipFile
    except streams.DAMAGE as error:
        raise InputError(
            f"{path} is not a whole .npz file.\nWrite it with numpy.savez, or copy it again."
        ) from error
    arrays: NamedArrays = {}
    for entry in entries:
        if (key := entry.filename.removesuffix(".npy")) != entry.filename:
            opener = functools.partial(member, name := f"{path}: {key}", entry.filename)
            arrays[key] = Npy(name, opener, entry.file_size, StoredMember.of(name, path, entry))
    return arrays


def _open_hdf5(path: streams.AnyPath) -> NamedArrays:
    arrays: NamedArrays = {}

    def note(key: str, node: Any) -> None:  # Links to other files are not followed.
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            if node.is_virtual or node.external:
                raise InputError(
                    f"{path}: {key} is stored in other files.\nCopy its data into this one."
                )
            arrays[key] = Sliced(f"{path}: {key}", node)

    with streams.explaining(path):
        source = path if isinstance(path, Path) else path.open("rb")
        h5py.File(source, "r", locking=False).visititems(note)
    return arrays


def _open_torch(path: streams.AnyPath) -> NamedArrays:
    import torch

    with streams.explaining(path):
        try:
            is_mapped = isinstance(path, Path) and zipfile.is_zipfile(path)
            source: Any = path if isinstance(path, Path) else path.open("rb")
            content = torch.load(source, "cpu", weights_only=True, mmap=is_mapped)
        except pickle.UnpicklingError:
            content = None
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds pickled objects, which are never loaded.\nSave a dict of tensors, "
            "such as data.to_dict(), or pass the object to hpctrain.graph.write_store."
        )
    return arrays_of(str(path), content)


def arrays_of(name: str, content: Any) -> NamedArrays:
    """Return the arrays of a mapping, or of an object such as PyG's `Data`."""
    if not isinstance(content, Mapping):
        content = content.to_dict() if hasattr(content, "to_dict") else vars(content)
    arrays: NamedArrays = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            arrays |= arrays_of(name, {f"{key}/{inner}": entry for inner, entry in value.items()})
        elif hasattr(value, "shape") or isinstance(value, list | tuple) or "/num_nodes" in str(key):
            arrays[str(key)] = _array_of(f"{name}: {key}", value)
    return arrays


def _array_of(name: str, value: Any) -> Array:
    if hasattr(value, "tocsr"):
        value = value.tocsr()
        parts = value.indptr, value.indices, value.data
    elif hasattr(value, "layout") and "sparse" in str(value.layout):
        value = value.detach().cpu().to_sparse_coo().coalesce()
        rows, columns = value.indices().numpy()
        parts = np.searchsorted(rows, np.arange(len(value) + 1)), columns, value.values()
    else:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        if np.ma.is_masked(value):  # A masked entry is a missing one.
            value = value.astype(float if value.dtype.kind in "biuf" else object).filled(np.nan)
        return Sliced(name, np.asarray(value))
    indptr, indices, values = (Sliced(name, np.asarray(part)) for part in parts)
    return Sparse(name, indptr, indices, values, value.shape[1])
