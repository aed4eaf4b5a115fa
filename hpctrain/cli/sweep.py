"""`hpctrain sweep`."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpctrain.cli.flags import Parser, checked, read_toml
from hpctrain.cli.launch import split_off
from hpctrain.cli.train import parse_train
from hpctrain.errors import InputError, JobError
from hpctrain.jobs.search_space import grid_trials, parse_axis, random_trials
from hpctrain.settings import COUNT, INTEGER
from hpctrain.text import columns, counted, show

if TYPE_CHECKING:
    from hpctrain.jobs.sweep import Trial

# These rank the trials, in this order, if the runs name no metric that all of them have.
_USUAL_METRICS = "val_auc val_accuracy val_f1 val_ndcg@10 val_rmse val_loss train_loss".split()


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "sweep",
        "Train several models at once in one job. A trial's settings are flags of `train`, and "
        "param.NAME stands for --param NAME. Run it again to continue an unfinished sweep.",
        usage="%(prog)s --out FOLDER --grid FLAG=A,B [FLAGS] -- train WORKLOAD DATA...",
    )
    parser.flag("out", "the folder of the trials' run folders", type=Path, metavar="FOLDER")
    text = (
        "values to try, in all combinations; separate those that hold commas with ;. With --random "
        "it may be a range, as FLAG=LOW..HIGH or FLAG=LOW..HIGH:log"
    )
    parser.flag("grid", text, type=checked(parse_axis), action="append", metavar="FLAG=A,B")
    parser.flag("random", "try N random combinations", type=checked(COUNT), metavar="N")
    parser.flag("seed", "the seed of --random (0)", type=checked(INTEGER), metavar="N")
    parser.flag("trials", "a TOML file with a [[trial]] table for each", type=Path, metavar="FILE")
    parser.flag(
        "ranks-per-trial",
        "the ranks that train each trial (1)",
        type=checked(COUNT),
        default=1,
        metavar="N",
    )
    parser.flag("watch", "the metric to rank by (the one that the trials watch)", metavar="METRIC")
    flags, rest = split_off(words)
    found, rest = parser.read(flags), rest[rest[:1] == ["train"] :]
    if found.out is None or not (found.grid or found.trials):
        parser.error("--out is needed, and --grid or --trials")
    listed = _read_trials(found.trials) if found.trials else [{}]
    if found.random:
        trials = random_trials(listed, found.grid or [], found.random, found.seed or 0)
    elif found.seed is None:
        trials = grid_trials(listed, found.grid or [])
    else:
        parser.error("--seed needs --random; put the seed of the training after --")
    for settings in trials:  # Find a mistake in any trial before the first one runs.
        parse_train([*rest, *_as_flags(settings)])
        for name, value in settings.items():
            if str(value).lower() == "false" and _plain(name) in map(_plain, rest):
                parser.error(f"a trial cannot turn off --{name}, so leave it out after --")

    from hpctrain.cluster import mpi
    from hpctrain.jobs.sweep import sweep_of
    from hpctrain.runs.folder import RunFolder
    from hpctrain.storage import files
    from hpctrain.workloads.loop import train_on

    def train(comm: Any, trial: Trial) -> Any:
        words = [*rest, *_as_flags(trial.settings), f"--out={trial.folder}"]
        workload = parse_train(words).make_workload()
        path = trial.folder / "log.txt" if comm.rank == 0 else Path(os.devnull)
        with path.open("a") as log, contextlib.redirect_stdout(log):
            train_on(workload, trial.folder, comm)
        if comm.rank != 0:
            return None
        show(f"trial {trial.number} finished: {_describe(trial.settings)}")
        return (files.read_json(RunFolder(trial.folder).result) or {}).get("metrics")

    if len(trials) < (found.random or 0) and mpi.world().rank == 0:
        show(f"the values make only {counted(len(trials), 'different trial')}, so each is tried")
    ended = sweep_of(rest, train, trials, found.ranks_per_trial, found.out, None)
    if mpi.world().rank == 0:
        show(*_ranking(ended, found.watch))
    if all(trial.status == "failed" for trial in ended):
        raise JobError(f"every trial failed.\nThe reasons are in {found.out}/trial-*/trial.json.")


def _read_trials(path: Path) -> list[dict[str, Any]]:
    tables = read_toml(path).get("trial")
    if (
        not isinstance(tables, list)
        or not tables
        or not all(isinstance(table, dict) for table in tables)
    ):
        raise InputError(f"{path} lists no trials.\nWrite a [[trial]] table of flags for each.")
    return [
        {name: value for name, value in table.items() if name != "param"}
        | {f"param.{name}": value for name, value in _parameters(table.get("param", {}), path)}
        for table in tables
    ]


def _parameters(given: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the names and values in a table of parameters, or in one or more "NAME=VALUE"."""
    if isinstance(given, dict):
        yield from given.items()
        return
    for entry in given if isinstance(given, list) else [given]:
        if isinstance(entry, str) and "=" in entry:
            yield entry.partition("=")[::2]
        elif isinstance(entry, list) and len(entry) == 2:
            yield entry[0], entry[1]
        else:
            raise InputError(f"{path} has the param {entry!r}.\nWrite param.NAME = VALUE.")


def _as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        items = value if isinstance(value, list) else [value]
        is_nested = any(isinstance(item, list | dict) for item in items)
        text = json.dumps(value) if is_nested else ",".join(map(str, items))
        if name.startswith("param."):
            words.append(f"--param={name.removeprefix('param.')}={text}")
        else:
            words.append(f"--{name}={text}")
    return words


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def _describe(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _ranking_metric(trials: list[Trial], flag: str | None) -> tuple[str, bool]:
    """Return the metric of --watch, and whether higher is better.

    Without the flag, it is the first that all trials report of the metrics that the runs watched,
    those that they recorded as their "main_metric", and the usual ones.
    """
    from hpctrain.runs.folder import RunFolder
    from hpctrain.storage import files
    from hpctrain.workloads.watching import split_direction, unknown_direction

    known = {name for trial in trials for name in trial.result or {}}
    shared = known.intersection(*(trial.result for trial in trials if trial.result))
    configs = [files.read_json(RunFolder(trial.folder).config) or {} for trial in trials]
    directions = dict(
        config[key] for key in ("watched", "main_metric") for config in configs if config.get(key)
    )
    candidates = [*directions, *_USUAL_METRICS]
    reported = (name for names in (shared, known) for name in candidates if name in names)
    usual = next(reported, "val_loss")
    name, higher_is_better = split_direction(flag or usual)
    if flag in (None, name):
        higher_is_better = directions.get(name, higher_is_better)
    if known and name not in known and flag:
        raise InputError(
            f"the trials have no metric {name} to rank by. They are saved.\n"
            f"Run the command again with --watch and one of: {', '.join(sorted(known))}."
        )
    if higher_is_better is None and name in known:
        raise unknown_direction(name)
    return name, bool(higher_is_better)


def _ranking(trials: list[Trial], metric: str | None) -> list[str]:
    name, higher_is_better = _ranking_metric(trials, metric)
    scores = {trial.number: (trial.result or {}).get(name) for trial in trials}

    def sort_key(trial: Trial) -> float:
        score = scores[trial.number]
        return math.inf if score is None else -score if higher_is_better else score

    rows = [("folder", name, "settings")]
    for trial in sorted(trials, key=sort_key):
        score = scores[trial.number]
        shown = "failed" if trial.error else "-" if score is None else f"{score:.5f}"
        rows.append((trial.folder.name, shown, _describe(trial.settings)))
    return columns(rows)
