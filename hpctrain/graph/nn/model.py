"""A stack of GraphSAGE, GCN or GAT layers."""

from __future__ import annotations

import abc
import itertools

import torch

from hpctrain.graph.nn.layers import GatLayer, GcnLayer, Layer, SageLayer
from hpctrain.graph.ops.interface import Block, Dropout, Inputs, Ops
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.sampling.sampler import Neighbourhood
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.numerics import keyed
from hpctrain.numerics.compiled import compile_once

TITLES = {"sage": "GraphSAGE", "gcn": "GCN", "gat": "GAT", "rgcn": "R-GCN", "rgat": "R-GAT"}


class LayerStack(torch.nn.Module, abc.ABC):
    """The base of the built-in graph models, which apply one layer to each block."""

    layers: torch.nn.ModuleList
    _settings: GraphSettings

    def forward(self, sampled: Neighbourhood, step: int) -> torch.Tensor:
        inputs = sampled.inputs
        for index, block in enumerate(sampled.blocks):
            h = self.apply_layer(index, inputs, block, step)
            inputs = h, h.detach()[:0]
        return h

    @abc.abstractmethod
    def apply_layer(
        self, index: int, inputs: Inputs, block: Block, step: int | None = None
    ) -> torch.Tensor:
        """Return a layer's outputs. If `step` is given, apply the dropout of that training step."""

    def _dropout(self, index: int, step: int | None) -> Dropout | None:
        """Return None for the last layer, which has no activation either."""
        if index == len(self.layers) - 1:
            return None
        rate = 0 if step is None else self._settings.dropout or 0
        return Dropout.from_rate(rate, keyed.key(self._settings.seed, "dropout", step or 0, index))


class Network(LayerStack):
    """The built-in graph model."""

    def __init__(self, shard: Shard, ops: Ops, settings: GraphSettings, out_width: int) -> None:
        super().__init__()
        assert settings.num_layers is not None
        self._ops, self._settings = ops, settings
        hidden = [settings.num_hidden] * (settings.num_layers - 1)
        self.widths = [settings.embedding_dim or shard.features.shape[1], *hidden, out_width]
        self.reads_in_place = True  # The layers read rows directly from the feature table.
        self.is_plain_sage = settings.model == "sage" and settings.dtype != "bfloat16"
        self.needs_degrees = settings.model == "gcn"

        def make_layer(index: int, in_width: int, out_width: int) -> Layer:
            stream = keyed.key(settings.seed, "weights", index)
            if settings.model == "sage":
                return SageLayer(in_width, out_width, stream)
            if settings.model == "gcn":
                return GcnLayer(in_width, out_width, stream)
            return GatLayer(
                in_width, out_width, stream, settings.num_heads if index < len(hidden) else 1
            )

        pairs = enumerate(itertools.pairwise(self.widths))
        self.layers = torch.nn.ModuleList(make_layer(index, *pair) for index, pair in pairs)
        self.to(shard.indices.device, shard.dtype)
        if isinstance(ops, NumbaOps):
            compile_once(shard.guard, lambda: self._warm_up(shard))

    @torch.enable_grad()
    def _warm_up(self, shard: Shard) -> None:
        """Compile the kernels that this model needs, by training on a graph of one node."""
        node = shard.indices.new_zeros(1)
        blocks = [Block(node, torch.tensor([0, 1]), node, node, node, node)] * len(self.layers)
        table = torch.zeros(1, self.widths[0], dtype=shard.features.dtype)
        self(Neighbourhood((table, table[:0]), blocks), 0).sum().backward()
        self.zero_grad()

    def apply_layer(
        self, index: int, inputs: Inputs, block: Block, step: int | None = None
    ) -> torch.Tensor:
        layer, settings = self.layers[index], self._settings
        assert isinstance(layer, Layer)
        hidden = self._dropout(index, step)
        operands = layer.aggregation(block), layer.weight, layer.bias
        return self._ops.layer(inputs, block, *operands, hidden, settings.dtype == "bfloat16")

    def project_neighbours(self, index: int, rows: torch.Tensor) -> torch.Tensor:
        """Multiply `rows` by the half of a GraphSAGE layer's weight that applies to neighbours."""
        return rows @ self.get_parameter(f"layers.{index}.weight")[self.widths[index] :]

    def apply_projected(
        self, index: int, dst_rows: torch.Tensor, projected: Inputs, block: Block
    ) -> torch.Tensor:
        """Return a GraphSAGE layer's outputs, without dropout, from already projected rows.

        `dst_rows` has the output nodes' own input rows. `projected` has the results of
        `project_neighbours`.
        """
        weight, bias = (self.get_parameter(f"layers.{index}.{name}") for name in ("weight", "bias"))
        means = self._ops.gather_mean(*projected, block)[:, len(bias) :]
        h = torch.addmm(means, dst_rows, weight[: self.widths[index]]).add_(bias)
        return h if index == len(self.layers) - 1 else h.relu_()
