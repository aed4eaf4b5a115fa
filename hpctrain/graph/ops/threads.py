"""Sharing a kernel's rows among torch's threads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# Fewer rows are not worth waking a thread for, and more do not fit in a core's cache.
ROWS_PER_THREAD = 512
MANY_RANGES = 16  # This is `per_thread` for long work whose ranges cost little to begin.


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "hpctrain-kernel")


def map_ranges(work: Callable[[int, int], Result], count: int, per_thread: int = 1) -> list[Result]:
    """Call `work(low, high)` on ranges of `count` rows, in parallel. Return the results in order.

    With several ranges `per_thread`, a thread on a faster core takes more of them. The ranges
    depend only on the numbers of rows and threads.
    """
    if count < 2 * ROWS_PER_THREAD or (threads := torch.get_num_threads()) == 1:
        return [work(0, count)]
    pieces = min(threads * per_thread, count // ROWS_PER_THREAD)
    waiting = iter(range(pieces))  # Taking its next item is atomic.
    results: dict[int, Result] = {}

    def take_ranges() -> None:
        for piece in waiting:
            results[piece] = work(count * piece // pieces, count * (piece + 1) // pieces)

    futures = [_pool(threads).submit(take_ranges) for _ in range(min(threads, pieces) - 1)]
    take_ranges()
    for future in futures:
        future.result()
    return [results[piece] for piece in range(pieces)]


def run_kernel(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    converted = [
        arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in arguments
    ]
    map_ranges(functools.partial(kernel, *converted), count)
