"""The layers' Triton kernels as autograd functions."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton

from hpctrain.graph.ops.gpu import layer_kernels as kernels
from hpctrain.graph.ops.gpu.launching import launch
from hpctrain.graph.ops.interface import Dropout, Mean, WeightedSum
from hpctrain.numerics.indexing import run_starts
from hpctrain.numerics.torch_random import signed

Gradients = tuple[torch.Tensor | None, ...]

_SUM_VALUES, _MOST_COLUMNS, _SEGMENTS, _VALUES = 512, 128, 64, 2048


def _tile(width: int, values: int) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(max(width, 1)), _MOST_COLUMNS)
    return values // columns, columns


class Edges:
    """Edges in segments, as in `segments.py`, that read a table of `rows` rows."""

    def __init__(self, indptr: torch.Tensor, indices: torch.Tensor, rows: int) -> None:
        self.indptr, self.indices, self.rows = indptr.contiguous(), indices.contiguous(), rows

    @functools.cached_property
    def segments(self) -> torch.Tensor:
        """The segment of each edge."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))

    @functools.cached_property
    def _reversed(self) -> tuple[Edges, torch.Tensor]:
        """The edges from each row to the segments that read it, and their old positions."""
        ordered, order = torch.sort(self.indices, stable=True)
        segments = torch.searchsorted(self.indptr[1:], order, right=True)
        return Edges(run_starts(ordered, self.rows), segments, len(self.indptr) - 1), order

    def sums(
        self,
        table: torch.Tensor,
        weights: torch.Tensor | None,
        extra: torch.Tensor | None = None,
        own_index: torch.Tensor | None = None,
        factors: WeightedSum | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Return the result of the kernel `sum_rows`."""
        count, width = len(self.indptr) - 1, table.shape[1]
        is_mean = own_index is not None and factors is None
        out = table.new_empty(count, width * (1 + is_mean), dtype=dtype)
        inputs = table, extra, self.indptr, self.indices, weights, factors and factors.scales
        pointers = map(_contiguous, (*inputs, own_index, factors and factors.own))
        sizes, tile = (count, len(table), width), _tile(width, _SUM_VALUES)
        launch(kernels.sum_rows, (count, width), tile, *pointers, out, *sizes)
        return out

    def spread(self, rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """Return the gradient of the table of `sums`, given a row for each segment."""
        edges, order = self._reversed
        return edges.sums(rows, None if weights is None else weights.index_select(0, order))

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """Return, for each row, the sum of the values of the edges that read it."""
        edges, order = self._reversed
        return Edges(edges.indptr, order, len(values)).sums(values[:, None], None)[:, 0]

    def dots(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        out, width = table.new_empty(len(self.indices)), table.shape[1]
        items, columns = _tile(width, _VALUES)
        pointers = table.contiguous(), self.indices, rows.contiguous(), self.segments, out
        launch(kernels.dot_rows, (len(out),), (items,), *pointers, len(out), width, columns)
        return out


def _contiguous(tensor: Any) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Aggregate(torch.autograd.Function):
    """The aggregations `Mean` and `WeightedSum`."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        table, extra, edges, own_index, how, dtype = arguments
        context.operands, factors = arguments[2:5], None if isinstance(how, Mean) else how
        extra = extra if len(extra) else None
        return edges.sums(table, factors and factors.edges, extra, own_index, factors, dtype)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Gradients:
        (edges, own_index, how), gradient = context.operands, gradients[0]
        if isinstance(how, Mean):
            own, means = gradient.chunk(2, 1)
            out = edges.spread(means / edges.indptr.diff().clamp_(min=1)[:, None], None)
        else:
            own = gradient * how.own[:, None]
            out = edges.spread(gradient * how.scales[:, None], how.edges)
        return out.index_add_(0, own_index, own), *[None] * 5


class SegmentSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        table, weights, context.edges = arguments
        context.save_for_backward(table if context.needs_input_grad[1] else None, weights)
        return context.edges.sums(table, weights)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Gradients:
        (table, weights), needs = context.saved_tensors, context.needs_input_grad
        return (
            context.edges.spread(gradients[0], weights) if needs[0] else None,
            context.edges.dots(table, gradients[0]) if needs[1] else None,
            None,
        )


class SegmentDots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        table, rows, context.edges = arguments
        context.save_for_backward(table, rows)
        return context.edges.dots(table, rows)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Gradients:
        (table, rows), needs = context.saved_tensors, context.needs_input_grad
        return (
            context.edges.spread(rows, gradients[0]) if needs[0] else None,
            context.edges.sums(table, gradients[0]) if needs[1] else None,
            None,
        )


class AttentionWeights(torch.autograd.Function):
    """One head's weights, from a term for each input row and a term for each segment."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        *terms, edges = arguments
        terms, count = [one.contiguous() for one in terms], len(terms[1])
        out = terms[0].new_empty(len(edges.indices))
        pointers = *terms, edges.indptr, edges.indices, out
        launch(kernels.attend, (count,), (_SEGMENTS,), *pointers, count)
        context.save_for_backward(*terms, out)
        context.edges = edges
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Gradients:
        (*terms, weights), edges = context.saved_tensors, context.edges
        of_edges, of_dst = torch.empty_like(weights), torch.empty_like(terms[1])
        inputs = *terms, edges.indptr, edges.indices, weights, gradients[0].contiguous()
        count = len(of_dst)
        launch(kernels.attend_backward, (count,), (_SEGMENTS,), *inputs, of_edges, of_dst, count)
        return edges.add_up(of_edges), of_dst, None


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout
    ) -> torch.Tensor:
        out, context.threshold = h.new_empty(h.shape), dropout.threshold
        arguments = h.contiguous(), keys.contiguous(), out, *h.shape, signed(dropout.stream)
        launch(kernels.activate, h.shape, _tile(h.shape[1], _VALUES), *arguments, dropout.threshold)
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Gradients:
        (activated,), count = context.saved_tensors, gradients[0].numel()
        out = torch.empty_like(activated)
        pointers = activated, gradients[0].contiguous(), out
        launch(kernels.activate_backward, (count,), (_VALUES,), *pointers, count, context.threshold)
        return out, None, None
