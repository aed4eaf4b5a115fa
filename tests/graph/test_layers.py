"""The compiled layers against autograd on their plain torch twins."""

import numpy as np
import pytest
import torch
from layer_cases import DROPOUT, KINDS, Case, assert_matches_twin

from hpctrain.graph.ops import products
from hpctrain.graph.ops.interface import Block, Dropout, Mean
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.numerics import cpu, keyed


@pytest.fixture(params=[(1, False), (3, False), (3, True)], ids=["1", "3", "3, torch's product"])
def ops(request, monkeypatch):
    (threads, prefers_torch), before = request.param, torch.get_num_threads()
    monkeypatch.setattr(products, "prefers_torch", lambda: prefers_torch)
    torch.set_num_threads(threads)
    yield NumbaOps(torch.int32)
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "dropout"),
    [
        ((0, 3, 4, 2), DROPOUT),
        ((1, 1, 1, 1), None),
        ((63, 8, 64, 4), DROPOUT),
        ((65, 121, 65, 5), None),
        ((1601, 20, 130, 2), DROPOUT),
    ],
    ids=str,
)
def test_a_fused_layer_has_the_outputs_and_gradients_of_its_twin(ops, kind, dtype, shape, dropout):
    assert_matches_twin(Case(kind, *shape), ops, dtype, dropout=dropout)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stored", [torch.float16, torch.float64])
@pytest.mark.parametrize("width", [3, 21])
def test_rows_are_read_in_place_from_two_tables_also_in_float16(kind, stored, width):
    case = Case(kind, 100, width, 12, 3)
    assert_matches_twin(case, NumbaOps(torch.int32), torch.float64, stored=stored)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_bfloat16_rounds_the_product_with_or_without_the_cpus_help(monkeypatch, kind, has_bfloat16):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: has_bfloat16)
    case, options = Case(kind, 70, 20, 12, 3), {"dropout": None, "in_bfloat16": True}
    exact = case.results(TorchOps(), torch.float64, None)
    for ops in (NumbaOps(torch.int32), TorchOps()):
        found = case.results(ops, torch.float32, **options)
        errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
        assert errors[0] > 1e-4 and max(errors) < 0.02


def test_attention_survives_scores_whose_exponentials_overflow():
    case = Case("attention", 50, 9, 4, 2)
    case.parameters[2] *= 2000
    found, expected = (
        case.results(ops, torch.float64) for ops in (NumbaOps(torch.int32), TorchOps())
    )
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


def test_means_alone_match_their_twin(ops):
    case = Case("mean", 1601, 21, 1)
    arguments = *case.table.tensor_split([999]), case.block
    torch.testing.assert_close(ops.gather_mean(*arguments), TorchOps().gather_mean(*arguments))


def test_dropout_has_its_rate_in_every_column_and_columns_are_uncorrelated(ops):
    keys, table = torch.arange(40_000).int(), torch.zeros(1, 1)
    block = Block(keys * 0, torch.zeros(40_001).long(), keys[:0], keys)
    dropout = Dropout.from_rate(0.3, keyed.key(1))
    h = ops.layer((table, table[:0]), block, Mean(), torch.zeros(2, 10), torch.ones(10), dropout)
    np.testing.assert_allclose((h == 0).double().mean(0), 0.3, atol=0.01)
    np.testing.assert_allclose(h.mean(), 1, atol=0.005)
    np.testing.assert_allclose(np.corrcoef(h.T), np.eye(10), atol=0.025)
