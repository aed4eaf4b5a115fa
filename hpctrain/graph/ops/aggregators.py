"""Aggregating a block's input rows on a CPU, one tile of output nodes at a time."""

from __future__ import annotations

import functools

import numpy as np
import torch

from hpctrain.graph.ops import attention, sums
from hpctrain.graph.ops.interface import Block, Inputs, Mean, WeightedSum
from hpctrain.graph.ops.threads import map_ranges
from hpctrain.numerics.gathering import as_one_table
from hpctrain.numerics.simd import padded


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _Aggregator:
    """The arrays of a layer's inputs and edges, as the kernels take them."""

    def __init__(self, inputs: Inputs, block: Block) -> None:
        table, self._extra = map(as_array, inputs)
        self._table, self._gap = as_one_table(table, self._extra)
        self._dst_index, self._indptr, self._indices = map(as_array, block[:3])
        self.in_width = table.shape[1]

    def _edges(self, tile: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._dst_index[tile], self._indptr[tile.start : tile.stop + 1], self._indices


class SumAggregator(_Aggregator):
    """Computes `Mean` or `WeightedSum`.

    Attributes:
        parts: The number of input rows' widths that an aggregated row has.
    """

    def __init__(
        self, inputs: Inputs, block: Block, aggregation: Mean | WeightedSum, dtype: np.dtype
    ) -> None:
        super().__init__(inputs, block)
        self.parts = 1 if isinstance(aggregation, WeightedSum) else 2
        if isinstance(aggregation, WeightedSum):
            self._own, self._scales, self._edge_weights = map(as_array, aggregation)
        else:
            self._own = self._edge_weights = np.empty(0, dtype)
            self._scales = 1 / np.diff(self._indptr).clip(min=1).astype(dtype)

    def forward(self, tile: slice, out: np.ndarray) -> None:
        """Write the aggregated rows of a tile of output nodes to `out`."""
        weights = self._own[tile], self._scales[tile], self._edge_weights
        sums.sum_rows(self._table, self._gap, self.in_width, *self._edges(tile), *weights, out)
        out[:, self.parts * self.in_width :] = 0  # The backward pass also reads the padding.

    def table_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return the table's gradient, given that of the aggregated rows, with each part padded."""
        edges, none = (self._dst_index, self._indptr, self._indices), self._own[:0]
        starts = np.zeros(len(self._table) + 2, np.int64)
        uses = np.empty(len(self._dst_index) + len(self._indices), self._indices.dtype)
        weights = np.empty(len(uses), gradient.dtype)
        sums.reverse_edges(
            *edges, self._own, self._scales, self._edge_weights, starts, uses, weights
        )
        rows = gradient.reshape(-1, gradient.shape[1] // self.parts)
        out = np.empty(self._table.shape, gradient.dtype)

        def work(low: int, high: int) -> None:
            reversed_edges = uses[:0], starts[low : high + 1], uses
            sums.sum_rows(
                rows, 0, self.in_width, *reversed_edges, none, none, weights, out[low:high]
            )

        map_ranges(work, len(out))
        return out


class AttentionAggregator(_Aggregator):
    """Computes `Attention`. An aggregated row has one padded part for each head."""

    def __init__(self, inputs: Inputs, block: Block, vectors: torch.Tensor) -> None:
        super().__init__(inputs, block)
        values = as_array(vectors).reshape(-1, self.in_width)
        self._vectors = np.zeros((len(values), padded(self.in_width, values.dtype)), values.dtype)
        self._vectors[:, : self.in_width] = values

    def forward(self, tile: slice, out: np.ndarray) -> None:
        """Write the aggregated rows of a tile of output nodes to `out`."""
        self.backward(tile, out, out[:0], out[:0])

    def backward(
        self, tile: slice, out: np.ndarray, gradient: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """Do as `forward` does, and return the gradient of the vectors, given that of `out`.

        Write what `add_to_table` needs to `factors`, unless that is empty.
        """
        edges, vector_gradient = self._edges(tile), np.zeros_like(self._vectors)
        count = np.diff(edges[1]).max(initial=0) + attention.SPARE_ROWS
        # torch aligns its memory to cache lines, and NumPy does not.
        rows = torch.from_numpy(self._vectors).new_zeros(count, self._vectors.shape[1]).numpy()
        scratch, gradients = np.empty((3, count), out.dtype), (vector_gradient, factors)
        attention.attend(
            self._table, self._gap, *edges, self._vectors, rows, scratch, out, gradient, *gradients
        )
        return vector_gradient[:, : self.in_width]

    def count_factors(self, first: int, stop: int) -> int:
        """Return the number of rows of `factors` that a range of output nodes has."""
        edges = int(self._indptr[stop] - self._indptr[first])
        return edges + attention.OWN_FACTORS * (stop - first)

    def add_to_table(
        self, tile: slice, gradient: np.ndarray, factors: np.ndarray, out: np.ndarray
    ) -> None:
        """Add a tile's share to the table's gradient `out`, which has padded rows."""
        arguments = *self._edges(tile), self._vectors, gradient, factors, out
        map_ranges(functools.partial(attention.add_to_table, *arguments), len(out))
