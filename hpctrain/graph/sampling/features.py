"""A host's feature rows, in memory or left in the store's files."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
import torch

from hpctrain.errors import InputError
from hpctrain.graph.store import Store, feature_dataset
from hpctrain.text import counted, say

_CHUNK_VALUES = 1 << 22
_SAMPLE_VALUES, _LEAST_SAMPLE = 1 << 18, 32


class DiskFeatures:
    """Feature rows that are read from the store's files through memory maps.

    It has the tensor methods that `NodeRows` uses. The rows of `tail`, which is in memory, come
    after the rows in the files.
    """

    device = torch.device("cpu")

    def __init__(self, store: Store, first: int, stop: int, tail: torch.Tensor) -> None:
        self._store, self.tail, self.dtype = store, tail, tail.dtype
        self._pieces, starts = [], []
        for file, rows, target in store.pieces(first, stop):
            dataset = file["features"]
            with open(file.filename, "rb") as raw:
                mapped = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.madvise(mmap.MADV_RANDOM)  # Read-ahead would load rows that are not needed.
            values = np.frombuffer(mapped, np.float32, dataset.size, dataset.id.get_offset())
            self._pieces.append(values.reshape(dataset.shape)[rows])
            starts.append(target.start)
        self._pieces.append(tail.numpy())
        self._starts = np.array([*starts, stop - first])
        self.shape = stop - first + len(tail), tail.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def index_select(self, _: int, rows: torch.Tensor) -> torch.Tensor:
        out, wanted = self.tail.new_empty(len(rows), self.shape[1]), rows.numpy()
        piece_ids = np.searchsorted(self._starts, wanted, "right") - 1
        for piece in np.unique(piece_ids):
            positions = np.flatnonzero(piece_ids == piece)
            values_read = self._pieces[piece][wanted[positions] - self._starts[piece]]
            out.numpy()[positions] = _cast(self._store, values_read, self.dtype)
        return out


def read_features(store: Store, first: int, stop: int, out: torch.Tensor) -> None:
    """Read the features of the nodes from `first` up to `stop` into `out`."""
    for file, rows, target in store.pieces(first, stop):
        _read_rows(store, file["features"], rows.start, out[target])


def read_typed_features(
    store: Store, node_type: int, first: int, stop: int, out: torch.Tensor
) -> None:
    """Read the features of those nodes from `first` up to `stop` that have one type into `out`."""
    name, done = feature_dataset(node_type, len(store.types.names)), 0
    for file, rows, _ in store.pieces(first, stop):
        is_own = store.types.of_keys(file["source_ids"][: rows.stop]) == node_type
        before, count = int(is_own[: rows.start].sum()), int(is_own[rows].sum())
        _read_rows(store, file[name], before, out[done : done + count])
        done += count


def warn_of_rounding(store: Store, dtype: torch.dtype, flag: str) -> None:
    """Warn if `dtype` would blur a feature, as it does tiny ones and those far from 0."""
    for number, entry in enumerate(store.types.node_types):
        name, rows = feature_dataset(number, len(store.types.names)), np.empty(0)
        for file, _, _ in store.pieces(0, 1) if entry.features else ():
            rows = file[name][: max(_LEAST_SAMPLE, _SAMPLE_VALUES // entry.features)]
        if len(rows) < _LEAST_SAMPLE:
            continue
        errors = np.abs(torch.from_numpy(rows).to(dtype).float().numpy() - rows).max(axis=0)
        spans = np.ptp(rows, axis=0)
        if len(lost := np.flatnonzero((errors > spans / 10) & (spans > 0) & (errors < np.inf))):
            column = rows[:, lost[0]]
            say(
                f"warning: {flag} rounds away much of {counted(len(lost), 'feature')}"
                f"{f' of {entry.name}' * bool(entry.name)}, such as feature {lost[0]}, whose first "
                f"values are from {column.min():g} to {column.max():g}.\n"
                f"Standardise the features, or train without {flag}."
            )


def _read_rows(store: Store, dataset: Any, first: int, out: torch.Tensor) -> None:
    step = max(1, _CHUNK_VALUES // out.shape[1])
    for start in range(0, len(out), step):
        target = out.numpy()[start : start + step]
        rows = slice(first + start, first + start + len(target))
        if out.dtype == torch.float16:
            target[:] = _cast(store, dataset[rows], out.dtype)
        else:
            dataset.read_direct(target, rows)


def _cast(store: Store, rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Convert `rows` to float16 if that is `dtype`. Refuse values that would overflow."""
    if dtype != torch.float16:
        return rows
    if (largest := np.abs(rows).max(initial=0)) > np.finfo(np.float16).max:
        raise InputError(
            f"{store.manifest['source']} has a feature of size {largest:g}, which float16 cannot "
            "hold.\nScale the features, or train and predict without --half-features."
        )
    return torch.from_numpy(rows).half().numpy()
