"""A small typed graph, the layouts that users have it in, and a reader of its stores."""

import gzip
import itertools
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
import yaml
from support import read_json

SIZES = {"author": 25, "paper": 40, "topic": 4}
WRITES, ABOUT, CITES = RELATIONS = [
    ("author", "writes", "paper"),
    ("paper", "about", "topic"),
    ("paper", "cites", "paper"),
]


def academic_graph(seed=0):
    """Papers and topics have features of different widths, and authors have none."""
    rng, graph = np.random.default_rng(seed), {}
    for relation, count in zip(RELATIONS, (120, 50, 90), strict=True):
        ends = np.stack([rng.integers(0, SIZES[name], count) for name in relation[::2]])
        graph[relation] = {
            "edge_index": ends,
            "weight": rng.integers(1, 9, count) / 4,
            "attr": rng.integers(-8, 8, (count, 2)) / 4,
        }
    graph[WRITES]["edge_index"][0, :25] = np.arange(25)
    numbers = np.arange(40)
    graph["paper"] = {
        "x": rng.integers(-16, 16, (40, 5)) / 8,
        "y": numbers % 3,
        "train_mask": numbers < 24,
        "val_mask": (numbers >= 24) & (numbers < 32),
        "test_mask": numbers >= 32,
    }
    graph["topic"], graph["author"] = {"x": rng.integers(-16, 16, (4, 2)) / 8}, {"num_nodes": 25}
    return graph


def read_store(path):
    """Return, by the user's ids, each relation's sorted edges and each type's table of nodes."""
    manifest, columns = read_json(Path(path, "manifest.json")), {}
    types = manifest.get("node_types", [{"name": "", "nodes": manifest["nodes"]}])
    for part in sorted(Path(path).glob("part-0*.h5")):
        with h5py.File(part) as file:
            found = {name: dataset[...] for name, dataset in file.items()}
        ids, ends = found.get("user_ids", found["source_ids"]), found.get("user_id_ends")
        if ends is not None:
            ids = [
                found["user_id_text"][a:b].tobytes().decode() for a, b in itertools.pairwise(ends)
            ]
        found |= {"ids": np.array(ids, str), "indptr": np.diff(found["indptr"])}
        for name, values in found.items():
            columns.setdefault(name, []).append(values)
    columns = {name: np.concatenate(pieces) for name, pieces in columns.items()}
    starts = np.cumsum([entry["nodes"] for entry in types])
    ids, numbers, nodes = columns["ids"], starts.searchsorted(columns["source_ids"], "right"), {}
    for number, entry in enumerate(types):
        own = numbers == number
        table = pd.DataFrame(columns[f"features-{number}" if types[1:] else "features"], ids[own])
        table["y"] = columns["labels"][own] if "labels" in columns else -1
        nodes[entry["name"]] = table.assign(split=columns["split"][own]).sort_index()
    edges = pd.DataFrame({"src": ids[columns["indices"]], "dst": ids.repeat(columns["indptr"])})
    for name in ("weights", "times", "splits", "features"):
        if (values := columns.get(f"edge_{name}")) is not None:
            edges[name] = list(map(tuple, values)) if values.ndim == 2 else values
    relations = manifest.get("relations", [{"src": "", "name": "", "dst": ""}])
    numbers = columns.get("edge_relations", np.zeros(len(edges)))
    lists = {
        (one["src"], one["name"], one["dst"]): sorted(
            edges[numbers == number].itertuples(False, None)
        )
        for number, one in enumerate(relations)
    }
    return lists, nodes


def expected_edges(arrays, *carried):
    values = [
        list(map(tuple, arrays[key])) if arrays[key].ndim == 2 else arrays[key] for key in carried
    ]
    return sorted(zip(*arrays["edge_index"].astype(str).tolist(), *values, strict=True))


def save(path, rows, header=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, header=header or False, index=False)
    return str(path)


def _node_table(arrays, count, id_name):
    table = pd.DataFrame({id_name: np.arange(count)})
    if "x" in arrays:
        table[[f"f{n}" for n in range(arrays["x"].shape[1])]] = arrays["x"]
    masks = {name: arrays[name] for name in arrays if name.endswith("mask")}
    return table.assign(**masks, **({"label": arrays["y"]} if "y" in arrays else {}))[::-1]


def as_tables(graph):
    """The columns are named for the types, and the destination comes first."""
    words = []
    for src, name, dst in RELATIONS:
        (first, second), weights = (
            graph[src, name, dst]["edge_index"],
            graph[src, name, dst]["weight"],
        )
        names = (f"{src}_id", dst.title()) if src != dst else ("src", "dst")
        table = pd.DataFrame({"weight": weights, names[1]: second, names[0]: first})
        table.to_csv(f"{name}.csv", index=False, sep=";" if name == "about" else ",")
        words += ["--edges", f"{src}:{name}:{dst}={name}.csv"]
    _node_table(graph["paper"], 40, "paper_id").to_parquet("papers.parquet", index=False)
    np.save("topics.npy", graph["topic"]["x"])
    return [*words, "--nodes", "paper=papers.parquet", "--features", "topic=topics.npy"]


def as_hetero_data_file(graph):
    content = {
        key: {
            name: value if np.isscalar(value) else torch.tensor(value)
            for name, value in own.items()
        }
        for key, own in graph.items()
    }
    torch.save(content | {"_global_store": {}}, "graph.pt")
    return ["graph.pt"]


def as_csv_dataset(graph):
    meta = {"dataset_name": "academic", "node_data": [], "edge_data": []}
    for name, count in SIZES.items():
        table = _node_table(graph[name], count, "node_id")
        save(f"dgl/{name}.csv", table, list(table))
        meta["node_data"].append({"file_name": f"{name}.csv", "ntype": name})
    for relation in RELATIONS:
        columns = dict(zip("ab", graph[relation]["edge_index"], strict=True))
        save(
            f"dgl/{relation[1]}.csv",
            columns | {"w": graph[relation]["weight"]},
            ["a", "b", "weight"],
        )
        fields = {"etype": list(relation), "src_id_field": "a", "dst_id_field": "b"}
        meta["edge_data"].append({"file_name": f"{relation[1]}.csv", **fields})
    Path("dgl/meta.yaml").write_text(yaml.safe_dump(meta))
    return ["dgl"]


def as_chunks(graph):
    def chunks(name, array, form):
        files = [f"{name}-{n}.{'npy' if form == 'numpy' else 'csv'}" for n in range(2)]
        for file, rows in zip(files, np.array_split(array, 2), strict=True):
            (np.save if form == "numpy" else save)(f"chunks/{file}", rows)
        return {"format": {"name": form, "delimiter": ","}, "data": files}

    Path("chunks").mkdir()
    names = {":".join(relation): graph[relation] for relation in RELATIONS}
    meta = {
        "node_type": list(SIZES),
        "num_nodes_per_type": list(SIZES.values()),
        "edge_type": list(names),
        "edges": {key: chunks(key, own["edge_index"].T, "csv") for key, own in names.items()},
        "edge_data": {
            key: {"weight": chunks(f"w{key}", own["weight"], "numpy")} for key, own in names.items()
        },
        "node_data": {
            name: {key: chunks(name + key, array, "numpy") for key, array in graph[name].items()}
            for name in ("paper", "topic")
        },
    }
    Path("chunks/metadata.json").write_text(json.dumps(meta))
    return ["chunks"]


def _ogb_splits(graph):
    for stem, mask in (("train", "train_mask"), ("valid", "val_mask"), ("test", "test_mask")):
        save(f"ogb/split/time/paper/{stem}.csv.gz", np.flatnonzero(graph["paper"][mask]))


def as_ogb(graph):
    save("ogb/raw/triplet-type-list.csv.gz", RELATIONS)
    save("ogb/raw/num-node-dict.csv.gz", [SIZES], list(SIZES))
    for number, relation in enumerate(RELATIONS):
        folder, own = f"ogb/raw/relations/{'___'.join(relation)}", graph[relation]
        save(f"{folder}/edge.csv.gz", own["edge_index"].T)
        save(f"{folder}/edge_weight.csv.gz", own["weight"])
        save(f"{folder}/edge_reltype.csv.gz", [7 - number] * len(own["weight"]))
    for name in ("paper", "topic"):
        save(f"ogb/raw/node-feat/{name}/node-feat.csv.gz", graph[name]["x"])
    save("ogb/raw/node-label/paper/node-label.csv.gz", graph["paper"]["y"])
    _ogb_splits(graph)
    return ["ogb"]


def as_binary_ogb(graph):
    _ogb_splits(graph)
    Path("ogb/raw").mkdir()
    for stem, key in (("edge_index_dict", "edge_index"), ("edge_weight", "weight")):
        np.savez(f"ogb/raw/{stem}.npz", **{"___".join(one): graph[one][key] for one in RELATIONS})
    np.savez("ogb/raw/num_nodes_dict.npz", **{name: [count] for name, count in SIZES.items()})
    np.savez("ogb/raw/node_feat.npz", paper=graph["paper"]["x"], topic=graph["topic"]["x"])
    np.savez("ogb/raw/node-label.npz", paper=graph["paper"]["y"][:, None].astype(np.float32))
    return ["ogb"]


def save_ogb_split(path, **arrays):
    """Save a dict of NumPy arrays in torch's old format, as OGB did."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb") if path.endswith(".gz") else open(path, "wb") as file:
        torch.save(arrays, file, _use_new_zipfile_serialization=False)


LAYOUTS = [as_tables, as_hetero_data_file, as_csv_dataset, as_chunks, as_ogb, as_binary_ogb]
