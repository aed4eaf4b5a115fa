"""Sums and dot products over segments of edges, which the relational layers are made of.

Segment i has the edges from `indptr[i]` up to `indptr[i + 1]`, and edge e reads the table's row
`indices[e]`. The gradients of each operation are the other operation and a scatter.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from hpctrain.graph.ops import sums
from hpctrain.graph.ops.activation import activate
from hpctrain.graph.ops.aggregators import as_array
from hpctrain.graph.ops.interface import Dropout
from hpctrain.graph.ops.threads import map_ranges
from hpctrain.numerics.compiled import kernel, lean_kernel
from hpctrain.numerics.gathering import prefetch_row

_EDGES_AHEAD = 8


def _sum(table: np.ndarray, indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> Any:
    out, none = torch.from_numpy(table).new_empty(len(indptr) - 1, table.shape[1]), weights[:0]

    def work(low: int, high: int) -> None:
        edges, rows = (indices[:0], indptr[low : high + 1], indices), out.numpy()[low:high]
        sums.sum_rows(table, 0, table.shape[1], *edges, none, none, weights, rows)

    map_ranges(work, len(out))
    return out


def _dots(table: np.ndarray, indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> Any:
    out = np.empty(len(indices), table.dtype)
    map_ranges(functools.partial(_dot_products, table, indptr, indices, rows, out), len(rows))
    return torch.from_numpy(out)


def _scatter(
    count: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
) -> Any:
    out = torch.from_numpy(rows).new_zeros(count, rows.shape[1])
    # Each thread adds to its own range of the table's rows.
    map_ranges(
        functools.partial(_add_to_rows, rows, indptr, indices, weights, out.numpy()), len(out)
    )
    return out


class SegmentSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: torch.Tensor) -> torch.Tensor:
        table, *edges = arguments
        # Only the weights' gradient needs the table's values.
        kept = table if context.needs_input_grad[3] else table.new_empty(()).expand_as(table)
        context.save_for_backward(kept, *edges)
        return _sum(*map(as_array, arguments))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (table, *edges), needs = context.saved_tensors, context.needs_input_grad
        indptr, indices, weights, rows = map(as_array, (*edges, gradients[0]))
        return (
            _scatter(len(table), indptr, indices, weights, rows) if needs[0] else None,
            None,
            None,
            _dots(as_array(table), indptr, indices, rows) if needs[3] else None,
        )


class SegmentDots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*arguments)
        return _dots(*map(as_array, arguments))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table, indptr, indices, rows, weights = map(
            as_array, (*context.saved_tensors, gradients[0])
        )
        needs = context.needs_input_grad
        return (
            _scatter(len(table), indptr, indices, weights, rows) if needs[0] else None,
            None,
            None,
            _sum(table, indptr, indices, weights) if needs[3] else None,
        )


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout
    ) -> torch.Tensor:
        out, context.scale = h.detach().clone(memory_format=torch.contiguous_format), dropout.scale
        rows, bias, numbers = out.numpy(), out.new_zeros(h.shape[1]).numpy(), as_array(keys)

        def work(low: int, high: int) -> None:
            words = np.zeros((len(bias) + 3) // 4, np.uint64)
            draws = dropout.scale, words, words.view(np.uint16)
            activate(rows[low:high], bias, numbers[low:high], *dropout, *draws)

        map_ranges(work, len(rows))
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return context.saved_tensors[0].sign().mul_(gradients[0]).mul_(context.scale), None, None


@functools.partial(kernel, _nrt=False, fastmath={"reassoc"})  # This lets the sum use vectors.
def _dot_products(
    table: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    for segment in range(low, high):
        row = rows[segment]
        for edge in range(indptr[segment], indptr[segment + 1]):
            prefetch_row(table, 0, np.int64(indices[min(edge + _EDGES_AHEAD, len(indices) - 1)]))
            other, total = table[indices[edge]], table.dtype.type(0)
            for column in range(len(row)):
                total += row[column] * other[column]
            out[edge] = total


@lean_kernel
def _add_to_rows(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    for segment in range(len(rows)):
        row = rows[segment]
        for edge in range(indptr[segment], indptr[segment + 1]):
            ahead = np.int64(indices[min(edge + _EDGES_AHEAD, len(indices) - 1)])
            if low <= ahead < high:
                prefetch_row(out, 0, ahead)
            if low <= indices[edge] < high:
                target, weight = out[indices[edge]], weights[edge]
                for column in range(len(row)):
                    target[column] += weight * row[column]
