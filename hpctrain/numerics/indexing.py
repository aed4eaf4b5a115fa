"""Reading, adding and counting by indices that repeat, with the same bits in every run.

On a GPU, `index_add` and the gradient of `index_select` add in no fixed order.
"""

import torch
from torch.nn import functional


def take(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    if not values.is_cuda:
        return values.index_select(0, index)
    return functional.embedding(index, values) if values.ndim == 2 else values[index]


def added_at(base: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if not base.is_cuda:
        return base.index_add(0, index, values)
    return base.index_put((index,), values, accumulate=True)


def run_starts(ordered: torch.Tensor, count: int) -> torch.Tensor:
    """Return where each number up to `count` starts. Unlike `bincount`, it waits for no GPU."""
    numbers = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
    return torch.searchsorted(ordered, numbers)
