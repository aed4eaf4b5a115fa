"""Sampled blocks in the form that PyG's layers take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.ops.interface import Block
from hpctrain.graph.ops.relabelling import stable_order
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import ByType
from hpctrain.numerics.indexing import run_starts


class Hop(NamedTuple):
    """The sampled edges of one layer.

    Attributes:
        edge_index: A 2 x E tensor. Row 0 has each edge's source and row 1 its destination, both as
            positions among the layer's input nodes.
        size: The numbers of input and output nodes. The output nodes are the first `size[1]` input
            nodes.
    """

    edge_index: torch.Tensor
    size: tuple[int, int]


class Batch(NamedTuple):
    """One rank's share of a minibatch.

    Attributes:
        x: The features of the first layer's input nodes.
        hops: One `Hop` for each layer, starting with the input layer.
        y: The labels of the seed nodes. In multi-label data, a missing entry is NaN.
        rows: The row number of each seed node in the source graph.
    """

    x: torch.Tensor
    hops: list[Hop]
    y: torch.Tensor
    rows: torch.Tensor


@dataclass
class GraphHop:
    """Like `Hop`, with what the edges carry.

    In a typed graph, `size` is a dict by node type, and the others are dicts by edge type.

    Attributes:
        edge_index: A 2 x E tensor of positions among the input nodes of the ends' types.
        size: The numbers of input and output nodes. The output nodes are the first input nodes.
        edge_weight: The edges' weights, or None if the store has none.
        edge_attr: The edges' features, or None if the store has none.
    """

    edge_index: Any
    size: Any
    edge_weight: Any = None
    edge_attr: Any = None


@dataclass
class GraphBatch:
    """One rank's share of a minibatch of links, or of a graph that `Batch` cannot describe.

    In a typed graph, `x`, `input_rows`, `rows` and `ids` are dicts by node type, and the
    `edge_label` fields are dicts by edge type.

    Attributes:
        x: The features of the first layer's input nodes. Without features, it has no columns.
        input_rows: The number of each input node among its type, for a table of embeddings.
        hops: One `GraphHop` for each layer, starting with the input layer.
        rows: The number of each of the last layer's output nodes among its type.
        ids: Those nodes' ids in the source, as a NumPy array.
        y: For nodes, the labels of the output nodes, which are all of the labelled type.
        edge_label_index: For links, a 2 x E tensor of positions among the output nodes.
        edge_label: For links, 1 for a real edge and 0 for a negative.
    """

    x: Any
    input_rows: Any
    hops: list[GraphHop]
    rows: Any
    ids: Any
    y: torch.Tensor | None = None
    edge_label_index: Any = None
    edge_label: Any = None


def by_type(types: Types, values: Sequence[Any]) -> Any:
    """Return a value for each node type as a dict or, in a graph without types, as it is."""
    return dict(zip(types.names, values, strict=True)) if types.is_typed else values[0]


def by_relation(types: Types, values: Sequence[Any]) -> Any:
    if not types.is_typed:
        return values[0]
    return dict(zip(map(tuple, types.relations), values, strict=True))


def places_in_types(
    shard: Shard, types: Types, keys: torch.Tensor
) -> tuple[torch.Tensor, list[int]]:
    """Return each node's position among the nodes of its type, and the number of each type."""
    positions = torch.arange(len(keys), device=keys.device)
    if len(types.names) == 1:
        return positions, [len(keys)]
    numbers = torch.bucketize(keys, shard.to_ids(types.starts[1:-1]), right=True)
    ordered = numbers[order := stable_order(numbers)]
    firsts = run_starts(ordered, len(types.names))
    places = torch.empty_like(order).index_copy_(0, order, positions - firsts[ordered])
    return places, firsts.diff().tolist()


def as_hops(
    shard: Shard, types: Types, nodes: torch.Tensor, blocks: Sequence[Block]
) -> tuple[list[GraphHop], ByType]:
    """Renumber each layer's input nodes by type, so that its output nodes come first.

    `nodes` are the first layer's input nodes, which are returned in their new order. Collective.
    """
    keys = [shard.look_up(shard.keys, nodes), *(block.dst_keys for block in blocks)]
    order, hops = torch.arange(len(keys[-1]), device=nodes.device), []
    outputs, output_counts = places_in_types(shard, types, keys[-1])
    for block, own_keys in zip(reversed(blocks), reversed(keys[:-1]), strict=True):
        order = block.dst_index.index_select(0, order).long()
        is_source_only = torch.ones_like(own_keys, dtype=torch.bool).index_fill_(0, order, False)
        order = torch.cat([order, torch.nonzero(is_source_only)[:, 0]])
        places, counts = places_in_types(shard, types, own_keys.index_select(0, order))
        inputs = torch.empty_like(places).index_copy_(0, order, places)
        destinations = outputs.repeat_interleave(
            block.indptr.diff(), output_size=len(block.indices)
        )
        edges = torch.stack([inputs.index_select(0, block.indices), destinations])
        sizes = by_type(types, list(zip(counts, output_counts, strict=True)))
        hops.append(_hop(types, edges, sizes, block.carried, shard.dtype))
        outputs, output_counts = inputs, counts
    return hops[::-1], ByType.of(shard, types.starts, nodes[order], keys[0][order])


def _hop(
    types: Types, edges: torch.Tensor, sizes: Any, carried: torch.Tensor | None, dtype: torch.dtype
) -> GraphHop:
    if carried is None:
        return GraphHop(edges, sizes)
    relations = carried[:, 0].long()
    order = stable_order(relations)
    counts = run_starts(relations[order], len(types.relations)).diff().tolist()
    values = carried[order].to(dtype).split(counts)
    hop = GraphHop(by_relation(types, edges[:, order].split(counts, 1)), sizes)
    if "weights" in types.edge_data:
        hop.edge_weight = by_relation(types, [rows[:, 1] for rows in values])
    if "features" in types.edge_data:
        hop.edge_attr = by_relation(types, [rows[:, 2:] for rows in values])
    return hop
