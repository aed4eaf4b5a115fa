"""Choosing the kernels."""

from __future__ import annotations

import os

import torch

from hpctrain.errors import InputError
from hpctrain.graph.ops.gpu import checking
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics.compiled import compile_once
from hpctrain.text import say


def require_usable(kernels: str, device: torch.device) -> None:
    on_cpu = device.type == "cpu"
    if kernels == "numba" and not on_cpu:
        raise InputError("The numba kernels run on a CPU only.\nAdd --device cpu.")
    if kernels == "triton" and on_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError(
            "The Triton kernels need a GPU, and this job is on CPUs.\nLeave out --kernels."
        )


def choose_ops(shard: Shard, kernels: str) -> Ops:
    """Return the operations that `kernels` names, as far as the device allows. Collective."""
    if kernels == "torch":
        return TorchOps()
    if kernels == "triton" or shard.indices.is_cuda:
        return _triton_if_right(shard)
    ops = NumbaOps(shard.indices.dtype)
    compile_once(shard.guard, lambda: ops.warm_up(shard.dtype))
    return ops


def _triton_if_right(shard: Shard) -> Ops:
    """All ranks use the Triton kernels if they pass their trial on every rank."""
    guard, ids = shard.guard, shard.indices
    if problem := checking.problem_on_any_rank(guard, ids.device, shard.dtype, ids.dtype):
        if guard.rank == 0:
            say(
                f"warning: the Triton kernels are not used: {problem}. Torch's own operations take "
                "their place.\nPass --kernels torch to choose those without a trial."
            )
        return TorchOps()
    from hpctrain.graph.ops.gpu.triton_ops import TritonOps

    return TritonOps()
