"""A shard as a user's own layers see it: by node type, and with the user's ids."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from hpctrain.graph.ops.choosing import choose_ops
from hpctrain.graph.own.batches import GraphHop, as_hops, by_type
from hpctrain.graph.sampling import typed_rows
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.relations import RelationLists
from hpctrain.graph.sampling.sampler import Neighbourhood, NodeIdInputs, Sampler
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import ByType
from hpctrain.graph.settings import StorageSettings
from hpctrain.graph.store import Store

if TYPE_CHECKING:
    from hpctrain.graph.user_ids import UserIds


class GraphView:
    """The constructor and the methods are collective. The shard's edges must be final."""

    def __init__(self, shard: Shard, store: Store, storage: StorageSettings) -> None:
        self.shard, self.store, self.types = shard, store, store.types
        self.ops = choose_ops(shard, "auto")
        self.features = typed_rows.load_features(shard, self.ops, store, storage)
        self._lists = None
        if self.types.shapes_messages:
            self._lists = RelationLists(shard, len(self.types.relations))

    @functools.cached_property
    def user_ids(self) -> UserIds:
        from hpctrain.graph.user_ids import UserIds  # A plain `Batch` does not need pyarrow.

        return UserIds(self.store, self.shard)

    def sampler(self, fan_out: Sequence[int], seed: int) -> Sampler:
        inputs = NodeIdInputs(self.ops)
        return Sampler(self.shard, self.ops, inputs, fan_out, seed, False, lists=self._lists)

    def hops(self, sampled: Neighbourhood) -> tuple[list[GraphHop], ByType]:
        return as_hops(self.shard, self.types, sampled.inputs[0], sampled.blocks)

    def gather(self, tables: Sequence[NodeRows | None], nodes: ByType) -> list[torch.Tensor]:
        """Return each type's rows. Those of a type without a table have no columns."""
        found = zip(typed_rows.gather(tables, nodes), nodes.nodes, strict=True)
        return [
            ids.new_empty((len(ids), 0), dtype=self.shard.dtype) if rows is None else rows
            for rows, ids in found
        ]

    def rows(self, nodes: ByType) -> Any:
        """Return the number of each node among its type."""
        numbers = zip(nodes.keys, self.types.starts.tolist(), strict=False)
        return by_type(self.types, [keys.long() - start for keys, start in numbers])

    def ids(self, nodes: ByType) -> Any:
        found = [
            self.user_ids.of_each(own.cpu().numpy(), self.types.keys(number))
            for number, own in enumerate(nodes.nodes)
        ]
        return by_type(self.types, found)
