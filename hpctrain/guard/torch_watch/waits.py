"""Telling from a thread's stack whether it waits in torch.distributed."""

from __future__ import annotations

import linecache
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import NamedTuple

from hpctrain.guard.torch_watch.groups import C10D
from hpctrain.guard.watchdog import sites

_SETUP = ("init_process_group", "new_group")
_IDLE_CPU_SECONDS = 2e-5  # A thread that has woken up even once has used more.


class Wait(NamedTuple):
    """A call in which a thread may be waiting for other ranks."""

    name: str
    # This is "collective" (it cannot return before its collective ends), "peer" (a send or recv),
    # "setup", or "unknown" (perhaps the wait for an asynchronous call).
    kind: str
    rank: int | None = None  # This is the peer or the root. For a setup it is the world's size.
    group: tuple[str, tuple[int, ...]] | None = None  # It is making a Gloo group: name and ranks.


class ThreadSampler:
    """Follows the thread that made it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._cpu_seconds = 0.0
        self._point: object = None

    def has_moved(self) -> bool:
        """Return whether the thread has run since the last call. Retrying a setup is not moving."""
        frame = sites.frame_of(self.thread)
        if frame is None:
            return True
        before = self._point, self._cpu_seconds
        self._point = frame.f_code, frame.f_lasti
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_seconds = time.clock_gettime(time.pthread_getcpuclockid(self.thread))
        has_run = self._cpu_seconds - before[1] > _IDLE_CPU_SECONDS
        if self._point != before[0]:
            return True
        return has_run and not any(
            outer.f_code.co_name in _SETUP for outer in _frames_in_torch(frame)
        )

    def wait(self) -> Wait | None:
        """Return the call that the thread is in. Call it only if the thread has not moved."""
        frame = sites.frame_of(self.thread)
        if frame is None:
            return None
        frames = _frames_in_torch(frame)
        in_c10d = [outer for outer in frames if outer.f_globals.get("__name__") == C10D]
        if in_c10d:
            return _wait_in_c10d(in_c10d[0], in_c10d[-1])._replace(group=_new_group(in_c10d))
        if frame.f_code.co_name == "_engine_run_backward":
            return Wait("backward()", "collective")
        for outer in frames:
            if outer.f_globals["__name__"].startswith(("torch.distributed", "torch.nn.parallel")):
                return Wait(f"{outer.f_code.co_name}()", "collective")
        is_python = sites.owner_of(frame.f_code.co_filename) is sites.Owner.PLUMBING and not frames
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return Wait("wait()", "unknown") if ".wait(" in line and not is_python else None

    def is_alone(self) -> bool:
        """Return whether no other thread of the program could make the call that others need."""
        for thread in threading.enumerate():
            if thread.ident != self.thread and (frame := sites.frame_of(thread.ident)):
                paths = (outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame))
                if not thread.daemon or sites.Owner.USER in map(sites.owner_of, paths):
                    return False
        return True


def _frames_in_torch(innermost: FrameType) -> list[FrameType]:
    """Return torch's frames, from the innermost one out to the first of another library."""
    frames = []
    for frame, _ in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("torch."):
            frames.append(frame)
        elif module != "typing_extensions":
            break
    return frames


def _wait_in_c10d(inner: FrameType, outer: FrameType) -> Wait:
    name, call = inner.f_code.co_name, outer.f_code.co_name
    if call in _SETUP:
        size = outer.f_locals.get("world_size")
        if size == -1 and outer.f_locals.get("init_method") == "env://":
            size = int(os.environ.get("WORLD_SIZE", 0))
        return Wait(f"{call}()", "setup", size)
    if name in ("send", "recv"):
        values = inner.f_locals
        peer = values.get("dst", values.get("src")) if values.get("group") is None else None
        if peer is None:
            peer = _global_rank(inner)
        return Wait(f"{call}()", "peer", peer)
    if name == "monitored_barrier":  # It has a deadline and a message of its own.
        return Wait(f"{call}()", "unknown")
    return Wait(f"{call}()", "collective", _global_rank(inner))


def _new_group(frames: list[FrameType]) -> tuple[str, tuple[int, ...]] | None:
    """Return the subgroup that is being made, if it cannot be made without all of its ranks."""
    if frames[0].f_code.co_name != "_new_process_group_helper":
        return None
    values = frames[0].f_locals
    name, ranks = values.get("group_name"), values.get("global_ranks_in_group")
    is_lazy = "TORCH_GLOO_LAZY_INIT" in os.environ
    is_waiting = values.get("backend_str") == "gloo" and not is_lazy
    return (name, tuple(ranks)) if name and ranks and is_waiting else None


def _global_rank(frame: FrameType) -> int | None:
    """Return the `src` or `dst` of a call, as a rank of the default group."""
    values = frame.f_locals
    rank = values.get("group_src", values.get("group_dst"))
    if rank is None or values.get("group") is None:
        return rank
    try:
        return sys.modules[C10D].get_global_rank(values["group"], rank)
    except ValueError:  # The group has been destroyed.
        return None
