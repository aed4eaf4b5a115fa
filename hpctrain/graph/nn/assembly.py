"""Putting a built-in model together with its inputs, for training and for predicting alike."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.nn.inference import Inference
from hpctrain.graph.nn.learnt_rows import LearntRows
from hpctrain.graph.nn.model import Network
from hpctrain.graph.nn.relational_model import RelationalNetwork
from hpctrain.graph.nn.typed_inputs import TypedInputs
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling.cache import Sampling
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.relations import RelationLists
from hpctrain.graph.sampling.sampler import Neighbourhood, Sampler
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.typed_rows import load_features
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.store import Store


class Assembly:
    """The constructor and the methods are collective. The shard's edges must be final.

    Attributes:
        model: The layers.
        learnt: The rows of the nodes that have no features, if there are such nodes.
    """

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        store: Store,
        settings: GraphSettings,
        out_width: int,
        sampling: Sampling | None = None,
    ) -> None:
        self._shard, self._ops, self._settings, types = shard, ops, settings, store.types
        features = load_features(shard, ops, store, settings, sampling)
        self.learnt = None
        if settings.embedding_dim:
            lacking = sum(entry.nodes for entry in types.node_types if not entry.features)
            self.learnt = LearntRows(shard, ops, settings, lacking or shard.nodes)
        self.model: Network | RelationalNetwork
        self._inputs: NodeRows | LearntRows | TypedInputs
        self._inputs, self._lists = self.learnt or NodeRows.from_features(shard, ops), None
        if not (types.shapes_messages or settings.model in ("rgcn", "rgat")):
            self.model = Network(shard, ops, settings, out_width)
            return
        self.model = model = RelationalNetwork(shard, ops, settings, out_width, types)
        self._lists = RelationLists(shard, len(types.relations))
        if len(types.names) > 1:
            self._inputs = TypedInputs(shard, ops, types, model, features, self.learnt)
        if model.needs_degrees and (weights := shard.own_edge_data("weights")) is not None:
            lowest = shard.guard.allreduce(float(weights.min(initial=0)), "min")
            if lowest < 0:
                raise InputError(
                    f"GCN divides by sums of weights, so they must not be negative, and "
                    f"{store.manifest['source']} has the weight {lowest:g}.\n"
                    "Use --model sage, or give the column as --edge-features."
                )

    def as_state(self) -> dict[str, Any]:
        """Return the learnt rows' entry in a run's state, if there are any."""
        return {"learnt_rows": self.learnt.table} if self.learnt else {}

    def sampler(self) -> Sampler:
        settings = self._settings
        return Sampler(
            self._shard,
            self._ops,
            self._inputs,
            settings.fan_out or (),
            settings.seed,
            self.model.reads_in_place,
            self.model.needs_degrees,
            is_labor=settings.sampler == "labor",
            lists=self._lists,
        )

    def with_inputs(self, sampled: Neighbourhood) -> Neighbourhood:
        """Complete a sample with the inputs that change from step to step."""
        return sampled if isinstance(self._inputs, NodeRows) else self._inputs.fetch(sampled)

    def inference(self, targets: np.ndarray, scratch: Path, depth: int | None = None) -> Inference:
        limit = self._settings.batch_size_eval
        return Inference(
            self._shard, self._ops, self.model, targets, limit, scratch, depth, self._lists
        )

    def features(self) -> NodeRows:
        """Return the first layer's inputs for all nodes."""
        return self._inputs if isinstance(self._inputs, NodeRows) else self._inputs.as_features()
