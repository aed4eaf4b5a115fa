"""Sending the ids or rows of several tables to the other ranks. The functions are collective."""

from __future__ import annotations

import numpy as np
import torch

from hpctrain.embeddings import kernels
from hpctrain.guard import Guard
from hpctrain.guard.protocol.values import bytes_of
from hpctrain.training.device_routes import send_rows

# This is a table's rows, and how many of them go to each rank or come from it.
RankedRows = tuple[np.ndarray, np.ndarray]
RankedTensor = tuple[torch.Tensor, np.ndarray]


def exchange_tensors(guard: Guard, tables: list[RankedTensor]) -> list[RankedTensor]:
    """Send rows and their counts. Rows on a GPU go by its route, one table after the other."""
    if all(rows.is_cpu for rows, _ in tables):
        arrived = exchange_arrays(guard, [(rows.numpy(), counts) for rows, counts in tables], None)
        return [(torch.from_numpy(rows), counts) for rows, counts in arrived]
    sent, ones = np.column_stack([counts for _, counts in tables]), np.ones(guard.size, int)
    expected = guard.internals.exchange_rows(sent, ones, ones)[0].T
    return [
        (send_rows(guard, rows, counts, received), received)
        for (rows, counts), received in zip(tables, expected, strict=True)
    ]


def exchange_arrays(
    guard: Guard, tables: list[RankedRows], expected: list[np.ndarray] | None
) -> list[RankedRows]:
    """Make one `alltoall` for all tables. If `expected` is None, the counts are sent too."""
    if guard.size == 1:
        return tables
    if len(tables) == 1:
        return [guard.internals.exchange_rows(*tables[0], expected[0] if expected else None)]
    # The message to a rank has its counts, unless they are expected, and then each table's rows.
    counts = np.stack([count for _, count in tables], axis=1).astype(np.int64)
    head = counts[:, : len(tables) * (expected is None)].copy()
    parts = [head, *(rows for rows, _ in tables)]
    row_bytes = np.array([part.itemsize * part.shape[1] for part in parts])

    def sizes_of(counts: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(guard.size, np.int64), counts]) * row_bytes

    sizes = sizes_of(counts)
    message, starts = np.empty(sizes.sum(), np.uint8), _starts(sizes)
    for column, part in enumerate(parts):
        flat = bytes_of(np.ascontiguousarray(part))
        kernels.copy_spans(flat, message, starts[:, column].copy(), sizes[:, column].copy(), True)
    totals = None if expected is None else sizes_of(np.stack(expected, axis=1)).sum(axis=1)
    message, totals = guard.internals.exchange_rows(message, sizes.sum(axis=1), totals)

    if expected is None:
        kernels.copy_spans(bytes_of(head), message, _starts(totals), sizes[:, 0].copy(), False)
        expected = list(head.T.copy())
    sizes, arrived = sizes_of(np.stack(expected, axis=1)), []
    starts = _starts(sizes)
    for column, ((rows, _), count) in enumerate(zip(tables, expected, strict=True), 1):
        out = np.empty((count.sum(), rows.shape[1]), rows.dtype)
        spans = starts[:, column].copy(), sizes[:, column].copy()
        kernels.copy_spans(bytes_of(out), message, *spans, False)
        arrived.append((out, count))
    return arrived


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Return where each span begins, if they follow each other in C order."""
    return sizes.cumsum().reshape(sizes.shape) - sizes
