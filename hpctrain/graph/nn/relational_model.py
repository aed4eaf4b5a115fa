"""A stack of relational layers, for a graph that has types or whose edges carry something."""

from __future__ import annotations

import itertools

import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.nn.relational_layers import (
    AttentionLayer,
    MeanLayer,
    RelationalLayer,
    Shape,
    WeightedGcnLayer,
)
from hpctrain.graph.ops.interface import Block, Dropout, Inputs, Ops
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.sampling.sampler import Neighbourhood
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.numerics import keyed
from hpctrain.numerics.compiled import compile_once
from hpctrain.workloads.neural import uniform


class RelationalNetwork(torch.nn.Module):
    """The built-in model on such a graph.

    If the node types' rows differ in width, a linear layer brings each to the hidden width.
    """

    reads_in_place = is_plain_sage = False

    def __init__(
        self, shard: Shard, ops: Ops, settings: GraphSettings, out_width: int, types: Types
    ) -> None:
        super().__init__()
        assert settings.num_layers is not None
        self._ops, self._settings = ops, settings
        self._starts = shard.to_ids(types.starts[1:-1])
        inputs = [entry.features or settings.embedding_dim or 0 for entry in types.node_types]
        common = inputs[0] if len(set(inputs)) == 1 else settings.num_hidden
        hidden = [settings.num_hidden] * (settings.num_layers - 1)
        self.widths, self.needs_degrees = [common, *hidden, out_width], settings.model == "gcn"
        self.projections = torch.nn.ParameterDict()
        for number, width in enumerate(inputs):
            if width != common:  # The last row is the bias.
                stream = keyed.key(settings.seed, "projection", number)
                self.projections[str(number)] = uniform(stream, width**-0.5, width + 1, common)
        self._edge_width = types.edge_data.get("features", 0)
        sizes = len(types.relations), len(inputs), self._edge_width, settings.num_bases or 0

        def make_layer(index: int, shape: Shape) -> RelationalLayer:
            stream = keyed.key(settings.seed, "weights", index)
            if settings.model == "gcn":
                return WeightedGcnLayer(shape, stream)
            if settings.model == "rgat":
                return AttentionLayer(
                    shape, stream, settings.num_heads if index < len(hidden) else 1
                )
            return MeanLayer(shape, stream, len(inputs) if settings.model == "sage" else 1)

        pairs = enumerate(itertools.pairwise(self.widths))
        self.layers = torch.nn.ModuleList(make_layer(n, Shape(*pair, *sizes)) for n, pair in pairs)
        self.to(shard.indices.device, shard.dtype)
        if isinstance(ops, NumbaOps):
            compile_once(shard.guard, lambda: self._warm_up(shard))

    @torch.enable_grad()
    def _warm_up(self, shard: Shard) -> None:
        """Compile the kernels that this model needs, by training on a graph of one node."""
        node, carried = shard.indices.new_zeros(1), torch.zeros(1, 2 + self._edge_width)
        block = Block(node, torch.tensor([0, 1]), node, node, node, node, carried, torch.zeros(2))
        table = torch.zeros(1, self.widths[0], dtype=shard.dtype, requires_grad=True)
        self(Neighbourhood((table, table[:0]), [block] * len(self.layers)), 0).sum().backward()
        self.zero_grad()

    def project(self, node_type: int, rows: torch.Tensor) -> torch.Tensor:
        """Return the first layer's inputs for the features or learnt rows of one type's nodes."""
        if (weight := self.projections.get(str(node_type))) is None:
            return rows
        return torch.addmm(weight[-1], rows, weight[:-1])

    def forward(self, sampled: Neighbourhood, step: int) -> torch.Tensor:
        h = sampled.inputs[0]
        for index, block in enumerate(sampled.blocks):
            h = self.apply_layer(index, (h, h[:0]), block, step)
        return h

    def apply_layer(
        self, index: int, inputs: Inputs, block: Block, step: int | None = None
    ) -> torch.Tensor:
        """Return a layer's outputs. If `step` is given, apply the dropout of that training step."""
        settings, types = self._settings, torch.bucketize(block.dst_keys, self._starts, right=True)
        h = self.layers[index](self._ops, inputs[0], block, types, settings.dtype == "bfloat16")
        if index == len(self.layers) - 1:
            return h
        rate = 0 if step is None else settings.dropout or 0
        dropout = Dropout.from_rate(rate, keyed.key(settings.seed, "dropout", step or 0, index))
        return self._ops.activate(h, block.dst_keys, dropout)
