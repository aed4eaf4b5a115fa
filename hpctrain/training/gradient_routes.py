"""How gradients on a GPU reach the other ranks. The guard's header always stays on the host."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist

from hpctrain.cluster import mpi
from hpctrain.cluster.mpi import MPI
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.protocol import header, transfers
from hpctrain.guard.protocol.pending import Transfer
from hpctrain.text import name_ranks, say
from hpctrain.training.devices import gpu_sharers
from hpctrain.training.process_group import init_for_guard

VARIABLE = "HPCTRAIN_GRADIENTS"
ROUTES = {"nccl": "NCCL", "mpi": "CUDA-aware MPI", "host": "the hosts' memory"}
TRIAL_SECONDS = 60.0
_TRIAL_VALUES = 1 << 16

_chosen: weakref.WeakKeyDictionary[Guard, str] = weakref.WeakKeyDictionary()


def route_for(guard: Guard, device: torch.device) -> str | None:
    """Return the route for gradients on a device, or None if they need none. Collective."""
    if device.type != "cuda" and not os.environ.get(VARIABLE):
        return None
    if guard not in _chosen:
        _chosen[guard] = _choose(guard, device)
    return _chosen[guard]


def add_up(guard: Guard, flat: torch.Tensor) -> torch.Tensor:
    """Return the sum of a vector of floats over the ranks, perhaps in place. Collective."""
    route = route_for(guard, flat.device)
    return guard.allreduce(flat) if route is None else _add_up_by(route, guard, flat)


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
        if flat.is_cuda:  # MPI does not wait for CUDA streams.
            torch.cuda.current_stream(flat.device).synchronize()
        guard.internals.transport.run(call, _in_place(guard.internals.transport.payloads, flat))
    return flat


def _in_place(comm: MPI.Intracomm, flat: torch.Tensor) -> Transfer[None]:
    # Open MPI's non-blocking reductions cannot work on GPU memory. The header has shown that all
    # ranks are here, and the watchdog's thread ends a call that still never returns.
    for block in flat.split(transfers.BLOCK_BYTES // flat.element_size()):
        comm.Allreduce(MPI.IN_PLACE, block)
        yield []


def _choose(guard: Guard, device: torch.device) -> str:
    """Take the first route that all ranks can use and that passes a trial, and say which."""
    wanted = guard.broadcast(os.environ.get(VARIABLE))
    if wanted and wanted not in ROUTES:
        raise InputError(f"{VARIABLE} is {wanted!r}.\nSet it to one of: {', '.join(ROUTES)}.")
    reasons = []
    # A route that the user names is tried even if it seems unusable, unless it would crash.
    for route in list(ROUTES)[list(ROUTES).index(wanted or "nccl") : -1]:
        is_forced = route == wanted and (route == "nccl" or device.type == "cpu")
        problem = _agreed(guard, None if is_forced else _obstacle(route, guard, device))
        if not (problem := problem or _agreed(guard, _trial(route, guard, device))):
            break
        reasons.append(f"{ROUTES[route]} is not used: {problem}.")
    else:
        route = "host"
    if guard.rank == 0 and (reasons or not wanted):
        warning = "warning: " * (route == "host" or bool(wanted))
        say("\n".join([f"{warning}gradients travel through {ROUTES[route]}.", *reasons]))
    return route


def _agreed(guard: Guard, problem: str | None) -> str | None:
    """Return the lowest rank's problem on all ranks, with the ranks that have it. Collective."""
    problems = guard.allgather(problem)
    if (first := next(filter(None, problems), None)) is None:
        return None
    ranks = [rank for rank, theirs in enumerate(problems) if theirs == first]
    return first if len(ranks) == guard.size else f"on {name_ranks(ranks)}, {first}"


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
    """Add up a known vector by a route. Return what went wrong, if anything. Collective."""
    values = torch.arange(_TRIAL_VALUES, dtype=torch.float32, device=device) % 7
    flat, expected = values + guard.rank, values * guard.size + sum(range(guard.size))

    def is_right(add: Callable[[], object]) -> bool:
        add()
        return torch.equal(flat, expected)  # This waits for the device.

    passed: bool | None
    with guard.slow(f"trying {ROUTES[route]}", 2 * TRIAL_SECONDS):
        try:
            if route == "mpi":
                passed = is_right(functools.partial(_add_up_by, route, guard, flat))
            else:
                if not dist.is_initialized():
                    init_for_guard(guard, "nccl" if device.type == "cuda" else "gloo")
                passed = _within_deadline(lambda: is_right(lambda: dist.all_reduce(flat)), device)
        except (RuntimeError, MPI.Exception) as error:
            return f"a trial transfer failed ({str(error).strip().splitlines()[0]})"
    if passed is None:
        return f"a trial transfer took more than {TRIAL_SECONDS:g} s"
    return None if passed else "a trial transfer gave a wrong sum"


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
