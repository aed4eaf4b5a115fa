"""The current examples, and those of every release."""

import re

import numpy as np
import pytest
import torch
from support import ROOT, read_json, run_python

import hpctrain
from hpctrain.graph import write_store
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings
from hpctrain.graph.sources.example import example

RELEASED = [
    pytest.param(folder, id=folder.parent.name, marks=pytest.mark.long)
    for folder in sorted(ROOT.glob("tests/releases/*/examples"))
]


@pytest.fixture(params=[pytest.param(ROOT / "examples", id="current"), *RELEASED])
def examples(request):
    return request.param


@pytest.mark.long
def test_the_torch_loop_learns_and_keeps_its_best_model(examples, tmp_path):
    run_python(2, examples / "torch_loop.py", tmp_path).succeeded()
    result = read_json(tmp_path / "result.json")
    assert result["status"] == "finished" and result["metrics"]["val_accuracy"] > 0.95
    assert hpctrain.load_checkpoint(tmp_path, "best")["model"]["0.weight"].shape == (32, 2)


@pytest.mark.long
def test_the_ray_train_function_finds_the_true_weights_on_uneven_shards(examples, tmp_path):
    run_python(2, examples / "ray_train_function.py", tmp_path).succeeded()  # 11 and 10 batches
    saved = torch.load(tmp_path / "ray-example/checkpoint_000003/model.pt")
    expected = torch.tensor([[1.0, -2.0, 3.0, 0.5]])
    torch.testing.assert_close(saved["model"]["weight"], expected, rtol=0, atol=0.01)


@pytest.mark.long
def test_a_users_own_layers_learn_from_the_neighbours(examples, tmp_path):
    with hpctrain.Guard() as guard:
        partition(guard, example(), tmp_path / "store", PartitionSettings(3))
    run_python(2, examples / "own_graph_model.py", tmp_path / "store", tmp_path / "run").succeeded()
    assert read_json(tmp_path / "run/result.json")["metrics"]["val_accuracy"] > 0.6


@pytest.mark.long
def test_a_users_own_pyg_layers_learn_links_and_write_embeddings(tmp_path):
    edges = np.argwhere(np.arange(120)[:, None] % 6 == np.arange(60) % 6).T
    with hpctrain.Guard() as guard:
        graph = {("user", "buys", "item"): {"edge_index": edges}}
        store = write_store(guard, graph, tmp_path / "store", undirected=True)
    run_python(2, ROOT / "examples/own_link_model.py", store.path, tmp_path / "run").succeeded()
    assert read_json(tmp_path / "run/result.json")["metrics"]["val_accuracy"] > 0.8
    assert np.loadtxt(tmp_path / "run/item.csv", delimiter=",", skiprows=1).shape == (60, 33)


@pytest.mark.soak
def test_the_torchrun_script_gives_the_diagnosis_that_the_manual_shows():
    words = "-m", "hpctrain", "run", "examples/torchrun_script.py", "--bug"
    message = run_python(4, *words, cwd=ROOT).only_message(3).strip(" \n\0")

    def without_hosts(text):
        return " ".join(re.sub(r" \([\w.-]+\)", "", text).split())

    for page in ("README.md", "docs/torchrun.md"):
        assert without_hosts(message) in without_hosts((ROOT / page).read_text())
