"""Reading and adding rows by indices that repeat, with the same bits in every run.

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
