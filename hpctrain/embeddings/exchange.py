"""A step's exchanges with the ranks that own the rows: fetching them, and updating them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hpctrain.embeddings import kernels, memory
from hpctrain.embeddings.fetching import Receipt, fetch_distinct_on_gpu, fetch_on_gpu, fetch_on_host
from hpctrain.embeddings.index import Index
from hpctrain.embeddings.messages import RankedTensor, exchange_tensors
from hpctrain.embeddings.modules import Fetched, ShardedEmbedding
from hpctrain.guard import Guard
from hpctrain.training.devices import gpu_sharers
from hpctrain.training.gradients import own_weight


def tables_of(model: torch.nn.Module) -> list[ShardedEmbedding]:
    return [module for module in model.modules() if isinstance(module, ShardedEmbedding)]


def settle(guard: Guard, modules: Sequence[ShardedEmbedding]) -> None:
    """Allocate this rank's rows, unless they are already allocated."""
    if tables := [module._table for module in modules if not module._table.is_settled]:
        memory.check_fixed(guard, tables)
        with guard.internals.busy("allocating the tables"):
            for table in tables:
                table.settle(guard.rank, guard.size)


def fetch_rows(
    guard: Guard, model: torch.nn.Module, ids: Mapping[ShardedEmbedding, torch.Tensor]
) -> None:
    """Fetch the rows that this rank's next forward pass needs. Collective.

    Each distinct row is sent once. A growing table adds new ids only while it is in training mode
    and gradients are enabled.

    Args:
        guard: An open guard or run.
        model: A sharded table, or a module that contains some.
        ids: The ids for each table. A rank without a batch passes `{}`, and still sends its rows
            to the other ranks.

    Raises:
        ValueError: A key of `ids` is not a table of `model`.
    """
    modules = tables_of(model)
    if not modules or not all(table in modules for table in ids):
        raise ValueError("The keys of ids must be sharded tables inside the model.")
    settle(guard, modules)
    none, on_host = torch.empty(0, dtype=torch.int64), {}
    for module in modules:
        if module._device.type == "cuda":
            gpu_sharers(guard, module._device)
            fetch_on_gpu(guard, module, ids.get(module, none))
        else:
            on_host[module] = ids.get(module, none)
    if on_host:
        fetch_on_host(guard, on_host)


def distinct_rows(
    guard: Guard, module: ShardedEmbedding, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fetch the rows of ids that are all different. Return them, and each id's place. Collective.

    The table must have a fixed size. The module keeps only the rows' gradient, so the rows
    are freed as soon as the caller is done.
    """
    if ids.is_cuda:
        settle(guard, [module])
        rows, places = fetch_distinct_on_gpu(guard, module, ids.long())
    else:
        fetch_rows(guard, module, {module: ids})
        assert module._fetched and len(module._fetched.rows) == len(ids)
        rows, places = module._fetched.rows.detach(), module._fetched.places[:-1]
    stand_in = rows.new_empty(()).expand_as(rows).requires_grad_()
    module._fetched = Fetched(Index(0), torch.tensor([-1]), stand_in)
    return _PassGradient.apply(stand_in, rows), places


class _PassGradient(torch.autograd.Function):
    """Returns `rows`, and gives their gradient to `stand_in`."""

    @staticmethod
    def forward(context: Any, stand_in: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return rows.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def update_rows(guard: Guard, model: torch.nn.Module, weight: Any = 1) -> None:
    """Send the fetched rows' gradients to their owners, who average them and update the rows.

    Collective.

    Args:
        guard: An open guard or run.
        model: The module that was given to `fetch_rows`.
        weight: The denominator of this rank's mean loss, as for `average_gradients`.

    Raises:
        RuntimeError: `fetch_rows` has not been called since the last update.
    """
    modules, weight = tables_of(model), own_weight(guard, weight)
    if not all(module._fetched for module in modules):
        raise RuntimeError("Call fetch_rows before each update_rows.")
    used = [bool(weight and one._fetched and one._fetched.rows.grad is not None) for one in modules]
    total, *users = guard.allreduce(np.array([weight, *used], float))
    shares = [weight / total if is_used else None for is_used in used]
    arrived = exchange_tensors(guard, list(map(_take_gradient, modules, shares)))
    for module, is_used, (rows, counts) in zip(modules, users, arrived, strict=True):
        if is_used:
            module._table.update(*_summed(module._receipt, rows, counts), module.lr)


def _summed(
    receipt: Receipt, rows: torch.Tensor, counts: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct places that the gradients from all ranks are for, and their sums."""
    repeats, places = receipt.repeats, receipt.places
    if repeats is None or len(rows) < len(repeats):
        asked = places if repeats is None else places[repeats]
        if len(rows) < len(asked):  # Adam must not move the rows that have no gradient.
            asked = asked[
                torch.from_numpy(np.repeat(counts > 0, receipt.received)).to(asked.device)
            ]
        places, repeats = torch.unique(asked, return_inverse=True)
    sums = rows.new_zeros(len(places), rows.shape[1])
    if rows.is_cuda:  # Unlike index_add_, this adds in a fixed order.
        sums.index_put_((repeats.to(rows.device, non_blocking=True),), rows, accumulate=True)
    else:
        kernels.add_rows(rows.numpy(), repeats.numpy(), sums.numpy())
    return places, sums


def _take_gradient(module: ShardedEmbedding, share: float | None) -> RankedTensor:
    """Return `share` of the fetched rows' gradient, sorted by owner, and let go of those rows."""
    fetched, module._fetched = module._fetched, None
    assert fetched
    if share is None or fetched.rows.grad is None:
        return fetched.rows.new_empty(0, module.dim), 0 * module._receipt.sent
    scaled, fetched.rows.grad = fetched.rows.grad.mul_(share), None
    return scaled, module._receipt.sent


def require_memory_for(guard: Guard, module: ShardedEmbedding) -> None:
    """Refuse a table of fixed size that will not fit, without allocating it."""
    memory.check_fixed(guard, [module._table])
