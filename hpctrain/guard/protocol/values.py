"""NumPy arrays, torch tensors and Python objects, as bytes. It does not load torch by itself."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

# The GPU that this rank last used. Torch's current device may be another, and is each thread's own.
_own_devices: dict[str, Any] = {}


def remember_gpu(device: Any) -> None:
    _own_devices[device.type] = device


class Spec(NamedTuple):
    """What is needed to rebuild an array from its bytes."""

    dtype: str
    shape: tuple[int, ...]
    device: str | None  # This is a torch device, or None for a NumPy array.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.storage.itemsize

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds the bytes. It is an integer type if NumPy lacks `dtype`."""
        if self.dtype == "bfloat16":
            return np.dtype(np.uint16)
        return np.dtype(np.uint8 if self.dtype.startswith("float8") else self.dtype)

    def describe(self, any_length: bool = False) -> str:
        sizes = [str(size) for size in self.shape]
        if any_length and sizes:
            sizes[0] = "*"
        return f"{self.dtype}[{','.join(sizes)}]"

    def empty(self) -> np.ndarray:
        return np.empty(self.shape, self.storage)

    def wrap(self, array: np.ndarray) -> Any:
        """Return storage as the kind of array that this describes, sharing memory if it can."""
        if self.device is None:
            return array
        import torch

        tensor = torch.from_numpy(array).view(getattr(torch, self.dtype))
        return tensor.to(_own_devices.get(self.device, self.device))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def spec_of(value: Any) -> Spec | None:
    """Describe a dense array or tensor of numbers. Return None for anything else."""
    if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc":
        return Spec(_name(value.dtype), value.shape, None)
    if is_tensor(value) and value.layout == sys.modules["torch"].strided:
        if value.is_cuda:
            remember_gpu(value.device)
        # The device has no index, so "cuda" means the receiving rank's own.
        return Spec(str(value.dtype).removeprefix("torch."), tuple(value.shape), value.device.type)
    return None


_NAMES: dict[Any, str] = {}


def _name(dtype: np.dtype[Any]) -> str:
    if dtype not in _NAMES:  # NumPy computes the name in Python, which takes microseconds.
        _NAMES[dtype] = dtype.name
    return _NAMES[dtype]


def storage_of(value: Any, spec: Spec) -> np.ndarray:
    """Return an array's contiguous storage on the host, copying only if it has to."""
    if spec.device is None:
        return np.asarray(value, spec.storage, order="C")
    import torch

    tensor = value.detach().resolve_conj().resolve_neg().cpu().contiguous()
    if spec.dtype != _name(spec.storage):
        carrier = torch.int16 if spec.storage.itemsize == 2 else torch.uint8
        return tensor.view(carrier).numpy().view(spec.storage)
    return tensor.numpy()


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
