"""`hpctrain train`, and the built-in example."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hpctrain.cli.flags import Parser, settings_from
from hpctrain.cli.partition import add_graph_flags, note_ignored
from hpctrain.errors import InputError
from hpctrain.graph.settings import GraphSettings, PartitionSettings, SourceSettings
from hpctrain.sparse.settings import SparseSettings
from hpctrain.text import show
from hpctrain.trees.settings import TreeSettings

if TYPE_CHECKING:
    from hpctrain.training.loop import Workload

EXAMPLE_FOLDER = Path("runs/example")

HELP = """usage: hpctrain train WORKLOAD DATA... --out RUN [FLAGS]

Train a model, or go on from RUN's checkpoint.

workloads:
  graph      GraphSAGE, GCN or GAT on a store or a graph's files
  trees      boosted trees, through XGBoost or LightGBM
  sparse     click-through and text models with sharded embeddings

`hpctrain train WORKLOAD --help` lists its flags."""


class Order(NamedTuple):
    make: Callable[[], Workload]  # called for each generation of ranks; it does the heavy imports
    folder: Path | None


def main(words: Sequence[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        show(HELP)
        return
    make, folder = read_order(words)
    if folder is None:
        raise InputError("--out is needed, to say where the run is kept.\nGive a folder.")
    _train(make, lambda: folder)


def train_example(words: Sequence[str]) -> None:
    parser = _parser("", "Train GraphSAGE on a built-in synthetic graph.", GraphSettings)
    add_graph_flags(parser)
    found = parser.read(words)
    _train(_graph_maker(None, found), lambda: found.out or _example_folder())


def read_order(words: Sequence[str]) -> Order:
    """Read the words that follow `train`."""
    readers = {"graph": _graph, "trees": _trees, "sparse": _sparse}
    if not words or words[0] not in readers:
        raise InputError("train needs a workload: graph, trees or sparse.\nSee: hpctrain train -h")
    return readers[words[0]](words[1:])


def _parser(command: str, description: str, settings: Any) -> Parser:
    parser = Parser(command, description)
    parser.flag("out", "the run folder", type=Path, metavar="RUN")
    parser.flag("config", "a TOML file of flags; those given here win", type=Path, metavar="FILE")
    parser.add_settings(settings)
    return parser


def _graph(words: Sequence[str]) -> Order:
    parser = _parser("train graph", "Train GraphSAGE, GCN or GAT.", GraphSettings)
    add_graph_flags(parser)
    text = "a store, or a graph to partition into RUN; or give --edges"
    parser.add_argument("graph", type=Path, nargs="?", metavar="STORE|SOURCE", help=text)
    parser.flag("part-config", "the store, as DistDGL names it", type=Path, metavar="STORE")
    found = parser.read(words)
    if found.part_config:  # DistDGL's is a JSON file inside the folder of parts
        is_file = found.part_config.suffix == ".json"
        found.graph = found.graph or (found.part_config.parent if is_file else found.part_config)
        found.out = found.out or Path("runs", found.graph.resolve().name)
    if found.graph is None and not found.edges:
        parser.error("a STORE, a SOURCE or --edges is needed, to say what to train on")
    return Order(_graph_maker(found.graph, found), found.out)


def _graph_maker(path: Path | None, found: argparse.Namespace) -> Callable[[], Workload]:
    settings = settings_from(GraphSettings, found)
    reading, cutting = settings_from(SourceSettings, found), settings_from(PartitionSettings, found)
    note_ignored(found)

    def make() -> Workload:
        from hpctrain.graph.finding import Request, store_for
        from hpctrain.graph.workload import GraphWorkload
        from hpctrain.training.loop import has_checkpoints

        request = Request(path, reading, cutting)
        return GraphWorkload(
            lambda run: store_for(run, request, run.folder / "store", has_checkpoints(run)),
            settings,
        )

    return make


def _read_tables(command: str, description: str, settings: Any, words: Sequence[str]) -> Any:
    parser = _parser(command, description, settings)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="or a folder of them")
    return parser.read(words)


def _trees(words: Sequence[str]) -> Order:
    found = _read_tables("train trees", "Train boosted trees.", TreeSettings, words)
    settings = settings_from(TreeSettings, found)
    kept: list[Any] = []  # the rows stay in the process from one generation to the next

    def make() -> Workload:
        from hpctrain.trees.engine import engine_named

        engine_named(settings.engine)  # says what to install

        from hpctrain.trees.holdings import FileHoldings
        from hpctrain.trees.workload import TreeWorkload

        if not kept:
            kept.append(FileHoldings(found.files, settings))
        return TreeWorkload(kept[0], settings)

    return Order(make, found.out)


def _sparse(words: Sequence[str]) -> Order:
    found = _read_tables("train sparse", "Train a click or text model.", SparseSettings, words)
    settings = settings_from(SparseSettings, found)

    def make() -> Workload:
        from hpctrain.sparse.workload import SparseWorkload

        return SparseWorkload(found.files, settings)

    return Order(make, found.out)


def _train(make: Callable[[], Workload], folder: Callable[[], Path]) -> None:
    from hpctrain.cluster import mpi
    from hpctrain.training.preemption import SIGNALS

    with SIGNALS.listen():
        mpi.world()  # a bad launch is refused before the seconds that torch takes to load

        from hpctrain.training.loop import train

        train(make, folder())


def _example_folder() -> Path:
    """Return runs/example, or the first of example-2, example-3, ... that is not finished."""
    from hpctrain.training.folder import RunFolder

    others = (Path(f"{EXAMPLE_FOLDER}-{number}") for number in itertools.count(2))
    folders = itertools.chain([EXAMPLE_FOLDER], others)
    return next(folder for folder in folders if RunFolder(folder).status() != "finished")
