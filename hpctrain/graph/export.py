"""A built-in model as the `state_dict` of the equal PyG model in examples/pyg_model.py."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch

from hpctrain.checkpoint import load_checkpoint
from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Types
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.store import Store
from hpctrain.storage import files

Tensors = dict[str, torch.Tensor]


def export(run: Path, config: Mapping[str, Any], step: int | str, out: Path) -> None:
    """Write the weights, their description and the nodes' ids into the folder `out`."""
    store, model = Store(run / config["store"]), config["model"]
    types = store.types
    if store.manifest["fingerprint"] != config["graph"]:
        raise InputError(
            f"the store {store.path} holds another graph than the one that {run} was trained on.\n"
            "Put that store back."
        )
    has_weights = "weights" in types.edge_data
    if "features" in types.edge_data or (has_weights and model in ("rgcn", "rgat")):
        raise InputError(
            f"PyG has no layer that equals {model} with these edges' "
            f"{'features' if 'features' in types.edge_data else 'weights'}.\n"
            "Use `hpctrain predict`, or read the weights with hpctrain.load_checkpoint."
        )
    state = load_checkpoint(run, step)
    weights = {name: torch.as_tensor(value) for name, value in state["model"].items()}
    tensors = dict(_layers(weights, config, types)) | _inputs(weights, state, types)
    tensors |= {f"decoder.{name}": value for name, value in state.get("decoder", {}).items()}
    ends = Ends(store, config.get("target")) if config["task"] == "link" else None
    names = ("model", "num_layers", "num_hidden", "num_heads", "num_bases", "embedding_dim", "task")
    description = {name: config.get(name) for name in (*names, "decoder")} | {
        "node_types": [entry._asdict() for entry in types.node_types],
        "edge_types": types.relations,
        "has_edge_weights": has_weights,
        "targets": [types.relations[number] for number in ends.targets] if ends else [],
        "labels": state["labels"],
        "schema": store.manifest.get("schema"),
    }
    files.make_folder(out)
    with files.writing(out):
        copies = {
            name: value.clone(memory_format=torch.contiguous_format)
            for name, value in tensors.items()
        }
        torch.save(copies, out / "state_dict.pt")
        pyarrow.parquet.write_table(_node_ids(store), out / "nodes.parquet")
        (out / "model.json").write_text(json.dumps(description, indent=2))


def _layers(weights: Tensors, config: Mapping[str, Any], types: Types) -> Iterator[tuple[str, Any]]:
    for index in range(config["num_layers"]):
        prefix = f"layers.{index}."
        own = {
            name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)
        }
        if own["weight"].ndim == 3:  # PyG's layers take the weights as they are.
            divisors = weights["edge_scaling"][1, :, 1, None, None]
            own["weight"] = own["weight"] / (divisors if config["model"] == "sage" else 1)
        convert = _relational_layer if own["weight"].ndim == 3 else _plain_layer
        for name, value in convert(own, config["model"], "weights" in types.edge_data).items():
            kind, _, rest = name.partition(".")
            yield f"{kind}.{index}.{rest}", value


def _plain_layer(own: Tensors, model: str, _: bool) -> Tensors:
    weight, bias = own["weight"], own["bias"]
    if model == "sage":
        root, neighbours = weight.chunk(2)
        return {
            "convs.lin_l.weight": neighbours.T,
            "convs.lin_l.bias": bias,
            "convs.lin_r.weight": root.T,
        }
    found = {"convs.lin.weight": weight.T, "convs.bias": bias}
    if model == "gat":
        found["convs.att_src"], found["convs.att_dst"] = own["attention"].split(1)
    return found


def _relational_layer(own: Tensors, model: str, has_weights: bool) -> Tensors:
    weight, bias, found = own["weight"], own["bias"], {}
    if model == "gcn":
        return {"convs.lin.weight": weight[0].T, "convs.bias": bias[0]}
    if model == "sage":
        for number, matrix in enumerate(weight):
            found[f"convs.{number}.{'lin_rel' if has_weights else 'lin_l'}.weight"] = matrix.T
            if has_weights:  # GraphConv always has a root, and `roots` takes its place.
                found[f"convs.{number}.lin_root.weight"] = torch.zeros_like(matrix.T)
        for number, (root, own_bias) in enumerate(zip(own["root"], bias, strict=True)):
            found |= {f"roots.{number}.weight": root.T, f"roots.{number}.bias": own_bias}
        return found
    found["convs.bias"] = bias[0]
    if model == "rgcn":
        found |= {"convs.weight": weight, "convs.root": own["root"][0]}
        return found | ({"convs.comp": own["mixture"]} if "mixture" in own else {})
    found |= (
        {"convs.att": own["mixture"], "convs.basis": weight}
        if "mixture" in own
        else {"convs.weight": weight}
    )
    of_src, of_dst = own["attention"]
    found |= {"convs.k": of_src.T, "convs.q": of_dst.T, "roots.weight": own["root"][0].T}
    # RGATConv has these for options that the equal model leaves off.
    width = weight.shape[2] // len(of_src)
    unused = {
        "w": (width,),
        "l1": (1, width),
        "b1": (1, width),
        "l2": (width, width),
        "b2": (1, width),
    }
    return found | {f"convs.{name}": weight.new_zeros(shape) for name, shape in unused.items()}


def _inputs(weights: Tensors, state: Mapping[str, Any], types: Types) -> Tensors:
    found, done = {}, 0
    for number, entry in enumerate(types.node_types):
        if (projection := weights.get(f"projections.{number}")) is not None:
            found[f"projections.{number}.weight"] = projection[:-1].T
            found[f"projections.{number}.bias"] = projection[-1]
        if not entry.features:
            rows = state["learnt_rows"]["_extra_state"]["rows"].values["weight"]
            found[f"embeddings.{number}.weight"] = torch.as_tensor(
                rows[done : (done := done + entry.nodes)]
            )
    return found


def _node_ids(store: Store) -> pa.Table:
    """Return each node's type, its number among that type, and its id."""
    keys = np.concatenate(
        [file["source_ids"][rows] for file, rows, _ in store.pieces(0, store.nodes)]
    )
    types, every = store.types, np.arange(store.nodes)
    numbers = types.of_keys(every)
    return pa.table(
        {
            "type": pa.array(types.names).take(numbers),
            "row": every - types.starts[numbers],
            "id": store.user_ids().take(np.argsort(keys)),
        }
    )
