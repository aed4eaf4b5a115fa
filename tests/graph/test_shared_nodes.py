"""The ranks share the nodes' ids, labels and splits, and give each node its own."""

import tempfile
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from graphs import read_with_h5py
from hypothesis import given, settings
from hypothesis import strategies as st
from support import call

from hpctrain import Guard, InputError
from hpctrain.graph import write_store
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.graph.sources.nodes import labels, node_ids
from hpctrain.graph.sources.opening import open_source
from hpctrain.numerics import keyed
from hpctrain.tables.formats import arrays, streams
from hpctrain.tables.formats.array_tables import Matrix
from hpctrain.tables.formats.named_arrays import open_arrays
from hpctrain.tables.formats.opening import open_table

SPLITS = ("train", "valid", "test")
NAMES = {
    "rows": lambda order: np.arange(len(order)),
    "numbers": lambda order: 7 * order - 50,
    "text": lambda order: np.array([f"{'aéZ字'[row % 4]}{row}" for row in order]),
}
LABELS = {
    "numbers": lambda codes: 10 * codes,
    "text": lambda codes: np.array(["ant", "bee", "cow"])[codes],
    "amounts": lambda codes: codes + 0.5,
}


@dataclass
class Case:
    nodes: int
    ids: str
    labels: str
    layout: str
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.names = NAMES[self.ids](rng.permutation(self.nodes))
        self.y = LABELS[self.labels](rng.permutation(self.nodes) % 3)
        self.split = rng.permutation(self.nodes) % 3
        ring = np.arange(self.nodes)
        self.edges, self.order = np.stack([ring, (ring + 1) % self.nodes]), rng.permutation(ring)

    def write(self, folder):
        """Write the files, and return the source and the flags that read them."""
        if self.layout in ("masks", "rows"):
            marks = {split: self.split == code for code, split in enumerate(SPLITS)}
            marks = {
                split: mask if self.layout == "masks" else self.order[mask[self.order]]
                for split, mask in marks.items()
            }
            np.savez(folder / "g.npz", edge_index=self.edges, y=self.y, ids=self.names, **marks)
            return folder / "g.npz", {}
        table = pd.DataFrame({"id": self.names, "label": self.y})
        table["split"] = np.array(SPLITS)[self.split]
        shuffled = table.iloc[self.order]
        src, dst = self.names[self.edges]
        tables = {"edges": pd.DataFrame({"src": src, "dst": dst})}
        if self.layout == "one table":
            tables["nodes"] = table
        elif self.layout == "two tables":
            tables |= {"nodes": table[["id"]].assign(x=0.5), "labels": shuffled}
        elif self.layout == "no nodes":
            tables["labels"] = shuffled
        else:
            tables |= {name: rows[["id", "label"]] for name, rows in shuffled.groupby("split")}
        for flag, rows in tables.items():
            rows.to_csv(folder / f"{flag}.csv", index=False)
        return None, {flag: (str(folder / f"{flag}.csv"),) for flag in tables}


cases = st.builds(
    Case,
    st.integers(3, 60),
    st.sampled_from(list(NAMES)),
    st.sampled_from(list(LABELS)),
    st.sampled_from(["masks", "rows", "one table", "two tables", "no nodes", "lists"]),
    st.integers(0, 99),
)


def in_small_chunks(patch):
    patch.setattr(arrays, "CHUNK_BYTES", 64)
    patch.setattr(streams, "BLOCK_BYTES", 60)
    patch.setattr(node_ids, "_BATCH_IDS", 7)


def imported(comm, folder, write):
    """Return the store of the files that rank 0 writes in a new folder."""

    def on_rank_0():
        own = Path(tempfile.mkdtemp(dir=folder))
        return own, *write(own)

    with Guard(comm, timeout=60) as guard, pytest.MonkeyPatch.context() as patch:
        in_small_chunks(patch)
        own, path, flags = guard.broadcast(on_rank_0() if guard.rank == 0 else None)
        source = open_source(path, SourceSettings(**flags))
        return partition(
            guard, source, own / "store", PartitionSettings(2, "random")
        ), own / "store"


@pytest.mark.mpi
@pytest.mark.every_rank_count
@settings(max_examples=25)
@given(cases)
def test_each_node_keeps_its_id_label_split_and_edges(comm, shared, case):
    case = Case(*comm.bcast((case.nodes, case.ids, case.labels, case.layout, case.seed)))
    store, folder = imported(comm, shared, case.write)
    columns, edges = read_with_h5py(folder)
    is_listed = case.layout not in ("no nodes", "lists")
    order = np.arange(case.nodes) if is_listed else np.argsort(case.names)
    assert columns.get("user_ids", order).tolist() == case.names[order].tolist()
    names = np.array(store.manifest["label_names"])
    found = columns["labels"][:, 0] if case.labels == "amounts" else names[columns["labels"]]
    assert found.tolist() == case.y[order].tolist()
    assert columns["split"].tolist() == (case.split[order] + 1).tolist()
    assert edges == sorted(zip(*np.argsort(order)[case.edges], strict=True))


@pytest.mark.mpi
@pytest.mark.parametrize("known", [2, 5, 43])
def test_a_drawn_split_follows_the_order_of_all_ranks_draws(comm, shared, known):
    y = np.where(np.arange(50) >= 50 - known, np.arange(50) % 2, -1)

    def write(folder):
        np.savez(folder / "g.npz", edge_index=[[0], [1]], y=y)
        return folder / "g.npz", {"split_seed": 3}

    rows, expected = np.flatnonzero(y >= 0), np.zeros(50, int)
    rows = rows[np.argsort(keyed.bits(keyed.key(3, "split"), rows))]
    expected[rows] = 1 + np.digitize(np.arange(known) / known, [0.6, 0.8])
    assert (
        read_with_h5py(imported(comm, shared, write)[1])[0]["split"].tolist() == expected.tolist()
    )


def lines(header, row, count=40):
    return "\n".join([header, *map(row, range(count))])


NODES = lines("id,label", lambda row: f"n{row},{row % 2}")
FAULTS = {
    r'node "n31" twice \(rows 31 and 40\)': {"nodes": f"{NODES}\nn31,1\nn2,0"},
    r'labels.csv, row 17: node "m17" is not in .*nodes.csv \(2 such\)': {
        "nodes": lines("id,x", lambda row: f"n{row},0.5"),
        "labels": NODES.replace("n17", "m17").replace("n33", "m33"),
    },
    r'test.csv: node "n22" is also in the train split': {
        "nodes": NODES,
        "train": lines("id", "n{}".format, 30),
        "test": "id\nn35\nn29\nn22",
    },
    r'train.csv: node "n19" is listed again with another label': {
        "train": f"{NODES}\nn38,1\nn19,0"
    },
    r"train.csv, line 29: 'x27' in column 'id' is not a node": {
        "nodes": NODES,
        "train": lines("id", "n{}".format).replace("n27", "x27").replace("n39", "x39"),
    },
    r"nodes.csv, line 29: 'inf' in column 'x' is too large": {
        "nodes": lines("id,x", lambda row: f"n{row},{'inf' if row in (27, 36) else 0.5}")
    },
    "more than 5 different texts as labels": {"nodes": lines("id,label", "n{0},c{0}".format)},
    "more than 5 different whole numbers": {"nodes": lines("id,label", "n{0},{0}".format)},
}


@pytest.mark.mpi
@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_every_rank_names_the_first_fault(comm, shared, monkeypatch, message):
    def write(folder):
        texts = {"edges": lines("src,dst", "n{},n0".format), **FAULTS[message]}
        for flag, text in texts.items():
            (folder / f"{flag}.csv").write_text(text)
        return None, {flag: (str(folder / f"{flag}.csv"),) for flag in texts}

    monkeypatch.setattr(labels, "MOST_CLASSES", 5)
    with pytest.raises(InputError, match=message):
        imported(comm, shared, write)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("triple", "warning"),
    [
        ("N17,likes,n0", "'N17' and 'n17' look alike, but are different nodes"),
        ("n\uff13,likes,n0", "'n3' and 'n\uff13' look alike, but are different nodes"),
        ("n17,likes.,n0", "'likes' and 'likes.' look alike, but are different relations"),
        ("N77,loves,n0", None),
    ],
)
def test_ids_that_only_the_edges_name_get_a_warning_if_they_look_alike(
    comm, shared, triple, warning
):
    with Guard(comm, timeout=60) as guard:
        if guard.rank == 0:
            text = lines("head,relation,tail", "n{},likes,n0".format)
            (shared / "t.csv").write_text(f"{text}\n{triple}")
        guard.barrier()
        source = open_source(None, SourceSettings(triples=(str(shared / "t.csv"),), task="link"))
        partition(guard, source, shared / "store", PartitionSettings(1))
    found = [note for note in source.notes if "look alike" in note]
    assert found == ([f"warning: {warning}."] if warning else [])


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("odd", "warns"), [("1.234", True), ("\uff19\uff19", True), ("007", False)]
)
def test_numbered_nodes_that_become_text_get_a_warning(comm, shared, odd, warns):
    with Guard(comm, timeout=60) as guard:
        if guard.rank == 0:
            (shared / "e.csv").write_text(lines("src,dst", "{},0".format) + f"\n{odd},0")
        guard.barrier()
        source = open_source(None, SourceSettings(edges=(str(shared / "e.csv"),)))
        partition(guard, source, shared / "store", PartitionSettings(1))
    assert any(f"ids such as {odd!r} are not plain" in note for note in source.notes) == warns


def with_masks(nodes, features=None, **flags):
    def write(folder):
        texts = {
            "edges": "src,dst\n0,1\n2,3",
            "nodes": lines("id,label", lambda row: f"{nodes[row]},{nodes[row] % 2}", 4),
            "features": features and lines("id,x", lambda row: f"{features[row]},0.5", 4),
            "train": "true\ntrue\nfalse\nfalse",
        }
        texts = {flag: text for flag, text in texts.items() if text}
        for flag, text in texts.items():
            (folder / f"{flag}.csv").write_text(text)
        return None, {flag: (str(folder / f"{flag}.csv"),) for flag in texts} | flags

    return write


@pytest.mark.mpi
def test_a_mask_follows_the_row_order_that_labels_follow(comm, shared):
    def training_ids(*orders, **flags):
        columns, _ = read_with_h5py(imported(comm, shared, with_masks(*orders, **flags))[1])
        return sorted(columns["user_ids"][columns["split"] == 1].tolist())

    rising, falling = [0, 1, 2, 3], [3, 2, 1, 0]
    assert training_ids(rising, falling) == [0, 1]
    assert training_ids(falling, row_order="id") == [0, 1]
    assert training_ids(falling, row_order="nodes") == [2, 3]
    with pytest.raises(InputError, match=r"train.csv has no ids.*\nPass --row-order"):
        training_ids(falling)
    with pytest.raises(InputError, match="marks node 0, which is not in"):
        training_ids([1, 2, 3, 4], row_order="id", drop_dangling=True)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("id,label,train_mask\na,x,true\nb,y,false", "marks 1 row as not in the train split"),
        ("id,label,split\na,x,train\nb,y,test", "marks 1 row as not in the train split"),
        ("id,label\na,x\nb,-1", "the text '-1' is a class"),
    ],
)
def test_a_list_that_may_mean_something_else_gets_a_warning(tmp_path, capsys, text, warning):
    (edges := tmp_path / "e.csv").write_text("src,dst\na,b")
    (train := tmp_path / "t.csv").write_text(text)
    call("partition", f"--edges={edges}", f"--train={train}", "--out", tmp_path / "store")
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    "y",
    [
        np.array(["a", np.nan, "b"], object),
        np.array([1, None, "b"], object),
        np.ma.array([0, 1, 1], mask=[0, 1, 0]),
        np.ma.array(["a", "a", "b"], mask=[0, 1, 0]),
    ],
)
def test_a_label_in_memory_may_be_missing(tmp_path, capsys, y):
    with Guard() as guard:
        write_store(guard, {"edge_index": [[0], [1]], "y": y, "ids": [2, 0, 1]}, tmp_path / "s")
    assert read_with_h5py(tmp_path / "s")[0]["labels"].tolist() == [0, -1, 1]
    assert "the edges and the splits name rows, and not ids" in capsys.readouterr().out


def stored_by_column(folder, x):
    np.save(folder / "x.npy", np.asfortranarray(x))
    return arrays.open_npy(folder / "x.npy")


def stored_as_csr(folder, x):
    scipy.sparse.save_npz(folder / "x.npz", scipy.sparse.csr_array(x))
    return arrays.saved_by_scipy("x", open_arrays(folder / "x.npz"))


def stored_as_text(folder, x):
    np.savetxt(folder / "x.csv", x, "%d", ",")
    return Matrix([open_table(folder / "x.csv", SourceSettings())], len(x))


@pytest.mark.parametrize("store", [stored_by_column, stored_as_csr, stored_as_text])
def test_an_array_is_read_in_chunks_whatever_its_form(tmp_path, monkeypatch, store):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1 << 13)
    x = np.random.default_rng(0).integers(0, 3, (300_000, 2)).astype(float)
    array = store(tmp_path, x)
    assert array.shape == x.shape
    tracemalloc.start()
    with array.reading() as read:
        for start, stop in ((0, 5), (5, 5), *((n - 900, n) for n in range(5000, 300_001, 5000))):
            np.testing.assert_array_equal(read(start, stop), x[start:stop])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_csr_matrix_lists_its_entries_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 20)
    x = np.random.default_rng(0).random((40, 9)) < np.linspace(-0.3, 1, 40)[::-1, None]
    entries = np.hstack(list(stored_as_csr(tmp_path, x).entries()))
    np.testing.assert_array_equal(entries, np.nonzero(x))
