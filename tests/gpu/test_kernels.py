"""The Triton kernels against the CPU's."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from layer_cases import DROPOUT, KINDS, Case, assert_matches_twin

from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.ops.relabelling import Resident
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.numerics import keyed

pytestmark = pytest.mark.gpu

ID_TYPES = st.sampled_from([torch.int32, torch.int64])


def triton_ops():
    from hpctrain.graph.ops.gpu.triton_ops import TritonOps

    return TritonOps()


def on_gpu(*values):
    return [one.cuda() if isinstance(one, torch.Tensor) else one for one in values]


def listed(tensors):
    return [tensor.tolist() for tensor in tensors]


def random_lists(rng, nodes, id_type):
    """Return neighbour lists of which some are empty, and the first is a hub's."""
    lengths = rng.integers(0, 40, nodes) * rng.integers(0, 2, nodes)
    lengths[0] = 3000
    indptr = torch.from_numpy(np.r_[0, lengths.cumsum()])
    return indptr, torch.from_numpy(rng.integers(0, nodes, lengths.sum())).to(id_type)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(0, 300), st.sampled_from([-1, 1, 5, 16, 25, 200]), ID_TYPES)
@example(0, 1100, 2, torch.int32)
@example(0, 20, 128, torch.int64)
def test_the_samples_are_those_of_the_cpu(seed, count, fan_out, id_type):
    rng, cpu, gpu = np.random.default_rng(seed), NumbaOps(id_type), triton_ops()
    rows = torch.from_numpy(np.sort(rng.permutation(count + 9)[:count])).to(id_type)
    keys = rows * (torch.iinfo(id_type).max // 2000)
    arguments = *random_lists(rng, count + 9, id_type), rows, keys, fan_out, keyed.key(seed)
    indptr, drawn = cpu.sample(*arguments)
    assert listed(gpu.sample(*on_gpu(*arguments))) == listed([indptr, drawn])
    found = gpu.relabel_padded(rows.cuda(), *gpu.sample_padded(*on_gpu(*arguments)))
    assert listed(found) == listed(cpu.relabel(rows, drawn))
    if 0 < fan_out <= 128:
        every_key, shares = keys.new_zeros(count + 9), rows.new_tensor([0, 7, count + 9])
        every_key[rows] = keys
        table = gpu.sample_rows(*on_gpu(*arguments[:2], every_key, 50, rows + 50), *arguments[4:])
        *unpacked, again, bounds = gpu.relabel_rows(rows.cuda(), table, shares.cuda(), None)
        assert listed([*unpacked, *again]) == listed([indptr, keys, *found])
        assert bounds.tolist() == torch.searchsorted(found[0].cpu(), shares).tolist()


@settings(max_examples=12)
@given(st.integers(0, 2500), st.integers(0, 40), st.integers(0, 30), st.booleans(), ID_TYPES)
def test_relabelling_gives_the_rows_of_the_cpu(count, local, cached, has_row_of, id_type):
    rng, base = np.random.default_rng(count), torch.iinfo(id_type).max // 4
    ids, copies, row_of = (
        torch.from_numpy(values).to(id_type)
        for values in (
            base + rng.integers(0, 200, count),
            base + np.sort(rng.permutation(np.r_[:50, 90:200])[:cached]),
            rng.permutation(local * has_row_of),
        )
    )
    resident = Resident(base + 50, base + 50 + local, row_of, copies, local + cached)
    found = triton_ops().relabel(*on_gpu(ids[:9], ids[9:]), Resident(*on_gpu(*resident)))
    assert listed(found) == listed(NumbaOps(id_type).relabel(ids[:9], ids[9:], resident))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "dtype", "stored"),
    [
        ((0, 3, 4, 2), torch.float32, None),
        ((1, 1, 9, 1), torch.float64, None),
        ((70, 7, 130, 2), torch.float32, None),
        ((70, 5, 12, 3), torch.float64, None),
        ((9, 130, 6, 2), torch.float32, torch.float16),
        ((9, 3, 6, 2), torch.float64, torch.float64),
    ],
    ids=str,
)
def test_a_layer_has_the_outputs_and_gradients_of_torchs(kind, shape, dtype, stored):
    assert_matches_twin(Case(kind, *shape), triton_ops(), dtype, stored=stored, device="cuda")


@pytest.mark.parametrize("kind", KINDS)
def test_torchs_operations_give_the_same_layer_on_a_gpu(kind):
    for stored in (None, torch.float16):
        case = Case(kind, 700, 20, 12, 3)
        assert_matches_twin(case, TorchOps(), torch.float64, stored=stored, device="cuda")


def test_attention_survives_scores_whose_exponentials_overflow():
    case = Case("attention", 20, 3, 4, 2)
    case.parameters[2] *= 2000
    found = case.results(triton_ops(), torch.float64, device="cuda")
    torch.testing.assert_close(found, case.results(NumbaOps(torch.int32), torch.float64))


def test_dropout_drops_the_units_that_the_cpu_drops_and_keeps_nan():
    h, keys = torch.randn(40, 261, generator=torch.manual_seed(0)), torch.arange(40).int() * 999
    h[3] = torch.nan
    found = triton_ops().activate(h.cuda(), keys.cuda(), DROPOUT).cpu()
    expected = NumbaOps(torch.int32).activate(h, keys, DROPOUT)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("operation", ["segment_sums", "segment_dots"])
def test_the_relational_layers_operations_match_the_cpus(operation):
    rng = np.random.default_rng(0)
    indptr, indices = torch.tensor([0, 0, 30, 31, 50]), torch.from_numpy(rng.integers(0, 9, 50))
    is_sum = operation == "segment_sums"
    arrays = [rng.normal(size=shape) for shape in ((9, 131), 50 if is_sum else (4, 131))]

    def results(ops, device):
        table, other = leaves = [torch.tensor(one).to(device).requires_grad_() for one in arrays]
        out = getattr(ops, operation)(table, indptr.to(device), indices.int().to(device), other)
        return [one.cpu() for one in (out, *torch.autograd.grad(out.sin().sum(), leaves))]

    torch.testing.assert_close(results(triton_ops(), "cuda"), results(NumbaOps(torch.int32), "cpu"))
