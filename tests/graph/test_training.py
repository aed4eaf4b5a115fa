import numpy as np
import pytest
import torch
from graphs import alone, assert_same_records, dense_outputs, random_graph, train
from sklearn.metrics import f1_score
from support import losses, read_json, records, train_with
from torch.nn.functional import cross_entropy

import hpctrain
from hpctrain.graph.nn import inference
from hpctrain.graph.partition import assign
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.graph.sources.opening import open_source
from hpctrain.numerics import cpu

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (1, {"feature_cache": 0}),
        (2, {"kernels": "torch"}),
        (3, {"method": "random", "feature_cache": 1}),
        (5, {"hosts": "a"}),
        (8, {"batch_size_eval": 7, "num_samplers": 4, "features_on_disk": True}),
    ],
)
@pytest.mark.every_rank_count
def test_the_rank_count_and_the_partition_do_not_change_the_losses(comm, shared, parts, options):
    settings = {"global_batch_size": 25, "max_steps": 20, "dropout": 0.5}
    alone(comm, shared / "alone", random_graph(), **settings)
    train(comm, shared / "together", random_graph(), parts, **settings, **options)
    assert len(losses(shared / "together")) == 20
    assert_same_records(shared / "together", shared / "alone")


@pytest.mark.long
def test_in_float32_a_steps_gradients_agree_within_1e_5_of_their_norm(comm, shared):
    settings = {"dtype": "float32", "max_steps": 1, "num_hidden": 32}
    expected = alone(comm, shared / "alone", random_graph(), **settings)
    model = train(comm, shared / "together", random_graph(), 3, **settings).model
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert (parameter.grad - gradient).norm() <= 1e-5 * gradient.norm()


@pytest.mark.parametrize(("kind", "layers"), [("sage", 1), ("sage", 3), ("gcn", 2), ("gat", 3)])
def test_loss_gradients_and_evaluation_match_a_dense_model(comm, shared, monkeypatch, kind, layers):
    monkeypatch.setattr(inference, "CHUNK_BYTES", 20_000)
    graph = random_graph()
    settings = {
        "fan_out": (-1,) * layers,
        "model": kind,
        "num_heads": 2,
        "dropout": 0,
        "lr": 0,
        "weight_decay": 0,
        "num_epochs": 1,
    }
    model = train(comm, shared, graph, 2, **settings).model
    weights = {name: value.clone().requires_grad_() for name, value in model.state_dict().items()}
    outputs, labels = dense_outputs(graph, weights, kind), torch.from_numpy(graph["y"])
    expected = {}
    for split in ("test", "val", "train"):
        nodes = graph[f"{split}_idx"]
        loss = cross_entropy(outputs[nodes], labels[nodes])
        expected[f"{split}_loss"] = loss.item()
        if split != "train":
            expected[f"{split}_accuracy"] = (
                (outputs[nodes].argmax(1) == labels[nodes]).double().mean().item()
            )
            expected[f"{split}_f1"] = f1_score(
                labels[nodes], outputs[nodes].argmax(1), average="macro"
            )
    loss.backward()
    assert read_json(shared / "result.json")["metrics"] == pytest.approx(expected, rel=0, abs=1e-12)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[name].grad, rtol=0, atol=1e-12)


def test_evaluation_computes_only_what_the_splits_depend_on_and_each_node_once(comm, shared):
    graph = random_graph(edges=600)
    workload = train(comm, shared, graph, num_epochs=1)
    expected, (sources, targets) = (
        np.union1d(graph["val_idx"], graph["test_idx"]),
        graph["edge_index"],
    )
    shard = workload._shard
    for nodes in reversed(workload._inference.nodes_by_layer):
        computed = np.concatenate(comm.allgather(shard.own_keys[nodes.numpy() - shard.first]))
        assert sorted(computed) == list(expected) and len(expected) < 200
        expected = np.union1d(expected, sources[np.isin(targets, expected)])


@pytest.mark.parametrize("lacks", ["training nodes", "nodes"])
def test_a_rank_may_own_no_training_node_or_none_at_all(comm, shared, monkeypatch, lacks):
    alone(comm, shared / "alone", random_graph(), num_epochs=3)

    def all_but_rank_0(work, graph, in_degrees, is_train, parts, settings):
        others = np.minimum(1 + np.arange(len(is_train)) % parts, parts - 1)
        return np.where(is_train | (lacks == "nodes"), others, 0), np.arange(len(is_train)) % 7

    monkeypatch.setattr(assign, "assign_parts", all_but_rank_0)
    shard = train(comm, shared / "together", random_graph(), num_epochs=3)._shard
    if comm.rank == 0 and comm.size > 1:
        assert not (shard.split == 1).any() and (shard.count == 0) == (lacks == "nodes")
    assert_same_records(shared / "together", shared / "alone")


def test_a_graph_of_two_nodes_and_no_edges_trains(comm, shared):
    graph = {
        "edge_index": np.zeros((2, 0), int),
        "x": np.eye(2),
        "y": np.arange(2),
        "train_idx": np.arange(2),
    }
    train(comm, shared, graph, 5, dropout=0, lr=0.1)
    assert losses(shared)[-1] < 0.1


def test_the_result_has_the_test_metric_of_the_best_validation_epoch(comm, shared):
    train(comm, shared, random_graph(nodes=1000), num_epochs=11, eval_every=2, keep=1)
    evaluations = [record for record in records(shared) if "val_accuracy" in record["metrics"]]
    assert [record["epoch"] for record in evaluations] == [1, 3, 5, 7, 9, 10]
    best = max(evaluations, key=lambda record: record["metrics"]["val_accuracy"])
    result = read_json(shared / "result.json")
    assert best is not evaluations[-1] and result["best_step"] == best["step"]
    assert result["metrics"].items() >= best["metrics"].items()
    assert hpctrain.load_checkpoint(shared, "best")["optimizer"]["state"][0]["step"] == best["step"]


def test_bfloat16_follows_float32_and_warns_of_a_cpu_without_it(comm, shared, monkeypatch, capfd):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: comm.rank < comm.size - 1)
    for dtype in ("float32", "bfloat16"):
        train(comm, shared / dtype, random_graph(), dtype=dtype, num_epochs=3)
        warnings = capfd.readouterr().err.count("the CPU of 1 rank has no bfloat16")
        assert comm.allreduce(warnings) == (dtype == "bfloat16")
    assert losses(shared / "bfloat16") != losses(shared / "float32")
    np.testing.assert_allclose(losses(shared / "bfloat16"), losses(shared / "float32"), rtol=0.01)


@pytest.mark.parametrize(("name", "target"), [("cora", 0.78), ("pubmed", 0.74)])
@pytest.mark.exactly_ranks(2)
@pytest.mark.long
def test_default_settings_reach_the_reference_accuracy(comm, shared, data, name, target):
    with hpctrain.Guard(comm) as guard:
        source = open_source(data / name / f"{name}_planetoid.npz", SourceSettings())
        store = partition(guard, source, shared / "store", PartitionSettings()).path
    scores = []
    for seed in range(3):
        train_with(comm, shared / str(seed), "graph", store, "--seed", seed)
        scores.append(read_json(shared / str(seed) / "result.json")["metrics"]["test_accuracy"])
    assert np.mean(scores) >= target, scores
