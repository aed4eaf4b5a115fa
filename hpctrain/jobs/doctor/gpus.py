"""Checking the GPUs: who has one, whether the kernels are right, and how fast they exchange."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np
import torch

from hpctrain.cluster import resources
from hpctrain.graph.ops.gpu import checking
from hpctrain.guard import Guard
from hpctrain.guard.placement import gpu_index
from hpctrain.jobs.doctor.check import Check
from hpctrain.text import name_bytes, name_ranks
from hpctrain.training import device_routes
from hpctrain.training.devices import local_device

_LARGE_BYTES = 1 << 26
_REPEATS = 5


def granted() -> list[str]:
    """Name the GPUs that this rank was given, whether or not torch can use them."""
    return resources.granted_gpus() or [str(index) for index in range(torch.cuda.device_count())]


def check_gpus(guard: Guard) -> Iterator[Check]:
    """If every rank has a GPU, also run the trials with which training starts."""
    _, shared = gpu_index(guard, len(granted()))
    states = guard.allgather((bool(granted()), torch.cuda.is_available()))
    yield _check_assignment(states, shared)
    if all(map(all, states)):
        device = local_device(guard, "cuda")
        yield _check_kernels(guard, device)
        if guard.size > 1:
            yield _check_route(guard, device)


def _check_assignment(states: list[tuple[bool, bool]], shared: bool) -> Check:
    if unusable := [rank for rank, (given, usable) in enumerate(states) if given and not usable]:
        finding = f"torch {torch.__version__} cannot use the GPUs given to {name_ranks(unusable)}"
        return Check(
            "GPUs", "FAILED", finding, "Install a torch built for this node's CUDA driver."
        )
    without = [rank for rank, (given, _) in enumerate(states) if not given]
    if len(without) == len(states):
        return Check("GPUs", "ok", "none; training runs on the CPU")
    if without or shared:
        finding = f"none for {name_ranks(without)}" if without else "fewer than ranks"
        remedy = "Ask for as many --gpus-per-node as --ntasks-per-node."
        return Check("GPUs", "warning", finding, remedy)
    return Check("GPUs", "ok", "one for each rank")


def _check_kernels(guard: Guard, device: torch.device) -> Check:
    if problem := checking.problem_on_any_rank(guard, device, torch.float32, torch.int32):
        remedy = "Graph models use torch's operations instead. Triton needs a C compiler."
        return Check("GPU kernels", "warning", f"Triton's are not used: {problem}", remedy)
    return Check("GPU kernels", "ok", "Triton's give the results of torch's operations")


def _check_route(guard: Guard, device: torch.device) -> Check:
    route, reasons = device_routes.choice_for(guard, device)
    counts = np.full(guard.size, _LARGE_BYTES // 4 // guard.size)
    data, seconds = torch.zeros(int(counts.sum()), device=device), []
    for _ in range(_REPEATS):
        guard.barrier()
        start = time.perf_counter()
        device_routes.send_rows(guard, data, counts, counts)
        torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    leaving = data.nbytes * (guard.size - 1) / guard.size
    rate = name_bytes(leaving / guard.allreduce(float(np.median(seconds)), "max"))
    finding = f"{rate}/s from each GPU to the others, through {device_routes.ROUTES[route]}"
    remedy = "Give each rank a GPU of its own, with --gpus-per-node. NCCL_DEBUG=INFO shows more."
    status = "warning" if route == "host" else "ok"
    return Check("GPU bandwidth", status, "\n".join([finding, *reasons]), remedy)
