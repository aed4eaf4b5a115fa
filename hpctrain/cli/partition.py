"""`hpctrain partition`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from hpctrain.cli.flags import Parser, settings_from
from hpctrain.graph.settings import DistDglFlags, PartitionSettings, SourceSettings, StoreRequest
from hpctrain.lazy import collector_paused
from hpctrain.text import show
from hpctrain.workloads.settings import GuardSettings


def main(words: Sequence[str]) -> None:
    parser = Parser("partition", "Import a graph and write the partitioned HDF5 store.")
    parser.add_argument(
        "source", type=Path, nargs="?", metavar="SOURCE", help="a file or folder; or give --edges"
    )
    parser.flag("out", "the folder to write", ["--output"], type=Path, metavar="STORE")
    parser.flag("overwrite", "replace a store that exists", action="store_true")
    for kind in (PartitionSettings, SourceSettings, DistDglFlags, GuardSettings):
        parser.add_settings(kind)
    found = parser.read(words)
    if found.source is None and not (found.edges or found.triples):
        parser.error("a SOURCE or --edges is needed, to say what to partition")
    if found.out is None:
        parser.error("--out is needed, to say where the store goes")
    settings_from(DistDglFlags, found)  # This warns of those that were given.

    with collector_paused("numba" not in sys.modules):
        from hpctrain.graph.partition import importing
        from hpctrain.graph.partition.writer import partition
        from hpctrain.guard import Guard
        from hpctrain.runs.preemption import SIGNALS

    request = StoreRequest(
        found.source, settings_from(SourceSettings, found), settings_from(PartitionSettings, found)
    )
    with SIGNALS.listen(), Guard(timeout=found.timeout, warn_after=found.warn_after) as guard:
        with SIGNALS.abandoning("partitioning"):
            source = importing.open_everywhere(guard, request)
            store = partition(guard, source, found.out, request.partitioning, found.overwrite)
        importing.show_notes(guard, source)
        if guard.rank == 0:
            show(f"{found.out}: {store.describe()}")
