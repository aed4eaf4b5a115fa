"""An import leaves a whole store at every moment, and touches nothing that is not its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from graphs import random_graph
from support import Job, call, on_small_disk, python_on, write_table

from hpctrain import Guard
from hpctrain.graph import write_store
from hpctrain.graph.partition import pipeline
from hpctrain.graph.store import Store


def features_in(guard, path):
    """Return the features of a verified store, in the source's order."""
    store = Store.open(guard, path)
    pieces = [(file["source_ids"][...], file["features"][...]) for file, *_ in store.pieces(0, 300)]
    ids, features = map(np.concatenate, zip(*pieces, strict=True))
    return features[np.argsort(ids)]


@pytest.mark.parametrize("parts", [(2, 3), (3, 2)])
def test_a_kill_at_any_moment_leaves_the_old_store_or_the_new_one(tmp_path, monkeypatch, parts):
    graphs, out, moments = [random_graph(seed=seed) for seed in range(3)], tmp_path / "store", []

    def copying_after(change):
        def changed(*arguments, **options):
            result = change(*arguments, **options)
            moments.append(shutil.copytree(out, tmp_path / f"moment-{len(moments)}"))
            return result

        return changed

    def write(path, number, parts):
        options = {"num_parts": parts, "part_method": "random", "overwrite": True}
        write_store(guard, graphs[number], path, **options)

    with Guard() as guard:
        write(out, 0, parts[0])
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(Path, name, copying_after(getattr(Path, name)))
            write(out, 1, parts[1])
        found = [features_in(guard, moment) for moment in moments]
        is_old, is_new = ([np.array_equal(x, graph["x"]) for x in found] for graph in graphs[:2])
        assert is_new == sorted(is_new) == [not old for old in is_old] and is_old[0] and is_new[-1]

        # The next job clears away what a killed one has left.
        left = [moment for moment in moments if any(moment.glob(".incoming-*"))]
        assert len(left) > parts[1]
        for moment in left[:3]:
            write(moment, 2, 1)
            assert {path.name for path in moment.iterdir()} == {"manifest.json", "part-00000.h5"}
            assert np.array_equal(features_in(guard, moment), graphs[2]["x"])


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(5, None)], ids=["turned", "shorter"])
def test_a_file_that_is_replaced_during_an_import_is_refused(tmp_path, monkeypatch, capsys, rows):
    def replacing(*arguments):
        changed = {name: cells[rows] for name, cells in columns.items()}
        write_table(None, tmp_path / "new.csv", **changed).replace(nodes)
        return write_parts(*arguments)

    columns, write_parts = {"id": range(20), "x": range(20)}, pipeline.write_parts
    nodes = write_table(None, tmp_path / "nodes.csv", **columns)
    edges = write_table(None, tmp_path / "edges.csv", src=[0, 1], dst=[1, 2])
    monkeypatch.setattr(pipeline, "write_parts", replacing)
    with pytest.raises(SystemExit, match="2"):
        call("partition", "--edges", edges, "--nodes", nodes, "--out", tmp_path / "store")
    assert "nodes.csv changed while" in capsys.readouterr().err
    assert not list(tmp_path.glob("store*"))


def test_a_users_own_folder_with_the_drafts_name_is_left_alone(tmp_path, capsys):
    mine = write_table(None, tmp_path / "store.partial" / "mine.csv", src=[0, 1], dst=[1, 2])
    with pytest.raises(SystemExit, match="2"):
        call("partition", "--edges", mine, "--out", tmp_path / "store")
    assert "holds mine.csv" in capsys.readouterr().err and mine.exists()


def test_a_mount_point_is_refused_before_any_work(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    edges = write_table(None, tmp_path / "edges.csv", src=[0, 1], dst=[1, 2])
    command = python_on(0, "-m", "hpctrain", "partition", "--edges", edges, "--out", disk)
    if not (command := on_small_disk(command, disk, "1m", tmp_path / "copy")):
        pytest.skip("this user cannot mount a file system")
    with Job(command) as job:
        assert "is a mount point" in job.end().only_message(2)
