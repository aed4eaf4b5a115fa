"""The operations of a training step in plain torch, for a GPU. They also run on CPU tensors."""

from __future__ import annotations

import torch
from torch.nn import functional

from hpctrain.graph.ops.interface import (
    NEGATIVE_SLOPE,
    Aggregation,
    Attention,
    Block,
    Dropout,
    Inputs,
    Mean,
    WeightedSum,
)
from hpctrain.graph.ops.sampling import TorchSampling
from hpctrain.numerics.indexing import added_at, take
from hpctrain.numerics.torch_random import words


class TorchOps(TorchSampling):
    """The implementation of `Ops` for any torch device."""

    name = "torch"

    def gather_mean(self, table: torch.Tensor, extra: torch.Tensor, block: Block) -> torch.Tensor:
        return self._aggregate((table, extra), block, Mean(), table.dtype)

    def segment_sums(
        self,
        table: torch.Tensor,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        if len(indices) == 0:
            return table.new_zeros(len(indptr) - 1, table.shape[1])
        return functional.embedding_bag(
            indices.long(),
            table.contiguous(),
            indptr[:-1],
            mode="sum",
            per_sample_weights=weights.contiguous(),
        )

    def segment_dots(
        self, table: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        segments = torch.repeat_interleave(indptr.diff(), output_size=len(indices))
        return (take(table, indices) * take(rows, segments)).sum(1)

    def activate(self, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        h = torch.relu(h)
        if not dropout.threshold or len(h) == 0:
            return h
        bits = words(keys, dropout.stream, (h.shape[1] + 3) // 4)
        draws = bits.view(torch.int16)[:, : h.shape[1]].int() & 0xFFFF
        return torch.where(draws < dropout.threshold, 0, h * dropout.scale)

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
        if isinstance(aggregation, Attention):
            table, block = self._one_table(inputs, block, weight.dtype, only_used=True)
            rows = self._attend(table, block, aggregation.vectors)
        else:
            rows = self._aggregate(inputs, block, aggregation, weight.dtype)
        if in_bfloat16:
            rows, weight = rows.bfloat16(), weight.bfloat16()
        if isinstance(aggregation, Attention):
            by_head = weight.unflatten(1, (len(rows), -1)).transpose(0, 1)
            h = (rows @ by_head).transpose(0, 1).flatten(1).to(bias.dtype) + bias
        else:
            h = (rows @ weight).to(bias.dtype) + bias
        return h if dropout is None else self.activate(h, block.dst_keys, dropout)

    def _aggregate(
        self, inputs: Inputs, block: Block, aggregation: Mean | WeightedSum, dtype: torch.dtype
    ) -> torch.Tensor:
        table, block = self._one_table(inputs, block, dtype)
        if isinstance(aggregation, Mean):
            return _mean(table, block)
        sums = self.segment_sums(table, block.indptr, block.indices, aggregation.edges)
        own_rows = table.index_select(0, block.dst_index)
        return sums * aggregation.scales[:, None] + own_rows * aggregation.own[:, None]

    def _attend(self, table: torch.Tensor, block: Block, vectors: torch.Tensor) -> torch.Tensor:
        """Return the aggregation `Attention`, with one matrix for each head."""
        own_rows = table.index_select(0, block.dst_index)
        src_terms, dst_terms = table @ vectors[0].T, own_rows @ vectors[1].T
        edge_dst = torch.repeat_interleave(block.indptr.diff(), output_size=len(block.indices))
        own_scores = src_terms.index_select(0, block.dst_index) + dst_terms
        scores = take(src_terms, block.indices) + take(dst_terms, edge_dst)
        own_scores, scores = (
            functional.leaky_relu(x, NEGATIVE_SLOPE) for x in (own_scores, scores)
        )
        scatter_index = edge_dst[:, None].expand_as(scores)
        highest = own_scores.detach().scatter_reduce(0, scatter_index, scores.detach(), "amax")
        own_weights, weights = (own_scores - highest).exp(), (scores - highest[edge_dst]).exp()
        sums = torch.stack(
            [self.segment_sums(table, block.indptr, block.indices, head) for head in weights.T]
        )
        denominators = added_at(own_weights, edge_dst, weights)
        return (sums + own_rows * own_weights.T[..., None]) / denominators.T[..., None]

    def _one_table(
        self, inputs: Inputs, block: Block, dtype: torch.dtype, only_used: bool = False
    ) -> tuple[torch.Tensor, Block]:
        """Return the inputs as one table of `dtype`, and the block for that table.

        Joining, converting or scoring whole tables would go through all features at every step, so
        only the rows in use are copied.
        """
        table, extra = inputs
        has_unused_rows = len(table) > len(block.dst_index) + len(block.indices)
        if not (len(extra) or table.dtype != dtype or (only_used and has_unused_rows)):
            return table, block
        used, dst_index, indices = self.relabel(block.dst_index, block.indices)
        local_count = int((used < len(table)).sum()) if len(extra) else len(used)
        table = torch.cat([table[used[:local_count]], extra[used[local_count:] - len(table)]])
        return table.to(dtype), block._replace(dst_index=dst_index, indices=indices)


def _mean(table: torch.Tensor, block: Block) -> torch.Tensor:
    if len(block.dst_index) == 0:
        return torch.cat([table[:0], table[:0]], dim=1)
    means = functional.embedding_bag(block.indices.long(), table, block.indptr[:-1], mode="mean")
    return torch.cat([table[block.dst_index.long()], means], dim=1)
