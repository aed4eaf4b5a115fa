"""Sampling each relation's neighbours separately, together with what their edges carry."""

from __future__ import annotations

import functools

import numpy as np
import torch

from hpctrain.graph.ops.interface import Block
from hpctrain.graph.ops.sampling import SamplingOps
from hpctrain.graph.sampling.shard import Shard

_CHUNK_NODES = 1 << 16

Sample = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class RelationLists:
    """The local edges in *runs*: a run has one node's edges of one relation.

    A node's neighbour list is sorted by relation, so its runs follow each other. Creating this is
    collective, and the shard's edges must not change afterwards.
    """

    def __init__(self, shard: Shard, relation_count: int) -> None:
        self._shard, self._relation_count, hosts = shard, relation_count, shard.hosts
        (offsets, sources), device = shard.own_edges(), shard.indices.device
        relations, is_first = shard.own_edge_data("relations"), np.zeros(len(sources) + 1, bool)
        if relations is not None:
            is_first[1:-1] = relations[1:] != relations[:-1]
        is_first[offsets] = True
        starts = np.flatnonzero(is_first[:-1])
        own, total = hosts.place(len(starts))
        self._values = {
            name: torch.from_numpy(shard.edge_data[name]).to(device)
            for name in ("weights", "features")
            if name in shard.edge_data
        }
        edges = len(shard.indices)
        numbers = np.dtype(np.int32 if edges < 2**31 else np.int64)
        needed = 10 * total + 8 * shard.local_count + numbers.itemsize * edges * bool(self._values)
        hosts.require(needed, "the lists of each relation's edges", "Use more nodes.")
        run_indptr = hosts.empty((total + 1,), np.int64)
        node_runs = hosts.empty((shard.local_count + 1,), np.int64)
        run_indptr[own] = starts + int(shard.indptr[shard.own.start])
        node_runs[shard.own] = np.searchsorted(starts, offsets[:-1]) + own.start
        run_indptr[-1], node_runs[-1] = edges, total
        # To find what a sampled edge carries, its number is drawn in place of its source.
        self._drawn = shard.indices
        if self._values:
            drawn, piece = hosts.empty((edges,), numbers), hosts.piece(edges)
            drawn[piece] = np.arange(piece.start, piece.stop, dtype=numbers)
        own_relations = np.zeros(len(starts), np.int16) if relations is None else relations[starts]
        arrays = run_indptr, node_runs, hosts.join(own_relations)
        self._indptr, self._node_runs, self._relations = (
            torch.from_numpy(array).to(device) for array in arrays
        )
        if self._values:
            self._drawn = torch.from_numpy(drawn).to(device)

    def sample(
        self,
        ops: SamplingOps,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
        labor_keys: torch.Tensor | None = None,
    ) -> Sample:
        """Draw up to `fan_out` edges of each relation for each of the local `rows`.

        Return the `indptr`, the sources, and what the edges carry, as `Block.carried` has it.
        """
        firsts = self._node_runs.index_select(0, rows)
        counts = self._node_runs.index_select(0, rows + 1) - firsts
        bounds = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        owners = torch.repeat_interleave(counts)
        runs = torch.arange(len(owners), device=rows.device) + (firsts - bounds[:-1])[owners]
        relations, lists = self._relations[runs], (self._indptr, self._drawn, runs)
        if labor_keys is None:
            run_keys = keys.long()[owners] * self._relation_count + relations
            indptr, drawn = ops.sample(*lists, run_keys, fan_out, stream)
        else:
            indptr, drawn = ops.sample_labor(*lists, labor_keys, fan_out, stream)
        weights, features = self._values.get("weights"), self._values.get("features")
        width = 2 if features is None else 2 + features.shape[1]
        carried = torch.empty(len(drawn), width, dtype=torch.float32, device=rows.device)
        carried[:, 0] = relations.float().repeat_interleave(indptr.diff(), output_size=len(drawn))
        carried[:, 1] = 1 if weights is None else weights.index_select(0, drawn)
        if features is not None:
            carried[:, 2:] = features.index_select(0, drawn)
        sources = self._shard.indices.index_select(0, drawn) if self._values else drawn
        return indptr[bounds], sources, carried

    def with_weighted_degrees(
        self, block: Block, nodes: torch.Tensor, neighbours: torch.Tensor, ops: SamplingOps
    ) -> Block:
        """Add the weighted in-degrees of a block's output nodes and sources. Collective."""
        found = self._shard.look_up(self._weighted_degrees, torch.cat([nodes, neighbours]), ops)
        return block._replace(weighted_degrees=found)

    @functools.cached_property
    def _weighted_degrees(self) -> torch.Tensor:
        shard = self._shard
        (offsets, _), weights = shard.own_edges(), shard.own_edge_data("weights")
        sums = np.empty(shard.count)
        for start in range(0, shard.count, _CHUNK_NODES):
            bounds = offsets[start : start + _CHUNK_NODES + 1]
            rows = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            own = None if weights is None else weights[bounds[0] : bounds[-1]]
            sums[start : start + _CHUNK_NODES] = np.bincount(rows, own, len(bounds) - 1)
        return torch.from_numpy(shard.hosts.join(sums)).to(shard.indices.device)
