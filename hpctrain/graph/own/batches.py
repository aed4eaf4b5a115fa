"""Sampled blocks in the form that PyG's layers take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hpctrain.graph.graph_types import Types
from hpctrain.graph.ops.interface import Block
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import ByType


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


def places_in_types(types: Types, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's position among the nodes of its type, and the number of each type."""
    numbers = types.of_keys(keys)
    order, counts = np.argsort(numbers, kind="stable"), np.bincount(numbers, None, len(types.names))
    places = np.empty(len(keys), np.int64)
    places[order] = np.arange(len(keys)) - (counts.cumsum() - counts)[numbers[order]]
    return places, counts


def as_hops(
    shard: Shard, types: Types, nodes: torch.Tensor, blocks: Sequence[Block]
) -> tuple[list[GraphHop], ByType]:
    """Renumber each layer's input nodes by type, so that its output nodes come first.

    `nodes` are the first layer's input nodes, which are returned in their new order. Collective.
    """
    input_keys = shard.keys_of(nodes.cpu().numpy())
    keys = [input_keys, *(block.dst_keys.cpu().numpy() for block in blocks)]
    order, hops = np.arange(len(keys[-1])), []
    outputs, output_counts = places_in_types(types, keys[-1])
    for block, own_keys in zip(reversed(blocks), reversed(keys[:-1]), strict=True):
        dst_index, indptr, indices = (array.cpu().numpy() for array in block[:3])
        is_source_only = np.ones(len(own_keys), bool)
        is_source_only[dst_index] = False
        order = np.append(dst_index[order], np.flatnonzero(is_source_only))
        inputs = np.empty(len(order), np.int64)
        inputs[order], counts = places_in_types(types, own_keys[order])
        edges = torch.from_numpy(np.stack([inputs[indices], outputs.repeat(np.diff(indptr))]))
        sizes = by_type(types, list(zip(counts.tolist(), output_counts.tolist(), strict=True)))
        hops.append(_hop(types, edges.to(nodes.device), sizes, block.carried, shard.dtype))
        outputs, output_counts = inputs, counts
    in_order = nodes[torch.from_numpy(order).to(nodes.device)]
    return hops[::-1], ByType.of(shard, types.starts, in_order, shard.to_ids(input_keys[order]))


def _hop(
    types: Types, edges: torch.Tensor, sizes: Any, carried: torch.Tensor | None, dtype: torch.dtype
) -> GraphHop:
    if carried is None:
        return GraphHop(edges, sizes)
    relations = carried[:, 0].long()
    order = relations.argsort(stable=True)
    counts = relations.bincount(minlength=len(types.relations)).tolist()
    values = carried[order].to(dtype).split(counts)
    hop = GraphHop(by_relation(types, edges[:, order].split(counts, 1)), sizes)
    if "weights" in types.edge_data:
        hop.edge_weight = by_relation(types, [rows[:, 1] for rows in values])
    if "features" in types.edge_data:
        hop.edge_attr = by_relation(types, [rows[:, 2:] for rows in values])
    return hop
