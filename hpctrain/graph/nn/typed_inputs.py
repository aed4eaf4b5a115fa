"""The first layer's inputs in a graph that has several node types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.nn.learnt_rows import LearntRows
from hpctrain.graph.nn.relational_layers import TypedTables
from hpctrain.graph.nn.relational_model import RelationalNetwork
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Neighbourhood, NodeIdInputs
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import ByType

_CHUNK_VALUES = 1 << 22


class TypedInputs(NodeIdInputs):
    """Each type's features or learnt rows, brought to one width. The methods are collective.

    `learnt` has the rows of the types that have no `features`, one type after the other.
    """

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        types: Types,
        model: RelationalNetwork,
        features: Sequence[NodeRows | None],
        learnt: LearntRows | None,
    ) -> None:
        super().__init__(ops)
        self._shard, self._types, self._model = shard, types, model
        self._features, self._learnt = features, learnt
        # A key minus its type's shift is the number of its learnt row.
        self._shifts = np.cumsum([entry.nodes * bool(entry.features) for entry in types.node_types])

    def fetch(self, sampled: Neighbourhood) -> Neighbourhood:
        """Replace the ids that `locate` gave with their current rows."""
        (first, *others), nodes, types = sampled.blocks, sampled.inputs[0], self._types
        keys = self._shard.keys_of(nodes.cpu().numpy())
        by_type = ByType.of(self._shard, types.starts, nodes, keys)
        inputs: Any
        if self._model.sums_first:
            tables, rows = self._tables(by_type, in_place=True)
            projections = list(map(self._model.projection, range(len(tables))))
            sources = [types.names.index(relation.src) for relation in types.relations]
            inputs = TypedTables(tables, projections, sources)
            places = torch.cat(rows).index_select(0, by_type.places)
        else:
            inputs, places = self._projected(by_type), by_type.places
        dst_index, indices = (
            places.index_select(0, ids) for ids in (first.dst_index, first.indices)
        )
        first = first._replace(dst_index=dst_index, indices=indices)
        return Neighbourhood((inputs, nodes[:0]), [first, *others])

    @torch.no_grad()
    def as_features(self) -> NodeRows:
        """Return the rows of all nodes, each on the rank that owns it, for inference."""
        shard, hosts, width = self._shard, self._shard.hosts, self._model.widths[0]
        size = shard.local_count * width * shard.dtype.itemsize
        hosts.require(size, "the first layer's inputs", "Use more nodes.")
        table = torch.from_numpy(
            hosts.empty((shard.local_count, width), f"f{shard.dtype.itemsize}")
        )
        nodes = shard.to_ids(np.arange(shard.first, shard.first + shard.count))
        step = max(
            1, _CHUNK_VALUES // max(width, *(entry.features for entry in self._types.node_types))
        )
        for start in range(0, shard.guard.allreduce(shard.count, "max"), step):
            chunk = slice(start, start + step)
            by_type = ByType.of(shard, self._types.starts, nodes[chunk], shard.own_keys[chunk])
            table[shard.own][chunk] = self._projected(by_type).index_select(0, by_type.places)
        return NodeRows.from_table(shard, self._ops, table, shard.own, nodes)

    def _projected(self, nodes: ByType) -> torch.Tensor:
        tables, _ = self._tables(nodes, in_place=False)
        return torch.cat([self._model.project(*pair) for pair in enumerate(tables)])

    def _tables(
        self, nodes: ByType, in_place: bool
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return a table for each type, and the row of each of its nodes.

        Unless `in_place` is true, a table has just those rows, in order.
        """
        lacking = [number for number, table in enumerate(self._features) if table is None]
        learnt = {}
        if self._learnt:
            ids = [nodes.keys[number] - self._shifts[number] for number in lacking]
            every = self._learnt.rows(torch.from_numpy(np.concatenate(ids))).to(nodes.places.device)
            learnt = dict(zip(lacking, every.split(list(map(len, ids))), strict=True))
        tables, rows = [], []
        for number, (features, own) in enumerate(zip(self._features, nodes.nodes, strict=True)):
            if found := features and in_place and features.in_place(own):
                table, places = found
            else:
                table = features.gather(own) if features else learnt[number]
                places = torch.arange(len(own), dtype=own.dtype, device=own.device)
            tables.append(table)
            rows.append(places)
        return tables, rows
