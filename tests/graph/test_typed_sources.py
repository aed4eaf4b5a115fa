"""Typed graphs, splits in files and values on edges, read from each layout into a store."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, first_ranks, read_json
from typed_graphs import (
    CITES,
    LAYOUTS,
    RELATIONS,
    WRITES,
    academic_graph,
    as_tables,
    expected_edges,
    read_store,
    save,
    save_ogb_split,
)

from hpctrain import Guard, InputError
from hpctrain.cli.flags import Parser, settings_from
from hpctrain.graph import write_store
from hpctrain.graph.partition import pipeline, workspace
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.graph.sources.opening import open_source
from hpctrain.tables.formats import arrays, streams

DGL = ROOT / "tests/fixtures/dgl-partitions"


def imported(words, comm=None, out="store"):
    """Partition as the command does. Return the source's notes."""
    parser = Parser("partition", "")
    parser.add_argument("source", type=Path, nargs="?")
    for kind in (SourceSettings, PartitionSettings):
        parser.add_settings(kind)
    found = parser.read(["--num-parts", "3", *(words.split() if isinstance(words, str) else words)])
    source = open_source(found.source, settings_from(SourceSettings, found))
    with Guard(comm) as guard:
        partition(guard, source, Path(out), settings_from(PartitionSettings, found), True)
    return "\n".join(source.notes)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_typed_graph(layout):
    graph = academic_graph()
    imported([*layout(graph), "--edge-weight", "weight"])
    edges, nodes = read_store("store")
    assert edges == {one: expected_edges(graph[one], "weight") for one in RELATIONS}
    papers, topics = (nodes[name].rename(int).sort_index() for name in ("paper", "topic"))
    np.testing.assert_array_equal(papers[range(5)], graph["paper"]["x"])
    np.testing.assert_array_equal(topics[range(2)], graph["topic"]["x"])
    assert papers.y.tolist() == graph["paper"]["y"].tolist()
    assert papers.split.tolist() == [1] * 24 + [2] * 8 + [3] * 8
    assert nodes["author"].shape == (25, 2) and (nodes["author"].y == -1).all()
    assert read_json("store/manifest.json")["format"] == 2


@pytest.mark.parametrize("name", ["typed", "plain"])
def test_a_folder_that_dgl_partitioned_is_the_graph_that_dgl_was_given(name):
    truth = np.load(DGL / "truth.npz")
    notes = imported(f"{DGL / name / name}.json --key ids=original --edge-weight weight")
    edges, nodes = read_store("store")
    for relation in RELATIONS if name == "typed" else [CITES]:
        own = {key: truth[f"{':'.join(relation)}/{key}"] for key in ("edge_index", "weight")}
        assert edges.get(relation, edges.get(("",) * 3)) == expected_edges(own, "weight")
    papers = nodes.get("paper", nodes.get("")).rename(int).sort_index()
    np.testing.assert_array_equal(papers[range(3)], truth["paper/feat"])
    assert papers.y.tolist() == truth["paper/labels"].tolist()
    assert papers.split.tolist() == [1] * 14 + [2] * 10
    assert "renumbered" not in notes and "renumbered" in imported(str(DGL / name))


@pytest.mark.parametrize("size", [0, 20, 4200, 5000])
def test_a_dgl_part_that_was_cut_short_is_refused(size):
    shutil.copytree(DGL / "typed", "parts")
    os.truncate("parts/part1/graph.dgl", size)
    with pytest.raises(InputError, match=r"part1/graph.dgl is not as DGL writes it: it ends early"):
        imported("parts")


@pytest.mark.mpi
@pytest.mark.every_rank_count
def test_a_typed_store_is_the_same_for_any_number_of_ranks_and_after_a_kill(
    comm, shared, monkeypatch
):
    monkeypatch.chdir(shared)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 200)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 64)
    monkeypatch.setattr(workspace, "BATCH_VALUES", 50)
    words = None
    if comm.rank == 0:
        rows = [(f"a{n}", "xyz"[n % 3], "" if n % 7 == 0 else n * 3) for n in range(30)]
        save("people.csv", rows, ["person", "land", "age"])
        save("knows.tsv", [(f"a{n % 30}", n % 25) for n in range(70)])
        words = [*as_tables(academic_graph()), "--edges", "person:knows:author=knows.tsv"]
        words += "--nodes person=people.csv --edge-weight weight --undirected".split()
    words = comm.bcast(words)
    with first_ranks(comm, 1) as part:
        if part:
            imported(words, part, "alone")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pipeline, "write_parts", lambda *_: 1 / 0)
        imported(words, comm, "together")
    comm.barrier()
    monkeypatch.setattr(pipeline.edge_data, "build", None)  # The sorted edges must be reused.
    imported(words, comm, "together")
    assert read_json("together/manifest.json") == read_json("alone/manifest.json")


EDGES = st.lists(
    st.tuples(*[st.integers(0, 3)] * 2, st.integers(0, 1), st.integers(-1, 1)),
    min_size=1,
    max_size=25,
)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(EDGES, st.booleans())
def test_undirected_adds_each_reverse_and_drops_only_equal_edges(rows, is_typed):
    src, dst, relation, weight = np.array(rows).T
    graph = {"edge_index": np.stack([src, dst]), "w": weight, "x": np.ones((4, 1))}
    expected = {("",) * 3: {(a, b, w) for s, d, _, w in rows for a, b in ((s, d), (d, s))}}
    if is_typed:
        expected, graph = {}, {"n": {"num_nodes": 4}}
        for name in np.unique(relation):
            own = relation == name
            graph["n", f"r{name}", "n"] = {
                "edge_index": np.stack([src, dst])[:, own],
                "w": weight[own],
            }
            expected["n", f"r{name}", "n"] = {(s, d, w) for s, d, r, w in rows if r == name}
            expected["n", f"rev_r{name}", "n"] = {(d, s, w) for s, d, r, w in rows if r == name}
    with Guard() as guard:
        write_store(
            guard, graph, "store", num_parts=2, undirected=True, edge_weight="w", overwrite=True
        )
    assert read_store("store")[0] == {
        key: sorted((str(s), str(d), w) for s, d, w in edges) for key, edges in expected.items()
    }


TRIPLES = [(f"0{n % 9}", ("likes", "knows")[n % 2], f"0{n * 5 % 8}") for n in range(30)]


@pytest.mark.parametrize(
    "lines",
    [
        ["\t".join(row) for row in TRIPLES],
        ["Head;Relation;Tail", *(";".join(row) for row in TRIPLES), ""],
        ["object,subject,predicate", *(f"{t},{h},{r}" for h, r, t in TRIPLES)],
        ["# A comment", "", *(f"<{h}> <{r}>\t<{t}> . # Why" for h, r, t in TRIPLES)],
    ],
)
def test_triples_are_read_in_each_spelling(lines):
    write("facts.nt" if lines[0][0] == "#" else "facts.txt", *lines)
    imported(["--triples", *os.listdir()])
    assert read_store("store")[0] == {
        ("entity", name, "entity"): sorted((h, t) for h, r, t in TRIPLES if r == name)
        for name in ("knows", "likes")
    }


def test_a_literal_keeps_its_spaces_dots_and_escapes():
    literals = ['"A. N. \\"Other\\" ."@en', '"7"^^<http://int>', '"caf\\u00e9"', "_:b1"]
    write("facts.nt", *(f"<http://a#b> <http://says> {text} ." for text in literals))
    imported("facts.nt")
    tails = [text.replace("\\u00e9", "é") for text in literals]
    assert list(read_store("store")[0].values()) == [sorted(("http://a#b", one) for one in tails)]


@pytest.mark.parametrize("prefix", ["", "user="])
def test_categories_and_gaps_become_features(prefix):
    rows = [
        f"u{n},{n % 2},{'' if n == 1 else n},{['NL', 'DE', ''][n % 3]},Name {n}" for n in range(9)
    ]
    write("users.csv", "id,label,age,land,full_name", *rows)
    write("edges.csv", "src,dst", "u0,u1")
    notes = imported(
        f"--nodes {prefix}users.csv --edges {'user:knows:user=' * bool(prefix)}edges.csv"
    )
    (table,) = read_store("store")[1].values()
    expected = [[35 / 8 if n == 1 else n, n == 1, n % 3 == 1, n % 3 == 0] for n in range(9)]
    np.testing.assert_allclose(table.drop(columns=["y", "split"]), expected)
    assert "categories: column 'land'; unused: column 'full_name'" in notes


def test_large_numbers_of_a_type_are_standardised_and_its_category_is_no_label():
    write("items.csv", "sku,category,price", *(f"i{n},{'ab'[n % 2]},{100 * n}" for n in range(6)))
    write("buys.csv", "sku,who", "i1,u1", "i2,u1")
    imported("--nodes item=items.csv --edges user:buys:item=buys.csv --src who --dst sku")
    edges, nodes = read_store("store")
    assert edges == {("user", "buys", "item"): [("u1", "i1"), ("u1", "i2")]}
    np.testing.assert_allclose(nodes["item"][0], (np.arange(6) - 2.5) / np.arange(6).std(), 1e-6)
    assert nodes["item"][2].tolist() == [0, 1] * 3


def test_the_splits_files_give_nodes_with_or_without_labels():
    write("edges.csv", "src,dst", *(f"p{n},p{(n + 1) % 8}" for n in range(8)))
    write("train.tsv", "person\tid\tlabel_group", "p0\t1.0\tred", "p1\t2.0\tblue", "p2\t3.0\tred")
    write("valid.csv", "p3,blue", "p4,red")
    imported("--edges edges.csv --train train.tsv --valid valid.csv")
    table = read_store("store")[1][""]
    assert table.split.tolist() == [1, 1, 1, 2, 2, 0, 0, 0] and table.y.tolist()[:6] == [
        1,
        0,
        1,
        0,
        1,
        -1,
    ]
    write("labels.csv", "id,y", *(f"p{n},{n % 2}" for n in range(8)))
    write("test.txt", "p6", "p7")
    np.save("valid.npy", np.arange(8) == 0)
    imported("--edges edges.csv --labels labels.csv --valid valid.npy --test test.txt")
    assert read_store("store")[1][""].split.tolist() == [2, 1, 1, 1, 1, 1, 3, 3]


@pytest.mark.parametrize(
    "lines", [["1::7::5", "2::7::3"], ["order_id,product_id,customer_id", "8,7,1", "9,7,2"]]
)
def test_users_and_items_are_found_in_usual_files(lines):
    write("ratings.dat", *lines)
    imported("--edges user:rates:item=ratings.dat")
    assert read_store("store")[0] == {("user", "rates", "item"): [("1", "7"), ("2", "7")]}


def test_the_edges_own_columns_or_masks_give_their_split():
    write("buys.csv", "user,item,Split", "0,0,train", "0,1,Valid", "1,1,test", "1,0,")
    masks = {"val_mask": np.arange(4) == 1, "test_mask": np.arange(4) == 2}
    ends = np.array([[0, 0, 1, 1], [0, 1, 1, 0]])
    np.savez(
        "typed.npz",
        **{f"user:buys:item/{key}": own for key, own in (masks | {"edge_index": ends}).items()},
    )
    for words in ("--edges user:buys:item=buys.csv", "typed.npz", "--edges buys.csv --task link"):
        imported(words)
        (edges,) = read_store("store")[0].values()
        assert edges == [("0", "0", 1), ("0", "1", 2), ("1", "0", 1), ("1", "1", 3)]


def test_triples_whose_last_column_has_the_relations_get_a_warning():
    write("facts.txt", *(f"e{n}\te{(n + 1) % 15}\tr{n % 2}" for n in range(15)))
    assert "15 relations, but only 2 different tails" in imported("--triples facts.txt")


def test_a_path_that_exists_has_no_prefix():
    write("day=1.csv", "1,2", "2,3")
    imported("--edges day=1.csv")
    assert read_json("store/manifest.json")["format"] == 1


def test_an_ogb_split_that_holds_other_objects_is_not_unpickled():
    class Intruder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save("ogb/raw/edge.csv.gz", [(0, 1)])
    save("ogb/raw/num-node-list.csv.gz", [2])
    save_ogb_split("ogb/split/time/valid.pt", edge=Intruder())
    with pytest.raises(InputError, match="holds pickled objects other than arrays"):
        imported("ogb")
    assert not Path("ran").exists()


BUYS = "--edges user:buys:item=buys.csv"
REFUSED = {
    f"{BUYS} --nodes usr=users.csv": r"(?s)'usr', which is not a node type.*Did you mean user\?",
    f"{BUYS} --nodes users.csv": "does not name a node type",
    "--edges user:item=buys.csv": "does not name a relation",
    f"{BUYS} --edges buys.csv": "does not name a relation",
    "--edges item:sold:user=buys.csv --nodes user=users.csv": (
        r'buys.csv, line 2: node "i1" is not in users.csv, so it is not of the type user \(3 such'
    ),
    f"{BUYS} --edges item:seen:user=buys.csv --nodes user=users.csv": "all ids in its column are",
    f"{BUYS} --edges user:sees:itme=buys.csv": r'line 2: node "i1" should be of the type it',
    f"{BUYS} --edge-weight stars": r"buys.csv, line 3: 'inf' in column 'stars' is not a finite",
    f"{BUYS} --edge-features gap": r"buys.csv, line 4: '' in column 'gap' is not a finite feature",
    f"{BUYS} --edge-time day": r"buys.csv, line 4: 'soon' in column 'day' is not a clear date",
    f"{BUYS} --edge-weight star": "have a column or an array 'star'",
    "--edges buys.csv --edge-weight star": "buys.csv has no column 'star'",
    f"{BUYS} --train users.csv": "could be of the types item, user",
    f"{BUYS} --train item=users.csv": r"users.csv, line 2: 'u1' in column 'id' is not a node",
    f"{BUYS} --valid buys.csv --edge-time age": "their split is given",
    f"{BUYS} --edges user:sees:item=buys.csv --valid buys.csv": "which relation its edges are of",
    f"{BUYS} --nodes user=users.csv --ignore colour": "no table of nodes has a column 'colour'",
    f"{BUYS} --test pairs.csv": "pairs.csv, line 3 is negative in column 'label'",
    f"{BUYS} --nodes user=items.csv": "they should be of the type user, not item",
    "--triples users.csv": "is not a list of triples",
    "--triples broken.nt": r"broken.nt, line 2 is not a triple",
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_mistake_gets_one_message_with_its_place(words):
    write("users.csv", "id,age", "u1,3", "u2,4")
    rows = "u1,i1,2,1,2024-01-01,1", "u2,i1,inf,1,2024-01-02,1", "u2,i2,1,,soon,1"
    write("buys.csv", "src,dst,stars,gap,day,age", *rows)
    write("pairs.csv", "src,dst,label", "u1,i1,1", "u1,i2,0")
    write("items.csv", "item_id,price", "u1,3", "u2,4")
    write("broken.nt", "<a> <b> <c> .", "<a> <b> c d .")
    with pytest.raises(InputError, match=REFUSED[words]):
        imported(words)


@pytest.mark.long
def test_hetero_data_keeps_the_reverses_that_pyg_added():
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected

    graph, data = academic_graph(), HeteroData()
    data["author"].num_nodes, data["paper"].x = 25, torch.tensor(graph["paper"]["x"])
    data[WRITES].edge_index = torch.tensor(graph[WRITES]["edge_index"])
    with Guard() as guard:
        store = write_store(guard, ToUndirected()(data), "store", undirected=True)
    assert store.edge_types == [WRITES, ("paper", "rev_writes", "author")]
    assert {name: entry.features for name, entry in store.node_types.items()} == {
        "author": 0,
        "paper": 5,
    }
    assert read_store("store")[0][WRITES] == sorted(set(expected_edges(graph[WRITES])))
