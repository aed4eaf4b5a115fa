"""An import that the ranks share gives what one process gives, also when it spills or resumes."""

import os

import numpy as np
import pytest
import xxhash
from graphs import on_hosts, random_graph, read_with_h5py, write_graph
from support import first_ranks

from hpctrain import Guard, InputError
from hpctrain.graph.partition import adjacency, assign, pipeline, shuffle, small_graph, workspace
from hpctrain.graph.partition.draft import SavedArray
from hpctrain.graph.partition.workspace import ArrayFile, Ranges, Workspace
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.graph.sources import sharing
from hpctrain.graph.sources.node_tables import contents
from hpctrain.graph.sources.opening import open_source
from hpctrain.numerics import keyed
from hpctrain.storage import files
from hpctrain.tables.formats import arrays, streams

GRAPH = random_graph()


def imported(comm, source, out, reading=None, **settings):
    """Return the manifest and rank 0's notes."""
    with Guard(comm, timeout=120) as guard:
        source = open_source(source, SourceSettings(**reading or {}))
        store = partition(guard, source, out, PartitionSettings(**{"num_parts": 4} | settings))
        return store.manifest, guard.broadcast(source.notes)


def on_rank_0(comm, function):
    with first_ranks(comm, 1) as alone:
        result = alone and function(alone)
    return comm.bcast(result)


def shrink(monkeypatch, spill=True):
    """Make a small graph take many turns, batches and buckets. Return the buckets that spill."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(workspace, "BATCH_VALUES", 1500)
    monkeypatch.setattr(workspace, "_BUCKET_VALUES", (200, 1 << 23))
    spilled, original = [], shuffle.Shuffle._spill
    if spill:
        monkeypatch.setattr(workspace, "SPILL_SHARE", 0)
        monkeypatch.setattr(shuffle, "_APPEND_BYTES", 100)
        monkeypatch.setattr(shuffle.Shuffle, "_spill", lambda s: spilled.append(s) or original(s))
    return spilled


def assert_holds(store, graph, undirected=False):
    columns, edges = read_with_h5py(store)
    given = list(zip(*graph["edge_index"], strict=True))
    assert edges == sorted({*given, *(pair[::-1] for pair in given)} if undirected else given)
    np.testing.assert_array_equal(columns["features"], graph["x"])
    np.testing.assert_array_equal(columns["labels"], graph["y"])


@pytest.mark.mpi
@pytest.mark.every_rank_count
@pytest.mark.parametrize(
    "settings",
    [{"undirected": True}, {"num_parts": 1}, {"part_method": "random", "num_parts": 7}],
    ids=["undirected", "one part", "random"],
)
def test_ranks_that_spill_write_the_store_of_one_process(comm, shared, monkeypatch, settings):
    source = on_rank_0(comm, lambda _: write_graph(shared / "g.npz"))
    expected = on_rank_0(comm, lambda alone: imported(alone, source, shared / "one", **settings))
    spilled = shrink(monkeypatch)
    with on_hosts(comm):
        assert imported(comm, source, shared / "all", **settings) == expected
    assert comm.allreduce(len(spilled)) > 0
    assert_holds(shared / "all", GRAPH, settings.get("undirected", False))


def communities(nodes=4000):
    graph, rng = random_graph(nodes, 5 * nodes), np.random.default_rng(0)
    ends = graph["edge_index"][:, nodes:]
    ends[0] = (ends[1] + 40 * rng.integers(1, 9, ends.shape[1])) % (nodes - 200)
    return graph


@pytest.mark.mpi
@pytest.mark.long
@pytest.mark.parametrize("bits", [31, pytest.param(8, marks=pytest.mark.soak)])
def test_clusters_do_not_depend_on_the_ranks(comm, shared, monkeypatch, bits):
    monkeypatch.setattr(small_graph, "METIS_EDGES", 600)
    monkeypatch.setattr(workspace, "_STRIPES_BITS", 8)
    monkeypatch.setattr(adjacency, "SHORT_BITS", bits)
    levels, coarsen = [], assign.coarsen
    monkeypatch.setattr(assign, "coarsen", lambda *given: levels.append(1) or coarsen(*given))
    graph, settings = communities(), {"balance_train": True, "balance_edges": True}
    source = on_rank_0(comm, lambda _: write_graph(shared / "g.npz", **graph))
    expected = on_rank_0(comm, lambda alone: imported(alone, source, shared / "one", **settings))
    shrink(monkeypatch)
    levels.clear()
    with on_hosts(comm):
        assert imported(comm, source, shared / "all", **settings) == expected
    assert len(levels) > 1
    assert_holds(shared / "all", graph)


@pytest.mark.long
def test_ids_that_need_64_bits_give_the_same_graph(tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(adjacency, "SHORT_BITS", 8)
    imported(None, write_graph(tmp_path / "g.npz"), tmp_path / "s", part_method="random")
    assert_holds(tmp_path / "s", GRAPH)
    assert adjacency.id_type(300) == np.int64


def test_edges_are_read_from_offsets_past_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "SPILL_SHARE", 0)
    file, skipped, indices = ArrayFile(tmp_path / "edges"), 2**32 + 5, np.int32([2, 0, 1])
    file.path.touch()
    os.truncate(file.path, 4 * skipped)  # The hole takes no space.
    file.size = 4 * skipped
    with Guard() as guard:
        ranges = Ranges.even(guard, 3)
        graph = adjacency.Graph(Workspace(guard, tmp_path), ranges, indices.dtype, file)
        graph.append(np.array([1, 0, 2]), indices)
    assert [piece.indices.tolist() for piece in graph.pieces()] == [[2, 0, 1]]
    saved = SavedArray(tmp_path, {"edges": file.receipt}, np.int32)
    assert saved.read(skipped + 1, skipped + 3).tolist() == [0, 1]


def test_the_fingerprint_is_the_one_that_released_runs_have_saved(tmp_path, monkeypatch):
    shrink(monkeypatch)
    manifest, _ = imported(None, write_graph(tmp_path / "g.npz"), tmp_path / "s")
    (sources, targets), split = GRAPH["edge_index"], np.zeros(300, np.uint8)
    for code, name in enumerate(("train", "val", "test"), 1):
        split[GRAPH[f"{name}_idx"]] = code
    indptr = np.append(0, np.bincount(targets, minlength=300).cumsum())
    whole = indptr, sources[np.lexsort([sources, targets])].astype("i4"), split
    structure = xxhash.xxh3_128_hexdigest(b"".join(map(bytes, (*whole, GRAPH["y"].astype("i4")))))
    features = keyed.digest(keyed.row_sums(GRAPH["x"]), np.arange(300))
    assert manifest["fingerprint"] == xxhash.xxh3_128_hexdigest(f"{structure} {features}".encode())


def write_tables(folder, name, unknown=()):
    """Write the graph as CSV files, with its edges in two. The `unknown` edges name no node."""
    folder.mkdir()
    rows = [f"{name(row)},{x[0]},{x[1]},{row % 3}" for row, x in enumerate(GRAPH["x"])]
    (folder / "nodes.csv").write_text("\n".join(["id,a,b,label", *rows]))
    rows = [
        f"{name(src)},{name(dst + 300 * (edge in unknown))}"
        for edge, (src, dst) in enumerate(GRAPH["edge_index"].T)
    ]
    for number, half in enumerate([rows[:1200], rows[1200:]]):
        (folder / f"edges-{number}.csv").write_text("\n".join(["src,dst", *half]))
    return folder


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name", [lambda row: f"é{row}", lambda row: 7 * row - 50], ids=["text", "int"]
)
def test_the_ranks_share_the_users_ids_and_name_the_first_unknown_one(
    comm, shared, monkeypatch, name
):
    source = on_rank_0(comm, lambda _: write_tables(shared / "g", name, (700, 1100, 1900)))
    reading = {"drop_dangling": True}
    expected = on_rank_0(comm, lambda alone: imported(alone, source, shared / "one", reading))
    shrink(monkeypatch, spill=False)
    assert imported(comm, source, shared / "all", reading) == expected
    kept = np.delete(GRAPH["edge_index"], (700, 1100, 1900), axis=1)
    assert read_with_h5py(shared / "one")[1] == sorted(zip(*kept, strict=True))
    first = name(GRAPH["edge_index"][1, 700] + 300)
    with pytest.raises(
        InputError, match=rf'0.csv, line 702: node "?{first}"? is not in .*\(3 such'
    ):
        imported(comm, source, shared / "refused")


@pytest.mark.mpi
def test_the_ranks_share_a_table_of_nodes_and_name_a_bad_labels_line(comm, shared, monkeypatch):
    def write(typo):
        rows = [f"n{row},{row % 7}.5,{('train', 'val')[row % 2]}\n" for row in range(900)]
        rows[700] = rows[700].replace(".5", typo)
        (shared / "nodes.csv").write_text("".join(["id,label,split\n", *rows]))
        (shared / "edges.csv").write_text("src,dst\nn1,n2\nn899,n0\n")

    def piece_of(batch, columns):
        parsed.append(len(batch))
        return original(batch, columns)

    shrink(monkeypatch, spill=False)
    parsed, original = [], contents._piece_of
    monkeypatch.setattr(contents, "_piece_of", piece_of)
    reading = {"nodes": (str(shared / "nodes.csv"),), "edges": (str(shared / "edges.csv"),)}
    on_rank_0(comm, lambda _: write(".5"))
    imported(comm, None, shared / "store", reading)
    assert parsed and comm.allreduce(sum(parsed)) == 900
    columns, _ = read_with_h5py(shared / "store")
    np.testing.assert_array_equal(columns["labels"][:, 0], np.arange(900) % 7 + 0.5)
    np.testing.assert_array_equal(columns["split"], np.arange(900) % 2 + 1)
    comm.barrier()
    on_rank_0(comm, lambda _: write(".5x"))
    with pytest.raises(InputError, match=r"nodes.csv, line 702: '0.5x' in column 'label'"):
        imported(comm, None, shared / "refused", reading)


@pytest.mark.mpi
def test_a_bad_feature_on_any_rank_is_refused_by_all_and_leaves_nothing(comm, shared, monkeypatch):
    x = GRAPH["x"].copy()
    x[[210, 290], 3] = np.inf
    source = on_rank_0(comm, lambda _: write_graph(shared / "g.npz", x=x))
    shrink(monkeypatch)
    with pytest.raises(InputError, match="row 210 of the features: feature 3 is inf"):
        imported(comm, source, shared / "s")
    comm.barrier()
    assert os.listdir(shared) == ["g.npz"]


class Stopped(Exception):
    pass


def stop(*_):
    raise Stopped


def stop_at(module, name, comm, source, out):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(module, name, stop)
        imported(comm, source, out)


@pytest.mark.mpi
def test_each_stage_may_run_on_another_number_of_ranks(comm, shared, monkeypatch):
    source, out = on_rank_0(comm, lambda _: write_graph(shared / "g.npz")), shared / "s"
    expected = on_rank_0(comm, lambda alone: imported(alone, source, shared / "unbroken"))
    shrink(monkeypatch)
    stop_at(assign, "assign_parts", comm, source, out)
    monkeypatch.setattr(sharing, "read_edges", None)  # A finished stage must not run again.
    on_rank_0(comm, lambda alone: stop_at(pipeline, "write_parts", alone, source, out))
    monkeypatch.setattr(assign, "assign_parts", None)
    assert imported(comm, source, out) == expected
    assert sorted(os.listdir(shared)) == ["g.npz", "s", "unbroken"]


@pytest.mark.parametrize("change", ["source", "undirected", "num_parts", "indices", "new_ids"])
def test_a_stage_is_done_again_if_it_is_damaged_or_was_for_something_else(tmp_path, capsys, change):
    source, settings = write_graph(tmp_path / "g.npz"), {}
    stop_at(pipeline, "write_parts", None, source, tmp_path / "s")
    assert list(files.read_json(tmp_path / "s.partial/stages.json")) == ["edges", "parts"]
    if change == "source":
        write_graph(source, edge_index=GRAPH["edge_index"][::-1])
    elif change in ("undirected", "num_parts"):
        settings = {change: True if change == "undirected" else 3}
    else:
        (path,) = tmp_path.glob(f"s.partial/stages-*/{change}-0")
        path.write_bytes(path.read_bytes()[::-1])
    found = imported(None, source, tmp_path / "s", **settings)
    shown = capsys.readouterr()
    assert found == imported(None, source, tmp_path / "unbroken", **settings)
    assert ("had finished sorting the edges" in shown.out) == (change in ("num_parts", "new_ids"))
    assert ("that stage is done again" in shown.err) == (change in ("indices", "new_ids"))


def test_a_long_import_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workspace, "PROGRESS_SECONDS", 0)
    imported(None, write_graph(tmp_path / "g.npz"), tmp_path / "s")
    shown = capsys.readouterr().out
    assert "s: reading the edges, 2,000 so far" in shown and "writing part 4 of 4" in shown


@pytest.mark.mpi
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_damage_is_found_in_whichever_range_a_rank_verifies(comm, shared, share):
    def write_damaged(_):
        data, x = bytearray(write_graph(shared / "g.npz").read_bytes()), GRAPH["x"].tobytes()
        data[data.index(x) + 4 * int(share * len(x) / 4)] ^= 1
        (shared / "g.npz").write_bytes(data)

    on_rank_0(comm, write_damaged)
    with pytest.raises(InputError, match=r"g.npz: x is damaged \(Bad CRC-32"):
        imported(comm, shared / "g.npz", shared / "s")
