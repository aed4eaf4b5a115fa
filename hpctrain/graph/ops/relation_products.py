"""Multiplying rows by their relation's matrix, and adding the products to their output nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpctrain.numerics.indexing import added_at, take

_TILES_PER_RELATION = 8  # For a large batch, padding then adds at most an eighth to the rows.


def add_products(
    out: torch.Tensor, dst: torch.Tensor, sizes: list[int], operands: list[torch.Tensor]
) -> torch.Tensor:
    """Return `out` with the products added at `dst`. It may be changed in place.

    The operands are rows and matrices, in turn. The first `sizes[0]` rows are multiplied by the
    first matrix, the next by the second, and so on.
    """
    if out.is_cuda and len(dst):
        return added_at(out, dst, _tiled_products(np.array(sizes), operands).to(out.dtype))
    return _AddEachRelation.apply(out, dst, sizes, *operands)


def _tiled_products(sizes: np.ndarray, operands: list[torch.Tensor]) -> torch.Tensor:
    """Pad each relation's rows to whole tiles, so that one batched product serves all relations."""
    rows = torch.cat(operands[::2], 1) if operands[2:] else operands[0]
    matrices = torch.cat(operands[1::2], 1) if operands[2:] else operands[1]
    # With fewer rows than this, the tiles' copies of the matrices would be larger than the rows.
    least = min(matrices.shape[2], int(sizes.max()))
    height = max(least, len(rows) // (_TILES_PER_RELATION * int(np.count_nonzero(sizes))))
    tiles = -(-sizes // height)
    padding = tiles * height - sizes
    plan = torch.from_numpy(np.stack([sizes, padding.cumsum() - padding, tiles]))
    counts, shifts, tile_counts = plan.to(rows.device, non_blocking=True)
    relations = torch.repeat_interleave(tile_counts, output_size=int(tiles.sum()))
    places = shifts.repeat_interleave(counts, output_size=len(rows))
    places += torch.arange(len(rows), device=rows.device)
    padded = rows.new_zeros(len(relations) * height, rows.shape[1]).index_copy_(0, places, rows)
    by_tile = take(matrices.flatten(1), relations).unflatten(1, matrices.shape[1:])
    products = torch.bmm(padded.unflatten(0, (-1, height)), by_tile)
    return products.flatten(0, 1).index_select(0, places)


class _AddEachRelation(torch.autograd.Function):
    """It works in place, and only one relation's products exist at a time."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        out, dst, sizes, *operands = arguments
        context.mark_dirty(out)
        context.save_for_backward(dst, *operands)
        context.sizes = sizes
        for relation, span in _spans(sizes):
            products = operands[0][span] @ operands[1][relation]
            for rows, matrices in zip(operands[2::2], operands[3::2], strict=True):
                products.addmm_(rows[span], matrices[relation])
            out.index_add_(0, dst[span], products.to(out.dtype))
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (dst, *operands), needs = context.saved_tensors, context.needs_input_grad[3:]
        results = [
            (one.new_zeros if place % 2 else one.new_empty)(one.shape) if needs[place] else None
            for place, one in enumerate(operands)
        ]
        for relation, span in _spans(context.sizes):
            gradient = gradients[0].index_select(0, dst[span]).to(operands[0].dtype)
            for place in range(0, len(operands), 2):
                of_rows, of_matrices = results[place : place + 2]
                if of_rows is not None:
                    torch.mm(gradient, operands[place + 1][relation].T, out=of_rows[span])
                if of_matrices is not None:
                    torch.mm(operands[place][span].T, gradient, out=of_matrices[relation])
        return gradients[0], None, None, *results


def _spans(sizes: list[int]) -> Iterator[tuple[int, slice]]:
    """Yield each relation that has rows, and their range."""
    for relation, stop in enumerate(itertools.accumulate(sizes)):
        if sizes[relation]:
            yield relation, slice(stop - sizes[relation], stop)
