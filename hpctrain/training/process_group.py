"""Starting torch.distributed from the guard's ranks."""

from __future__ import annotations

import datetime
import os
import weakref

import torch
import torch.distributed as dist

from hpctrain.cluster import network
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.placement import address_of_rank_0, ranks_here
from hpctrain.training.devices import local_device

OLDEST_TORCH_FOR_MPI = "2.13"
STUCK: weakref.WeakSet[Guard] = weakref.WeakSet()  # These have a transfer that will never end.


def init_process_group(guard: Guard, backend: str | None = None) -> None:
    """Start torch.distributed on the guard's ranks, with no MASTER_ADDR or port to set.

    Collective. It also sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, as torchrun does.
    The process group stays usable after the guard has closed.

    Args:
        guard: An open guard or run.
        backend: A back end of torch.distributed. The default is "nccl" if every rank has a GPU,
            and otherwise "gloo". With "mpi", CPU tensors go over MPI and no socket is opened. Each
            call is then checked before its data is sent, as the guard's own collectives are.

    Raises:
        InputError: The back end is "nccl", and a rank has no GPU. Or it is "mpi", and torch is too
            old for it.
    """
    if backend == "mpi" and torch.__version__ < OLDEST_TORCH_FOR_MPI:  # This compares versions.
        raise InputError(
            f'the back end "mpi" needs torch {OLDEST_TORCH_FOR_MPI} or newer, but this is torch '
            f'{torch.__version__}.\nUpgrade torch, or use init_process_group(guard, "gloo").'
        )
    _start(guard, backend, local_device(guard, {None: "auto", "nccl": "cuda"}.get(backend, "cpu")))


def _start(guard: Guard, backend: str | None, device: torch.device) -> None:
    here = ranks_here(guard)
    os.environ.update(
        RANK=str(guard.rank),
        WORLD_SIZE=str(guard.size),
        LOCAL_RANK=str(device.index if device.type == "cuda" else here.index(guard.rank)),
        LOCAL_WORLD_SIZE=str(len(here)),
    )
    if backend == "mpi":
        from hpctrain.training.mpi_backend import registration  # It needs that newer torch.

        registration.start(guard)
        return
    timeout = datetime.timedelta(seconds=guard.internals.limits.for_a_library(1800))
    one_node = len(here) == guard.size
    store = None
    if guard.rank == 0:
        listener = network.listen(one_node)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            network.LOOPBACK,
            port,
            guard.size,
            True,
            timeout,
            False,
            master_listen_fd=listener.detach(),
        )
    address, port = address_of_rank_0(guard), guard.broadcast(store.port if store else None)
    store = store or dist.TCPStore(address, port, guard.size, False, timeout, False)
    if interface := network.interface_towards(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group(
        backend or ("nccl" if device.type == "cuda" else "gloo"),
        store=store,
        rank=guard.rank,
        world_size=guard.size,
        timeout=timeout,
    )


def init_for_guard(guard: Guard, backend: str, device: torch.device | None = None) -> None:
    """Start torch.distributed until the guard closes, on a device if one is chosen. Collective."""
    if device is None:
        init_process_group(guard, backend)
    else:
        _start(guard, backend, device)
    transport = guard.internals.transport

    def close() -> None:
        # After a failure NCCL's teardown would wait for the other ranks.
        would_hang = guard in STUCK or (transport.failure and backend == "nccl")
        if dist.is_initialized() and not would_hang:
            dist.destroy_process_group()

    guard.internals.resources.callback(close)
