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
        nodes, types = sampled.inputs[0], self._types
        keys = self._shard.look_up(self._shard.keys, nodes)
        by_type = ByType.of(self._shard, types.starts, nodes, keys)
        inputs: Any
        if self._model.sums_first:
            tables, rows = self._tables(by_type)
            projections = list(map(self._model.projection, range(len(tables))))
            sources = [types.names.index(relation.src) for relation in types.relations]
            inputs = TypedTables(tables, projections, sources)
            places = torch.cat(rows).index_select(0, by_type.places)
        else:
            inputs, places = self._projected(by_type), by_type.places
        return sampled.on((inputs, nodes[:0]), places)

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
            by_type = ByType.of(
                shard, self._types.starts, nodes[chunk], shard.keys[shard.own][chunk]
            )
            table[shard.own][chunk] = self._projected(by_type).index_select(0, by_type.places)
        return NodeRows.from_table(shard, self._ops, table, shard.own, nodes)

    def _projected(self, nodes: ByType) -> torch.Tensor:
        tables, rows = self._tables(nodes)
        by_type = (table.index_select(0, own) for table, own in zip(tables, rows, strict=True))
        return torch.cat([self._model.project(*pair) for pair in enumerate(by_type)])

    def _tables(self, nodes: ByType) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return a table for each type, and the row of each of its nodes.

        The types that have no features share one table.
        """
        found = {}
        if self._learnt:
            lacking = [number for number, table in enumerate(self._features) if table is None]
            ids = [nodes.keys[number] - int(self._shifts[number]) for number in lacking]
            table, places = self._learnt.rows(torch.cat(ids))
            for number, rows in zip(lacking, places.split(list(map(len, ids))), strict=True):
                found[number] = table, rows
        for number, (features, own) in enumerate(zip(self._features, nodes.nodes, strict=True)):
            if features:
                rows = torch.arange(len(own), dtype=own.dtype, device=own.device)
                found[number] = features.in_place(own) or (features.gather(own), rows)
        in_order = [found[number] for number in sorted(found)]
        return [table for table, _ in in_order], [rows for _, rows in in_order]
