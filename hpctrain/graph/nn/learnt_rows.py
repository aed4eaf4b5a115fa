"""Learnt input rows for a graph whose nodes have no features."""

from __future__ import annotations

import copy

import numpy as np
import torch

from hpctrain.embeddings.exchange import distinct_rows, require_memory_for, update_rows
from hpctrain.embeddings.modules import ShardedEmbedding
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Neighbourhood, NodeIdInputs
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings

_CHUNK_VALUES = 1 << 22


class LearntRows(NodeIdInputs):
    """A sharded table that has a row for each of `count` nodes, in the source's order.

    A sampler takes it in place of the features. The methods are collective.
    """

    def __init__(self, shard: Shard, ops: Ops, settings: GraphSettings, count: int) -> None:
        assert settings.embedding_dim is not None
        super().__init__(ops)
        self._shard = shard
        self.table = ShardedEmbedding(
            settings.embedding_dim,
            rows=count,
            optimizer="adam",
            lr=settings.lr,
            seed=settings.seed,
            dtype=shard.dtype,
        )
        require_memory_for(shard.guard, self.table.to(shard.indices.device))

    def on(self, shard: Shard) -> LearntRows:
        """Return the same table, for samples of another copy of the graph."""
        other = copy.copy(self)
        other._shard = shard
        return other

    def fetch(self, sampled: Neighbourhood) -> Neighbourhood:
        """Replace the ids that `locate` gave with their current rows.

        A step may be sampled in advance, and its rows must have the updates of the steps before it.
        """
        rows, places = self.rows(self._shard.look_up(self._shard.keys, sampled.inputs[0]))
        return sampled.on((rows, rows.detach()[:0]), places)

    def update(self, weight: int) -> None:
        """Apply the gradients of the fetched rows. `weight` is this rank's number of samples."""
        update_rows(self._shard.guard, self.table, weight)

    @torch.no_grad()
    def as_features(self) -> NodeRows:
        """Return a copy of all rows, each on the rank that owns its node, for inference."""
        shard, step = self._shard, max(1, _CHUNK_VALUES // self.table.dim)
        rows = torch.empty(shard.count, self.table.dim, dtype=shard.dtype)
        for start in range(0, shard.guard.allreduce(shard.count, "max"), step):
            found, places = self.rows(shard.keys[shard.own][start : start + step])
            rows[start : start + step] = found.index_select(0, places)
        nodes = torch.from_numpy(np.arange(shard.first, shard.first + shard.count))
        return NodeRows.from_own(shard, self._ops, rows, nodes.to(shard.indices))

    def rows(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows of distinct ids, and each id's place among them.

        `update` applies the gradients of the last call's rows.
        """
        rows, places = distinct_rows(self._shard.guard, self.table, ids)
        return rows, places.to(ids.dtype)
