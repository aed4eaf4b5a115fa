"""One graph in each format that users have gives one store."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
import torch
from graphs import random_graph

from hpctrain import Guard, InputError
from hpctrain.graph import write_store
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.graph.sources.opening import open_source
from hpctrain.tables.formats import arrays, streams

GRAPH = random_graph(60, 300)
EDGES, X, Y = GRAPH["edge_index"], GRAPH["x"], GRAPH["y"]
SPLITS = {split: GRAPH[f"{split}_idx"] for split in ("train", "val", "test")}
MASKS = {f"{split}_mask": np.isin(np.arange(60), rows) for split, rows in SPLITS.items()}
SPLIT = [next((key[:-5] for key in MASKS if MASKS[key][row]), "") for row in range(60)]
NAMES = np.array([f"p{row * 37 % 61}" for row in range(60)])
SCATTERED = (np.arange(60) * 37 % 61 - 9) * 10**15


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 500)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 900)
    (tmp_path / "g").mkdir()
    monkeypatch.chdir(tmp_path / "g")


def partition_files(path=None, undirected=False, **flags):
    source = open_source(path and Path(path), SourceSettings(**flags))
    with Guard() as guard:
        settings = PartitionSettings(2, "random", undirected)
        store = partition(guard, source, Path("../store"), settings, overwrite=True)
    store.notes = "\n".join(source.notes)
    return store


def fingerprint(graph=GRAPH, **options):
    with Guard() as guard:
        return write_store(guard, graph, "../expected", overwrite=True, **options).manifest[
            "fingerprint"
        ]


def save(name, *columns, header=None, delimiter=","):
    rows = [header.split()] if header else []
    rows += np.column_stack([np.asarray(column).astype(str) for column in columns]).tolist()
    data = "".join(delimiter.join(row) + "\n" for row in rows).encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def write(name, text):
    with open(name, "w") as file:
        file.write(text)
    return name


def ogb(binary=False, root="ogbn_test"):
    for split, rows in SPLITS.items():
        save(f"{root}/split/time/{split.replace('val', 'valid')}.csv.gz", rows)
        save(f"{root}/split/z_other/{split.replace('val', 'valid')}.csv.gz", rows[:1])
    save(f"{root}/raw/num-node-list.csv.gz", [60])
    if binary:
        np.savez_compressed(f"{root}/raw/data", edge_index=EDGES, node_feat=X, num_nodes_list=[60])
        np.savez(f"{root}/raw/node-label", node_label=Y[:, None].astype(np.float32))
    else:
        for name, values in (("edge", EDGES.T), ("node-feat", X), ("node-label", Y)):
            save(f"{root}/raw/{name}.csv.gz", values)
    return {"path": root}


def zipped(binary):
    return {"path": shutil.make_archive("ogb", "zip", base_dir=ogb(binary)["path"])}


def csv_dataset():
    vectors = [f'"{", ".join(map(str, row))}"' for row in X]
    header = f"name label {' '.join(MASKS)} feat"
    save("n.csv", NAMES, Y, *MASKS.values(), vectors, header=header, delimiter=";")
    save("e.csv", X[EDGES[0], 0], *NAMES[EDGES[::-1]], header="w dst_id src_id", delimiter=";")
    write(
        "meta.yaml",
        "separator: ';'\nedge_data: [{file_name: e.csv}]\n"
        "node_data: [{file_name: n.csv, node_id_field: name}]",
    )
    return {"path": "."}


def chunked(counts):
    def chunks(name, values):
        for index, part in enumerate(np.array_split(values, 2)):
            np.save(f"{name}{index}", part)
        return {"format": {"name": "numpy"}, "data": [f"{name}0.npy", f"{name}1.npy"]}

    pa.parquet.write_table(pa.table({"label": Y}), "y.parquet")
    files = [
        save(f"e{index}.txt", part, delimiter=" ")
        for index, part in enumerate(np.split(EDGES.T, 3))
    ]
    data = {name: chunks(name, values) for name, values in (MASKS | {"feat": X}).items()}
    data["label"] = {"format": {"name": "parquet"}, "data": ["y.parquet"]}
    edges = {"n:e:n": {"format": {"name": "csv", "delimiter": " "}, "data": files}}
    meta = {"node_type": ["n"], "edge_type": ["n:e:n"], "edges": edges, "node_data": {"n": data}}
    return {"path": write("metadata.json", json.dumps(meta | counts))}


def npz(**changes):
    np.savez(
        "g.npz", **{key: array for key, array in (GRAPH | changes).items() if array is not None}
    )
    return {"path": "g.npz"}


def csr_parts():
    order, features = np.argsort(EDGES[0]), scipy.sparse.csr_array(X)
    adjacency = {"adj_indptr": np.searchsorted(EDGES[0][order], np.arange(61))}
    sparse = {f"attr_{part}": getattr(features, part) for part in ("data", "indices", "indptr")}
    return npz(edge_index=None, x=None, adj_indices=EDGES[1][order], **adjacency, **sparse)


def hdf5():
    with h5py.File("g.h5", "w") as file:
        file["graph/Src"], file["graph/Dst"], file["nodes/Features"] = *EDGES, X
        file["nodes/kind"] = np.array(["a", "b", "c"], object)[Y]
        for split, rows in SPLITS.items():
            file[f"splits/{split}"] = rows
    return {"path": "g.h5", "key": (("labels", "kind"),)}


def torch_dict():
    torch.save({key: torch.from_numpy(array) for key, array in GRAPH.items()}, "g.pt")
    return {"path": "g.pt"}


def several_masks():
    masks = {key: np.stack([~mask, mask], axis=1) for key, mask in MASKS.items()}
    return npz(**dict.fromkeys(f"{split}_idx" for split in SPLITS), **masks) | {"split": "1"}


def one_node_table(ids, delimiter):
    header = f"id {' '.join(f'f{index}' for index in range(10))} split label"
    nodes = save("nodes.txt", ids, X, SPLIT, Y, header=header, delimiter=delimiter)
    return {"edges": (save("edges.txt.gz", ids[EDGES.T], delimiter=" "),), "nodes": nodes}


def three_files():
    save("my_edges.csv", NAMES[EDGES.T], header="from to")
    write("features.json", json.dumps(dict(zip(NAMES, X.tolist(), strict=True))))
    save("targets.tsv", NAMES[::-1], Y[::-1], SPLIT[::-1], header="node kind set", delimiter="\t")
    return {"path": "."}


def parquet():
    columns = {"node_id": SCATTERED, "x": X.tolist(), "y": Y, **MASKS}
    pa.parquet.write_table(pa.table(columns), "nodes.parquet", row_group_size=11)
    pa.parquet.write_table(pa.table(list(SCATTERED[EDGES]), ["a", "b"]), "edges.parquet")
    return {"path": "."}


def npy_files():
    np.save("e", EDGES), np.save("x", X), np.save("y", Y)
    nodes = save("n.csv", np.arange(60), SPLIT, header="id split")
    return {"path": "e.npy", "features": "x.npy", "labels": "y.npy", "nodes": nodes}


def json_lists():
    names = {"features": X, "labels": Y, "edges": EDGES.T}
    for name, values in names.items():
        write(f"{name}.json", json.dumps(values.tolist()))
    write(
        "nodes.json", json.dumps([{"id": index, "split": word} for index, word in enumerate(SPLIT)])
    )
    return {"path": "."}


def savetxt():
    np.savetxt("e.txt", EDGES.T), np.savetxt("x.txt", X), np.savetxt("y.txt", Y)
    return npy_files() | {"path": "e.txt", "features": "x.txt", "labels": "y.txt"}


FORMATS = {
    "OGB": ogb,
    "OGB, binary": lambda: ogb(True),
    "OGB, zipped": lambda: zipped(False),
    "OGB, binary and zipped": lambda: zipped(True),
    "CSVDataset": csv_dataset,
    "chunked, as in the docs": lambda: chunked({"num_nodes_per_chunk": [[30, 30]]}),
    "chunked, as in the pipeline": lambda: chunked({"num_nodes_per_type": [60]}),
    "CSR parts": csr_parts,
    "one-hot labels": lambda: npz(y=np.eye(3)[Y]),
    "labels from 1": lambda: npz(y=Y + 1),
    "several masks": several_masks,
    "HDF5": hdf5,
    "a dict of tensors": torch_dict,
    "text ids": lambda: one_node_table(NAMES, ","),
    "scattered ids": lambda: one_node_table(SCATTERED, "\t"),
    "three files": three_files,
    "Parquet": parquet,
    ".npy files": npy_files,
    "JSON lists": json_lists,
    "numpy.savetxt": savetxt,
}


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_the_same_graph(form):
    assert partition_files(**FORMATS[form]()).manifest["fingerprint"] == fingerprint()


def test_an_object_like_pygs_data_gives_it_too():
    tensors = {key: torch.from_numpy(array) for key, array in (MASKS | {"y": Y}).items()}
    data = SimpleNamespace(x=torch.from_numpy(X).to_sparse(), edge_index=EDGES.tolist(), **tensors)
    assert fingerprint(data) == fingerprint()


def test_ogbs_products_gets_its_reverse_edges():
    store = partition_files(**ogb(root="ogbn_products"))
    assert store.manifest["fingerprint"] == fingerprint(undirected=True)
    assert "reverse" in store.notes and "one-directional" not in store.notes
    assert "because the folder's name contains 'products'" in store.notes
    assert partition_files(**ogb(), split="z_other").manifest["splits"] == {
        "train": 1,
        "val": 1,
        "test": 1,
    }


@pytest.mark.parametrize("ids", [NAMES, SCATTERED])
def test_the_store_keeps_the_users_ids(ids):
    store = partition_files(**one_node_table(ids, ","))
    rows = np.concatenate([file["source_ids"][...] for file, *_ in store.pieces(0, 60)])
    assert store.user_ids().to_pylist() == ids[rows].tolist()


@pytest.mark.parametrize(
    ("labels", "task", "names", "known"),
    [
        (["b", "", "a", "?"], "classes", ["a", "b"], 30),
        (["TRUE", "false", "true", "NA"], "classes", [False, True], 45),
        ([7, -1, 30, "nan"], "classes", [7, 30], 30),
        ([1, -1, 1, 1], "classes", [-1, 1], 60),
        ([0.5, 2, 3, ""], "regression", [0], 45),
        (['"1 0"', '"1 1"', '"0 0"', '"0 1"'], "multilabel", [0, 1], 60),
    ],
)
def test_labels_are_understood_and_a_missing_split_is_drawn(labels, task, names, known):
    flags = one_node_table(NAMES, ",")
    save("nodes.txt", NAMES, X[:, 0], labels * 15, header="id f y")
    store = partition_files(**flags)
    assert (store.manifest["task"], store.label_names) == (task, names)
    assert list(store.manifest["splits"].values()) == [known * 3 // 5, known // 5, known // 5]
    assert "60/20/20" in store.notes
    assert (
        partition_files(**flags, split_seed=1).manifest["fingerprint"]
        != store.manifest["fingerprint"]
    )


def test_what_was_read_is_counted_and_one_way_edges_are_warned_of():
    edges = np.array([[1, 2], [1, 2], [3, 3], [2, 4], [4, 2]]).T
    notes = partition_files(**npz(edge_index=edges)).notes
    assert "5 edges read, with 1 duplicate, 1 self-loop and 56 isolated nodes" in notes
    assert "--undirected" in notes
    assert "--undirected" not in partition_files(**npz(edge_index=edges[:, 2:])).notes
    store = partition_files(**npz(edge_index=edges), undirected=True)
    assert "2 duplicates (dropped)" in store.notes and store.manifest["edges"] == 5


def test_dangling_edges_are_refused_with_the_line_unless_dropped():
    flags, ends = one_node_table(NAMES, ","), NAMES[EDGES.T].tolist()
    save(
        flags["edges"][0], [*ends[:203], ["p1", "p1187"], *ends[203:], ["x", "y"]], header="src dst"
    )
    message = r'line 205: node "p1187" is not in nodes.txt \(2 such edges\).\n.*--drop-dangling'
    with pytest.raises(InputError, match=message):
        partition_files(**flags)
    assert partition_files(**flags, drop_dangling=True).manifest["fingerprint"] == fingerprint()


def test_json_lists_of_places_become_rows_of_ones():
    flags = npy_files() | {"features": "x.json"}
    write("x.json", json.dumps([np.flatnonzero(row > 0).tolist() for row in X]))
    assert partition_files(**flags).manifest["fingerprint"] == fingerprint(GRAPH | {"x": X > 0})


def test_unused_arrays_columns_and_files_are_named():
    assert "unused arrays: edge_attr, year" in partition_files(**npz(edge_attr=X, year=Y)).notes
    notes = partition_files(**csv_dataset()).notes
    assert "300 rows read, 300 used, 0 set aside" in notes and "unused: column 'w'" in notes
    assert "unused files: g.npz" in notes
    flags = ogb()
    save("ogbn_test/raw/edge-feat.csv.gz", X)
    assert "unused files: raw/edge-feat.csv.gz, split/z_other" in partition_files(**flags).notes


def test_a_typo_among_few_distinct_features_is_refused_with_its_line():
    flags = one_node_table(NAMES, ",")
    save("nodes.txt", NAMES, X[:, 0], [*Y[:59], "l"], Y, header="id f g label")
    with pytest.raises(InputError, match="line 61: 'l' in column 'g' is not a number"):
        partition_files(**flags)
    save("nodes.txt", NAMES, X[:, 0], [*Y[:9], "many"] * 6, Y, header="id f g label")
    assert "column 'g' has words among its numbers" in partition_files(**flags).notes


def test_a_missing_entry_of_several_labels_leaves_the_node_labelled():
    labels = (X[:, :3] > 0).astype(float)
    labels[::2, 1] = np.nan
    store = partition_files(**npz(y=labels))
    assert store.manifest["splits"] == {split: len(rows) for split, rows in SPLITS.items()}
    assert store.manifest["task"] == "multilabel" and "left 30 missing labels" in store.notes


def test_a_graph_with_one_class_serves_for_links():
    assert partition_files(**npz(y=Y * 0), task="link").manifest["edges"] == 300


def shuffled_ids():
    flags = npy_files()
    save("n.csv", np.arange(60)[::-1], SPLIT[::-1], header="id split")
    return flags


def test_rows_without_ids_may_follow_the_ids():
    assert (
        partition_files(**shuffled_ids(), row_order="id").manifest["fingerprint"] == fingerprint()
    )


def after(make, change):
    return lambda: [make(), change()][0]


REFUSED = {
    "raw lacks num-node-dict": after(
        ogb, lambda: save("ogbn_test/raw/triplet-type-list.csv.gz", ["a"])
    ),
    "it lacks 'num_nodes_per_chunk'": lambda: chunked({"node_type": ["a", "b"]}),
    "not as DGL writes it: it lacks 'node_data'": after(
        csv_dataset, lambda: write("meta.yaml", "a: 1")
    ),
    "not as DGL writes it": after(
        csv_dataset, lambda: write("meta.yaml", "!!python/object/apply:os.getcwd []")
    ),
    "has 60 nodes, but features for 59": after(
        ogb, lambda: save("ogbn_test/raw/node-feat.csv.gz", X[1:])
    ),
    "has no features: .* none holds numbers": lambda: {
        "edges": npy_files()["path"].split(),
        "features": save("words.csv", NAMES, NAMES, NAMES, header="id name note") or "words.csv",
    },
    "pickled objects, which are never loaded": after(
        torch_dict, lambda: torch.save(SimpleNamespace(), "g.pt")
    ),
    'has node "p0" twice': after(
        three_files, lambda: save("targets.tsv", ["p0", "p37", "p0"], [1, 2, 3], header="id y")
    ),
    'node "q" is not in features.json': after(
        three_files, lambda: save("targets.tsv", ["p0", "q"], [1, 2], header="id y")
    ),
    "line 3: 'tarin' in column 'split' is no split": after(
        npy_files, lambda: save("n.csv", [0, 1], ["train", "tarin"], header="id split")
    ),
    "y.npy has 59 rows and no ids": after(npy_files, lambda: np.save("y", Y[1:])),
    "--row-order": shuffled_ids,
    "--feature-lists": after(json_lists, lambda: write("features.json", str([[3, 1, 2]] * 60))),
    "neither a finished store nor a graph": lambda: {"path": "."},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_graph_that_cannot_be_taken_is_refused_by_name(message):
    flags = REFUSED[message]()
    with pytest.raises(InputError, match=message):
        partition_files(**flags)


def stored_features(store):
    parts = [(file["source_ids"][...], file["features"][...]) for file, *_ in store.pieces(0, 60)]
    rows, features = map(np.concatenate, zip(*parts, strict=True))
    return features[np.argsort(rows)]


def test_a_columns_type_comes_from_all_rows():
    flags, wide = one_node_table(NAMES, ","), ["w" * 99] * 60
    codes, notes = [*range(20), *NAMES[20:]], [""] * 20 + ["a", "b"] * 20
    save("nodes.txt", NAMES, wide, X[:, 0], codes, notes, Y, header="id w f code note label")
    store = partition_files(**flags)
    assert store.manifest["schema"]["features"] == [["f", 0]]
    assert "categories: column 'w', column 'note'; unused: column 'code'" in store.notes


def test_dates_and_times_of_day_are_features_and_a_model_decides_how_they_are_read():
    flags, days = one_node_table(NAMES, ","), np.arange(60) // 2
    dates, clocks = [f"{day + 1:02}/01/2020" for day in days], ["06:00", "18:00"] * 30
    save("nodes.txt", NAMES, dates, clocks, ["", *dates[1:]], Y, header="id day at gaps label")
    store = partition_files(**flags)
    np.testing.assert_allclose(stored_features(store), np.c_[days / 365.25, [0.25, 0.75] * 30])
    assert "column 'gaps' lacks some nodes' times" in store.notes

    save("nodes.txt", NAMES, clocks, X[:, 0], ["02/01/2020"] * 60, header="id at f day")
    for trained, row in ((store.manifest["schema"], [1 / 365.25, 0.25]), ({"times": []}, X[0, :1])):
        source = open_source(None, SourceSettings(**flags))
        source.follow(trained)
        np.testing.assert_allclose(next(source.features(lambda _: True))[0], row, rtol=1e-6)


@pytest.mark.parametrize("flags", [{"path": "."}, {"nodes": "nodes", "edges": ("edges",)}])
def test_tables_may_be_folders_whose_files_differ_in_format_and_column_order(flags):
    columns = {"id": NAMES, **{f"f{index}": X[:, index] for index in range(10)}, "label": Y}
    columns["split"] = np.array(SPLIT)
    for part, rows in enumerate(np.split(np.arange(60), 3)):
        own = {name: columns[name][rows] for name in (reversed(columns) if part else columns)}
        if part == 1:
            pa.parquet.write_table(pa.table(own), "nodes/part-1.parquet")
        else:
            save(f"nodes/part-{part}.csv", *own.values(), header=" ".join(own))
        save(f"edges/part-{part}.csv", np.split(NAMES[EDGES.T], 3)[part], header="src dst")
    write("nodes/_SUCCESS", "")
    store = partition_files(**flags)
    assert store.manifest["fingerprint"] == fingerprint()
    assert "in 3 files; 60 rows read, 60 used" in store.notes


def test_features_may_be_a_folder_of_arrays():
    Path("x").mkdir()
    for part, rows in enumerate(np.split(X, 12)):
        np.save(f"x/{part}", rows)
    flags = npy_files() | {"features": "x"}
    assert partition_files(**flags).manifest["fingerprint"] == fingerprint()


@pytest.mark.parametrize("header", ["node_2 node_1", "ID2 ID1", "tail head"])
def test_the_ends_of_an_edge_are_found_by_name_and_in_any_spelling_of_a_number(header):
    sources = [f"{node:E}".replace(".000000", "") for node in EDGES[0]]
    save("named.csv", EDGES[1], sources, header=header)
    flags = npy_files() | {"edges": ("named.csv",)}
    assert partition_files(**flags).manifest["fingerprint"] == fingerprint()


def test_an_empty_list_of_edges_gets_a_warning():
    write("none.csv", "src,dst\n")
    assert "has no edges" in partition_files(**npy_files() | {"edges": ("none.csv",)}).notes


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather"])
def test_labels_are_joined_by_an_index_that_pandas_keeps_in_the_metadata(writer):
    frame = pd.DataFrame({"label": Y}).rename_axis("id")
    getattr(frame[::-1], writer)("labels")
    flags = npy_files() | {"labels": "labels"}
    assert partition_files(**flags).manifest["fingerprint"] == fingerprint()


def test_an_index_without_a_name_gets_a_warning_if_the_table_has_no_ids():
    pd.DataFrame({"label": Y}).sample(frac=1, random_state=0).to_parquet("labels")
    assert "name the index id" in partition_files(**npy_files() | {"labels": "labels"}).notes
