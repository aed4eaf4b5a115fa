"""Choosing the kernels."""

from __future__ import annotations

from hpctrain.errors import InputError
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics.compiled import compile_once


def choose_ops(shard: Shard, kernels: str) -> Ops:
    """Return the numba or the torch operations, as `kernels` and the device allow. Collective."""
    on_cpu = shard.indices.device.type == "cpu"
    if kernels == "numba" and not on_cpu:
        raise InputError("The numba kernels run on a CPU only.\nAdd --device cpu.")
    if kernels == "torch" or not on_cpu:
        return TorchOps()
    ops = NumbaOps(shard.indices.dtype)
    compile_once(shard.guard, lambda: ops.warm_up(shard.dtype))
    return ops
