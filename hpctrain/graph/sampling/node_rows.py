"""A distributed table with one row for each node. Remote rows are fetched from their hosts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from hpctrain.graph.ops.interface import Block, Inputs, Ops
from hpctrain.graph.ops.relabelling import Resident
from hpctrain.graph.sampling.features import DiskFeatures
from hpctrain.graph.sampling.shard import Shard


@dataclass
class NodeRows:
    """The node rows that are on this host, in a table that its ranks share.

    Attributes:
        shard: The host's share of the graph.
        ops: The kernels to use.
        table: The rows of local nodes in the order of their ids, followed by those of `cached`. It
            may be in host memory while the ids are on a GPU, and then it is so on all ranks.
        own_rows: The rows of `table` that belong to this rank's own nodes.
        row_of: The row of each local node. It is None if every local node has a row.
        cached: The remote nodes that have a row, sorted.
    """

    shard: Shard
    ops: Ops
    table: torch.Tensor | DiskFeatures
    own_rows: slice
    row_of: torch.Tensor | None
    cached: torch.Tensor

    @classmethod
    def from_features(cls, shard: Shard, ops: Ops) -> NodeRows:
        """Return the input features: the rows of the local nodes, and the cached remote rows."""
        return cls(shard, ops, shard.features, shard.own, None, shard.cached)

    @classmethod
    def from_table(
        cls, shard: Shard, ops: Ops, table: torch.Tensor, own_rows: slice, nodes: torch.Tensor
    ) -> NodeRows:
        """Return a shared table, in whose `own_rows` this rank has written its sorted own `nodes`.

        Collective. When it returns, all ranks have written their rows.
        """
        is_whole = len(table) == shard.local_count
        ids = f"i{shard.indices.dtype.itemsize}"
        row_of = shard.hosts.empty((0 if is_whole else shard.local_count,), ids)
        if not is_whole:
            row_of[shard.own] = -1
            row_of[nodes.cpu().numpy() - shard.local_first] = np.r_[own_rows]
        shard.guard.barrier()
        return cls(
            shard, ops, table, own_rows, None if is_whole else shard.to_ids(row_of), nodes[:0]
        )

    @classmethod
    def from_own(cls, shard: Shard, ops: Ops, rows: torch.Tensor, nodes: torch.Tensor) -> NodeRows:
        """Return a table with each rank's `rows` of its sorted own `nodes`. Collective."""
        own_rows, _ = shard.hosts.place(len(rows))
        table = rows.detach()
        if not table.is_cuda:  # A GPU shares its rows with no other rank.
            table = torch.from_numpy(shard.hosts.join(table.numpy()))
        return cls.from_table(shard, ops, table, own_rows, nodes)

    @property
    def own(self) -> torch.Tensor:
        """The rows of this rank's own nodes."""
        assert isinstance(self.table, torch.Tensor)
        return self.table[self.own_rows]

    def locate(
        self, nodes: torch.Tensor, indptr: torch.Tensor, neighbours: torch.Tensor, in_place: bool
    ) -> tuple[Inputs, Block]:
        """Return the input rows of `nodes` and their `neighbours`, and the block that indexes them.

        With `in_place`, rows on this host are not copied if the model can read them as they
        are. Otherwise, the rows in use are copied into a new table. Each remote row is fetched
        once. The block has no degrees, and its keys are the ids of `nodes`.

        Collective: every rank calls it, with no nodes if it needs none.
        """
        table, shard = self.table, self.shard
        if len(shard.hosts) == 1:
            dst_index, indices = self._rows_of(nodes), self._rows_of(neighbours)
            fetched = torch.empty(0, table.shape[1], dtype=table.dtype, device=table.device)
        else:
            row_of = nodes[:0] if self.row_of is None else self.row_of
            resident = Resident(*shard.local_range, row_of, self.cached, len(table))
            missing, dst_index, indices = self.ops.relabel(nodes, neighbours, resident)
            fetched = self.fetch(missing)
        is_usable = table.device == nodes.device and table.dtype in (shard.dtype, torch.float16)
        if in_place and is_usable and isinstance(table, torch.Tensor):
            inputs = table, fetched
        else:
            inputs, dst_index, indices = self._gather(fetched, dst_index, indices)
        return inputs, Block(dst_index, indptr, indices, nodes)

    def gather(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the rows of any `nodes`, on the model's device and in its type. Collective."""
        if len(self.shard.hosts) == 1:
            return self.local_rows(nodes)
        (table, _), block = self.locate(nodes, nodes[:0], nodes[:0], in_place=False)
        return table.index_select(0, block.dst_index)

    def in_place(self, nodes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return the table and the rows of `nodes`, if it has all rows as the model takes them."""
        table = self.table
        is_usable = (table.device, table.dtype) == (nodes.device, self.shard.dtype)
        if len(self.shard.hosts) == 1 and is_usable and isinstance(table, torch.Tensor):
            return table, self._rows_of(nodes)
        return None

    def local_rows(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the rows of local `nodes`, on the model's device and in its type."""
        return self.read(self._rows_of(nodes))

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """Return `table[rows]`, on the model's device and in its type."""
        values = self.table.index_select(0, rows.to(self.table.device))
        return values.to(self.shard.indices.device, self.shard.dtype)

    def fetch(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the rows of `nodes`, in order, from their hosts. Collective."""
        device = self.table.device
        route = self.shard.ask_hosts(nodes, on_host=device != nodes.device)
        return route.reply(self.table.index_select(0, self._rows_of(route.asked).to(device)))

    def _rows_of(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the row of each of `nodes`, which must be local."""
        first = self.shard.local_first
        places = nodes - first if first else nodes
        return places if self.row_of is None else self.row_of.index_select(0, places)

    def _gather(
        self, fetched: torch.Tensor, dst_index: torch.Tensor, indices: torch.Tensor
    ) -> tuple[Inputs, torch.Tensor, torch.Tensor]:
        """Copy the rows in use to the device, through pinned memory if they are on the host."""
        used, dst_index, indices = self.ops.relabel(dst_index, indices)
        used = used.to(self.table.device)
        local_count = int((used < len(self.table)).sum())
        is_upload = dst_index.is_cuda and not used.is_cuda
        staged = torch.empty(
            (len(used), self.table.shape[1]),
            dtype=self.shard.dtype,
            device=used.device,
            pin_memory=is_upload,
        )
        staged[:local_count] = self.table.index_select(0, used[:local_count])
        staged[local_count:] = fetched  # Every fetched row is in use, and in this order.
        table = staged.to(dst_index.device, non_blocking=True)
        return (table, table[:0]), dst_index, indices
