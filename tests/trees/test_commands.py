import csv
import random
import re
import sys

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import xgboost
from reading import causes_of
from support import Job, call, losses, read_json, run_cli, step_reached, write_table

from hpctrain import InputError
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.settings import ReadingSettings
from hpctrain.trees.workload import engine_named

DRAW = np.random.default_rng(0)
X = DRAW.standard_normal((4000, 4)).astype(np.float32).round(3)
Y = (X[:, 0] * X[:, 1] + DRAW.standard_normal(4000) > 0).astype(int)
COLUMNS = {f"f{index}": column for index, column in enumerate(X.T)} | {"y": Y}


def libsvm_text(rows=slice(None)):
    pairs = (" ".join(f"{index}:{value}" for index, value in enumerate(row)) for row in X[rows])
    return "# a comment\n" + "".join(
        f"{y} {entries} # more\n" for y, entries in zip(Y, pairs, strict=False)
    )


def test_each_format_gives_the_same_model(tmp_path):
    write_table(None, tmp_path / "t.csv", **COLUMNS)
    pyarrow.parquet.write_table(pyarrow.table(COLUMNS), tmp_path / "t.parquet")
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["x"], file["y"], file["notes"] = X, Y, [1, 2]
    (tmp_path / "t.svm").write_text(libsvm_text())
    found = []
    for name in ("t.csv", "t.parquet", "t.h5", "t.svm"):
        call("train", "trees", tmp_path / name, "--rounds", 3, "--out", tmp_path / f"{name}.run")
        found.append(losses(tmp_path / f"{name}.run"))
    assert found == [pytest.approx(found[0], abs=1e-7)] * 4


def test_damaged_libsvm_gives_rows_or_a_message_with_the_line(tmp_path):
    path, draw, refused = tmp_path / "t.svm", random.Random(0), []
    path.write_text(libsvm_text(slice(9)) + "\n1 3:1 x:2\n")
    with pytest.raises(InputError, match="line 12: 'x:2' is not an index:value pair"):
        list(open_table(path, ReadingSettings()).batches())
    for _ in range(500):
        text = list(libsvm_text(slice(9)))
        for _ in range(3):
            text[draw.randrange(len(text))] = draw.choice([*": \n#-e9q", "qid:", "9" * 12, ""])
        path.write_text("".join(text))
        try:
            for batch in open_table(path, ReadingSettings()).batches():
                batch.numbers(0)
        except InputError as error:
            refused.append(str(error))
    assert 100 < len(refused) < 500 and all(", line " in message for message in refused)
    # Damage to one of the first rows makes the file a table with spaces between its cells.
    causes = {"is not an index:value pair", "is not a number", "cells, but"}
    assert causes_of(refused, causes) == causes


@pytest.mark.long
def test_predict_applies_the_same_encoding_and_keeps_the_rows_order(tmp_path):
    colours = np.array(["red", "green", "blue"])[np.arange(4000) % 3]
    labels = np.where((colours == "green") | (X[:, 0] > 1), "=yes", "no")
    table = write_table(None, tmp_path / "t.csv", x=X[:, 0], colour=colours, kind=labels)
    call("train", "trees", table, "--label", "kind", "--rounds", 5, "--out", tmp_path / "run")
    new = {"Colour": ["green", "red", "pink", "nan"], "x": [0, 0, 2, -1]}
    files = [write_table(None, tmp_path / "a.csv", **new), table]
    run_cli(3, "predict", tmp_path / "run", *files, "--out", tmp_path / "p.csv").succeeded()
    with (tmp_path / "p.csv").open() as file:
        rows, predicted = zip(*list(csv.reader(file))[1:], strict=True)
    assert rows == tuple(map(str, range(4004)))
    assert predicted[:3] == ("'=yes", "no", "'=yes")
    assert np.mean(np.char.lstrip(predicted[4:], "'") == labels) > 0.99

    call("predict", tmp_path / "run", files[0], "--what=probabilities", "--out", tmp_path / "p.h5")
    x = np.array([[0, 1], [0, 2], [2, np.nan], [-1, np.nan]])
    matrix = xgboost.DMatrix(
        x, feature_names=["x", "colour"], feature_types=["q", "c"], enable_categorical=True
    )
    expected = xgboost.Booster(model_file=tmp_path / "run/model.json").predict(matrix)
    with h5py.File(tmp_path / "p.h5") as file:
        np.testing.assert_allclose(file["probability_no"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label z", "has no column 'z': it has f0, f1"),
        ("--patience 2", "needs validation data"),
        ("--param n_estimators=5", "Use --rounds"),
        ("--param app=huber", "XGBoost has no parameter 'app'"),
        ("--valid t.csv --watch val_f9", "no metric val_f9 to watch"),
        ("--group y", "which column of t.csv has the labels|has rows elsewhere too"),
        ("--weight f0", r"line \d+: '-.*' in column 'f0' is no weight"),
        ("--device cuda", "there is no GPU for rank 0"),
    ],
)
def test_bad_flags_are_refused(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_table(None, tmp_path / "t.csv", **COLUMNS)
    with pytest.raises(SystemExit, match="2"):
        call("train", "trees", "t.csv", "--out", "run", *flags.split())
    assert re.search(message, capsys.readouterr().err)


def test_cuda_is_refused_where_the_engine_would_not_use_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hpctrain.cluster.resources.count_gpus", lambda: 1)
    monkeypatch.setattr("xgboost.build_info", lambda: {"USE_CUDA": False})
    table = write_table(None, tmp_path / "t.csv", **COLUMNS)
    with pytest.raises(SystemExit, match="2"):
        call("train", "trees", table, "--out", tmp_path / "run", "--device", "cuda")
    said = capsys.readouterr()
    assert "this XGBoost is a CPU build" in said.err and "rows read" not in said.out
    with pytest.raises(InputError, match="CUDA learner is not distributed"):
        engine_named("lightgbm").require_cuda(2)
    with pytest.raises(InputError, match="this LightGBM cannot train on CUDA"):
        engine_named("lightgbm").require_cuda(1)


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        *(
            ("trees", name)
            for name in ("config.json", "result.json", "metrics.jsonl", "model.json")
        ),
        ("sparse", "encoded/notes.txt"),
    ],
)
def test_a_users_own_file_in_the_out_folder_is_not_replaced(tmp_path, capsys, workload, name):
    table, own = write_table(None, tmp_path / "t.csv", **COLUMNS), tmp_path / name
    own.parent.mkdir(exist_ok=True)
    own.write_text('{"mine": 1}')
    words = ["train", workload, table, "--max-steps", 1, "--out", tmp_path]
    with pytest.raises(SystemExit, match="2"):
        call(*words)
    assert own.name in capsys.readouterr().err and own.read_text() == '{"mine": 1}'
    own.unlink()
    call(*words)
    assert len(losses(tmp_path)) == 1


def test_a_repeated_flag_replaces_the_config_files_unless_it_names_its_values(tmp_path):
    table = write_table(None, tmp_path / "t.csv", **COLUMNS)
    (tmp_path / "c.toml").write_text('valid = "gone.csv"\nparam = {eta = 0.5, max_depth = 1}')
    flags = ["--config", tmp_path / "c.toml", "--valid", table, "--param=max_depth=2", "--rounds=1"]
    call("train", "trees", table, *flags, "--out", tmp_path / "run")
    config = read_json(tmp_path / "run/config.json")
    assert (config["valid"], dict(config["param"])) == ([str(table)], {"eta": 0.5, "max_depth": 2})


@pytest.mark.parametrize("flag", ["--step=1", "--only=x", "--label=f0", "--undirected"])
def test_predict_refuses_a_flag_that_it_would_ignore(tmp_path, capsys, flag):
    table = write_table(None, tmp_path / "t.csv", **COLUMNS)
    call("train", "trees", table, "--label=y", "--rounds=2", "--out", tmp_path / "run")
    words = ["predict", tmp_path / "run", table, "--label=y", "--out", tmp_path / "p.csv"]
    with pytest.raises(SystemExit, match="2"):
        call(*words, flag)
    assert f"{flag.partition('=')[0]} does not apply" in capsys.readouterr().err
    call(*words)
    assert (tmp_path / "p.csv").read_text().count("\n") == 4001


@pytest.mark.long
def test_lightgbm_on_one_rank_of_several_threads_gives_the_model_of_one_thread(tmp_path):
    table = write_table(None, tmp_path / "t.csv", **COLUMNS)
    words = ["train", "trees", table, "--engine=lightgbm", "--rounds=40", "--param=num_leaves=4"]
    call(*words, "--param=num_threads=1", "--out", tmp_path / "one")
    run_cli(0, *words, "--out", tmp_path / "four", OMP_NUM_THREADS=4).succeeded()
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), abs=1e-6)


@pytest.mark.long
def test_labels_that_the_locale_cannot_print_do_no_harm(tmp_path):
    table = write_table(None, tmp_path / "t.csv", x=X[:, 0], y=np.where(Y, "是", "否"))
    ended = run_cli(0, "train", "trees", table, "--out", tmp_path / "run", PYTHONIOENCODING="ascii")
    assert "2 classes (\\u5426, \\u662f)" in ended.succeeded().out


def test_a_missing_engine_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(SystemExit, match="2"):
        call("train", "trees", "t.csv", "--out", "run", "--engine", "lightgbm")
    assert "pip install 'hpctrain[trees]'" in capsys.readouterr().err


def test_an_engine_that_is_too_old_is_refused(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("xgboost.__version__", "3.0.5")
    with pytest.raises(SystemExit, match="2"):
        call("train", "trees", "t.csv", "--out", tmp_path)
    assert "pip install 'xgboost>=3.1'" in capsys.readouterr().err


@pytest.mark.soak
@pytest.mark.parametrize("victim", [turn % 4 for turn in range(10)])
@pytest.mark.parametrize("engine", ["xgboost", "lightgbm"])
def test_under_ulfm_the_survivors_take_over_a_dead_ranks_rows(tmp_path, engine, victim):
    table = write_table(None, tmp_path / "t.csv", **COLUMNS)
    words = ["train", "trees", table, "--engine", engine, "--rounds", 60, "--checkpoint-every", 4]
    words += ["--param", "max_depth=3"]
    call(*words, "--out", tmp_path / "whole")
    launch, folder = (
        [sys.executable, "-m", "hpctrain", "launch", "-n", 4, "--elastic"],
        tmp_path / "run",
    )
    with Job([*launch, "--", *words, "--out", folder], tmp_path) as job:
        job.wait_until(lambda: step_reached(folder) >= 1)
        ranks = job.ranks()
        # Only the victim's rows can still be read as they were.
        lines = table.read_text().splitlines(True)
        lost = range(1 + 1000 * victim, 1001 + 1000 * victim)
        table.write_text(
            "".join(
                line if index in (0, *lost) else "0,0,0,0,0\n" for index, line in enumerate(lines)
            )
        )
        job.wait_until(lambda: step_reached(folder) >= 15)
        ranks.pop(victim).kill()
        assert job.end().succeeded().err.count("died; going on") == 1
    assert not any(
        process.is_running() and process.status() != "zombie" for process in ranks.values()
    )
    assert read_json(folder / "result.json")["ranks"] == 3
    assert losses(folder) == pytest.approx(losses(tmp_path / "whole"), abs=1e-6)
