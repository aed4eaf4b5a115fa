"""Columns of edges are matched by name: among files, and between training and predicting."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import random_graph
from support import ROOT, call
from typed_graphs import read_store

from hpctrain import Guard
from hpctrain.errors import InputError
from hpctrain.graph import Graph, Store

SMALL = "--num-hidden 4 --fan-out 3,3 --max-steps 2 --header yes"


@pytest.fixture(autouse=True)
def edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    pairs = rng.permutation(400)[:150]
    table = pd.DataFrame({"giver": pairs // 20, "taker": pairs % 20})
    table[["cost", "age"]], table["time"] = rng.random((150, 2)).round(2), np.arange(150)
    table.to_csv("edges.csv", index=False)
    table[table.columns[::-1]].to_csv("turned.csv", index=False)
    price = np.where(np.arange(20) == 3, np.nan, rng.integers(100, 900, 20))
    nodes = {"id": range(20), "price": price, "colour": list("rg" * 10), "label": [0, 0, 1, 1] * 5}
    pd.DataFrame(nodes).to_csv("nodes.csv", index=False)
    return table


def run(words):
    call(*words.split())


def refusal(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        run(words)
    return capsys.readouterr().err


@pytest.mark.parametrize("prefix", ["", "user:buys:item=", "user:follows:user="])
@pytest.mark.parametrize("second", ["edges/b.csv", "test.csv"])
def test_a_later_file_may_have_its_ends_in_the_other_order(edges, prefix, second):
    Path("edges").mkdir()
    edges[["giver", "taker"]][:100].to_csv("edges/a.csv", index=False)
    flags = f"--edges {prefix}edges --header yes" + " --test test.csv" * (second == "test.csv")
    for name, columns in (("same", ["giver", "taker"]), ("turned", ["taker", "giver"])):
        edges[columns][100:].to_csv(second, index=False)
        run(f"partition {flags} --out {name}")
    assert read_store("turned")[0] == read_store("same")[0]


@pytest.mark.parametrize(("relation", "node"), [("", ""), ("user:follows:user=", "user=")])
def test_predict_finds_the_ends_and_the_features_of_edges_by_name(capsys, relation, node):
    def graph(file):
        return f"--edges {relation}{file} --nodes {node}nodes.csv --header yes"

    carried = "--edge-features cost --edge-features age"
    run(f"train graph {graph('edges.csv')} --src giver --dst taker {carried} {SMALL} --out run")
    run("predict run --what probabilities --out own.csv")
    for flags in ("", "--edge-features age --edge-features cost"):
        words = f"{graph('turned.csv')} {flags} --what probabilities"
        run(f"predict run {words} --out a.csv --overwrite")
        pd.testing.assert_frame_equal(pd.read_csv("a.csv"), pd.read_csv("own.csv"))
    other = f"predict run {graph('turned.csv')} --out b.csv --edge-features"
    assert "was 'cost' in training" in refusal(capsys, f"{other} age --edge-features time")
    run(f"{other} cost --edge-features time")
    assert "warning: --edge-features was 'age' in training" in capsys.readouterr().err


@pytest.mark.long
def test_a_relation_may_not_lack_a_column_that_it_had_in_training(edges, capsys):
    edges.drop(columns="cost").to_csv("less.csv", index=False)
    graph = "--nodes u=nodes.csv --src giver --dst taker --edges u:a:u=edges.csv --edges u:b:u="
    run(f"train graph {graph}edges.csv --edge-features cost --edge-features age {SMALL} --out run")
    said = refusal(capsys, f"predict run {graph}less.csv --out a.csv")
    assert "u:b:u had the column 'cost'" in said


@pytest.mark.long
def test_a_list_of_sources_may_not_be_named_as_the_destinations_were(capsys):
    run(f"train graph --edges user:buys:item=edges.csv --task link {SMALL} --out run")
    Path("only.csv").write_text("taker\n1\n")
    said = refusal(capsys, "predict run --top-k 1 --only only.csv --out a.csv")
    assert "of the type user, not item" in said


@pytest.mark.long
def test_relations_that_are_empty_or_all_too_late_are_named(edges, capsys):
    edges.assign(time=edges.time * 1000 + 1000).to_csv("late.csv", index=False)
    edges[:0].to_csv("empty.csv", index=False)
    words = "--edges u:buys:i=edges.csv --edges u:follows:u=late.csv --edges u:views:i=empty.csv"
    words = f"train graph {words} --edge-time time --task link {SMALL}"
    run(f"{words} --target buys --out run")
    said = capsys.readouterr().err
    assert "all edges of u:follows:u are later" in said and "empty.csv has no edges" in said
    assert "u:views:i has no edges to learn" in refusal(capsys, f"{words} --target views --out b")


def test_own_inference_on_links_needs_a_choice_of_edges_and_keeps_float64():
    def degrees(_, hop):
        return hop.edge_index[1].bincount(minlength=hop.size[1])[:, None].double() + 1e-12

    run("partition --edges edges.csv --header yes --task link --out store")
    with Guard() as guard:
        graph, layers = Graph(guard, Store("store"), task="link"), [degrees]
        with pytest.raises(InputError, match='edges="all"'):
            graph.infer(layers)
        every, training = (graph.infer(layers, edges=name).values for name in ("all", "training"))
    assert every.dtype == torch.float64 and round(float(every.sum())) == 150 > training.sum() + 1


@pytest.mark.long
def test_the_exported_model_encodes_a_tables_columns_as_the_import_did(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    from pyg_model import load

    run(f"train graph --edges edges.csv --nodes nodes.csv {SMALL} --out run")
    run("export run --out exported")
    x = load("exported").encode(dict(pd.read_csv("nodes.csv").items()))
    stored = read_store("run/store")[1][""].rename(index=int).sort_index()
    np.testing.assert_allclose(x, stored.drop(columns=["y", "split"]), rtol=1e-6)


@pytest.mark.long
def test_an_exported_regression_gives_the_values_of_predict(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    from pyg_model import load

    graph = random_graph()
    np.savez("g.npz", **graph | {"y": 5e4 + 999.5 * graph["x"][:, 0]})
    run(f"train graph g.npz {SMALL} --out run")
    run("export run --out exported")
    run("predict run --out predicted.csv")
    model = load("exported")
    x = torch.from_numpy(graph["x"]).to(next(model.parameters()))
    outputs = model(x, torch.from_numpy(graph["edge_index"])).detach()[:, 0]
    np.testing.assert_allclose(outputs, pd.read_csv("predicted.csv")["prediction"], rtol=1e-5)
