"""The keyed random generator in plain torch.

Torch has no uint64 arithmetic, so the generator of `numerics.keyed` is written here in int64.
Products overflow in the same way in both types. Only the right shift differs.
"""

import numpy as np
import torch

from hpctrain.numerics import keyed


def signed(value: np.uint64) -> int:
    return int(np.uint64(value).view(np.int64))


_GAMMA = signed(keyed.GAMMA)


def shift(x: torch.Tensor, bits: int) -> torch.Tensor:
    """Shift right and fill with zeros, as for an unsigned integer."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _mix(x: torch.Tensor) -> torch.Tensor:
    for bits, factor in zip(keyed.SHIFTS, keyed.FACTORS, strict=False):
        x = (x ^ shift(x, int(bits))) * signed(factor)
    return x ^ shift(x, int(keyed.SHIFTS[2]))


def bits(keys: torch.Tensor, stream: np.uint64) -> torch.Tensor:
    """Return 64 random bits for each key."""
    return _mix(keys.long() * _GAMMA + signed(stream))


def words(keys: torch.Tensor, stream: np.uint64, count: int) -> torch.Tensor:
    """Return the first `count` random 64-bit words of each key's sequence."""
    counters = bits(keys, stream)
    return _mix(counters[:, None] + torch.arange(1, count + 1, device=keys.device) * _GAMMA)
