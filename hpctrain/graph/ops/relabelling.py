"""Turning node ids into the rows of a table. The work and the memory depend only on the batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from hpctrain.numerics.compiled import lean_kernel

Relabelled = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Resident(NamedTuple):
    """The nodes that already have a row in a table.

    Attributes:
        first: The first of a range of ids that have rows.
        stop: The end of that range.
        row_of: The row of each id in the range. If it is empty, they are the table's first rows.
        cached: Further ids, sorted. They have the table's last rows.
        rows: The length of the table.
    """

    first: int
    stop: int
    row_of: torch.Tensor
    cached: torch.Tensor
    rows: int

    @classmethod
    def nothing(cls, ids: torch.Tensor) -> Resident:
        return cls(0, 0, ids[:0], ids[:0], 0)


def stable_order(numbers: torch.Tensor) -> torch.Tensor:
    """Return the order that sorts numbers of up to 16 bits, and keeps that of equal ones."""
    if numbers.is_cpu:  # NumPy sorts short integers in linear time.
        return torch.from_numpy(np.argsort(numbers.numpy().astype(np.uint16), kind="stable"))
    return torch.argsort(numbers, stable=True)


def relabel_in_torch(ids: torch.Tensor, resident: Resident) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sorted unique ids that are not resident, and the row of each of `ids`."""
    first, stop, row_of, cached, table_rows = resident
    if first == stop and table_rows == 0:
        return torch.unique(ids, return_inverse=True)
    others = torch.nonzero((ids < first) | (ids >= stop))[:, 0]
    rows = row_of[(ids - first).clamp_(0, len(row_of) - 1)] if len(row_of) else ids - first
    missing, inverse = torch.unique(ids[others], return_inverse=True)
    if len(cached):
        places = torch.searchsorted(cached, missing).clamp_(max=len(cached) - 1)
        is_missing = cached[places] != missing
        inverse = torch.where(is_missing, is_missing.cumsum(0) - 1, places - len(cached))[inverse]
        missing = missing[is_missing]
    rows[others] = (inverse + table_rows).to(rows)
    return missing, rows


def relabel_compiled(ids: torch.Tensor, resident: Resident) -> tuple[torch.Tensor, torch.Tensor]:
    """Do the same as `relabel_in_torch`, on a CPU.

    Each id outside the range is packed into one word with its position, since NumPy sorts words
    with vector instructions. That is faster than a hash table, whose ids would still need sorting.
    """
    values, shift = ids.numpy(), len(ids).bit_length()
    if 8 * values.itemsize + shift > 64 and int(values.max(initial=0)).bit_length() + shift > 63:
        return relabel_in_torch(ids, resident)
    first, stop, row_of, cached, table_rows = resident
    rows, words = np.empty_like(values), np.empty(len(values), np.int64)
    words = words[: _pack(values, first, stop, row_of.numpy(), shift, rows, words)]
    words.sort()
    missing = np.empty(len(words), values.dtype)
    count = _unpack(words, shift, cached.numpy(), table_rows, rows, missing)
    return torch.from_numpy(missing[:count]), torch.from_numpy(rows)


@lean_kernel
def _pack(
    ids: np.ndarray,
    first: int,
    stop: int,
    row_of: np.ndarray,
    shift: int,
    rows: np.ndarray,
    words: np.ndarray,
) -> int:
    """Write the `rows` of the ids in the range, and a word for each other id. Count the words."""
    count = np.int64(0)
    for item in range(len(ids)):
        node = np.int64(ids[item])
        is_outside = (node < first) | (node >= stop)
        rows[item] = row_of[(node - first) * (not is_outside)] if len(row_of) else node - first
        words[np.uint64(count)] = node << shift | item
        count += is_outside
    return int(count)


@lean_kernel
def _unpack(
    words: np.ndarray,
    shift: int,
    cached: np.ndarray,
    table_rows: int,
    rows: np.ndarray,
    missing: np.ndarray,
) -> int:
    """Write the `rows` of the sorted words, and the ids that are not `cached`. Count those ids."""
    count, place, previous, last = 0, 0, -1, len(cached) - 1
    for word in words:
        node, is_cached = word >> shift, False
        if last >= 0:
            stride = 1  # Find the first cached id that is not lower, in growing strides.
            while place < last and cached[place] < node:
                is_far = cached[min(place + 2 * stride, last)] < node
                place = min(place + (2 * stride if is_far else 1), last)
                stride = 2 * stride if is_far else 1
            is_cached = cached[place] == node
        missing[np.uint64(count)] = node
        count += (node != previous) & (not is_cached)
        row = place - len(cached) if is_cached else count - 1
        rows[np.uint64(word & ((1 << shift) - 1))], previous = table_rows + row, node
    return count
