"""Small test graphs, a way to train on them, and dense reference models in plain PyTorch."""

from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from support import first_ranks, records

from hpctrain.graph import write_store
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.workload import GraphWorkload
from hpctrain.workloads.loop import train_on


def random_graph(nodes=300, edges=2000, train=0.4, seed=0):
    """A directed graph with duplicates, self-loops, a hub, and isolated first and last nodes."""
    rng = np.random.default_rng(seed)
    edge_index = rng.integers(1, nodes - 1, (2, edges))
    edge_index[1, : edges // 10] = 1
    edge_index[:, -3:] = [[1, 2, 2], [1, 1, 1]]
    order, cut = rng.permutation(nodes), int(train * nodes)
    return {
        "edge_index": edge_index,
        "x": rng.standard_normal((nodes, 10), np.float32),
        "y": np.arange(nodes) % 3,
        "train_idx": order[:cut],
        "val_idx": order[cut : cut + 1 + nodes // 50],
        "test_idx": order[cut + 1 + nodes // 50 : cut + 2 + nodes // 25],
    }


def write_graph(path, **changes):
    np.savez(
        path,
        **{key: array for key, array in (random_graph() | changes).items() if array is not None},
    )
    return path


def read_with_h5py(store):
    """Return a store's columns in the source's node order, and its edges in the source's ids."""
    columns = {}
    for path in sorted(store.glob("part-*.h5")):
        with h5py.File(path) as file:
            part = {name: dataset[...] for name, dataset in file.items()}
        part["indptr"] = np.diff(part["indptr"])
        if "user_id_text" in part:
            texts = np.split(part.pop("user_id_text"), part.pop("user_id_ends")[1:])[:-1]
            part["user_ids"] = np.array([text.tobytes().decode() for text in texts], str)
        for name, values in part.items():
            columns.setdefault(name, []).append(values)
    columns = {name: np.concatenate(pieces) for name, pieces in columns.items()}
    ids = columns["source_ids"]
    edges = zip(ids[columns.pop("indices")], np.repeat(ids, columns["indptr"]), strict=True)
    return {name: values[np.argsort(ids)] for name, values in columns.items()}, sorted(edges)


def dense_outputs(graph, weights, model="sage"):
    """Return the model's outputs, computed with dense matrices. `weights` is its state_dict."""
    h, (sources, targets) = torch.from_numpy(graph["x"]).double(), graph["edge_index"]
    counts = np.zeros((len(h), len(h)))
    np.add.at(counts, (targets, sources), 1)
    counts = torch.from_numpy(counts)
    looped = counts + torch.eye(len(h))
    for layer in range(sum(name.endswith("bias") for name in weights)):
        h, weight = h.relu() if layer else h, weights[f"layers.{layer}.weight"]
        if model == "sage":
            own, neighbours = weight.chunk(2)
            h = h @ own + counts / counts.sum(1, keepdim=True).clamp(min=1) @ h @ neighbours
        elif model == "gcn":
            scale = looped.sum(1).rsqrt()
            h = scale[:, None] * looped * scale @ h @ weight
        else:
            vectors, heads = weights[f"layers.{layer}.attention"], []
            for z, source, target in zip(
                (h @ weight).chunk(vectors.shape[1], 1), *vectors, strict=True
            ):
                scores = torch.nn.functional.leaky_relu((z @ target)[:, None] + z @ source, 0.2)
                heads.append((scores + looped.log()).softmax(1) @ z)
            h = torch.cat(heads, 1)
        h = h + weights[f"layers.{layer}.bias"]
    return h


def on_hosts(comm, names="abaa"):
    """Return a context in which a guard takes rank i to be on the host named by letter i.

    By default, two ranks exchange rows. Of three or more ranks, some also share memory.
    """
    return mock.patch("hpctrain.cluster.launcher.host", lambda: names[comm.rank % len(names)])


def train(comm, folder, graph, parts=None, method="metis", hosts="abaa", **settings):
    class InMemory(GraphWorkload):
        def find_store(self, run):
            options = {"num_parts": parts, "part_method": method, "overwrite": True}
            return write_store(run, graph, folder / "store", **options).path

    defaults = {"dtype": "float64", "fan_out": (3, 4, 2), "num_hidden": 6, "device": "cpu"}
    workload = InMemory(GraphSettings(**defaults | settings))
    with on_hosts(comm, hosts):
        train_on(workload, folder, comm)
    return workload


def alone(comm, folder, graph, **settings):
    """Train on rank 0 only, and return the last step's gradients on every rank."""
    with first_ranks(comm, 1) as part:
        workload = part and train(part, folder, graph, **settings)
    return comm.bcast(workload and [parameter.grad for parameter in workload.model.parameters()])


def assert_same_records(folder, other):
    found, expected = records(folder), records(other)
    assert [record["step"] for record in found] == [record["step"] for record in expected]
    for record, reference in zip(found, expected, strict=True):
        assert record["metrics"] == pytest.approx(reference["metrics"], rel=0, abs=1e-8)
