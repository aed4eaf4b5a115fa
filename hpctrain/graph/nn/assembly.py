"""Putting a built-in model together with its inputs, for training and for predicting alike."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hpctrain.errors import InputError
from hpctrain.graph.nn.inference import Inference
from hpctrain.graph.nn.learnt_rows import LearntRows
from hpctrain.graph.nn.model import Network
from hpctrain.graph.nn.relational_model import RelationalNetwork
from hpctrain.graph.nn.typed_inputs import TypedInputs
from hpctrain.graph.ops.interface import Ops
from hpctrain.graph.sampling.cache import Sampling
from hpctrain.graph.sampling.features import warn_of_rounding
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.relations import RelationLists
from hpctrain.graph.sampling.replica import replicate
from hpctrain.graph.sampling.sampler import Neighbourhood, Sampler
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sampling.sharded_sampler import ShardedSampler
from hpctrain.graph.sampling.typed_rows import load_features
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.store import Store


class _Source(NamedTuple):
    """A shard or a replica, and what the model reads from it."""

    shard: Shard
    inputs: NodeRows | LearntRows | TypedInputs
    lists: RelationLists | None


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
        self._ops, self._settings, types = ops, settings, store.types
        self._features = load_features(shard, ops, store, settings, sampling)
        if settings.dtype == "bfloat16" and shard.guard.rank == 0:
            warn_of_rounding(store, torch.bfloat16, "--dtype bfloat16")
        self._types = types
        self.learnt = None
        if settings.embedding_dim:
            lacking = sum(entry.nodes for entry in types.node_types if not entry.features)
            self.learnt = LearntRows(shard, ops, settings, lacking or shard.nodes)
        self.model: Network | RelationalNetwork
        if types.shapes_messages or settings.model in ("rgcn", "rgat"):
            self.model = RelationalNetwork(shard, ops, settings, out_width, types)
        else:
            self.model = Network(shard, ops, settings, out_width)
        self._share = self._sampled = self._source(shard, self._features)
        if self.model.needs_degrees and (weights := shard.own_edge_data("weights")) is not None:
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

    def _source(self, shard: Shard, features: list[NodeRows | None]) -> _Source:
        model, types = self.model, self._types
        inputs: NodeRows | LearntRows | TypedInputs | None
        if isinstance(model, RelationalNetwork) and len(types.names) > 1:
            inputs = TypedInputs(shard, self._ops, types, model, features, self.learnt)
        else:
            inputs = self.learnt.on(shard) if self.learnt else features[0]
        assert inputs is not None
        if isinstance(model, Network):
            return _Source(shard, inputs, None)
        return _Source(shard, inputs, RelationLists(shard, len(types.relations)))

    def sampler(self) -> Sampler:
        """Return the sampler for training. It uses a replica of the graph if the GPUs have room."""
        if replica := replicate(self._share.shard, self._ops, self._features):
            self._sampled = self._source(*replica)
        (shard, inputs, lists), settings = self._sampled, self._settings
        is_plain = not (lists or self.model.needs_degrees or settings.sampler == "labor")
        if is_plain and isinstance(inputs, NodeRows):
            parts = shard, self._ops, inputs, settings.fan_out or ()
            if ShardedSampler.applies(*parts):
                return ShardedSampler(*parts, settings.seed)
        return Sampler(
            shard,
            self._ops,
            inputs,
            settings.fan_out or (),
            settings.seed,
            self.model.reads_in_place,
            self.model.needs_degrees,
            is_labor=settings.sampler == "labor",
            lists=lists,
        )

    @property
    def is_replicated(self) -> bool:
        return self._sampled is not self._share

    def with_inputs(self, sampled: Neighbourhood) -> Neighbourhood:
        """Complete a sample with the inputs that change from step to step."""
        inputs = self._sampled.inputs
        return sampled if isinstance(inputs, NodeRows) else inputs.fetch(sampled)

    def inference(self, targets: np.ndarray, scratch: Path, depth: int | None = None) -> Inference:
        (shard, _, lists), limit = self._share, self._settings.batch_size_eval
        return Inference(shard, self._ops, self.model, targets, limit, scratch, depth, lists)

    def features(self) -> NodeRows:
        """Return the first layer's inputs for all nodes."""
        inputs = self._share.inputs
        return inputs if isinstance(inputs, NodeRows) else inputs.as_features()
