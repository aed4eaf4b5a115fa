"""The implementation of `Ops` in Triton. Matrix products, sorts and scans are torch's."""

from __future__ import annotations

import numpy as np
import torch
import triton

from hpctrain.graph.ops.gpu import functions
from hpctrain.graph.ops.gpu import sampling_kernels as kernels
from hpctrain.graph.ops.gpu.functions import Edges
from hpctrain.graph.ops.gpu.launching import launch
from hpctrain.graph.ops.interface import Block, Dropout, Inputs, Mean, WeightedSum
from hpctrain.graph.ops.relabelling import Relabelled, Resident
from hpctrain.graph.ops.sampling import LARGEST_PADDED_FAN_OUT
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.numerics.torch_random import signed

_ITEMS = 1024


class TritonOps(TorchOps):
    """It also implements `PaddingOps`."""

    name = "triton"

    def sample(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out_indptr, padded = self.sample_padded(indptr, indices, rows, keys, fan_out, stream)
        return out_indptr, padded[: int(out_indptr[-1])]

    def sample_padded(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not 0 < fan_out <= LARGEST_PADDED_FAN_OUT:
            return super().sample(indptr, indices, rows, keys, fan_out, stream)
        rows, count, picks = rows.contiguous(), len(rows), triton.next_power_of_2(fan_out)
        counts, out = indptr.new_empty(count + 1), indices.new_empty(count * fan_out)
        launch(kernels.count_draws, (count + 1,), (_ITEMS,), indptr, rows, counts, count, fan_out)
        out_indptr = counts.cumsum(0)
        pointers = indptr, indices, rows, keys.contiguous(), out_indptr, out
        numbers = count, fan_out, signed(stream), picks
        launch(kernels.draw, (count,), (_ITEMS // picks,), *pointers, *numbers)
        return out_indptr, out

    def relabel(
        self, nodes: torch.Tensor, neighbours: torch.Tensor, resident: Resident | None = None
    ) -> Relabelled:
        missing, count, rows = _relabel(torch.cat([nodes, neighbours]), resident)
        return missing[: int(count)], rows[: len(nodes)], rows[len(nodes) :]

    def relabel_padded(
        self, nodes: torch.Tensor, indptr: torch.Tensor, padded: torch.Tensor
    ) -> Relabelled:
        used, count, rows = _relabel(torch.cat([nodes, padded]), None)
        used_count, edges = torch.stack([count, indptr[-1]]).tolist()
        return used[:used_count], rows[: len(nodes)], rows[len(nodes) :][:edges]

    def sample_rows(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        keys: torch.Tensor,
        first: int,
        nodes: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> torch.Tensor:
        out, picks = indices.new_empty(len(nodes), fan_out + 2), triton.next_power_of_2(fan_out)
        pointers = indptr, indices, keys, nodes.contiguous(), out
        numbers = first, len(nodes), fan_out, signed(stream), picks
        launch(kernels.draw_rows, (len(nodes),), (_ITEMS // picks,), *pointers, *numbers)
        return out

    def relabel_rows(
        self,
        nodes: torch.Tensor,
        drawn: torch.Tensor,
        shares: torch.Tensor,
        resident: Resident | None,
    ) -> tuple[torch.Tensor, torch.Tensor, Relabelled, np.ndarray]:
        count, fan_out = len(nodes), drawn.shape[1] - 2
        ids, keys = nodes.new_empty(count * (1 + fan_out)), torch.empty_like(nodes)
        indptr = (nodes.new_empty if count else nodes.new_zeros)(count + 1, dtype=torch.int64)
        torch.cumsum(drawn[:, 0], 0, dtype=torch.int64, out=indptr[1:])
        pointers, picks = (nodes, drawn, indptr, keys, ids), triton.next_power_of_2(fan_out)
        launch(kernels.unpack_rows, (count,), (_ITEMS // picks,), *pointers, count, fan_out, picks)
        used, _, rows = _relabel(ids, resident)
        *bounds, edges = torch.cat([torch.searchsorted(used, shares), indptr[-1:]]).tolist()
        relabelled = used[: bounds[-1]], rows[:count], rows[count:][:edges]
        return indptr, keys, relabelled, np.array(bounds)

    def segment_sums(
        self,
        table: torch.Tensor,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        return functions.SegmentSums.apply(table, weights, Edges(indptr, indices, len(table)))

    def segment_dots(
        self, table: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        return functions.SegmentDots.apply(table, rows, Edges(indptr, indices, len(table)))

    def activate(self, h: torch.Tensor, keys: torch.Tensor, dropout: Dropout) -> torch.Tensor:
        return functions.Activation.apply(h, keys, dropout)

    def _aggregate(
        self, inputs: Inputs, block: Block, aggregation: Mean | WeightedSum, dtype: torch.dtype
    ) -> torch.Tensor:
        edges = Edges(block.indptr, block.indices, len(inputs[0]))
        return functions.Aggregate.apply(*inputs, edges, block.dst_index, aggregation, dtype)

    def _attend(self, table: torch.Tensor, block: Block, vectors: torch.Tensor) -> torch.Tensor:
        edges, heads = _with_own_edges(block, len(table)), []
        src_terms = vectors[0] @ table.T
        dst_terms = vectors[1] @ table.index_select(0, block.dst_index).T
        for terms in zip(src_terms, dst_terms, strict=True):
            weights = functions.AttentionWeights.apply(*terms, edges)
            heads.append(functions.SegmentSums.apply(table, weights, edges))
        return torch.stack(heads)


def _with_own_edges(block: Block, rows: int) -> Edges:
    """Return a block's edges, with an edge from each output node to itself after its others."""
    device, count = block.indices.device, len(block.indices)
    indptr = block.indptr + torch.arange(len(block.indptr), device=device)
    places = Edges(block.indptr, block.indices, rows).segments + torch.arange(count, device=device)
    indices = block.indices.new_empty(count + len(block.dst_index))
    indices.index_copy_(0, places, block.indices).index_copy_(0, indptr[1:] - 1, block.dst_index)
    return Edges(indptr, indices, rows)


def _relabel(ids: torch.Tensor, resident: Resident | None) -> Relabelled:
    """Return a buffer that starts with the ids that have no row, their number, and all rows."""
    first, stop, row_of, cached, table_rows = resident or Resident.nothing(ids)
    if len(ids) == 0:
        return ids, ids.new_zeros((), dtype=torch.int64), ids
    ordered, order = torch.sort(ids)
    search = (torch.searchsorted(cached, ordered), cached) if len(cached) else (None, None)
    is_new, missing, rows = torch.empty_like(order), torch.empty_like(ids), torch.empty_like(ids)
    shape, numbers = ((len(ids),), (_ITEMS,)), (len(ids), first, stop, len(cached))
    launch(kernels.mark_new, *shape, ordered, *search, is_new, *numbers)
    new_so_far = is_new.cumsum(0)
    inputs = ordered, order, new_so_far, row_of if len(row_of) else None, *search
    launch(kernels.write_rows, *shape, *inputs, missing, rows, *numbers, table_rows)
    return missing, new_so_far[-1], rows
