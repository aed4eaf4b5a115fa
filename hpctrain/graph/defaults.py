"""The settings whose defaults depend on the task and on the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

from hpctrain.errors import InputError
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.store import Store

_FOR_NODES = {"dropout": 0.5, "weight_decay": 5e-4}
_FOR_LINKS = {"dropout": 0.0, "weight_decay": 0.0, "decoder": "dot", "num_negatives": 64}
_WITHOUT_FEATURES = {"embedding_dim": 64}
_MOST_MATRICES = 30  # More relations than this share that many bases.
_SMALL_GRAPH, _STEPS_ON_A_SMALL_GRAPH = 1 << 14, 128
_LINKS_ONLY = "it is for a new run of --task link"


def completed(
    settings: GraphSettings, store: Store, is_link: bool
) -> tuple[GraphSettings, dict[str, Any]]:
    """Return the settings with those defaults filled in, and the values of those that apply.

    Raises:
        InputError: A flag was given that would have no effect.
    """
    types, defaults = store.types, dict[str, Any](_FOR_LINKS if is_link else _FOR_NODES)
    _require_fitting_model(settings.model, store)
    reasons = {} if is_link else {"decoder": _LINKS_ONLY, "num_negatives": _LINKS_ONLY}
    widths = [entry.features for entry in types.node_types]
    if all(widths):
        reasons["embedding_dim"] = "the nodes have features"
    else:
        defaults |= _WITHOUT_FEATURES
    if not any(widths):
        reasons |= dict.fromkeys(("half_features", "features_on_disk"), "there are no features")
    if settings.model in ("rgcn", "rgat"):
        defaults["num_bases"] = _MOST_MATRICES * (len(types.relations) > _MOST_MATRICES)
    else:
        reasons["num_bases"] = "it is for --model rgcn and rgat"
    if not types.is_typed:
        reasons["target"] = "the graph has no types"
    elif is_link:
        targets = (ends := Ends(store, settings.target)).targets
        defaults["decoder"] = "dot" if len(ends.kinds) == 1 else "distmult"
        defaults["target"] = str(types.relations[targets[0]]) if len(targets) == 1 else None
        settings = dataclasses.replace(settings, target=None)  # The default spells it in full.
    elif settings.target and types.find_type(settings.target, "--target") != types.labelled:
        reasons["target"] = f"the store has the labels of {types.names[types.labelled]} only"
    for name, reason in reasons.items():
        if getattr(settings, name):
            raise InputError(f"--{name.replace('_', '-')} does not apply: {reason}.\nLeave it out.")
    values = {
        name: default if getattr(settings, name) is None else getattr(settings, name)
        for name, default in defaults.items()
    }
    return dataclasses.replace(settings, **values), values


def _require_fitting_model(model: str, store: Store) -> None:
    types = store.types
    if model in ("gcn", "gat") and types.is_typed:
        raise InputError(
            f"--model {model} cannot tell relations apart, and the graph has types.\n"
            "Use --model sage, rgcn or rgat."
        )
    if model == "gat" and types.shapes_messages:
        raise InputError(
            "--model gat would ignore the edges' weights and features.\n"
            "Use --model rgat, sage or gcn."
        )


def unused_edge_data(store: Store, is_link: bool) -> list[str]:
    """Return a warning for each column of the edges that has no effect on this task."""
    names = {"times": "the edges' times are", "splits": "the split of the edges is"}
    unused = [] if is_link else [names[name] for name in names if name in store.types.edge_data]
    return [f"warning: {what} not used, except with --task link." for what in unused]


def link_batch_size(store: Store, usual: int) -> int:
    """A step on a small graph reaches most nodes anyway, so more edges in it cost little."""
    if store.nodes > _SMALL_GRAPH:
        return usual
    return max(usual, min(store.manifest["edges"] // _STEPS_ON_A_SMALL_GRAPH, _SMALL_GRAPH))
