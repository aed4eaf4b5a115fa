"""The operations of a training step. All implementations give the same results."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch

from hpctrain.graph.ops.sampling import SamplingOps

DROPOUT_LEVELS = 1 << 16  # Each unit uses 16 random bits, so one 64-bit hash serves four units.
NEGATIVE_SLOPE = 0.2  # The slope of the leaky ReLU that attention applies to its scores.

# A layer's input rows, as (table, extra). Row `len(table) + i` is `extra[i]`. Both have the model's
# type, or both are float16. There is a gradient for `table` only if `extra` is empty.
Inputs = tuple[torch.Tensor, torch.Tensor]


class Block(NamedTuple):
    """The sampled edges of one layer, in compressed sparse form, grouped by output node.

    Attributes:
        dst_index: The input row of each output node itself.
        indptr: The offsets into `indices`. The neighbours of output node i are
            `indices[indptr[i]:indptr[i + 1]]`.
        indices: The input row of each edge's source node.
        dst_keys: Each output node's row number in the source graph, which keys its random draws.
        dst_degrees: Each output node's in-degree in the whole graph, if the model needs it.
        src_degrees: The in-degree of each edge's source node, if the model needs it.
        carried: For a relational model, a float32 row for each edge: the number of its relation,
            its weight, and its features. An output node's edges are sorted by relation.
        weighted_degrees: The sum of the weights into each output node and then into each edge's
            source node, if the model needs it.
    """

    dst_index: torch.Tensor
    indptr: torch.Tensor
    indices: torch.Tensor
    dst_keys: torch.Tensor
    dst_degrees: torch.Tensor | None = None
    src_degrees: torch.Tensor | None = None
    carried: torch.Tensor | None = None
    weighted_degrees: torch.Tensor | None = None


class Dropout(NamedTuple):
    """The random stream and the rate of one layer's dropout in one step."""

    stream: np.uint64
    threshold: int  # A unit is dropped if its 16 random bits are less than this.

    @classmethod
    def from_rate(cls, rate: float, stream: np.uint64) -> Dropout:
        return cls(stream, min(round(rate * DROPOUT_LEVELS), DROPOUT_LEVELS - 1))

    @property
    def scale(self) -> float:
        return DROPOUT_LEVELS / (DROPOUT_LEVELS - self.threshold)


class Mean(NamedTuple):
    """The aggregation `concat(own row, mean of the neighbours' rows)`."""


class WeightedSum(NamedTuple):
    """The aggregation `own * own row + scales * sum(edges * neighbours' rows)`.

    `edges` has a number for each edge, and the others one for each output node. None of them gets
    a gradient.
    """

    own: torch.Tensor
    scales: torch.Tensor
    edges: torch.Tensor


class Attention(NamedTuple):
    """For each head, an average of a node's own row and its neighbours' rows.

    Its weights are `softmax(leaky_relu(row @ vectors[0, head] + own row @ vectors[1, head]))`.
    """

    vectors: torch.Tensor


Aggregation = Mean | WeightedSum | Attention


class Ops(SamplingOps, Protocol):
    """The kernels that sampling and the built-in layers call."""

    name: str  # This is the value of --kernels.

    def gather_mean(self, table: torch.Tensor, extra: torch.Tensor, block: Block) -> torch.Tensor:
        """Return the aggregation `Mean`, for inference. The rows must not be float16."""

    def segment_sums(
        self,
        table: torch.Tensor,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """Return, for each segment of the edges, the sum of `weights * table[indices]`."""

    def segment_dots(
        self, table: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """Return, for each edge, the dot product of `table[index]` with its segment's row."""

    def activate(self, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        """Return `dropout(relu(h))`. A row's draws depend on its entry in `keys`."""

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
        """Return `dropout(relu(aggregated rows @ weight + bias))` for each output node.

        With attention, the weight's columns are split evenly among the heads. If `dropout` is None
        there is no ReLU either. `in_bfloat16` rounds the matrix product's operands to that type.
        """
