"""Choosing a rank's number of threads and its GPU."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from hpctrain.cluster.resources import gpu_view
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.placement import ASK_FOR_GPUS, my_gpu, my_threads
from hpctrain.guard.protocol.values import remember_gpu
from hpctrain.text import name_ranks

_sharers: weakref.WeakKeyDictionary[Guard, int] = weakref.WeakKeyDictionary()


def set_threads(guard: Guard) -> int:
    """Make torch use this rank's share of the node's cores, and return it. Collective."""
    torch.set_num_threads(count := my_threads(guard))
    return count


def local_device(guard: Guard, kind: str = "auto") -> torch.device:
    """Return this rank's device, and make it torch's current one. Collective.

    Args:
        guard: An open guard or run.
        kind: "cpu", "cuda" or "auto". With "auto", GPUs are used if every rank has one.

    Raises:
        InputError: `kind` is unknown, or it is "cuda" and a rank has no GPU.
    """
    if kind not in ("auto", "cpu", "cuda"):
        raise InputError(f"the device is {kind!r}. Use auto, cpu or cuda.")
    if kind == "cpu":
        return torch.device("cpu")
    remedy = ASK_FOR_GPUS
    if torch.version.cuda is None and torch.version.hip is None:
        remedy = "This torch is a CPU build: install one for CUDA, or use --device cpu."
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (index := my_gpu(guard, visible, remedy if kind == "cuda" else None)) is None:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    remember_gpu(device := torch.device("cuda", index))
    return device


def gpu_sharers(guard: Guard, device: torch.device) -> int:
    """Return the number of ranks that use this rank's GPU. A guard's first call is collective.

    Under Slurm's device cgroups every rank's GPU has the number 0, so the UUIDs are compared.
    """
    if guard not in _sharers:
        own = None
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            own = guard.hosts[guard.rank], str(getattr(properties, "uuid", (gpu_view(), device)))
        everyone = guard.allgather(own)
        _sharers[guard] = everyone.count(own) if own else 1
    return _sharers[guard]


def fits_on(guard: Guard, device: torch.device, size: int) -> bool:
    """Return whether `size` bytes leave half of this rank's share of a GPU for the model.

    `gpu_sharers` must have been called.
    """
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(
        device
    )  # It is cached.
    return size <= min(free, total // gpu_sharers(guard, device)) // 2


def fits_on_all(guard: Guard, device: torch.device, size: int) -> bool:
    """Return whether `fits_on` is true on all ranks. On GPUs, it is collective."""
    return device.type != "cuda" or bool(guard.allreduce(fits_on(guard, device, size), "min"))


def first_problem(guard: Guard, problem: str | None) -> str | None:
    """Return the lowest rank's problem on all ranks, with the ranks that have it. Collective."""
    problems = guard.allgather(problem)
    if (first := next(filter(None, problems), None)) is None:
        return None
    ranks = [rank for rank, theirs in enumerate(problems) if theirs == first]
    return first if len(ranks) == guard.size else f"on {name_ranks(ranks)}, {first}"


class SideStream:
    """A second CUDA stream, which prepares the next step during this one. A CPU has none."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            torch.cuda.synchronize(device)  # Both streams need the data that was loaded.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Run a block on this stream.

        Keep the tensors that it makes until the host has waited for the step that uses them.
        """
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
