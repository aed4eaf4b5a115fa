"""How tensors on a GPU reach the other ranks. The guard's header always stays on the host."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hpctrain.cluster import mpi
from hpctrain.cluster.mpi import MPI
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.protocol import header, transfers
from hpctrain.guard.protocol.pending import Transfer
from hpctrain.text import say
from hpctrain.training.devices import first_problem, gpu_sharers
from hpctrain.training.process_group import STUCK, init_for_guard

VARIABLE = "HPCTRAIN_GRADIENTS"
ROUTES = {"nccl": "NCCL", "mpi": "CUDA-aware MPI", "host": "the hosts' memory"}
ROUTED_DEVICES = ("cuda",)
TRIAL_SECONDS = 60.0
_TRIAL_VALUES = 1 << 16
LARGEST_MPI_BYTES = 2**31 - 1  # MPI counts are 32-bit in most libraries.

_chosen: weakref.WeakKeyDictionary[Guard, tuple[str, list[str]]] = weakref.WeakKeyDictionary()


def route_for(guard: Guard, device: torch.device) -> str | None:
    """Return the route for tensors on a device, or None if they need none. Collective."""
    if guard.size == 1 or device.type not in ROUTED_DEVICES:
        return None
    if guard not in _chosen:
        route, reasons = choice_for(guard, device)
        wanted = os.environ.get(VARIABLE)
        if guard.rank == 0 and (reasons or not wanted):
            warning = "warning: " * (route == "host" or bool(wanted))
            choice = f"{warning}tensors on the GPUs travel through {ROUTES[route]}."
            say("\n".join([choice, *reasons]))
    return _chosen[guard][0]


def choice_for(guard: Guard, device: torch.device) -> tuple[str, list[str]]:
    """Return the route, and why each faster one is not used. A guard's first call is collective."""
    if guard not in _chosen:
        _chosen[guard] = _choose(guard, device)
    return _chosen[guard]


def add_up(guard: Guard, flat: torch.Tensor) -> torch.Tensor:
    """Return the sum of a vector of floats over the ranks, perhaps in place. Collective."""
    route = route_for(guard, flat.device)
    return guard.allreduce(flat) if route is None else _add_up_by(route, guard, flat)


def send_rows(
    guard: Guard, rows: torch.Tensor, sent: np.ndarray, received: np.ndarray
) -> torch.Tensor:
    """Send the next `sent[r]` rows to each rank r, and return the `received[r]` from each.

    Collective.
    """
    if guard.size == 1:
        return rows
    return _send_by(route_for(guard, rows.device) or "host", guard, rows, sent, received)


def announce(guard: Guard, call: str) -> None:
    """Check that all ranks are about to make the same transfers outside the guard. Collective."""
    guard.internals.transport.check(call, header.pack(call))


def _add_up_by(route: str, guard: Guard, flat: torch.Tensor) -> torch.Tensor:
    if route == "host":
        staged = torch.empty_like(flat, device="cpu", pin_memory=flat.is_cuda).copy_(flat)
        return flat.copy_(staged.copy_(guard.allreduce(staged)))
    call = f"allreduce({str(flat.dtype).removeprefix('torch.')}[{len(flat)}]) by {route}"
    announce(guard, call)
    if route == "nccl":
        dist.all_reduce(flat)
    else:
        _wait_for(flat)
        guard.internals.transport.run(call, _in_place(guard.internals.transport.payloads, flat))
    return flat


def _send_by(
    route: str, guard: Guard, rows: torch.Tensor, sent: np.ndarray, received: np.ndarray
) -> torch.Tensor:
    rows, out = rows.contiguous(), rows.new_empty(int(received.sum()), *rows.shape[1:])
    if route != "host":
        call, form = f"alltoall by {route}", f"{rows.dtype}{list(rows.shape[1:])}"
        is_large = route == "mpi" and max(rows.nbytes, out.nbytes) > LARGEST_MPI_BYTES
        seen = guard.internals.transport.check(call, header.pack(call, form, value=is_large))
        route = "host" if seen.value else route
    if route == "host":
        staged = torch.empty_like(rows, device="cpu", pin_memory=rows.is_cuda).copy_(rows)
        arrived, _ = guard.internals.exchange_rows(staged.numpy(), sent, received)
        return out.copy_(torch.from_numpy(arrived))
    if route == "nccl":
        dist.all_to_all_single(out, rows, received.tolist(), sent.tolist())
    else:
        _wait_for(rows)
        transport = guard.internals.transport
        transport.run(call, _all_to_all(transport.payloads, rows, sent, out, received))
    return out


def _wait_for(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:  # MPI does not wait for CUDA streams.
        torch.cuda.current_stream(tensor.device).synchronize()


def _all_to_all(
    comm: MPI.Intracomm,
    rows: torch.Tensor,
    sent: np.ndarray,
    out: torch.Tensor,
    received: np.ndarray,
) -> Transfer[None]:
    def message(tensor: torch.Tensor, counts: np.ndarray) -> Any:
        sizes = counts * tensor[:1].nbytes
        return _memory_of(tensor), (sizes.tolist(), (sizes.cumsum() - sizes).tolist()), MPI.BYTE

    comm.Alltoallv(message(rows, sent), message(out, received))
    yield []


def _memory_of(tensor: torch.Tensor) -> MPI.buffer:
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)


def _in_place(comm: MPI.Intracomm, flat: torch.Tensor) -> Transfer[None]:
    # Open MPI's non-blocking reductions cannot work on GPU memory. The header has shown that all
    # ranks are here, and the watchdog's thread ends a call that still never returns.
    kind = MPI.Datatype.fromcode(np.dtype(str(flat.dtype).removeprefix("torch.")).char)
    for block in flat.split(transfers.BLOCK_BYTES // flat.element_size()):
        comm.Allreduce(MPI.IN_PLACE, [_memory_of(block), kind])
        yield []


def _choose(guard: Guard, device: torch.device) -> tuple[str, list[str]]:
    """Take the first route that all ranks can use and that passes a trial."""
    wanted = guard.broadcast(os.environ.get(VARIABLE))
    if wanted and wanted not in ROUTES:
        raise InputError(f"{VARIABLE} is {wanted!r}.\nSet it to one of: {', '.join(ROUTES)}.")
    reasons: list[str] = []
    # A route that the user names is tried even if it seems unusable, unless it would crash.
    for route in list(ROUTES)[list(ROUTES).index(wanted or "nccl") : -1]:
        is_forced = route == wanted and (route == "nccl" or device.type == "cpu")
        problem = first_problem(guard, None if is_forced else _obstacle(route, guard, device))
        if not (problem := problem or first_problem(guard, _trial(route, guard, device))):
            return route, reasons
        reasons.append(f"{ROUTES[route]} is not used: {problem}.")
        if device.type == "cuda":
            _require_idle(guard, device, reasons[-1])
    return "host", reasons


def _require_idle(guard: Guard, device: torch.device, reason: str) -> None:
    """A transfer that is stuck on a GPU would block every other route too. Collective."""

    def wait() -> bool:
        torch.cuda.synchronize(device)
        return True

    with guard.slow("waiting for the GPU", 2 * TRIAL_SECONDS):
        is_idle = bool(_within_deadline(wait, device))
    if not guard.allreduce(is_idle, "min"):
        STUCK.add(guard)
        raise InputError(
            f"{reason} The transfer still blocks a GPU.\n"
            f"Set NCCL_P2P_DISABLE=1, or {VARIABLE}=host, and start the job again."
        )


def _obstacle(route: str, guard: Guard, device: torch.device) -> str | None:
    if route == "mpi":
        return None if mpi.is_cuda_aware() else "this MPI library is not CUDA-aware"
    if gpu_sharers(guard, device) > 1:
        return "ranks share a GPU"
    if dist.is_initialized():
        has_same_ranks = (dist.get_world_size(), dist.get_rank()) == (guard.size, guard.rank)
        is_usable = has_same_ranks and "nccl" in dist.get_backend()
        return None if is_usable else "torch.distributed runs with other ranks or another back end"
    if mpi.has_ulfm():
        return "it would hang when a rank dies"
    return None if dist.is_nccl_available() else "this torch lacks it"


def _trial(route: str, guard: Guard, device: torch.device) -> str | None:
    """Add up and exchange known values by a route. Return what went wrong, if any. Collective.

    NCCL connects two ranks when they first talk, so a sum does not prove an exchange's links.
    """
    values = torch.arange(_TRIAL_VALUES, dtype=torch.float32, device=device) % 7
    flat, expected = values + guard.rank, values * guard.size + sum(range(guard.size))

    ranks, ones = torch.arange(guard.size, device=device), np.ones(guard.size, np.int64)
    letters = ranks * guard.size + guard.rank

    def is_right() -> bool:
        if route == "mpi":
            _add_up_by(route, guard, flat)
            arrived = _send_by(route, guard, letters, ones, ones)
        else:  # This runs on another thread, which must not use the guard.
            dist.all_reduce(flat)
            dist.all_to_all_single(arrived := torch.empty_like(letters), letters)
        # The comparison waits for the device.
        return torch.equal(flat, expected) and torch.equal(arrived, guard.rank * guard.size + ranks)

    passed: bool | None
    with guard.slow(f"trying {ROUTES[route]}", 2 * TRIAL_SECONDS):
        try:
            if route == "mpi":
                passed = is_right()
            else:
                if not dist.is_initialized():
                    init_for_guard(guard, "nccl" if device.type == "cuda" else "gloo", device)
                passed = _within_deadline(is_right, device)
        except (RuntimeError, MPI.Exception) as error:
            return f"a trial transfer failed ({str(error).strip().splitlines()[0]})"
    if passed is None:
        return f"a trial transfer took more than {TRIAL_SECONDS:g} s"
    return None if passed else "a trial transfer gave a wrong result"


def _within_deadline(work: Callable[[], bool], device: torch.device) -> bool | None:
    """Return the result of `work`, or None if it is late. NCCL's first call cannot be cancelled."""
    result: Future[bool] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="hpctrain-trial", daemon=True)
    thread.start()
    thread.join(TRIAL_SECONDS)
    return result.result() if result.done() else None
