"""A copy of the whole graph on each GPU, from which a step samples without any exchange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.guard.placement import my_budget
from hpctrain.training.devices import fits_on_all

_CHUNK_BYTES = 1 << 26
_BYTES_PER_NODE = 40  # These are for its offsets, key, degree and row.
_EDGE_COPIES = 2  # The lists of each relation's edges, or LABOR's keys, need room too.


class Replica(NamedTuple):
    """The whole graph as the shard of a job of one rank, and each node type's features."""

    shard: Shard
    features: list[NodeRows | None]


def replicate(shard: Shard, ops: Ops, features: Sequence[NodeRows | None]) -> Replica | None:
    """Return a replica, if there are several GPUs and it fits on each of them. Collective."""
    if len(shard.hosts) == 1 or not _fits(shard, [rows for rows in features if rows]):
        return None
    lengths = _joined(shard, shard.indptr.diff())
    edge_data = {
        name: _joined(shard, torch.from_numpy(column)).numpy()
        for name, column in shard.edge_data.items()
    }
    unused, none = np.broadcast_to(np.uint8(0), shard.nodes), shard.cached[:0]
    whole = Shard(
        shard.hosts.alone(),
        np.array([0, shard.nodes]),
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
        _joined(shard, shard.indices),
        _joined(shard, shard.keys),
        unused,
        unused,
        shard.dtype,
        torch.empty(0),
        none,
        edge_data,
    )

    def copy_of(rows: NodeRows) -> NodeRows:
        table, row_of = _joined(shard, rows.own), None
        if rows.row_of is not None:
            row_of = _joined(shard, rows.row_of + _bounds(shard, len(rows.own))[shard.hosts.index])
        return NodeRows(whole, ops, table, slice(0, len(table)), row_of, none)

    return Replica(whole, [rows and copy_of(rows) for rows in features])


def _fits(shard: Shard, features: Sequence[NodeRows]) -> bool:
    guard, device = shard.guard, shard.indices.device
    if device.type != "cuda" or any(rows.table.device != device for rows in features):
        return False
    edges = shard.indices.nbytes + sum(column.nbytes for column in shard.edge_data.values())
    structure = guard.allreduce(_EDGE_COPIES * edges + _BYTES_PER_NODE * shard.count)
    size = structure + guard.allreduce(sum(rows.own.nbytes for rows in features))
    fits_on_hosts = guard.allreduce(2 * structure < my_budget(guard).left(), "min")
    return bool(fits_on_hosts) and fits_on_all(guard, device, size)


def _bounds(shard: Shard, count: int) -> list[int]:
    """Return where each rank's `count` rows start, in the order of the nodes. Collective."""
    counts = np.array(shard.guard.allgather(count))[shard.hosts.ranks]
    return [0, *counts.cumsum().tolist()]


def _joined(shard: Shard, own: torch.Tensor) -> torch.Tensor:
    """Return the rows of all ranks, in the order of their nodes. Collective."""
    guard, bounds = shard.guard, _bounds(shard, len(own))
    whole = own.new_empty(bounds[-1], *own.shape[1:])
    step = max(1, _CHUNK_BYTES // max(1, whole[:1].nbytes))
    for rank, first, stop in zip(shard.hosts.ranks.tolist(), bounds, bounds[1:], strict=False):
        for start in range(0, stop - first, step):
            chunk = own[start : start + step] if rank == guard.rank else None
            whole[first:stop][start : start + step] = guard.broadcast(chunk, rank)
    return whole
