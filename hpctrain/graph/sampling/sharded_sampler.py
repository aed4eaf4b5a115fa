"""Sampling a graph that is divided among GPUs, with one wait for the device in each hop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from hpctrain.graph.ops.interface import Block, Ops
from hpctrain.graph.ops.relabelling import Resident
from hpctrain.graph.ops.sampling import LARGEST_PADDED_FAN_OUT, PaddingOps
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Neighbourhood, Sampler
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed
from hpctrain.training.tensor_routes import SortedRoute


class ShardedSampler(Sampler):
    """Gives the samples of `Sampler`, for a model that reads plain edges and features in place.

    A reply has a row of one length for each node, so its size is known when the node is asked for.
    """

    def __init__(
        self, shard: Shard, ops: Ops, features: NodeRows, fan_out: Sequence[int], seed: int
    ) -> None:
        super().__init__(shard, ops, features, fan_out, seed, in_place=True)
        self._rows, self._shares = features, shard.to_ids(shard.shares)

    @staticmethod
    def applies(shard: Shard, ops: Ops, features: NodeRows, fan_out: Sequence[int]) -> bool:
        """Sorted ids must be in the order of their ranks, as they are unless ranks alternate."""
        is_in_order = np.array_equal(shard.hosts.peers, np.arange(shard.guard.size))
        is_on_gpu = features.table.device.type == "cuda"
        is_padded = all(0 < count <= LARGEST_PADDED_FAN_OUT for count in fan_out)
        is_divided = len(shard.hosts) > 1 and is_in_order
        return is_divided and is_on_gpu and is_padded and isinstance(ops, PaddingOps)

    def sample(
        self, seeds: np.ndarray, step: int, hidden: np.ndarray | None = None
    ) -> Neighbourhood:
        if hidden is not None:
            return super().sample(seeds, step, hidden)
        shard, ops, table, blocks = self._shard, self._padding, self._rows.table, []
        assert ops and isinstance(table, torch.Tensor)
        nodes, bounds = shard.to_ids(seeds), np.searchsorted(seeds, shard.shares)
        resident = Resident(*shard.local_range, nodes[:0], self._rows.cached, len(table))
        lists = shard.indptr, shard.indices, shard.keys, shard.local_first
        for layer, fan_out in reversed(list(enumerate(self._fan_out))):
            route = SortedRoute(shard.guard, nodes, np.diff(bounds))
            stream = keyed.key(self._seed, "neighbours", step, layer)
            drawn = route.reply(ops.sample_rows(*lists, route.asked, fan_out, stream))
            indptr, keys, (nodes, dst_index, indices), bounds = ops.relabel_rows(
                nodes, drawn, self._shares, None if layer else resident
            )
            blocks.append(Block(dst_index, indptr, indices, keys))
        route = SortedRoute(shard.guard, nodes, np.diff(bounds))
        fetched = route.reply(table.index_select(0, route.asked - shard.local_first))
        return Neighbourhood((table, fetched), blocks[::-1])
