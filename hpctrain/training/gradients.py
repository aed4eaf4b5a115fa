"""Averaging gradients by sample count, so that uneven batches give the one-process gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from hpctrain.checkpoint.dtensors.local import is_dtensor, local_part
from hpctrain.checkpoint.lazy_modules import share_initialized
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.reports import as_number
from hpctrain.training import device_routes

BUCKET_BYTES = 25 << 20


class GradientKinds(NamedTuple):
    """Which parameters have a gradient on some rank. It is the same on all ranks."""

    total_weight: float
    dense: list[torch.Tensor]  # The gradient is dense on at least one rank.
    sparse: list[torch.Tensor]  # The gradient is sparse on every rank that has one.
    has_lazy: bool  # Some rank has a parameter that is not initialized.


def trainable(model: torch.nn.Module | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in _parameters_of(model) if parameter.requires_grad]


def _parameters_of(model: torch.nn.Module | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    # A tied parameter may be listed twice.
    parameters = list(
        dict.fromkeys(model.parameters() if isinstance(model, torch.nn.Module) else model)
    )
    if any(map(is_dtensor, parameters)):
        raise InputError(
            "the model has DTensor parameters, whose shards cannot be averaged over all ranks.\n"
            "Call loss.backward() alone: fully_shard averages the gradients itself."
        )
    return parameters


def own_weight(guard: Guard, weight: Any) -> float:
    number = as_number(weight, "The weight")
    if not 0 <= number < math.inf:
        raise ValueError(f"The weight is {number}. It must be 0 or more.")
    return 0.0 if guard.idle else number


def average_gradients(
    guard: Guard, model: torch.nn.Module | Iterable[torch.Tensor], weight: Any = 1
) -> float:
    """Replace each gradient with its weighted mean over the ranks. Collective.

    The result is the gradient that one process would compute from all ranks' samples. A gradient
    that no rank has stays None, and one that is sparse on all ranks stays sparse.

    Args:
        guard: An open guard or run.
        model: A module, or its parameters in the same order on all ranks.
        weight: The denominator of this rank's mean loss: its number of samples or tokens, or 0 if
            it has none.

    Returns:
        The sum of the ranks' weights.

    Raises:
        ValueError: The weight is negative or not finite.
    """
    parameters, weight = _parameters_of(model), own_weight(guard, weight)
    total, dense, sparse, has_lazy = agree_on_kinds(guard, parameters, weight)
    if guard.size > 1:
        if has_lazy:
            buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
            share_initialized(guard, [*parameters, *buffers])
        for bucket in buckets(dense):
            unflatten(device_routes.add_up(guard, flatten(bucket, weight / total)), bucket)
        for parameter in sparse:
            average_sparse(guard, parameter, weight / total)
    return total


def all_finite(guard: Guard, *values: Any) -> bool:
    """Return whether every value is finite on every rank. Collective.

    All ranks get the same answer, so they can skip a step together.

    Args:
        guard: An open guard or run.
        *values: Numbers, arrays or tensors. None is ignored, and so are an idle rank's values.
    """
    mine = guard.idle or all(
        bool(torch.as_tensor(local_part(value)).isfinite().all())
        for value in values
        if value is not None
    )
    return bool(guard.allreduce(np.array(mine), "min"))


def agree_on_kinds(
    guard: Guard, parameters: Sequence[torch.Tensor], weight: float
) -> GradientKinds:
    """Find out which gradients the ranks have. Collective.

    The gradients of a rank with weight 0 do not count. If no other rank has a gradient for a
    parameter, it is set to None.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    counts = np.zeros(2 + 2 * len(trained))
    counts[:2] = weight, any(map(is_lazy, parameters))
    for index, parameter in enumerate(trained):
        if weight and (gradient := parameter.grad) is not None:
            counts[2 + 2 * index + (gradient.layout != torch.strided)] = 1
    counts = guard.allreduce(counts)
    dense, sparse = [], []
    for parameter, (is_dense, is_sparse) in zip(trained, counts[2:].reshape(-1, 2), strict=True):
        if is_dense:
            dense.append(parameter)
        elif is_sparse:
            sparse.append(parameter)
        else:
            parameter.grad = None
    return GradientKinds(float(counts[0]), dense, sparse, bool(counts[1]))


def buckets(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group parameters of one type and device, with up to `BUCKET_BYTES` in a group."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, parameter.device
        group, size = filling.get(kind, ([], 0))
        if not group or size + parameter.nbytes > BUCKET_BYTES:
            groups.append(group := [])
            size = 0
        group.append(parameter)
        filling[kind] = group, size + parameter.nbytes
    return groups


@torch.no_grad()
def flatten(bucket: Sequence[torch.Tensor], scale: float) -> torch.Tensor:
    """Return a bucket's gradients times `scale` as one vector, in float32 or a wider type."""
    dtype = torch.promote_types(bucket[0].dtype, torch.float32)
    if scale and (gradients := _flat_on_gpu(bucket, dtype)):
        return torch.cat(gradients).mul_(scale)
    sizes = [parameter.numel() for parameter in bucket]
    flat = torch.empty(sum(sizes), dtype=dtype, device=bucket[0].device)
    for parameter, piece in zip(bucket, flat.split(sizes), strict=True):
        if parameter.grad is None or scale == 0:  # An empty batch's gradient may be NaN.
            piece.zero_()
        else:
            torch.mul(parameter.grad.to_dense().to(dtype), scale, out=piece.view(parameter.shape))
    return flat


@torch.no_grad()
def unflatten(flat: torch.Tensor, bucket: Sequence[torch.Tensor]) -> None:
    sizes = [parameter.numel() for parameter in bucket]
    if gradients := _flat_on_gpu(bucket, flat.dtype):
        torch.split_with_sizes_copy(flat, sizes, out=gradients)
        return
    for parameter, piece in zip(bucket, flat.split(sizes), strict=True):
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter)
        parameter.grad.copy_(piece.view(parameter.shape))


def _flat_on_gpu(bucket: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """Return the gradients as vectors, if one launch can copy them all, or else nothing."""
    gradients = [parameter.grad for parameter in bucket if parameter.grad is not None]
    is_plain = len(gradients) == len(bucket) and all(
        one.is_cuda and one.layout == torch.strided and one.dtype == dtype and one.is_contiguous()
        for one in gradients
    )
    return [gradient.view(-1) for gradient in gradients] if is_plain else []


@torch.no_grad()
def average_sparse(guard: Guard, parameter: torch.Tensor, scale: float) -> None:
    """Sum the ranks' sparse gradients, each times its `scale`. Collective."""
    mine = None
    if parameter.grad is not None and scale:
        gradient = parameter.grad.to_sparse_coo().coalesce()
        mine = gradient.indices().T, gradient.values() * scale
    indices, values = (
        torch.cat([rows for rows in guard.allgather(mine and mine[part]) if rows is not None])
        for part in (0, 1)
    )
    total = torch.sparse_coo_tensor(
        indices.T, values, parameter.shape, device=parameter.device, check_invariants=False
    ).coalesce()
    is_compressed = parameter.layout not in (torch.strided, torch.sparse_coo)
    parameter.grad = total.to_sparse(layout=parameter.layout) if is_compressed else total
