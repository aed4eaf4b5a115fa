"""Numbering the items that the ranks hold, in the order of the ranks."""

import numpy as np

from hpctrain.guard import Guard


def running_total(guard: Guard, count: int) -> tuple[int, int]:
    """Return the sum of `count` over the lower ranks, and over all ranks. Collective."""
    counts = np.concatenate(guard.allgather(np.array([count], np.int64)))
    return int(counts[: guard.rank].sum()), int(counts.sum())
