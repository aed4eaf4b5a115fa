"""Exact inference with a user's own layers, and writing its results."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpctrain.errors import InputError
from hpctrain.graph.nn.inference import chunks_of
from hpctrain.graph.own.batches import GraphHop, by_type
from hpctrain.graph.own.view import GraphView
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.typed_rows import ByType
from hpctrain.workloads.objective import Objective

CHUNK_EDGES = 1 << 19  # A layer such as PyG's makes a row for each edge.

Layer = Callable[[Any, GraphHop], Any]


class Outputs:
    """A model's last layer for all nodes. Each rank has those of its own nodes.

    In a typed graph, the attributes are dicts by node type.

    Attributes:
        values: The outputs of this rank's nodes. They have no columns for a type that the last
            layer left out.
        rows: The number of each of those nodes among its type.
        ids: Their ids in the source, as a NumPy array.
    """

    def __init__(self, view: GraphView, tables: list[NodeRows | None], own: ByType) -> None:
        self._view, self._tables = view, tables
        self.values = by_type(view.types, view.gather(tables, own))
        self.rows, self.ids = view.rows(own), view.ids(own)

    def write(
        self,
        path: str | os.PathLike[str],
        what: str = "embeddings",
        node_type: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write a file as `hpctrain predict` does, with the source's ids and in its order.

        Collective.

        Args:
            path: A .csv, .parquet or .h5 file.
            what: "embeddings" writes the outputs as they are. For "labels" and "probabilities",
                they must be logits, with a column for each of the store's `label_names`.
            node_type: The type of the nodes to write. The default is the labelled type.
            overwrite: Whether to replace the file if it exists.

        Raises:
            InputError: The file exists, or the outputs do not fit the arguments.
        """
        from hpctrain.graph.sources.turns import failing_together
        from hpctrain.graph.user_ids import node_rows, nodes_in_order
        from hpctrain.tables import predictions

        view, shard, types = self._view, self._view.shard, self._view.types
        task, names = view.store.manifest["task"], view.store.label_names
        if node_type is None and not task and len(types.names) > 1:
            raise InputError(f"the graph has {', '.join(types.names)}.\nName one as node_type.")
        number = types.labelled if node_type is None else types.find_type(node_type, "node_type")
        table, objective = self._tables[number], Objective(task, names) if task else None
        if table is None:
            raise InputError(
                f"the last layer gave no outputs for {types.names[number]}.\nAdd them."
            )
        if what != "embeddings" and (len(names) != table.own.shape[1] or number != types.labelled):
            raise InputError(
                f"the outputs have {table.own.shape[1]} columns, but these nodes have "
                f'{len(names) * (number == types.labelled)} labels.\nWrite them as "embeddings".'
            )
        with failing_together(shard.guard):
            if shard.guard.rank == 0:
                predictions.check_target(Path(path), overwrite)
        keys, objective = types.keys(number), None if what == "embeddings" else objective
        nodes = nodes_in_order(shard, keys)
        chunks = node_rows(shard, types, table, view.user_ids, nodes, keys, objective, what)
        if shard.guard.rank == 0:
            predictions.write_predictions(Path(path), chunks)
        for _ in chunks:  # The other ranks take part in the work, but are given no rows.
            pass
        shard.guard.barrier()


@torch.no_grad()
def infer(
    view: GraphView, layers: Sequence[Layer], inputs: Callable[[Any, Any], Any] | None
) -> Outputs:
    """Apply each layer to all nodes, over all their neighbours. Collective."""
    shard, types, tables = view.shard, view.types, view.features
    nodes = shard.to_ids(np.arange(shard.first, shard.first + shard.count))
    chunks = list(chunks_of(shard, nodes, CHUNK_EDGES, CHUNK_EDGES))
    chunks += [nodes[:0]] * (shard.guard.allreduce(len(chunks), "max") - len(chunks))
    own = ByType.of(shard, types.starts, nodes, shard.keys[shard.own])
    sampler = view.sampler([-1], 0)
    for index, layer in enumerate(layers):
        pieces: list[list[torch.Tensor]] = [[] for _ in types.names]
        for chunk in chunks:
            (hop,), sources = view.hops(sampler.sample(chunk.cpu().numpy(), 0))
            h = by_type(types, view.gather(tables, sources))
            if inputs and index == 0:
                h = inputs(h, view.rows(sources))
            if len(chunk):
                with shard.guard.internals.busy("applying a layer"):
                    _collect(layer(h, hop), hop, types.names, index, pieces)
        tables = [_table(view, *pair, index) for pair in zip(pieces, own.nodes, strict=True)]
    return Outputs(view, tables, own)


def _collect(
    result: Any, hop: GraphHop, names: list[str], index: int, pieces: list[list[torch.Tensor]]
) -> None:
    sizes = hop.size if isinstance(hop.size, Mapping) else {"": hop.size}
    if isinstance(result, Mapping) != isinstance(hop.size, Mapping):
        raise InputError(
            f"layer {index} returned a {type(result).__name__}.\n"
            "Return a tensor or, in a typed graph, a dict of tensors by node type."
        )
    for name, rows in (result if isinstance(result, Mapping) else {"": result}).items():
        if rows.ndim != 2 or len(rows) != sizes[name][1]:
            raise InputError(
                f"layer {index} returned the shape {tuple(rows.shape)} for {sizes[name][1]:,} "
                f"output nodes{f' of the type {name}' * bool(name)}.\n"
                "Return a row for each output node. They are the first input nodes."
            )
        pieces[names.index(name)].append(rows)


def _table(
    view: GraphView, pieces: list[torch.Tensor], nodes: torch.Tensor, index: int
) -> NodeRows | None:
    shard = view.shard
    if not (width := shard.guard.allreduce(pieces[0].shape[1] if pieces else 0, "max")):
        return None
    if shard.guard.allreduce(any(piece.dtype == torch.float64 for piece in pieces), "max"):
        shard = dataclasses.replace(shard, dtype=torch.float64)
    rows = torch.cat([nodes.new_empty((0, width), dtype=shard.dtype), *pieces]).to(shard.dtype)
    if len(rows) != len(nodes):
        raise InputError(
            f"layer {index} returned a node type for only some of the nodes.\n"
            "Return the same types for every hop."
        )
    return NodeRows.from_own(shard, view.ops, rows, nodes)
