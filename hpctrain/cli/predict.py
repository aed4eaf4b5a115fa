"""`hpctrain predict`."""

from __future__ import annotations

import argparse
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpctrain.cli.flags import Parser, settings_from
from hpctrain.errors import InputError
from hpctrain.graph.settings import (
    GraphSettings,
    PartitionSettings,
    SourceSettings,
    StorageSettings,
)
from hpctrain.readers.settings import ReadingSettings, TableSettings
from hpctrain.text import counted, show
from hpctrain.training.settings import GuardSettings

if TYPE_CHECKING:
    from hpctrain.guard import Guard
    from hpctrain.readers.shares import Files
    from hpctrain.training.predictions import Rows


def main(words: Sequence[str]) -> None:
    parser = Parser("predict", "Write a trained model's predictions, in your own ids and order.")
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument(
        "data", type=Path, nargs="*", metavar="DATA", help="what to predict (a graph run's own)"
    )
    parser.flag("out", "a .csv, .parquet or .h5 file", type=Path, metavar="FILE")
    parser.flag("overwrite", "replace a file that exists", action="store_true")
    parser.flag(
        "what",
        "what to write (labels)",
        choices=("labels", "probabilities", "embeddings"),
    )
    parser.flag("only", "a list of the ids of the nodes to predict", type=Path, metavar="FILE")
    parser.flag("step", "the checkpoint: best, last or a number (best)", default="best")
    parser.flag(
        "device", "where to compute (auto)", choices=("auto", "cpu", "cuda"), default="auto"
    )
    for kind in (GuardSettings, StorageSettings, SourceSettings, PartitionSettings):
        parser.add_settings(kind)
    found = parser.read(words)
    if found.out is None:
        parser.error("--out is needed, to say where the predictions go")
    found.step = int(found.step) if found.step.isdigit() else found.step

    from hpctrain.checkpoint import files
    from hpctrain.guard import Guard
    from hpctrain.training import agreement, predictions
    from hpctrain.training.folder import RunFolder
    from hpctrain.training.preemption import SIGNALS

    with (
        SIGNALS.listen(),
        Guard(timeout=found.timeout, warn_after=found.warn_after) as guard,
        SIGNALS.abandoning("predicting"),
    ):
        agreement.require_visible(guard, found.run)
        config = files.read_json(RunFolder(found.run).config) or {}
        if config.get("workload") not in _PREDICTORS:
            raise InputError(
                f"{found.run} is not a run of `hpctrain train`.\n"
                "Give the folder that was its --out. For your own model, use load_checkpoint."
            )
        _refuse_idle_flags(parser, found, config)
        if guard.rank == 0:
            predictions.check_target(found.out, found.overwrite)
        guard.barrier()
        runs = _PREDICTORS[config["workload"]](guard, config, found)
        if guard.rank == 0:
            count = predictions.write_predictions(found.out, runs)
            show(f"{found.out}: {counted(count, 'row')}")
        for _ in runs:  # the other ranks compute, and are given no rows
            pass


def _refuse_idle_flags(parser: Parser, found: argparse.Namespace, config: dict[str, Any]) -> None:
    if config["workload"] == "graph":
        return
    useful = {"run", "data", "out", "overwrite", "what"}
    useful |= {
        one.name for kind in (GuardSettings, ReadingSettings) for one in dataclasses.fields(kind)
    }
    useful |= {"step", "device"} if config["workload"] == "sparse" else set()
    implied = {"label": [config["label"]], "id": config["id"], "device": "cpu"}
    for name, value in vars(found).items():
        if name not in useful and value not in (parser.get_default(name), implied.get(name)):
            raise InputError(
                f"--{name.replace('_', '-')} does not apply to {found.run}, a run of "
                f"`train {config['workload']}`.\nLeave it out."
            )


def _as_trained(kind: Any, config: dict[str, Any], **changes: Any) -> Any:
    names = (field.name for field in dataclasses.fields(kind))
    return kind(**{name: config[name] for name in names if name in config} | changes)


def _graph(guard: Guard, config: dict[str, Any], found: argparse.Namespace) -> Iterator[Rows]:
    from hpctrain.checkpoint.restore import choose
    from hpctrain.graph.finding import Request, store_for
    from hpctrain.graph.predict import predict_nodes
    from hpctrain.graph.store import Store, is_store
    from hpctrain.readers.tables import open_table
    from hpctrain.training.devices import local_device, set_threads

    if len(found.data) > 1:
        raise InputError("a graph model predicts on one graph.\nGive one store or source.")
    storage = dataclasses.asdict(settings_from(StorageSettings, found))
    storage["half_features"] |= config["half_features"]
    reading, cutting = settings_from(SourceSettings, found), settings_from(PartitionSettings, found)
    is_other = bool(found.data or reading.edges)
    path = next(iter(found.data), None) if is_other else found.run / config["store"]
    if not (path and is_store(path)):  # the model expects edges like those it was trained on
        cutting.undirected |= config.get("undirected", False)
    listed = open_table(found.only, reading) if found.only and guard.rank == 0 else None
    set_threads(guard)
    device, checkpoint = local_device(guard, found.device), choose(guard, found.run, found.step)
    passing = found.out.with_name(f".{found.out.name}.store")
    try:
        path = store_for(guard, Request(path, reading, cutting), passing, is_in_use=False)
        store = Store.open(guard, path, found.stage_dir)
        settings = _as_trained(GraphSettings, config, **storage)
        scratch = Path(found.stage_dir or found.out.parent)
        yield from predict_nodes(
            guard, store, settings, checkpoint, device, found.what, listed, scratch
        )
    finally:
        if guard.rank == 0:
            shutil.rmtree(passing, ignore_errors=True)


def _tables(guard: Guard, config: dict[str, Any], found: argparse.Namespace) -> Files:
    from hpctrain.training.splits import open_splits

    if not found.data:
        raise InputError("there is nothing to predict.\nGive the files after RUN.")
    reading = dataclasses.asdict(settings_from(ReadingSettings, found))
    settings = TableSettings(**reading, label=config["label"], id=config["id"])
    return open_splits(guard, found.data, settings, config.get("text"))["train"]


def _trees(guard: Guard, config: dict[str, Any], found: argparse.Namespace) -> Iterator[Rows]:
    from hpctrain.trees.engine import engine_named

    engine_named(config["engine"])  # says what to install

    from hpctrain.trees.predict import predict_rows

    data = _tables(guard, config, found)
    return predict_rows(guard, found.run, config["engine"], data, found.what or "labels")


def _sparse(guard: Guard, config: dict[str, Any], found: argparse.Namespace) -> Iterator[Rows]:
    from hpctrain.sparse.predict import predict_rows
    from hpctrain.sparse.settings import SparseSettings
    from hpctrain.training.devices import local_device, set_threads

    set_threads(guard)
    data, device = _tables(guard, config, found), local_device(guard, found.device)
    settings, what = _as_trained(SparseSettings, config), found.what or "labels"
    return predict_rows(guard, found.run, found.step, settings, device, data, what)


_PREDICTORS = {"graph": _graph, "trees": _trees, "sparse": _sparse}
