"""Asking the rows' owners for them, from the host or from a GPU. The functions are collective."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.embeddings import memory
from hpctrain.embeddings.index import DeviceIndex, Index
from hpctrain.embeddings.messages import exchange_arrays
from hpctrain.embeddings.modules import Fetched, ShardedEmbedding
from hpctrain.embeddings.table import GrowingTable
from hpctrain.guard import Guard
from hpctrain.text import say
from hpctrain.training.device_routes import send_rows
from hpctrain.training.devices import fits_on
from hpctrain.training.tensor_routes import DeviceRoute


class Receipt(NamedTuple):
    """What an owner must know to apply the gradients of the rows that it has sent."""

    sent: np.ndarray  # This is the number of ids sent to each rank.
    received: np.ndarray  # This is the number of ids received from each rank.
    repeats: torch.Tensor | None  # This is each received id's index in `places`, if they differ.
    places: torch.Tensor  # These are places in this rank's table.


def fetch_on_host(guard: Guard, ids: Mapping[ShardedEmbedding, torch.Tensor]) -> None:
    """Fetch the rows of tables that are on the CPU. One exchange serves all of them."""
    indexes, orders, requests = [], [], []
    for module, given in ids.items():
        wanted = module._row_ids(given).numpy()
        index = Index(len(wanted))
        places, distinct = index.add(wanted), index.ids[: index.count]
        owners = module._table.owners(distinct, guard.size)
        order = np.argsort(owners.astype(np.min_scalar_type(guard.size)), kind="stable")
        times = np.bincount(places, minlength=index.count) * (not guard.idle)
        asked = np.stack([distinct[order], times[order]], axis=1)
        indexes.append(index)
        orders.append(order)
        requests.append((asked, np.bincount(owners, minlength=guard.size)))

    responses = []
    arrived = exchange_arrays(guard, requests, None)
    for module, (_, sent), (asked, received) in zip(ids, requests, arrived, strict=True):
        table, index, counts = module._table, Index(len(asked)), None
        repeats = index.add(np.ascontiguousarray(asked[:, 0]))
        if _may_grow(guard, module):
            counts = np.bincount(repeats, asked[:, 1], index.count).astype(np.int64)
        places = table.places(index.ids[: index.count], counts)
        module._receipt = Receipt(sent, received, *map(torch.from_numpy, (repeats, places)))
        _place(guard, module)
        responses.append((table.rows(torch.from_numpy(places[repeats])).numpy(), received))

    replies = exchange_arrays(guard, responses, [sent for _, sent in requests])
    for module, index, order, (rows, _) in zip(ids, indexes, orders, replies, strict=True):
        places = np.full(len(order) + 1, -1)
        places[order] = np.arange(len(order))
        fetched = torch.from_numpy(rows).requires_grad_()
        module._fetched = Fetched(index, torch.from_numpy(places), fetched)


def fetch_on_gpu(guard: Guard, module: ShardedEmbedding, ids: torch.Tensor) -> None:
    """Fetch the rows of a table that is on a GPU. The host reads only the ids that have no row."""
    table = module._table
    distinct, times = torch.unique(module._row_ids(ids), return_counts=True)
    route = DeviceRoute(guard, distinct, table.owners_on_gpu(distinct, guard.size))
    asked, repeats = torch.unique(route.asked, return_inverse=True)
    counts = torch.zeros_like(asked)
    if table.shape.min_count > 1:
        counts.index_add_(0, repeats, route.push(times * (not guard.idle)))
    _place(guard, module)
    places = table.places_on_gpu(asked, counts if _may_grow(guard, module) else None)
    _place(guard, module)  # The table may have gained rows.
    module._receipt = Receipt(route.sent, route.received, repeats, places)
    rows, arrivals = _reply(guard, module, route, places[repeats])
    positions = torch.nn.functional.pad(arrivals, (0, 1), value=-1)
    module._fetched = Fetched(DeviceIndex(distinct), positions, rows.requires_grad_())


def fetch_distinct_on_gpu(
    guard: Guard, module: ShardedEmbedding, ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows of different ids in a table of fixed size, and each id's place among them."""
    _place(guard, module)
    route = DeviceRoute(guard, ids, module._table.owners_on_gpu(ids, guard.size))
    places = module._table.places_on_gpu(route.asked, None)
    module._receipt = Receipt(route.sent, route.received, None, places)
    return _reply(guard, module, route, places)


def _reply(
    guard: Guard, module: ShardedEmbedding, route: DeviceRoute, places: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send the rows at `places`. Return the rows that arrive, and the position of each id's row."""
    own = module._table.rows(places).to(places.device)
    rows = send_rows(guard, own, route.received, route.sent)
    return rows, route.in_order(torch.arange(len(rows), device=rows.device))


def _place(guard: Guard, module: ShardedEmbedding) -> None:
    fits = functools.partial(fits_on, guard, module._device)
    if module._table.move_to(module._device, fits) and guard.rank == 0:
        say(
            "warning: a table's rows do not fit in half of the GPU's free memory, so they are kept "
            "on the host.\nEach step now copies its rows. More ranks would have room for them."
        )


def _may_grow(guard: Guard, module: ShardedEmbedding) -> bool:
    """Return whether the table takes new ids now. If so, tell it how to check its memory."""
    table = module._table
    if not (module.training and torch.is_grad_enabled() and isinstance(table, GrowingTable)):
        return False
    table.afford = functools.partial(memory.afford, guard, table)
    return True
