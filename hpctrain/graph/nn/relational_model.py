"""A stack of relational layers, for a graph that has types or whose edges carry something."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.nn.model import LayerStack
from hpctrain.graph.nn.relational_layers import (
    AttentionLayer,
    MeanLayer,
    RelationalLayer,
    Shape,
    WeightedGcnLayer,
)
from hpctrain.graph.ops.interface import Block, Inputs, Ops
from hpctrain.graph.ops.numba_ops import NumbaOps
from hpctrain.graph.sampling.sampler import Neighbourhood
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.numerics import keyed
from hpctrain.numerics.compiled import compile_once
from hpctrain.workloads.neural import uniform

_LARGEST_UNSCALED, _CHUNK_EDGES = 10, 1 << 20


class RelationalNetwork(LayerStack):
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
        self.sums_first = settings.model != "rgat"  # Its first layer then takes `TypedTables`.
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
        # These are saved with the weights, so another graph's edges are scaled in the same way.
        self.edge_scaling: torch.Tensor
        self.register_buffer("edge_scaling", _edge_scaling(shard, types, settings.model != "gcn"))
        self._is_scaled = bool({"weights", "features"} & set(types.edge_data))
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
        weight = self.projection(node_type)
        return rows if weight is None else torch.addmm(weight[-1], rows, weight[:-1])

    def projection(self, node_type: int) -> torch.Tensor | None:
        return self.projections.get(str(node_type))

    def apply_layer(
        self, index: int, inputs: Inputs, block: Block, step: int | None = None
    ) -> torch.Tensor:
        settings, types = self._settings, torch.bucketize(block.dst_keys, self._starts, right=True)
        if self._is_scaled and (carried := block.carried) is not None:
            shift, scale = self.edge_scaling.index_select(1, carried[:, 0].long())
            block = block._replace(carried=(carried - shift) / scale)
        h = self.layers[index](self._ops, inputs[0], block, types, settings.dtype == "bfloat16")
        dropout = self._dropout(index, step)
        return h if dropout is None else self._ops.activate(h, block.dst_keys, dropout)


def _edge_scaling(shard: Shard, types: Types, scales_weights: bool) -> torch.Tensor:
    """Return a shift and a divisor for each relation and each column of `Block.carried`.

    Collective. Large features are standardised. Large weights are divided by their root mean
    square, which the relation's matrix could undo.
    """
    count, relations = len(types.relations), shard.own_edge_data("relations")
    weights, features = shard.own_edge_data("weights"), shard.own_edge_data("features")
    columns = [weights if scales_weights else None, *(() if features is None else features.T)]
    sums = np.zeros((4, count, 1 + len(columns)))
    for place, column in enumerate(columns, 1):
        for start in range(0, len(column), _CHUNK_EDGES) if column is not None else ():
            values = np.asarray(column)[start : start + _CHUNK_EDGES].astype(np.float64)
            own = (
                np.zeros(len(values), int)
                if relations is None
                else relations[start:][: len(values)]
            )
            terms = None, values, values**2, np.abs(values) > _LARGEST_UNSCALED
            sums[:, :, place] += [np.bincount(own, term, count) for term in terms]
    edges, totals, squares, large = shard.guard.allreduce(sums)
    means = totals / edges.clip(1) * (np.arange(sums.shape[2]) > 1)
    deviations = np.sqrt(np.maximum(squares / edges.clip(1) - means**2, 1e-12 * means**2))
    return torch.from_numpy(np.stack([np.where(large, means, 0), np.where(large, deviations, 1)]))
