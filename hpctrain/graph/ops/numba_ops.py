"""The operations of a step on a CPU: compiled kernels, wrapped as an autograd function.

A layer aggregates, multiplies and activates one tile of rows at a time, while that tile is in the
CPU's cache. Each thread takes its own range of tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpctrain.graph.ops import backward, segments
from hpctrain.graph.ops.activation import activate
from hpctrain.graph.ops.aggregators import AttentionAggregator, SumAggregator, as_array
from hpctrain.graph.ops.interface import Aggregation, Attention, Block, Dropout, Inputs, Mean
from hpctrain.graph.ops.products import Product
from hpctrain.graph.ops.sampling import NumbaSampling
from hpctrain.graph.ops.threads import MANY_RANGES, ROWS_PER_THREAD, map_ranges
from hpctrain.numerics.simd import aligned_empty, padded

_RANGES_WITH_SUMS = 4  # Each of these ranges has its own copy of the weight's gradient.


def _tiles(low: int, high: int, size: int = ROWS_PER_THREAD) -> Iterator[slice]:
    return (slice(start, min(start + size, high)) for start in range(low, high, size))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        table, weight, bias, vectors, extra, block, aggregation, *options = arguments
        dropout, in_bfloat16, is_training = options
        bias, keys, heads = as_array(bias), as_array(block.dst_keys), 1
        aggregator: AttentionAggregator | SumAggregator
        if vectors is None:
            aggregator = SumAggregator((table, extra), block, aggregation, bias.dtype)
        else:
            aggregator, heads = AttentionAggregator((table, extra), block, vectors), len(vectors[0])
        product, width = (
            Product(weight, heads, in_bfloat16),
            heads * padded(len(weight), bias.dtype),
        )
        h = np.empty((len(keys), len(bias)), bias.dtype)
        # Attention's backward pass reads the input rows anyway, and aggregates them again.
        saved = aligned_empty(len(h) if is_training and vectors is None else 0, width, h.dtype)

        def compute(tile: slice, scratch: np.ndarray) -> None:
            rows, out = saved[tile] if len(saved) else scratch[: len(h[tile])], h[tile]

            def aggregate(low: int, high: int) -> None:
                aggregator.forward(slice(tile.start + low, tile.start + high), rows[low:high])

            def finish(low: int, high: int) -> None:
                _finish(out[low:high], bias, keys[tile][low:high], dropout)

            map_ranges(aggregate, len(out))
            product(rows, out)
            map_ranges(finish, len(out))

        def work(low: int, high: int, size: int = ROWS_PER_THREAD) -> None:
            scratch = aligned_empty(0 if len(saved) else min(size, high - low), width, h.dtype)
            for tile in _tiles(low, high, size):
                compute(tile, scratch)

        if product.uses_torch:  # torch starts its own threads, so all threads share each tile.
            work(0, len(h), ROWS_PER_THREAD * torch.get_num_threads())
        else:
            map_ranges(work, len(h), MANY_RANGES)
        result = torch.from_numpy(h)
        context.save_for_backward(torch.from_numpy(saved), weight, result, table)
        context.aggregator, context.heads, context.dropout = aggregator, heads, dropout
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, table = context.saved_tensors
        saved, weight, h, gradient = map(as_array, (*tensors, gradients[0]))
        product = _ProductGradients(gradient, h, weight, context.heads, context.dropout)
        table_rows = len(table) if context.needs_input_grad[0] else None
        if isinstance(context.aggregator, SumAggregator):
            results = _sum_backward(context.aggregator, product, saved, table_rows is not None)
        else:
            results = _attention_backward(context.aggregator, product, table_rows)
        table_gradient, sums, vectors = (
            None if array is None else torch.from_numpy(array) for array in results
        )
        assert sums is not None
        return table_gradient, sums[:-1], sums[-1], vectors, *[None] * 6


def _finish(h: np.ndarray, bias: np.ndarray, keys: np.ndarray, dropout: Dropout | None) -> None:
    """Add the bias, and apply a hidden layer's activation."""
    if dropout is None:
        h += bias
    else:
        words = np.zeros((len(bias) + 3) // 4, np.uint64)
        activate(h, bias, keys, *dropout, dropout.scale, words, words.view(np.uint16))


class _ProductGradients:
    """The backward pass of a layer's matrix product, bias and activation."""

    def __init__(
        self,
        gradient: np.ndarray,
        h: np.ndarray,
        weight: np.ndarray,
        heads: int,
        dropout: Dropout | None,
    ) -> None:
        self._gradient, self._weight, self.heads, self.dtype = gradient, weight, heads, h.dtype
        # Without an activation, every unit is active.
        self._h = np.ones_like(h) if dropout is None else h
        self._scale = 1.0 if dropout is None else dropout.scale
        self.count, self.part_width = len(h), padded(len(weight), h.dtype)

    def transposed_weight(self, parts: int) -> np.ndarray:
        """Return the weight with one row for each unit. The row has `parts` padded parts."""
        width, units = len(self._weight) // parts, self._weight.shape[1]
        part_width = padded(width, self.dtype)
        out = aligned_empty(units, parts * part_width, self.dtype)
        for part, values in enumerate(np.split(self._weight * self._scale, parts)):
            out[:, part * part_width :][:, width:part_width] = 0
            out[:, part * part_width :][:, :width] = values.T
        return out

    def write_inputs(
        self, tile: slice, transposed: np.ndarray, width: int, out: np.ndarray
    ) -> None:
        """Write the gradient of a tile's aggregated rows, which have `width` columns a head."""
        arrays, masks = (self._gradient[tile], self._h[tile]), np.empty(len(out), np.uint64)
        backward.input_gradients(*arrays, transposed, self.heads, width, masks, out)

    def new_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return zeros for `add_parameters` to add to."""
        units = self._weight.shape[1]
        weight_sums = aligned_empty(units, self.part_width, self.dtype)
        weight_sums[:] = 0
        return np.zeros(units, self.dtype), weight_sums

    def add_parameters(self, tile: slice, rows: np.ndarray, sums: tuple[np.ndarray, ...]) -> None:
        """Add a tile's share of the parameters' gradients. `rows` are its aggregated rows."""
        units, arrays = len(sums[0]), (self._gradient[tile], self._h[tile], rows)
        scratch = aligned_empty(backward.MASK_BITS, units, self.dtype), np.empty(units, np.uint64)
        backward.weight_gradients(*arrays, self.heads, self.part_width, *scratch, *sums)

    def parameters(self, sums: tuple[np.ndarray, ...]) -> np.ndarray:
        """Return the weight's gradient, with the bias's as one more row."""
        return np.vstack([sums[1][:, : len(self._weight)].T, sums[0]]) * self._scale


def _sum_backward(
    aggregator: SumAggregator, product: _ProductGradients, saved: np.ndarray, needs_table: bool
) -> tuple[Any, ...]:
    """Return the gradients of the table, of the weight and bias together, and None."""
    width = aggregator.parts * padded(aggregator.in_width, product.dtype)
    if needs_table:
        transposed = product.transposed_weight(aggregator.parts)
        row_gradient = torch.from_numpy(saved).new_empty(product.count, width).numpy()

    def work(low: int, high: int) -> np.ndarray:
        sums, span = product.new_sums(), slice(low, high)
        product.add_parameters(span, saved[span], sums)
        if needs_table:
            product.write_inputs(span, transposed, width, row_gradient[span])
        return product.parameters(sums)

    parameters = sum(map_ranges(work, product.count, _RANGES_WITH_SUMS))
    return aggregator.table_gradient(row_gradient) if needs_table else None, parameters, None


@np.errstate(all="ignore")
def _attention_backward(
    aggregator: AttentionAggregator, product: _ProductGradients, table_rows: int | None
) -> tuple[Any, ...]:
    """Return the gradients of the table, of the weight and bias together, and of the vectors."""
    transposed, width, dtype = product.transposed_weight(1), product.part_width, product.dtype
    heads, table_gradient = product.heads, np.zeros((table_rows or 0, width), dtype)
    sums, vectors = np.zeros((), dtype), np.zeros((), dtype)

    @np.errstate(all="ignore")  # The run reports divergence, with its remedy.
    def work(
        span: slice, gradients: np.ndarray, factors: np.ndarray, low: int, high: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take a range of `span`. Its results are kept in the two arrays, unless they are empty."""
        shape = min(ROWS_PER_THREAD, high - low), heads * width
        scratch, own_sums = [aligned_empty(*shape, dtype) for _ in range(2)], product.new_sums()
        own_vectors = np.zeros((2 * heads, aggregator.in_width), dtype)
        for tile in _tiles(span.start + low, span.start + high):
            rows, row_gradient = (array[: tile.stop - tile.start] for array in scratch)
            if len(gradients):
                row_gradient = gradients[tile.start - span.start :][: len(rows)]
            product.write_inputs(tile, transposed, width, row_gradient)
            own_factors = factors[aggregator.count_factors(span.start, tile.start) :]
            own_vectors += aggregator.backward(tile, rows, row_gradient, own_factors)
            product.add_parameters(tile, rows, own_sums)
        return product.parameters(own_sums), own_vectors.reshape(2, heads, -1)

    # Many nodes add to each row of the table's gradient. So the threads first share a span of the
    # nodes, and then share the table's rows.
    size = ROWS_PER_THREAD * torch.get_num_threads() if table_rows else max(1, product.count)
    for span in _tiles(0, product.count, size) if product.count else [slice(0, 0)]:
        kept = slice(span.start, span.stop if table_rows else span.start)
        gradients = aligned_empty(kept.stop - kept.start, heads * width, dtype)
        factors = np.empty((aggregator.count_factors(kept.start, kept.stop), 2 * heads), dtype)
        share = functools.partial(work, span, gradients, factors)
        for own_sums, own_vectors in map_ranges(share, span.stop - span.start, _RANGES_WITH_SUMS):
            sums, vectors = sums + own_sums, vectors + own_vectors
        if table_rows:
            aggregator.add_to_table(span, gradients, factors, table_gradient)
    return None if table_rows is None else table_gradient[:, : aggregator.in_width], sums, vectors


class NumbaOps(NumbaSampling):
    """The implementation of `Ops` for a CPU."""

    name = "numba"

    def gather_mean(self, table: torch.Tensor, extra: torch.Tensor, block: Block) -> torch.Tensor:
        out = table.new_empty(len(block.dst_index), 2 * table.shape[1]).numpy()
        aggregator = SumAggregator((table, extra), block, Mean(), out.dtype)
        map_ranges(lambda low, high: aggregator.forward(slice(low, high), out[low:high]), len(out))
        return torch.from_numpy(out)

    def segment_sums(
        self,
        table: torch.Tensor,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        return segments.SegmentSums.apply(table, indptr, indices, weights)

    def segment_dots(
        self, table: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        return segments.SegmentDots.apply(table, indptr, indices, rows)

    def activate(self, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        return segments.Activation.apply(h, keys, dropout)

    def layer(
        self,
        inputs: Inputs,
        block: Block,
        aggregation: Aggregation,
        weight: torch.Tensor,
        bias: torch.Tensor,
        dropout: Dropout | None,
        in_bfloat16: bool = False,
    ) -> torch.Tensor:
        vectors = aggregation.vectors if isinstance(aggregation, Attention) else None
        options = dropout, in_bfloat16, torch.is_grad_enabled()
        return _Layer.apply(
            inputs[0], weight, bias, vectors, inputs[1], block, aggregation, *options
        )

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile the sampling kernels, by calling them with the types that training uses."""
        node = torch.zeros(1, dtype=self.id_type)
        self.relabel(node, self.sample(torch.tensor([0, 1]), node, node, node, 1, np.uint64(0))[1])
