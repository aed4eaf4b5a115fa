"""Exact inference: layer by layer, over all neighbours, for the nodes that the targets need."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hpctrain.graph.nn.model import Network
from hpctrain.graph.nn.relational_model import RelationalNetwork
from hpctrain.graph.ops.interface import Block, Inputs, Ops
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.relations import RelationLists
from hpctrain.graph.sampling.shard import Shard
from hpctrain.guard.placement import my_budget
from hpctrain.training.devices import fits_on_all

CHUNK_BYTES = 1 << 29  # The size of a chunk's input rows if every edge needed a row of its own.
_PROJECTED_VALUES = 1 << 20
SPILL_SHARE = 0.5  # A layer's outputs go to a file if they need this fraction of the free memory.


class Inference:
    """Computes a model's outputs without sampling.

    Each node's output at each layer is computed once, by the rank that owns the node. Creating this
    object is collective, and so are its methods.

    Args:
        shard: This host's share of the graph.
        ops: The kernels to use.
        model: The model to evaluate.
        targets: The sorted own nodes whose outputs are wanted.
        max_nodes: The largest number of nodes to compute at once.
        scratch: The folder for a layer's outputs if they do not fit in memory. If it is not on a
            local disk, a temporary folder is used.
        depth: The number of layers to apply. The default is all of them.
        lists: The edges by relation, for a relational model.

    Attributes:
        nodes_by_layer: The own nodes whose outputs are computed at each layer.
    """

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        model: Network | RelationalNetwork,
        targets: np.ndarray,
        max_nodes: int,
        scratch: Path,
        depth: int | None = None,
        lists: RelationLists | None = None,
    ) -> None:
        self._shard, self._ops, self._model, self._lists = shard, ops, model, lists
        self._max_nodes, self._scratch = max_nodes, scratch
        self._budget = my_budget(shard.guard)
        self.nodes_by_layer = [torch.from_numpy(targets).to(shard.indices)]
        for _ in model.layers[1:depth]:
            self.nodes_by_layer.insert(0, self._with_neighbours(self.nodes_by_layer[0]))

    def outputs(self, features: NodeRows) -> torch.Tensor:
        """Return the model's output for each target."""
        return self.rows(features).own

    @torch.no_grad()
    def rows(self, features: NodeRows) -> NodeRows:
        """Return the model's outputs for the targets of all ranks."""
        rows = features
        for layer, nodes in enumerate(self.nodes_by_layer):
            rows = self._compute_layer(layer, rows, nodes)
        return rows

    def _compute_layer(self, layer: int, rows: NodeRows, nodes: torch.Tensor) -> NodeRows:
        """Return one layer's outputs for `nodes`, computed a chunk at a time."""
        shard, model = self._shard, self._model
        in_width, out_width = model.widths[layer : layer + 2]
        projected = None
        if isinstance(model, Network) and model.is_plain_sage and 2 * out_width < in_width:
            projected = self._project(model, layer, rows, nodes)
        own_rows, row_count = shard.hosts.place(len(nodes))
        table = self._allocate(row_count, out_width)
        out, done = table[own_rows], 0
        row_bytes = (out_width if projected else max(in_width, out_width)) * shard.dtype.itemsize
        chunk_bytes = min(CHUNK_BYTES, self._budget.limit // 16)
        max_nodes = min(self._max_nodes, max(1, chunk_bytes // (in_width * shard.dtype.itemsize)))
        for chunk in shard.guard.steps(
            chunks_of(shard, nodes, chunk_bytes // row_bytes, max_nodes)
        ):
            chunk = nodes[:0] if chunk is None else chunk
            inputs, block = self._block(chunk, projected or rows)
            if projected and isinstance(model, Network):
                out[done : done + len(chunk)] = model.apply_projected(
                    layer, rows.local_rows(chunk), inputs, block
                )
            else:
                out[done : done + len(chunk)] = model.apply_layer(layer, inputs, block)
            done += len(chunk)
        return NodeRows.from_table(shard, self._ops, table, own_rows, nodes)

    def _block(self, nodes: torch.Tensor, rows: NodeRows) -> tuple[Inputs, Block]:
        """Return the input rows and the block of all edges into `nodes`."""
        shard, ops, lists, model = self._shard, self._ops, self._lists, self._model
        if lists:
            keys = shard.local_values(shard.keys, nodes)
            drawn = lists.sample(ops, nodes - shard.local_first, keys, -1, np.uint64(0))
        indptr, neighbours = drawn[:2] if lists else all_neighbours(shard, ops, nodes)
        inputs, block = rows.locate(nodes, indptr, neighbours, model.reads_in_place)
        if lists:
            block = block._replace(dst_keys=keys, carried=drawn[2])
        if model.needs_degrees:
            block = block._replace(dst_degrees=indptr.diff().to(nodes))
            if lists:
                return inputs, lists.with_weighted_degrees(block, nodes, neighbours, ops)
            block = block._replace(src_degrees=shard.degrees_of(neighbours, ops))
        return inputs, block

    def _project(
        self, model: Network, layer: int, rows: NodeRows, nodes: torch.Tensor
    ) -> NodeRows | None:
        """Multiply all input rows by the neighbour weights, before they are aggregated.

        If a layer's outputs are narrower than its inputs, this shortens the rows that are fetched
        and averaged. It returns None if there are fewer edges than rows, as it would not pay.

        A product's rounding depends on a row's place in it. Only a row's owner multiplies it, so
        that the result does not depend on which ranks share a host.
        """
        shard, local_ids = self._shard, nodes - self._shard.local_first
        edges = int((shard.indptr[local_ids + 1] - shard.indptr[local_ids]).sum())
        own = rows.own_rows
        edges, row_count = shard.guard.allreduce(np.array([edges, own.stop - own.start]))
        if edges < row_count:
            return None
        projected = self._allocate(
            len(rows.table) - len(rows.cached), self._model.widths[layer + 1]
        )
        chunk_rows = max(1, _PROJECTED_VALUES // rows.table.shape[1])
        with shard.guard.internals.busy("projecting a layer's rows"):
            for start in range(own.start, own.stop, chunk_rows):
                stop = min(start + chunk_rows, own.stop)
                inputs = rows.read(torch.arange(start, stop))
                projected[start:stop] = model.project_neighbours(layer, inputs)
        shard.guard.barrier()
        return dataclasses.replace(rows, table=projected, cached=rows.cached[:0])

    def _allocate(self, rows: int, width: int) -> torch.Tensor:
        """Return a matrix for the host: on the GPU, in memory or in a file, wherever it fits.

        Collective. The matrix is not initialised.
        """
        shard, hosts = self._shard, self._shard.hosts
        size, device = rows * width * shard.dtype.itemsize, shard.indices.device
        is_large, folder = size > max(0, SPILL_SHARE * hosts.memory_left()), None
        if shard.guard.allreduce(is_large, "max"):
            folder = hosts.local_folder(self._scratch, size)
            hosts.require(
                size if is_large and not folder else 0,
                "a layer's output",
                "Use more nodes, or pass --stage-dir with a folder on each node's own disk.",
            )
        is_on_gpu = device.type == "cuda" and fits_on_all(shard.guard, device, size)
        shape = 0 if is_on_gpu else rows, width
        array = hosts.empty(shape, f"f{shard.dtype.itemsize}", folder if is_large else None)
        if is_on_gpu:
            return torch.empty(rows, width, dtype=shard.dtype, device=device)
        return torch.from_numpy(array)

    def _with_neighbours(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the own nodes that are in any rank's `nodes`, or are neighbours of those."""
        shard = self._shard
        is_needed = shard.hosts.empty((shard.local_count,), bool)
        is_needed[shard.own] = False
        is_needed[nodes.cpu().numpy() - shard.local_first] = True
        chunks = list(chunks_of(shard, nodes, CHUNK_BYTES // 256, self._max_nodes))
        chunks += [nodes[:0]] * (shard.guard.allreduce(len(chunks), "max") - len(chunks))
        for chunk in chunks:
            neighbours = self._ops.relabel(chunk[:0], all_neighbours(shard, self._ops, chunk)[1])[0]
            route = shard.route_to_hosts(neighbours.cpu().numpy())
            is_needed[route.asked - shard.local_first] = True
        shard.guard.barrier()
        return shard.to_ids(np.flatnonzero(is_needed[shard.own]) + shard.first)


def all_neighbours(
    shard: Shard, ops: Ops, nodes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.sample(
        shard.indptr, shard.indices, nodes - shard.local_first, nodes, -1, np.uint64(0)
    )


def chunks_of(
    shard: Shard, nodes: torch.Tensor, max_edges: int, max_nodes: int
) -> Iterator[torch.Tensor]:
    """Split local `nodes` into consecutive chunks that have a limited number of edges and nodes."""
    rows = nodes - shard.local_first
    # A node costs as much as three edges: its own row, and both halves of the gathered row.
    costs = (shard.indptr[rows + 1] - shard.indptr[rows] + 3).cumsum(0).cpu().numpy()
    start = 0
    while start < len(nodes):
        spent = costs[start - 1] if start else 0
        fitting = int(np.searchsorted(costs, spent + max_edges, "right"))
        stop = min(max(fitting, start + 1), start + max_nodes)
        yield nodes[start:stop]
        start = stop
