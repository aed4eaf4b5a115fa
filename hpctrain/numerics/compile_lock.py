"""Letting one process of a node compile a kernel, while the others wait to load it from the cache.

Partitioning needs this: its kernels' types depend on the graph, so it cannot compile them ahead.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import xxhash

T = TypeVar("T")

_LONGEST_WAIT = 30.0  # Seconds. The process that compiles may belong to a job that is suspended.


@contextlib.contextmanager
def compile_lock(name: str, load: Callable[[], T | None]) -> Iterator[T | None]:
    """Yield what `load` finds in the cache. If that is None, no other process is in the block.

    Any number of processes may load at once, but not while one of them writes to the cache.
    """
    byte, deadline = xxhash.xxh32_intdigest(name.encode()), time.monotonic() + _LONGEST_WAIT
    try:
        while not (_lock(byte, fcntl.LOCK_SH) and (found := load()) is not None):
            _lock(byte, fcntl.LOCK_UN)
            if _lock(byte, fcntl.LOCK_EX) or time.monotonic() > deadline:
                found = load()  # Another process may have just compiled it.
                break
            time.sleep(0.01)
        yield found
    finally:
        _lock(byte, fcntl.LOCK_UN)


def _lock(byte: int, mode: int) -> bool:
    """Return False if another process is in the way. Without locks, every process compiles."""
    try:
        fcntl.lockf(_lock_file(), mode if mode == fcntl.LOCK_UN else mode | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@functools.cache
def _lock_file() -> int:
    """Open the file once, because closing any descriptor of it would drop this process's locks."""
    path = os.path.join(tempfile.gettempdir(), f"hpctrain-{os.getuid()}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
