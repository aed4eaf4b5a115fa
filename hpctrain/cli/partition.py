"""`hpctrain partition`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from hpctrain.cli.flags import Parser, settings_from
from hpctrain.cluster import launcher
from hpctrain.graph.settings import PartitionSettings, SourceSettings
from hpctrain.text import say, show
from hpctrain.training.settings import GuardSettings

_NOT_NEEDED = {  # DistDGL's flags, and why
    "graph-name": "a store holds one graph",
    "ip-config": "MPI finds the nodes",
    "num-gpus": "each rank takes a GPU if it has one",
    "num-omp-threads": "threads follow the rank's cores, or OMP_NUM_THREADS",
}


def add_graph_flags(parser: Parser) -> None:
    parser.add_settings(PartitionSettings)
    parser.add_settings(SourceSettings)
    for name in _NOT_NEEDED:
        parser.flag(name, argparse.SUPPRESS)


def note_ignored(found: argparse.Namespace) -> None:
    for name, reason in _NOT_NEEDED.items():
        if getattr(found, name.replace("-", "_")) is not None and launcher.rank() == 0:
            say(f"warning: --{name.replace('-', '_')} is ignored: {reason}.")


def main(words: Sequence[str]) -> None:
    parser = Parser("partition", "Import a graph and write the partitioned HDF5 store.")
    parser.add_argument(
        "source", type=Path, nargs="?", metavar="SOURCE", help="a file or folder; or give --edges"
    )
    parser.flag("out", "the folder to write", ["--output"], type=Path, metavar="STORE")
    parser.flag("overwrite", "replace a store that exists", action="store_true")
    add_graph_flags(parser)
    parser.add_settings(GuardSettings)
    found = parser.read(words)
    if found.source is None and not found.edges:
        parser.error("a SOURCE or --edges is needed, to say what to partition")
    if found.out is None:
        parser.error("--out is needed, to say where the store goes")
    note_ignored(found)

    from hpctrain.graph import importing
    from hpctrain.graph.finding import Request
    from hpctrain.graph.partition import partition
    from hpctrain.guard import Guard
    from hpctrain.training.preemption import SIGNALS

    request = Request(
        found.source, settings_from(SourceSettings, found), settings_from(PartitionSettings, found)
    )
    with SIGNALS.listen(), Guard(timeout=found.timeout, warn_after=found.warn_after) as guard:
        with SIGNALS.abandoning("partitioning"):
            source = importing.open_everywhere(guard, request)
            store = partition(guard, source, found.out, request.cutting, found.overwrite)
        importing.tell_what_was_understood(guard, source)
        if guard.rank == 0:
            show(f"{found.out}: {store.describe()}")
