"""Comparing the Triton kernels with the torch operations, on a small batch on the real device."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

import torch

from hpctrain.graph.ops.interface import (
    Aggregation,
    Attention,
    Block,
    Dropout,
    Mean,
    Ops,
    WeightedSum,
)
from hpctrain.graph.ops.relabelling import Resident
from hpctrain.graph.ops.sampling import PaddingOps
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.guard import Guard
from hpctrain.numerics import keyed
from hpctrain.training.devices import first_problem

_TRIAL_SECONDS = 600  # The first trial on a machine compiles the kernels.
_NODES, _SEEDS, _FAN_OUT, _WIDTH = 200, 24, 10, 128


def problem_on_any_rank(
    guard: Guard, device: torch.device, dtype: torch.dtype, id_type: torch.dtype
) -> str | None:
    """Return why the kernels cannot be used, or None if they give torch's results. Collective."""
    with guard.slow("trying the Triton kernels", _TRIAL_SECONDS):
        problem = _problem(device, dtype, id_type)
    return first_problem(guard, problem)


def _problem(device: torch.device, dtype: torch.dtype, id_type: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        from hpctrain.graph.ops.gpu.triton_ops import TritonOps

        both = (_results(ops, device, dtype, id_type) for ops in (TritonOps(), TorchOps()))
        with torch.enable_grad():
            for (name, found), (_, expected) in zip(*both, strict=True):
                if not all(map(_is_close, found, expected)):
                    return f"their result for {name} differs from torch's"
    except Exception as error:  # Triton and its C compiler raise many kinds.
        lines = str(error).strip().splitlines() or [""]
        return f"a trial raised {type(error).__name__} ({lines[-1].strip()[:200]})"
    return None


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point() or found.shape != expected.shape:
        return found.tolist() == expected.tolist()
    # A user's setting may let the matrix products round to 10 bits.
    matmul = torch.backends.cuda.matmul  # Reading its older name raises once the newer one is set.
    is_rounded = (
        matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
    )
    is_exact = expected.dtype == torch.float64 or not is_rounded
    tolerance = 100 * torch.finfo(expected.dtype).eps if is_exact else 1e-2
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _results(
    ops: Ops, device: torch.device, dtype: torch.dtype, id_type: torch.dtype
) -> Iterator[tuple[str, tuple[torch.Tensor, ...]]]:
    """Yield the name and the results of each operation, with their gradients."""
    generator, stream = torch.Generator().manual_seed(0), keyed.key("trial")

    def integers(stop: int, count: int) -> torch.Tensor:
        return torch.randint(stop, (count,), generator=generator)

    def reals(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def with_gradients(out: torch.Tensor, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return out.detach(), *torch.autograd.grad(out, leaves, reals(*out.shape))

    offsets = torch.nn.functional.pad(integers(2 * _FAN_OUT, _NODES).cumsum(0), (1, 0))
    lists = offsets.to(device), integers(_NODES, int(offsets[-1])).to(device, id_type)
    seeds = torch.arange(0, 3 * _SEEDS, 3, dtype=id_type, device=device)
    indptr, neighbours = ops.sample(*lists, seeds, seeds, _FAN_OUT, stream)
    yield "sampling", (indptr, neighbours)
    yield "relabelling", ops.relabel(seeds, neighbours)
    resident = Resident(0, 20, seeds[:0], seeds[10:], 20 + len(seeds[10:]))
    yield "relabelling with a cache", ops.relabel(seeds, neighbours, resident)

    if isinstance(ops, PaddingOps):
        keys, shares = torch.arange(_NODES).to(seeds), seeds.new_tensor([0, _NODES])
        drawn = ops.sample_rows(*lists, keys, 0, seeds, _FAN_OUT, stream)
        yield "sampling on shards", ops.relabel_rows(seeds, drawn, shares, None)[2]
    else:
        yield "sampling on shards", ops.relabel(seeds, neighbours)

    block, table = Block(seeds, indptr, neighbours, seeds), reals(_NODES, _WIDTH).requires_grad_()
    factors = WeightedSum(reals(_SEEDS), reals(_SEEDS), reals(len(neighbours)))
    vectors = (reals(2, 2, _WIDTH) / 16).requires_grad_()
    layers: dict[str, Aggregation] = {
        "GraphSAGE": Mean(),
        "GCN": factors,
        "GAT": Attention(vectors),
    }
    for name, how in layers.items():
        weight, bias = reals(_WIDTH * (1 + (name == "GraphSAGE")), 8), reals(8)
        h = ops.layer((table, table.detach()[:0]), block, how, weight, bias, None)
        yield f"a {name} layer", with_gradients(h, table, *[vectors] * (name == "GAT"))
    keys = torch.arange(_NODES, dtype=id_type, device=device)
    h = ops.activate(table, keys, Dropout.from_rate(0.3, stream))
    yield "dropout", with_gradients(h, table)
