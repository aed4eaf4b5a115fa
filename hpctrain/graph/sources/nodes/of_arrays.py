"""The nodes' ids, labels and splits in arrays, whose chunks the ranks read in turns. Collective."""

from __future__ import annotations

import math

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.sources.ids import rows_among
from hpctrain.graph.sources.nodes.labels import Labels, node_labels, number_labels
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.turns import Chunks, convert_chunks, read_chunks
from hpctrain.guard import Guard
from hpctrain.tables.formats.array_tables import ArrayTable, require_rows, to_arrow
from hpctrain.tables.formats.arrays import Array


def wrong_shape(array: Array, wanted: str) -> InputError:
    return InputError(f"{array.name} has the shape {array.shape}.\nIt must be {wanted}.")


def _read(guard: Guard, array: Array) -> Chunks[np.ndarray]:
    array.allow_seeking(guard)
    chunks, count = read_chunks(guard, array.turns)
    require_rows(array, count)
    return [(first, rows) for first, rows in chunks if len(rows)]


def read_ids(array: Array, shares: Shares) -> NodeIds:
    if array.shape not in ((shares.count,), (shares.count, 1)):
        raise wrong_shape(array, f"({shares.count},), one id a node")
    chunks = [(first, to_arrow(rows.reshape(-1))) for first, rows in _read(shares.guard, array)]
    return NodeIds.of(array.name, shares, chunks)


def read_labels(array: Array, shares: Shares, task: str | None) -> Labels:
    shape, is_text = array.shape, array.dtype.kind not in "biuf"
    width = math.prod(shape[1:])
    if shape[0] != shares.count or len(shape) > 2 or width == 0 or (is_text and width > 1):
        raise wrong_shape(array, f"({shares.count},), or a row for each node")
    if array.dtype.kind in "iuf":  # Arrow would import pandas, which delays the start.
        chunks = [(first, rows.reshape(-1, width)) for first, rows in _read(shares.guard, array)]
        return number_labels(array.name, shares, chunks, width, task)
    batches, _ = read_chunks(shares.guard, ArrayTable(array).turns)
    return node_labels(array.name, shares, batches, task)


def count_splits(array: Array, nodes: int) -> int | None:
    """Return how many splits an array holds in its rows or columns, or None for a single one."""
    if sum(size > 1 for size in array.shape) <= 1:
        return None
    return array.shape[-1 if array.shape[0] == nodes else 0]


def read_members(array: Array, shares: Shares, chosen: int | None) -> np.ndarray:
    """Return which own nodes a mask or a list of rows names. `chosen` is one of `count_splits`."""
    guard, count, shape = shares.guard, shares.count, array.shape
    chunks = _read(guard, array)
    if chosen is not None and shape[0] == count:
        chunks, shape = [(first, rows[..., chosen]) for first, rows in chunks], shape[:-1]
    elif chosen is not None:
        own = [(first, rows) for first, rows in chunks if 0 <= chosen - first < len(rows)]
        chunks, shape = [(0, rows[chosen - first]) for first, rows in own], shape[1:]
    chunks = [(first * math.prod(shape[1:]), rows.reshape(-1)) for first, rows in chunks]
    has_all = math.prod(shape) == count
    is_binary = has_all and all(((rows == 0) | (rows == 1)).all() for _, rows in chunks)
    is_binary = guard.allreduce(is_binary, "min")
    is_named = array.dtype == bool or "mask" in array.name.rpartition(":")[2].lower()
    if is_named and not is_binary:
        raise InputError(f"{array.name} is not a mask.\nGive True or False for each node.")
    if is_named or (is_binary and count > 2):
        return shares.collect([(first, rows != 0) for first, rows in chunks], np.empty(0, bool))

    def checked(values: np.ndarray) -> np.ndarray:
        if ((rows := rows_among(count, values)) < 0).any():
            raise InputError(
                f"{array.name}: node {values[rows.argmin()]:g} is out of range.\n"
                f"The graph has {count} nodes, so give numbers from 0 to {count - 1}."
            )
        return rows

    listed = (rows for _, rows in convert_chunks(guard, chunks, checked))
    return shares.mask(np.concatenate([np.empty(0, np.int64), *listed]))
