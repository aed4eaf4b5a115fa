"""Random layers, for comparing an implementation of the kernels with plain torch."""

import torch

from hpctrain.graph.ops.interface import Attention, Block, Dropout, Mean, WeightedSum
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.numerics import keyed

NODES = 1500
KINDS = ["mean", "weighted sum", "attention"]
DROPOUT = Dropout.from_rate(0.25, keyed.key(3))


class Case:
    """A random layer. Some nodes have no neighbours, and the last is a hub."""

    def __init__(self, kind, outputs, width, units, heads=1):
        rng = torch.Generator().manual_seed(0)
        degrees = torch.randint(4, (outputs,), generator=rng)
        degrees[-1:] = 130
        indptr = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
        dst_index, indices = (
            torch.randint(NODES, (n,), generator=rng).int() for n in (outputs, int(indptr[-1]))
        )
        if outputs <= NODES:  # As in a real block, each output node has a row of its own.
            dst_index = torch.randperm(NODES, generator=rng)[:outputs].int()
        self.kind, self.block = kind, Block(dst_index, indptr, indices, dst_index)

        def draw(*shape):  # Every type that is tested can hold these values.
            return torch.randn(*shape, generator=rng).half().double()

        self.table, self.output_gradient = draw(NODES, width), draw(outputs, units)
        self.parameters = [draw((1 + (kind == "mean")) * width, units), draw(units)]
        self.parameters += [draw(2, heads, width) / 4] * (kind == "attention")
        self.weights = draw(outputs), draw(outputs), draw(len(indices))

    def results(self, ops, dtype, dropout=DROPOUT, stored=None, device="cpu", in_bfloat16=False):
        """Return the outputs and all gradients. With `stored`, the rows are in two tables."""
        table, weight, bias, *vectors = leaves = [
            tensor.to(device, dtype, copy=True).requires_grad_()
            for tensor in (self.table, *self.parameters)
        ]
        inputs = table, table.detach()[:0]
        if stored:
            inputs = [part.to(device, stored, copy=True) for part in self.table.tensor_split([999])]
            leaves = leaves[1:]
        weights = WeightedSum(*(tensor.to(device, dtype) for tensor in self.weights))
        how = Attention(*vectors) if vectors else Mean() if self.kind == "mean" else weights
        block = Block(*(tensor.to(device) for tensor in self.block[:4]))
        h = ops.layer(inputs, block, how, weight, bias, dropout, in_bfloat16)
        with torch.no_grad():
            assert ops.layer(inputs, block, how, weight, bias, dropout, in_bfloat16).equal(h)
        gradients = torch.autograd.grad(h, leaves, self.output_gradient.to(device, dtype))
        return [tensor.cpu() for tensor in (h, *gradients)]


def assert_matches_twin(case, ops, dtype, **options):
    expected = case.results(TorchOps(), torch.float64, **options | {"device": "cpu"})
    for found, wanted in zip(case.results(ops, dtype, **options), expected, strict=True):
        assert found.shape == wanted.shape and found.dtype == dtype
        assert (found - wanted).norm() <= 20 * torch.finfo(dtype).eps * wanted.norm()
