"""`hpctrain partition` on several ranks, on a synthetic graph.

speed: The whole command on 2 ranks against an older commit, with the edges cut and the balance.
memory: The largest rank's peak resident memory on 8 ranks against one rank's, each less the peak of
    the same command on a tiny graph.

`--graph tables` is the wide graph as CSV files, with text ids.
"""

import argparse
import json
import sys

import make_wide_graph
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from common import (
    HERE,
    PARTITION_FLAGS,
    WORK,
    alternate,
    check_ratio,
    fresh,
    graph_file,
    largest_peak,
    ranks_command,
    show,
    source_of,
    watched,
)

NOW = {"PYTHONPATH": str(HERE.parent), "PYTHONSAFEPATH": "1"}


def wide_file(nodes):
    path = WORK / f"wide-{nodes}.npz"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        np.savez(path, **make_wide_graph.make_graph(nodes, seed=0))
    return path


def wide_tables(nodes):
    """Return a folder with the wide graph as edges.csv and nodes.csv, with text ids and labels."""

    def texts(prefix, numbers):
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "-")

    folder = WORK / f"wide-tables-{nodes}"
    if not folder.exists():
        graph, draft = make_wide_graph.make_graph(nodes, seed=0), fresh("wide-tables")
        src, dst = (texts("user", ends) for ends in graph["edge_index"])
        columns = {"id": texts("user", np.arange(nodes)), "label": texts("class", graph["y"])}
        columns |= {f"x{number}": column for number, column in enumerate(graph["x"].T)}
        draft.mkdir()
        pa.csv.write_csv(pa.table({"src": src, "dst": dst}), draft / "edges.csv")
        pa.csv.write_csv(pa.table(columns), draft / "nodes.csv")
        draft.rename(folder)
    return folder


def tiny_file():
    """Return a graph that is imported with almost no memory, so it shows that of the libraries."""
    rng, path = np.random.default_rng(0), WORK / "tiny.npz"
    edges, labels = rng.integers(0, 1000, (2, 5000)), rng.integers(0, 4, 1000)
    np.savez(path, edge_index=edges, x=np.ones((1000, 4)), y=labels)
    return path


def tiny_tables():
    (folder := fresh("tiny-tables")).mkdir()
    rows = (f"user-{row},class-{row % 4},0.5\n" for row in range(1000))
    (folder / "nodes.csv").write_text("".join(["id,label,x0\n", *rows]))
    rows = (f"user-{row % 1000},user-{row * row % 997}\n" for row in range(5000))
    (folder / "edges.csv").write_text("".join(["src,dst\n", *rows]))
    return folder


def partition(name, source, ranks, parts, environment=NOW):
    store = fresh("store-on-ranks")
    words = ["partition", source, "--out", store, "--num-parts", parts, *PARTITION_FLAGS]
    command = ranks_command(ranks, "-m", "hpctrain", *words)
    seconds, _, peak = watched(command, largest_peak, 0.1, **environment)
    manifest = json.loads((store / "manifest.json").read_text())
    sizes = np.array(
        [[part[key] for key in ("nodes", "train", "edges")] for part in manifest["parts"]]
    )
    figures = {
        "s": seconds,
        "MiB": peak / 2**20,
        "cut": sum(part["cut_edges"] for part in manifest["parts"]) / manifest["edges"],
        "largest part over the mean": (sizes.max(axis=0) / sizes.mean(axis=0)).max(),
    }
    return {f"{name} {key}": value for key, value in figures.items()}


def speed(source, args):
    versions = {"now": NOW, args.against: source_of(args.against)}
    for name, environment in versions.items():  # This compiles the kernels.
        partition(name, wide_file(400_000), 2, args.parts, environment)
    partition("now", source, 2, args.parts)  # So does this, for the graph's own type of sort key.
    contenders = [
        lambda name=name: partition(name, source, 2, args.parts, versions[name])
        for name in versions
    ]
    figures = alternate(contenders, args.rounds)
    show(figures, "by name")
    return [
        check_ratio(figures, f"{args.against} s", "now s", at_least=2),
        check_ratio(figures, "now cut", f"{args.against} cut", at_most=1.1),
        max(figures["now largest part over the mean"]) <= 1.03,
    ]


def memory(source, args):
    def peak(source, ranks):
        return partition("", source, ranks, args.parts)[" MiB"]

    tiny = tiny_tables() if source.is_dir() else tiny_file()
    for graph in (tiny, source):  # This compiles the kernels, which takes memory.
        peak(graph, 2)
    figures = {f"on {ranks}": [peak(source, ranks) - peak(tiny, ranks)] for ranks in (1, 8)}
    show(figures, "MiB of the largest rank")
    return [check_ratio(figures, "on 8", "on 1", at_most=0.3)]


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory}
    graphs = {
        "wide": lambda scale: wide_file(10**7 * scale),
        "tables": lambda scale: wide_tables(10**7 * scale),
        "products": graph_file,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--graph", choices=list(graphs), default="wide")
    parser.add_argument("--scale", type=int, default=1, help="a multiple of the graph's size")
    parser.add_argument("--parts", type=int, default=8)
    parser.add_argument("--against", default="c273c3b", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    graph = graphs[args.graph](args.scale)
    sys.exit(0 if all(parts[args.part](graph, args)) else 1)
