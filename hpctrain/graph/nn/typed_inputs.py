"""The first layer's inputs in a graph that has several node types."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.nn.learnt_rows import LearntRows
from hpctrain.graph.nn.relational_model import RelationalNetwork
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling import typed_rows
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
        (first, *others), nodes = sampled.blocks, sampled.inputs[0]
        rows, places = self._rows(nodes, self._shard.keys_of(nodes.cpu().numpy()))
        dst_index, indices = (
            places.index_select(0, ids) for ids in (first.dst_index, first.indices)
        )
        first = first._replace(dst_index=dst_index, indices=indices)
        return Neighbourhood((rows, rows[:0]), [first, *others])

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
            rows, places = self._rows(nodes[chunk], shard.own_keys[chunk])
            table[shard.own][chunk] = rows.index_select(0, places)
        return NodeRows.from_table(shard, self._ops, table, shard.own, nodes)

    def _rows(self, nodes: torch.Tensor, keys: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the nodes' rows, sorted by type, and the position of each node's."""
        by_type = ByType.of(self._shard, self._types.starts, nodes, keys)
        rows = typed_rows.gather(self._features, by_type)
        if self._learnt:
            lacking = [number for number, found in enumerate(rows) if found is None]
            ids = [by_type.keys[number] - self._shifts[number] for number in lacking]
            learnt = self._learnt.rows(torch.from_numpy(np.concatenate(ids))).to(nodes.device)
            for number, own in zip(lacking, learnt.split(list(map(len, ids))), strict=True):
                rows[number] = own
        projected = [self._model.project(n, own) for n, own in enumerate(rows) if own is not None]
        return torch.cat(projected), by_type.places
