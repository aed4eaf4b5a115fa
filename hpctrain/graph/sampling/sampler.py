"""Distributed neighbour sampling. It runs in the training process, with no sampler processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional

from hpctrain.graph.ops.interface import Block, Inputs, Ops
from hpctrain.graph.ops.sampling import PaddingOps
from hpctrain.graph.sampling.edge_keys import edge_keys
from hpctrain.graph.sampling.hidden import HiddenEdges
from hpctrain.graph.sampling.relations import RelationLists
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed


class Neighbourhood(NamedTuple):
    """The input features and the sampled edges of a minibatch."""

    inputs: Inputs
    blocks: list[Block]  # The input layer comes first.

    def on(self, inputs: Inputs, rows: torch.Tensor) -> Neighbourhood:
        """Return the same sample on other inputs, given the new row of each of the old ones."""
        first, *others = self.blocks
        dst_index, indices = (rows.index_select(0, ids) for ids in (first.dst_index, first.indices))
        return Neighbourhood(
            inputs, [first._replace(dst_index=dst_index, indices=indices), *others]
        )


class InputRows(Protocol):
    """Where a sampler finds its first layer's inputs. See `NodeRows.locate`."""

    def locate(
        self, nodes: torch.Tensor, indptr: torch.Tensor, neighbours: torch.Tensor, in_place: bool
    ) -> tuple[Inputs, Block]: ...


class NodeIdInputs:
    """Stands in for a sampler's input rows, so that the inputs are only the nodes' ids."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def locate(
        self, nodes: torch.Tensor, indptr: torch.Tensor, neighbours: torch.Tensor, in_place: bool
    ) -> tuple[Inputs, Block]:
        used, dst_index, indices = self._ops.relabel(nodes, neighbours)
        return (used, used[:0]), Block(dst_index, indptr, indices, nodes)


class _Drawn(NamedTuple):
    """The sampled neighbours of some nodes, and those nodes' keys and in-degrees."""

    indptr: torch.Tensor
    neighbours: torch.Tensor
    keys: torch.Tensor
    degrees: torch.Tensor | None = None
    carried: torch.Tensor | None = None


class Sampler:
    """Samples a fixed number of neighbours for each node at each layer.

    A node's sample depends only on the random seed, the step, the layer and the node's source id.
    With `is_labor`, it depends on the neighbours' source ids instead, so that nodes which share
    neighbours tend to choose the same ones. Creating the sampler is then collective.
    With `lists`, the fan-out applies to each relation, and the blocks have what the edges carry.
    """

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        features: InputRows,
        fan_out: Sequence[int],
        seed: int,
        in_place: bool,
        with_degrees: bool = False,
        is_labor: bool = False,
        lists: RelationLists | None = None,
    ) -> None:
        self._shard, self._ops, self._features = shard, ops, features
        self._fan_out, self._seed, self._in_place = fan_out, seed, in_place
        self._with_degrees, self._lists = with_degrees, lists
        self._labor_keys = edge_keys(shard) if is_labor else None
        self._padding = ops if isinstance(ops, PaddingOps) and not (lists or is_labor) else None

    def sample(
        self, seeds: np.ndarray, step: int, hidden: np.ndarray | None = None
    ) -> Neighbourhood:
        """Sample the neighbourhood of `seeds`, which must be sorted.

        Each row of `hidden` has the source, the destination and the relation of an edge. Such edges
        are left out of every layer after the neighbours are drawn, and are not replaced by others.

        Collective: every rank calls it once a step, with no seeds if it has none.
        """
        nodes, blocks = self._shard.to_ids(seeds), list[Block]()
        hidden_edges = None if hidden is None else HiddenEdges(self._shard, hidden)
        for layer in reversed(range(len(self._fan_out))):
            stream = keyed.key(self._seed, "neighbours", step, layer)
            is_direct = layer and len(self._shard.hosts) == 1 and not hidden_edges
            padding = self._padding if is_direct else None
            drawn = self._draw(nodes, self._fan_out[layer], stream, self._labor_keys, bool(padding))
            indptr, neighbours, keys, degrees, carried = drawn
            if hidden_edges:
                indptr, neighbours, carried = hidden_edges.remove(
                    nodes, indptr, neighbours, carried
                )
            if blocks and degrees is not None:  # These nodes are the inputs of the layer above.
                blocks[-1] = blocks[-1]._replace(src_degrees=degrees[blocks[-1].indices])
            if layer:
                used, dst_index, indices = (
                    padding.relabel_padded(nodes, indptr, neighbours)
                    if padding
                    else self._ops.relabel(nodes, neighbours)
                )
                block = Block(dst_index, indptr, indices, keys)
            else:  # This hop is by far the largest, so its rows are read in place.
                inputs, block = self._features.locate(nodes, indptr, neighbours, self._in_place)
            block = block._replace(dst_keys=keys, dst_degrees=degrees, carried=carried)
            if self._with_degrees and self._lists:
                block = self._lists.with_weighted_degrees(block, nodes, neighbours, self._ops)
            elif self._with_degrees and not layer:
                block = block._replace(src_degrees=self._shard.degrees_of(neighbours, self._ops))
            blocks.append(block)
            nodes = used if layer else nodes
        return Neighbourhood(inputs, blocks[::-1])

    def sample_one_neighbour(self, nodes: np.ndarray, stream: np.uint64) -> np.ndarray:
        """Sample one neighbour of each node. Collective.

        `nodes` must be sorted, and each of them must have a neighbour.
        """
        return self._draw(self._shard.to_ids(nodes), 1, stream).neighbours.cpu().numpy()

    def _draw(
        self,
        nodes: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
        labor_keys: torch.Tensor | None = None,
        may_pad: bool = False,
    ) -> _Drawn:
        """Sample each node's neighbours on its host. Its key and degree come back with them."""
        shard = self._shard
        if len(shard.hosts) == 1:
            return self._draw_local(nodes, fan_out, stream, labor_keys, may_pad)
        route = shard.ask_hosts(nodes)
        indptr, drawn, *facts, carried = self._draw_local(
            route.asked, fan_out, stream, labor_keys, may_pad=True
        )
        columns = [indptr.diff().to(drawn), *(column for column in facts if column is not None)]
        lengths, keys, *degrees = route.reply(torch.stack(columns, dim=1)).T.contiguous()
        own_indptr = functional.pad(lengths.cumsum(0), (1, 0))
        lists = [drawn] if carried is None else [drawn, carried]
        neighbours, *rows = route.reply_lists(indptr, lists, own_indptr)
        found = _Drawn(own_indptr, neighbours, keys, *degrees)
        return found._replace(carried=rows[0] if rows else None)

    def _draw_local(
        self,
        nodes: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
        labor_keys: torch.Tensor | None,
        may_pad: bool,
    ) -> _Drawn:
        shard, degrees = self._shard, None
        rows = nodes - shard.local_first if shard.local_first else nodes
        keys = shard.keys.index_select(0, rows)
        if self._with_degrees:
            degrees = shard.local_degrees.index_select(0, rows)
        if self._lists:
            indptr, neighbours, carried = self._lists.sample(
                self._ops, rows, keys, fan_out, stream, labor_keys
            )
            return _Drawn(indptr, neighbours, keys, degrees, carried)
        lists = shard.indptr, shard.indices, rows
        if may_pad and self._padding:
            drawn = self._padding.sample_padded(*lists, keys, fan_out, stream)
        elif labor_keys is None:
            drawn = self._ops.sample(*lists, keys, fan_out, stream)
        else:
            drawn = self._ops.sample_labor(*lists, labor_keys, fan_out, stream)
        return _Drawn(*drawn, keys, degrees)
