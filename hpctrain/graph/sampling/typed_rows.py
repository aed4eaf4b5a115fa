"""A table of rows for each node type. The types' rows may differ in width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.ops.relabelling import stable_order
from hpctrain.graph.sampling.cache import Sampling, choose_cached
from hpctrain.graph.sampling.features import read_typed_features, warn_of_rounding
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import StorageSettings
from hpctrain.graph.store import Store
from hpctrain.numerics.indexing import run_starts
from hpctrain.training.devices import fits_on_all

_CHUNK_BYTES = 1 << 24


class ByType(NamedTuple):
    """Some nodes, sorted by type."""

    nodes: list[torch.Tensor]  # Each type has its own ids, in their given order.
    keys: list[torch.Tensor]
    places: torch.Tensor  # This is the position of each given node among the sorted ones.

    @classmethod
    def of(
        cls, shard: Shard, starts: np.ndarray, nodes: torch.Tensor, keys: torch.Tensor
    ) -> ByType:
        """`starts` has the first key of each type, and then the number of nodes."""
        types = torch.bucketize(keys, shard.to_ids(starts[1:-1]), right=True)
        order = stable_order(types)
        counts = run_starts(types[order], len(starts) - 1).diff().tolist()
        numbers = torch.arange(len(keys), dtype=nodes.dtype, device=nodes.device)
        ids, own_keys = (list(one.index_select(0, order).split(counts)) for one in (nodes, keys))
        return cls(ids, own_keys, torch.empty_like(numbers).index_copy_(0, order, numbers))


def gather(tables: Sequence[NodeRows | None], nodes: ByType) -> list[torch.Tensor | None]:
    """Return the rows of each type's nodes, or None for a type without a table. Collective."""
    return [
        table.gather(ids) if table else None for table, ids in zip(tables, nodes.nodes, strict=True)
    ]


def load_features(
    shard: Shard, ops: Ops, store: Store, storage: StorageSettings, sampling: Sampling | None = None
) -> list[NodeRows | None]:
    """Return each node type's features, or None for a type that has none. Collective."""
    types, hosts = store.types, shard.hosts
    if storage.half_features and shard.guard.rank == 0:
        warn_of_rounding(store, torch.float16, "--half-features")
    if len(types.names) == 1:
        return [NodeRows.from_features(shard, ops) if store.features else None]
    remote = shard.nodes - shard.local_count
    limit = min(int(storage.feature_cache * remote), -(-shard.nodes // len(hosts)))
    cached = choose_cached(shard, limit, sampling)
    own_types, cached_types = map(types.of_keys, (shard.own_keys, shard.keys_of(cached)))
    row_of = hosts.empty((shard.local_count,), shard.own_keys.dtype)
    stored = np.dtype(np.float16 if storage.half_features else f"f{shard.dtype.itemsize}")
    tables: list[NodeRows | None] = []
    for number, (name, _, width, _) in enumerate(types.node_types):
        own = np.flatnonzero(own_types == number)
        own_rows, count = hosts.place(len(own))
        row_of[shard.own][own] = np.arange(own_rows.start, own_rows.stop)
        if not width:
            tables.append(None)
            continue
        copies = cached[cached_types == number]
        size = (count + len(copies)) * width * stored.itemsize
        folder = hosts.local_folder(None, size) if storage.features_on_disk else None
        remedy = "Use more nodes, --half-features, --features-on-disk or a lower --feature-cache."
        hosts.require(0 if folder else size, f"the features of {name}", remedy)
        table = torch.from_numpy(hosts.empty((count + len(copies), width), stored, folder))
        with shard.guard.internals.busy("loading the store"):
            read_typed_features(
                store, number, shard.first, shard.first + shard.count, table[own_rows]
            )
        shard.guard.barrier()
        rows = NodeRows(shard, ops, table, own_rows, shard.to_ids(row_of), shard.to_ids(copies))
        piece, step = hosts.piece(len(copies)), max(1, _CHUNK_BYTES // (width * stored.itemsize))
        for start in range(0, shard.guard.allreduce(piece.stop - piece.start, "max"), step):
            table[count:][piece][start : start + step] = rows.fetch(
                rows.cached[piece][start : start + step]
            )
        device = shard.indices.device
        if fits_on_all(shard.guard, device, table.nbytes) and not storage.features_on_disk:
            rows.table = table.to(device)
        tables.append(rows)
    shard.guard.barrier()
    return tables
