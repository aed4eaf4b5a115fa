"""What the Triton kernels share: their decorator, their launch, and the keyed random generator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from hpctrain.numerics import keyed

# Triton evaluates annotations, and allows only its own types in them.
Pointer: TypeAlias = tl.tensor  # A tensor is passed for it. An optional one may be None.
Count: TypeAlias = tl.tensor  # Its value changes between launches, and causes no compilation.
Tile: TypeAlias = tl.tensor

GAMMA = tl.constexpr(int(keyed.GAMMA))
_FACTOR_1, _FACTOR_2 = (tl.constexpr(int(factor)) for factor in keyed.FACTORS)
_SHIFT_1, _SHIFT_2, _SHIFT_3 = (tl.constexpr(int(bits)) for bits in keyed.SHIFTS)


def kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    varying = [parameter.name for parameter in parameters if parameter.annotation == "Count"]
    return triton.jit(function, do_not_specialize=varying)


def launch(function: Any, extent: tuple[int, ...], tile: tuple[int, ...], *arguments: Any) -> None:
    """Run one program for each tile of `extent`. The tile's sides are the last arguments."""
    if all(extent):
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
            function[tuple(map(triton.cdiv, extent, tile))](*arguments, *tile)


@triton.jit
def span(axis: tl.constexpr, size: tl.constexpr) -> Tile:
    """Return the positions of this program's tile along an axis."""
    return tl.program_id(axis).to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def _mix(x: Tile) -> Tile:
    x = (x ^ (x >> _SHIFT_1)) * _FACTOR_1
    x = (x ^ (x >> _SHIFT_2)) * _FACTOR_2
    return x ^ (x >> _SHIFT_3)


@triton.jit
def _unsigned(x: Tile) -> Tile:
    return x.to(tl.int64).to(tl.uint64, bitcast=True)


@triton.jit
def words(keys: Tile, stream: Count, numbers: Tile) -> Tile:
    """Return the words with these `numbers` of each key's sequence, as `torch_random` does."""
    counters = _mix(_unsigned(keys) * GAMMA + _unsigned(stream))
    return _mix(counters[:, None] + _unsigned(numbers + 1)[None, :] * GAMMA)
