"""Models of typed graphs and of edges that carry values, compared with PyG and with one process."""

import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import assert_same_records, on_hosts, random_graph
from support import (
    ROOT,
    call,
    copy_at_first_checkpoint,
    first_ranks,
    losses,
    read_json,
    records,
    train_with,
)
from typed_graphs import RELATIONS, SIZES, WRITES, academic_graph

from hpctrain import Guard, InputError
from hpctrain.graph import Graph, Store, write_store
from hpctrain.graph.own import inference
from hpctrain.guard.protocol.transport import Transport

pytestmark = pytest.mark.mpi

SMALL = "--dtype float64 --device cpu --fan-out 3,2 --num-hidden 4 --num-heads 2"


@pytest.fixture(autouse=True)
def in_shared_folder(shared, monkeypatch):
    monkeypatch.chdir(shared)


def stored(comm, graph, name="store", **options):
    with Guard(comm) as guard:
        return write_store(guard, graph, name, num_parts=4, part_method="random", **options)


def train(comm, folder, flags, store="store"):
    with on_hosts(comm):
        return train_with(comm, folder, "graph", store, *f"{SMALL} {flags}".split())


def weighted_graph():
    graph = random_graph(40, 200)
    return graph | {"weight": np.random.default_rng(1).integers(1, 9, 200) / 4}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param(*case, marks=pytest.mark.long)
        for case in [
            ("typed", "--model sage"),
            ("typed", "--model rgcn --embedding-dim 3"),
            ("typed", "--model rgcn --num-bases 2"),
            ("typed", "--model rgat"),
            ("typed", "--model rgat --num-bases 2 --kernels torch"),
            ("typed weighted", "--model sage"),
            ("weighted", "--model gcn"),
            *(("plain", f"--model {model}") for model in ("sage", "gcn", "gat")),
        ]
    ],
)
def test_an_exported_model_gives_the_same_outputs_in_pyg(comm, shared, kind, flags):
    graph, is_typed = academic_graph() if "typed" in kind else weighted_graph(), "typed" in kind
    if is_typed:  # These weights are scaled, and the others are not.
        graph[WRITES]["weight"] *= 1000
    stored(comm, graph, edge_weight="weight" if "weighted" in kind else None)
    train(comm, shared / "run", f"{flags} --num-epochs 2")
    with on_hosts(comm):
        call("predict", "run", "--what", "probabilities", "--out", "ours.csv")
    call("export", "run", "--out", "exported")
    comm.barrier()

    def tensors(key, owners):
        if not is_typed:
            return torch.tensor(graph[key]).to(torch.int64 if key == "edge_index" else float)
        return {owner: torch.tensor(graph[owner][key]) for owner in owners}

    model = runpy.run_path(str(ROOT / "examples/pyg_model.py"))["load"]("exported")
    edges = (tensors(key, RELATIONS) for key in ("edge_index", "weight"))
    outputs = model(tensors("x", ("paper", "topic")), *edges)
    expected = (outputs["paper"] if is_typed else outputs).softmax(1).detach()
    ours = pd.read_csv("ours.csv", index_col="id")
    assert ours.index.tolist() == list(range(40))
    np.testing.assert_allclose(ours, expected, atol=1e-10)


def test_a_step_over_all_neighbours_has_the_loss_of_the_exact_outputs(comm, shared):
    graph = academic_graph()
    stored(comm, graph, undirected=True, edge_weight="weight", edge_features=["attr"])
    train(comm, shared / "run", "--model rgat --fan-out -1,-1 --lr 0 --dropout 0 --num-epochs 1")
    call("predict", "run", "--what", "probabilities", "--out", "ours.csv")
    comm.barrier()
    chances = pd.read_csv("ours.csv", index_col="id").values[np.arange(24), np.arange(24) % 3]
    assert losses(shared / "run") == pytest.approx([-np.log(chances).mean()], abs=1e-12)


@pytest.mark.long
def test_edge_features_are_averaged_and_added_to_the_messages(comm, shared):
    graph = weighted_graph() | {"attr": np.random.default_rng(2).integers(0, 9, (200, 2)) / 4}
    stored(comm, graph, edge_weight="weight", edge_features=["attr"])
    own = train(comm, shared / "run", "--fan-out 3 --num-epochs 1").model.layers[0]
    call("predict", "run", "--what", "probabilities", "--out", "ours.csv")
    comm.barrier()
    x, attr, weights = (torch.tensor(graph[key]).double() for key in ("x", "attr", "weight"))
    src, dst = torch.tensor(graph["edge_index"])
    messages = (x[src] @ own.weight[0] + attr @ own.edge_weight[0]) * weights[:, None]
    expected = (x @ own.root[0] + own.bias).index_add(0, dst, messages / dst.bincount()[dst, None])
    ours = pd.read_csv("ours.csv", index_col="id")
    np.testing.assert_allclose(ours, expected.softmax(1).detach(), atol=1e-12)


@pytest.mark.parametrize(
    "flags",
    [
        "--model rgcn --num-bases 2",
        pytest.param("--model rgat --sampler labor --num-samplers 2", marks=pytest.mark.long),
        pytest.param("--task link --target writes --half-features", marks=pytest.mark.long),
        pytest.param("--task link --model rgcn --num-negatives 3", marks=pytest.mark.long),
    ],
)
def test_typed_runs_resume_exactly_and_depend_on_neither_ranks_nor_kernels(comm, shared, flags):
    stored(comm, academic_graph(), undirected=True, edge_weight="weight", edge_features=["attr"])
    size = 10 if "--task" not in flags else 25 if "--target" in flags else 55
    flags += f" --global-batch-size {size} --keep 9 --num-epochs 2"
    train(comm, shared / "unbroken", f"{flags} --checkpoint-every 2")
    copy_at_first_checkpoint(comm, shared / "unbroken", "resumed", "moved")
    train(comm, shared / "resumed", flags)
    with first_ranks(comm, 1) as part:
        for name, more in {"moved": "", "alone": " --kernels torch"}.items() if part else ():
            train(part, shared / name, flags + more)
    assert records(shared / "resumed") == records(shared / "unbroken")
    assert_same_records(shared / "moved", shared / "unbroken")
    assert_same_records(shared / "alone", shared / "unbroken")


@pytest.mark.long
def test_the_units_of_large_weights_and_features_do_not_matter(comm, shared):
    for name, factor in (("a", 64), ("b", 4096)):
        graph = academic_graph()
        for relation in RELATIONS:
            graph[relation]["weight"] *= factor
            graph[relation]["attr"] = (graph[relation]["attr"] + factor // 64) * factor
        stored(comm, graph, name, edge_weight="weight", edge_features=["attr"])
        train(comm, shared / f"run-{name}", "--num-epochs 3", name)
    assert_same_records(shared / "run-a", shared / "run-b")


@pytest.mark.long
def test_more_relations_need_no_more_exchanges(comm, shared, monkeypatch):
    counts, check, calls = [], Transport.check, []
    monkeypatch.setattr(Transport, "check", lambda *words: calls.append(1) or check(*words))
    for copies in (1, 9):
        graph = academic_graph()
        graph |= {("author", f"r{n}", "paper"): graph[WRITES] for n in range(copies)}
        stored(comm, graph, f"store-{copies}")
        for steps in (2, 3):
            calls.clear()
            flags = f"--model rgcn --global-batch-size 2 --max-steps {steps}"
            train(comm, shared / f"run-{copies}-{steps}", flags, f"store-{copies}")
            counts.append(len(calls))
    assert 0 < counts[1] - counts[0] == counts[3] - counts[2]


@pytest.mark.long
def test_what_a_typed_model_cannot_do_is_refused(comm, shared):
    stored(comm, academic_graph())
    stored(comm, weighted_graph() | {"weight": -np.ones(200)}, "signed", edge_weight="weight")
    for flags, store, message in [
        ("--model gcn", "store", "cannot tell relations apart"),
        ("--target author", "store", "has the labels of paper only"),
        ("--task link --target wrote", "store", "'wrote', which is not a relation"),
        ("--num-bases 3", "store", "it is for --model rgcn and rgat"),
        ("--model gat", "signed", "would ignore the edges' weights"),
        ("--model gcn", "signed", "must not be negative"),
    ]:
        with pytest.raises(InputError, match=message):
            train(comm, shared / "run", flags, store)


def summed(h, hop):
    """A layer that adds the weighted first column of each node's neighbours to its own."""
    out = {name: rows[: hop.size[name][1], :1].clone() for name, rows in h.items()}
    for relation, (src, dst) in hop.edge_index.items():
        messages = h[relation[0]][src, :1] * hop.edge_weight[relation][:, None]
        out[relation[2]].index_add_(0, dst, messages)
    return out


def test_own_layers_get_typed_batches_and_exact_inference(comm, shared, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_EDGES", 40)
    graph = academic_graph()
    graph["paper"]["node_ids"] = np.array([f"p{n}" for n in range(40)])
    stored(comm, graph, edge_weight="weight")

    def inputs(x, rows):
        return x | {"author": rows["author"][:, None].double()}

    h = {name: graph[name].get("x", np.arange(25.0)[:, None])[:, 0] for name in SIZES}
    for _ in range(2):
        before, h = h, {name: rows.copy() for name, rows in h.items()}
        for relation in RELATIONS:
            (src, dst), weights = graph[relation]["edge_index"], graph[relation]["weight"]
            np.add.at(h[relation[2]], dst, before[relation[0]][src] * weights)

    with on_hosts(comm), Guard(comm) as guard:
        own, seen = Graph(guard, Store("store"), dtype=torch.float64), []
        for batch in filter(None, guard.steps(own.loader("train", [-1, -1], 7))):
            first, second = batch.hops
            rows, found = (
                batch.rows["paper"],
                summed(summed(inputs(batch.x, batch.input_rows), first), second),
            )
            np.testing.assert_allclose(found["paper"][:, 0], h["paper"][rows.numpy()])
            assert batch.ids["paper"].tolist() == [f"p{row}" for row in rows]
            assert batch.y.tolist() == (rows % 3).tolist()
            seen += rows.tolist()
        for batch in filter(None, guard.steps(own.loader("all", [2], 99))):
            for relation in RELATIONS[::2]:
                degrees = np.bincount(graph[relation]["edge_index"][1], minlength=40)
                drawn = batch.hops[0].edge_index[relation][1].bincount(minlength=len(batch.y))
                assert drawn.tolist() == degrees[batch.rows["paper"].numpy()].clip(max=2).tolist()
        outputs = own.infer([summed, summed], inputs)
        outputs.write("papers.csv")
    assert sorted(comm.allreduce(seen)) == list(range(24))
    np.testing.assert_allclose(outputs.values["topic"][:, 0], h["topic"][outputs.ids["topic"]])
    written = pd.read_csv("papers.csv")
    assert written.id.tolist() == graph["paper"]["node_ids"].tolist()
    np.testing.assert_allclose(written.embedding_0, h["paper"])


@pytest.mark.exactly_ranks(2)
@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "metric", "target"),
    [
        (
            "--edges paper:by:author={}/acm/pa.txt --edges paper:on:subject={}/acm/ps.txt "
            "--features paper={}/acm/p_feat.npz --labels paper={}/acm/labels.npy --num-epochs 12 "
            "--train {}/acm/train_60.npy --valid {}/acm/val_60.npy --test {}/acm/test_60.npy",
            "test_accuracy",
            0.75,
        ),
        (
            "--triples {}/aifb/aifb_stripped.nt.gz --model rgcn --eval-every 30 "
            "--train {}/aifb/trainingSet.tsv --test {}/aifb/testSet.tsv",
            "test_accuracy",
            0.9,
        ),
        (
            "--triples {}/umls/train.txt --valid {}/umls/valid.txt --test {}/umls/test.txt "
            "--task link --num-epochs 5",
            "test_mrr",
            0.8,
        ),
    ],
    ids=["acm", "aifb", "umls"],
)
def test_default_settings_reach_the_reference(comm, shared, data, words, metric, target):
    train_with(
        comm, shared / "run", "graph", *words.replace("{}", str(data)).split(), "--undirected"
    )
    assert read_json(shared / "run/result.json")["metrics"][metric] >= target
