"""Link prediction, compared with dense models and with a search through all pairs."""

import shutil

import numpy as np
import pandas as pd
import pytest
from graphs import assert_same_records, dense_outputs, on_hosts, random_graph, train
from sklearn.metrics import roc_auc_score
from support import (
    ROOT,
    call,
    copy_at_first_checkpoint,
    first_ranks,
    losses,
    read_json,
    records,
    train_with,
    write_table,
)

from hpctrain import Guard, InputError, load_checkpoint
from hpctrain.cli.flags import Parser, settings_from
from hpctrain.graph.links import predict, ranking, scoring
from hpctrain.graph.links.task import LinkTask
from hpctrain.graph.nn.model import Network
from hpctrain.graph.predict import predict as predict_graph
from hpctrain.graph.settings import GraphPredictSettings

pytestmark = pytest.mark.mpi

SMALL = "--dtype float64 --device cpu --fan-out 3,2 --num-hidden 4"


def keys_of(comm, shard, nodes):
    """Return the nodes' rows in the source. The shard's own method needs an open guard."""
    pieces = dict(comm.allgather((shard.local_first, shard.keys.numpy())))
    return np.concatenate([pieces[first] for first in sorted(pieces)])[nodes]


def in_source_rows(comm, shard, edges):
    """Return all ranks' edges, as pairs of rows in the source."""
    keys = keys_of(comm, shard, edges)
    return np.concatenate(comm.allgather(keys))


def message_edges(comm, shard):
    indptr, sources = shard.own_edges()
    destinations = np.repeat(np.arange(shard.count) + shard.first, np.diff(indptr))
    return in_source_rows(comm, shard, np.stack([sources, destinations], axis=1))


def as_set(edges):
    return set(map(tuple, np.asarray(edges).tolist()))


def write_purchases(comm, folder):
    """Write 30 users' purchases of 12 items. One user has bought everything."""
    users, items = np.nonzero(np.random.default_rng(0).random((30, 12)) < [[1], *[[0.3]] * 29])
    columns = {"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]}
    return write_table(comm, folder / "purchases.csv", **columns)


@pytest.mark.long
def test_the_metrics_are_those_of_a_search_through_all_pairs(comm, shared, monkeypatch):
    monkeypatch.setattr(scoring, "TILE_VALUES", 400)
    rng = np.random.default_rng(0)
    edges = np.stack([rng.integers(0, 15, 220), rng.integers(0, 120, 220)])
    graph = {"edge_index": edges, "x": rng.integers(0, 2, (120, 2)).astype(np.float32)}
    settings = {"task": "link", "fan_out": (3,), "max_steps": 1, "watch": "val_recall@40"}
    workload = train(comm, shared, graph, 4, "random", **settings)
    kept = message_edges(comm, workload._shard)
    outputs = dense_outputs(graph | {"edge_index": kept.T}, workload.model.state_dict()).numpy()
    scores, real = (outputs @ outputs.T).round(9), as_set(edges.T)
    found, unseen = read_json(shared / "result.json")["metrics"], real - as_set(kept)
    for split, evaluation in workload._task._evaluations.items():
        positives, negatives = (
            in_source_rows(comm, workload._shard, pairs[:, :2])
            for pairs in np.split(evaluation._pairs, [len(evaluation._has_negative)])
        )
        assert not as_set(negatives) & real and as_set(positives) <= unseen
        assert not as_set(positives[:, ::-1]) & as_set(kept)
        unseen -= as_set(positives)
        ranks, recalls, ties = [], [], 0
        for source in np.unique(positives[:, 0]):
            own = scores[source, positives[positives[:, 0] == source, 1], None]
            others = scores[
                source, [n for n in range(120) if (source, n) not in real and n != source]
            ]
            ranks += list(1 + ((others > own).sum(1) + (others >= own).sum(1)) / 2)  # OGB's rule.
            every, ties = np.append(others, own), ties + (others == own).sum()
            places = (40 - (every > own).sum(1)) / (every == own).sum(1)
            recalls.append(places.clip(0, 1).mean())
        pair_scores = [scores[tuple(pairs.T)] for pairs in (positives, negatives)]
        expected = {
            "mrr": np.mean(1 / np.array(ranks)),
            "hits@10": np.mean(np.array(ranks) <= 10),
            "recall@40": np.mean(recalls),
            "auc": roc_auc_score(np.repeat([1, 0], len(positives)), np.concatenate(pair_scores)),
            "loss": np.log1p(np.exp(pair_scores[1] - pair_scores[0])).mean(),
        }
        assert ties and {name: found[f"{split}_{name}"] for name in expected} == pytest.approx(
            expected
        )
    assert not unseen


@pytest.mark.long
def test_an_epoch_takes_each_edge_once_and_hides_it_from_its_own_step(comm, shared, monkeypatch):
    graph, batches, outputs = random_graph(40, 200), [], []
    minibatch, forward = LinkTask.minibatch, Network.forward

    def remember_batch(*arguments):
        batches.append(minibatch(*arguments))
        return batches[-1]

    def remember_outputs(*arguments):
        outputs.append(forward(*arguments))
        return outputs[-1]

    monkeypatch.setattr(LinkTask, "minibatch", remember_batch)
    monkeypatch.setattr(Network, "forward", remember_outputs)
    settings = {"fan_out": (-1, -1), "lr": 0, "global_batch_size": 40, "num_negatives": 3}
    workload = train(comm, shared, graph, task="link", num_epochs=1, **settings)
    shard, trained = workload._shard, []
    kept, outputs = (
        message_edges(comm, shard).tolist(),
        outputs[-sum(b.samples > 0 for b in batches) :],
    )
    for batch in batches:
        hidden = keys_of(comm, shard, batch.hidden[:, :2]).tolist()
        trained += (edges := hidden[: len(hidden) // 2])
        others = np.array([edge for edge in kept if edge not in edges and edge[::-1] not in edges])
        expected = dense_outputs(graph | {"edge_index": others.T}, workload.model.state_dict())
        rows = keys_of(comm, shard, batch.nodes)
        if batch.samples:
            np.testing.assert_allclose(outputs.pop(0).detach(), expected[rows], atol=1e-12)
    assert sorted(trained) == sorted(edge for edge in kept if edge[0] != edge[1])


def test_cliques_that_the_features_name_are_told_apart_perfectly(comm, shared):
    group = np.arange(60) % 4
    edges = np.stack(np.nonzero((group[:, None] == group) & ~np.eye(60, dtype=bool)))
    graph = {"edge_index": edges, "x": np.eye(4, dtype=np.float32)[group]}
    train(comm, shared, graph, task="link", fan_out=(3,), lr=0.1, num_epochs=1)
    metrics = read_json(shared / "result.json")["metrics"]
    assert metrics["test_auc"] == metrics["test_mrr"] == metrics["test_recall@10"] == 1
    with pytest.raises(InputError, match="has no labels"):
        train(comm, shared / "other", graph)


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "--task link --undirected --decoder mlp --num-negatives 3 --num-samplers 2",
        "--task link --decoder distmult --model gat",
        "--labels labels.csv --undirected --model gcn",
    ],
)
def test_learnt_rows_resume_exactly_and_do_not_depend_on_the_rank_count(
    comm, shared, monkeypatch, flags
):
    monkeypatch.chdir(shared)
    monkeypatch.setattr(ranking, "MOST_PRODUCTS", 1)  # The metrics come from a sample of sources.
    monkeypatch.setattr(ranking, "FEWEST_SOURCES", 20)
    write_purchases(comm, shared)
    write_table(comm, shared / "labels.csv", id=[f"u{n}" for n in range(30)], y=np.arange(30) % 3)
    size = 25 if "link" in flags else 5
    words = f"graph purchases.csv {flags} {SMALL} --global-batch-size {size} --keep 9".split()
    with on_hosts(comm):
        train_with(comm, shared / "unbroken", *words, "--num-epochs", 2, "--checkpoint-every", 3)
        copy_at_first_checkpoint(comm, shared / "unbroken", "resumed", "moved")
        train_with(comm, shared / "resumed", *words, "--num-epochs", 2)
    with first_ranks(comm, 1) as part:
        for name in ("moved", "alone") if part else ():
            train_with(part, shared / name, *words, "--num-epochs", 2)
    assert read_json(shared / "resumed/result.json")["steps"] > 6
    assert records(shared / "resumed") == records(shared / "unbroken")
    assert_same_records(shared / "moved", shared / "unbroken")
    assert_same_records(shared / "alone", shared / "unbroken")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bipartite", "tied"])
def test_pairs_and_the_best_new_destinations_follow_from_the_embeddings(
    comm, shared, monkeypatch, kind
):
    monkeypatch.chdir(shared)
    monkeypatch.setattr(scoring, "TILE_VALUES", 64)
    monkeypatch.setattr(predict, "CHUNK_RESULTS", 100)
    words = f"--task link --decoder distmult {SMALL} --max-steps 2".split()
    if kind == "bipartite":
        edges = pd.read_csv(write_purchases(comm, shared))
        words += ["purchases.csv", "--undirected"]
    else:  # The nodes from 20 on have no edges, and equal features.
        edges = pd.DataFrame(
            np.random.default_rng(0).integers(0, 20, (90, 2)), None, ["src", "dst"]
        )
        write_table(comm, shared / "edges.csv", **edges)
        write_table(comm, shared / "nodes.csv", id=range(40)[::-1], x=np.arange(40).clip(19) / 9)
        words += ["--edges", "edges.csv", "--nodes", "nodes.csv"]
    (src, dst), pairs = edges.columns, edges[::-3]
    write_table(comm, shared / "pairs.csv", **pairs[[dst, src]])
    write_table(comm, shared / "some.csv", **pairs[[src]])
    with on_hosts(comm):
        train_with(comm, shared / "run", "graph", *words)
        call("predict", "run", "--out", "embeddings.csv")
        call("predict", "run", "--pairs", "pairs.csv", "--out", "scores.csv")
        call("predict", "run", "--top-k", 9, "--out", "top.csv")
        call("predict", "run", "--top-k", 999, "--only", "some.csv", "--out", "all.csv")
    comm.barrier()

    rows = pd.read_csv("embeddings.csv", index_col="id")
    scores = (rows * load_checkpoint("run", step="best")["decoder"]["weight"].numpy()) @ rows.T
    found = pd.read_csv("scores.csv")
    assert found[["src", "dst"]].values.tolist() == pairs.values.tolist()
    np.testing.assert_allclose(found.score, [scores.at[tuple(pair)] for pair in pairs.values], 1e-6)
    is_item = np.isin(rows.index, edges[dst]) if kind == "bipartite" else None
    sources, candidates = (
        (rows.index,) * 2 if is_item is None else (rows.index[~is_item], rows.index[is_item])
    )
    for name, listed, count in (("top.csv", sources, 9), ("all.csv", pairs[src], 999)):
        expected = []
        for source in listed:
            known = {source, *edges[dst][edges[src] == source]}
            new = scores.loc[source, [node for node in candidates if node not in known]]
            best = (-new.astype(np.float32)).sort_values(kind="stable")[:count]
            expected += [(source, node, -best[node], n) for n, node in enumerate(best.index, 1)]
        expected = pd.DataFrame(expected, columns=["src", "dst", "score", "rank"])
        pd.testing.assert_frame_equal(pd.read_csv(name), expected, check_dtype=False)


def test_a_link_run_of_the_release_predicts_and_goes_on(comm, shared, monkeypatch):
    stored = ROOT / "tests/fixtures/per-node-links"
    if comm.rank == 0:
        shutil.copytree(stored, shared, dirs_exist_ok=True)
    comm.barrier()
    monkeypatch.chdir(shared)
    call("predict", "run", "store", "--out", "now.csv")
    flags = "--task link --dtype float64 --num-hidden 4 --fan-out 2,2 --global-batch-size 12"
    for epochs in (2, 3):
        train_with(comm, shared / "run", "graph", "store", *flags.split(), "--num-epochs", epochs)
    comm.barrier()
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("embeddings.csv"))
    assert losses("run") == pytest.approx(losses(stored / "unbroken"), rel=0, abs=1e-8)
    for found, expected in zip(records(shared / "run"), records(stored / "unbroken"), strict=True):
        assert found["metrics"] == pytest.approx(expected["metrics"], abs=1e-6)
    with pytest.raises(InputError, match="--decoder does not apply"):
        train_with(comm, shared / "run", "graph", "store", *flags.split(), "--decoder", "mlp")


@pytest.mark.long
def test_flags_and_lists_that_do_not_fit_are_refused(comm, shared, monkeypatch):
    monkeypatch.chdir(shared)
    write_purchases(comm, shared)
    words = f"graph purchases.csv --task link {SMALL} --max-steps 1".split()
    train_with(comm, shared / "run", *words)
    write_table(comm, shared / "pairs.csv", user=["u1", "u2"], item=["i1", "i99"])
    write_table(comm, shared / "items.csv", id=["u1", "i1"])
    write_table(comm, shared / "other.csv", user=["u1", "u2"], item=["i1", "i1"])
    for flags, message in {
        "--pairs pairs.csv": r"pairs.csv, line 3.*i99.* is not a node of purchases.csv",
        "--top-k 3 --only items.csv": r"items.csv, line 3.* is not a source of purchases.csv",
        "other.csv --top-k 3": "has learnt a row for each node of its own graph",
        "--what labels": "a model of links has no labels",
        "--top-k 3 --pairs pairs.csv": "--pairs cannot be combined with --top-k",
    }.items():
        with pytest.raises(InputError, match=message):
            parsed = Parser("predict", "")
            parsed.add_settings(GraphPredictSettings)
            found = parsed.read(["run", *flags.split(), "--out", "out.csv"])
            with Guard(comm) as guard:
                flags = settings_from(GraphPredictSettings, found)
                list(predict_graph(guard, read_json("run/config.json"), flags))
    with pytest.raises(InputError, match=r"(?s)differs.*decoder"):
        train_with(comm, shared / "run", *words, "--decoder", "mlp")
    with pytest.raises(InputError, match="--embedding-dim does not apply: the nodes have features"):
        train(comm, shared / "featured", random_graph(), embedding_dim=8)


@pytest.mark.long
def test_users_that_would_be_recommended_as_items_get_a_warning(comm, shared, monkeypatch, capfd):
    monkeypatch.chdir(shared)
    write_table(
        comm, shared / "nodes.csv", id=np.unique(pd.read_csv(write_purchases(comm, shared)))
    )
    words = f"graph --edges purchases.csv --task link {SMALL} --max-steps 1".split()
    for name, flags in (("bipartite", []), ("mixed", ["--nodes", "nodes.csv"])):
        train_with(comm, shared / name, *words, *flags)
        call("predict", name, "--top-k", 1, "--out", f"{name}.csv")
        warnings = capfd.readouterr().err.count("every node is a candidate")
        assert comm.allreduce(warnings) == 2 * bool(flags)
