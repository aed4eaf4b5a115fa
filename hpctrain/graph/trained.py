"""A built-in graph model, loaded from a checkpoint to predict on a store."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpctrain.checkpoint.reader import Checkpoint
from hpctrain.checkpoint.restore import restore
from hpctrain.errors import InputError
from hpctrain.graph import edge_flags
from hpctrain.graph.links.decoders import make_decoder
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.splitting import split_edges
from hpctrain.graph.nn.assembly import Assembly
from hpctrain.graph.nn.model import Network
from hpctrain.graph.ops.choosing import choose_ops
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.store import Store
from hpctrain.tables.table import listed, match_names
from hpctrain.text import say
from hpctrain.workloads.objective import Objective

_SAME_FEATURES = "Give a graph with the features that the model was trained on."


class Trained:
    """`schema` is that of the training graph. The constructor and the methods are collective."""

    def __init__(
        self,
        shard: Shard,
        store: Store,
        settings: GraphSettings,
        checkpoint: Checkpoint,
        schema: Mapping[str, Any],
    ) -> None:
        self._shard, self._settings = shard, settings
        self._require_like_training(store, schema)
        self.ends = Ends(store, settings.target) if settings.decoder else Ends(store)
        relations = len(self.ends.kinds) if settings.decoder else 1
        self.decoder = make_decoder(
            settings.decoder or "dot", settings.num_hidden, settings.seed, relations
        )
        self.decoder.to(shard.indices.device, shard.dtype)
        state: dict[str, Any] = {"labels": {}, "model": {}, **self.decoder.as_state()}
        restore(shard.guard, checkpoint, state, list(state))
        self.objective = Objective(**state["labels"])
        is_link = self.objective.task == "link"
        if is_link and "splits" in shard.edge_data:  # The user has held these edges out.
            shard.keep_edges(split_edges(shard, self.ends, settings.seed).is_training)

        width = settings.num_hidden if is_link else len(self.objective.names)
        self._assembly = assembly = Assembly(
            shard, choose_ops(shard, "auto"), store, settings, width
        )
        if rows := assembly.as_state():
            restore(shard.guard, checkpoint, rows, list(rows))
        weights, trained, model = state["model"], schema.get("features"), assembly.model
        stored = store.manifest.get("schema", {}).get("features")
        is_plain, weight = isinstance(model, Network), weights["layers.0.weight"]
        if is_plain and trained and stored not in (None, trained):
            weight = weights["layers.0.weight"] = _rearranged(
                weight, trained, stored, str(store.path)
            )
        expected = weight.shape[-2] // (1 + (is_plain and settings.model == "sage"))
        if expected != model.widths[0]:
            raise InputError(
                f"the model takes {expected} features, but {store.manifest['source']} has "
                f"{model.widths[0]}.\n{_SAME_FEATURES}"
            )
        model.load_state_dict(weights)

    def _require_like_training(self, store: Store, schema: Mapping[str, Any]) -> None:
        source, own = store.manifest["source"], store.manifest.get("schema", {})
        has_features = any(entry.features for entry in store.types.node_types)
        if not (has_features or self._settings.embedding_dim):
            raise InputError(f"{source} has no features.\n{_SAME_FEATURES}")
        if (expected := schema.get("layout")) != (found := store.types.layout()):
            raise InputError(
                f"the model was trained on a graph with {_in_words(expected, found)}, but {source} "
                f"has {_in_words(found, expected)}.\n"
                "Give a graph with the same types, and the same flags for its edges."
            )
        for warning in edge_flags.compare(schema, own, source):
            if self._shard.guard.rank == 0:
                say(warning)
        pairs = [(schema, own)]
        pairs += [(entry, own["types"][name]) for name, entry in schema.get("types", {}).items()]
        for trained, stored in pairs:
            is_fixed = bool(
                trained.get("encoding") or expected or self._settings.num_bases is not None
            )
            names = trained.get("features"), stored.get("features")
            is_reordered = is_fixed and None not in names and names[0] != names[1]
            if is_reordered or trained.get("encoding") != stored.get("encoding"):
                raise InputError(
                    f"the store {store.path} has other columns, categories or scales than the "
                    "training graph.\nGive predict the graph's files, and not a store."
                )

    def outputs(self, targets: np.ndarray, scratch: Path, is_hidden: bool) -> NodeRows:
        """Return the last layer, or the last hidden one, for each rank's sorted own `targets`."""
        depth = len(self._assembly.model.layers) - is_hidden
        return self._assembly.inference(targets, scratch, depth).rows(self._assembly.features())


def _in_words(layout: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> str:
    """Describe those parts of a layout that differ in the other."""
    parts = (layout or {}).items()
    entries = ((name, own) for name, own in parts if own and own != (other or {}).get(name))
    return "; ".join(f"the {name} {listed(values, 8)}" for name, values in entries) or "plain edges"


def _rearranged(weight: Any, trained: list[Any], stored: list[Any], where: str) -> torch.Tensor:
    """Order the first layer's weights as a store orders its features. Its other features get 0.

    `trained` and `stored` have the name and the vector length of each feature column.
    """
    places = match_names([name for name, _ in trained], [name for name, _ in stored], where)
    starts = np.cumsum([0, *(width or 1 for _, width in stored)])
    rows: list[int] = []
    for (name, width), place in zip(trained, places, strict=True):
        if place is None or stored[place][1] != width:
            raise InputError(
                f"the model takes the feature {name!r}, which {where} lacks or has in another "
                "length.\nGive a graph with the features that it was trained on."
            )
        rows += range(starts[place], starts[place + 1])
    blocks = torch.as_tensor(weight).unflatten(0, (-1, len(rows)))  # GraphSAGE has two blocks.
    result = blocks.new_zeros(len(blocks), int(starts[-1]), blocks.shape[2])
    result[:, rows] = blocks
    return result.flatten(0, 1)
