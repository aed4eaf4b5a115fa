"""Making a store from a graph in files or in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpctrain.errors import InputError
from hpctrain.graph import store
from hpctrain.graph.partition.writer import partition
from hpctrain.graph.settings import PartitionSettings, SourceSettings, StoreRequest
from hpctrain.graph.sources.example import example
from hpctrain.graph.sources.opening import open_source, paths_of
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.typed.arrays import source_of_arrays
from hpctrain.guard import Guard, agreement
from hpctrain.storage import files
from hpctrain.tables.formats.named_arrays import arrays_of
from hpctrain.text import say, show


def open_everywhere(guard: Guard, request: StoreRequest) -> Source:
    """Open the source on all ranks. With no files, it is the built-in example. Collective."""
    paths = paths_of(request.path, request.source)
    for path in paths:
        agreement.require_visible(guard, path)
    with guard.slow("opening the graph"):
        return open_source(request.path, request.source) if paths else example()


def show_notes(guard: Guard, source: Source) -> None:
    for note in source.notes if guard.rank == 0 else ():
        if note.startswith("warning"):
            say(note)
        else:
            show(note)


def import_once(
    guard: Guard, request: StoreRequest, out: Path, is_in_use: bool, schema: Mapping[str, Any]
) -> None:
    """Partition a source into `out`, unless that already holds it. Collective."""
    source = open_everywhere(guard, request)
    source.follow(schema)
    origin = before = None
    if guard.rank == 0:
        with guard.internals.busy("reading the graph's files"):
            origin = {
                "source": source.identity(True),
                "undirected": request.partitioning.undirected,
            }
        before = (files.read_json(out / files.MANIFEST) or {}).get("origin")
        if not before and store.is_store(out):
            raise InputError(
                f"{out} is a store of your own, where this run would write its store.\n"
                "Train on that store, or give another --out."
            )
        if before and is_in_use:
            agreement.refuse_changes("the graph", before, origin)
    if guard.broadcast(before != origin):
        partition(guard, source, out, request.partitioning, True, origin)
        show_notes(guard, source)


def write_store(
    guard: Guard,
    graph: Any,
    out: str | os.PathLike[str],
    *,
    num_parts: int | None = None,
    part_method: str = "metis",
    undirected: bool = False,
    balance_train: bool = False,
    balance_edges: bool = False,
    task: str | None = None,
    split: int = 0,
    drop_dangling: bool = False,
    overwrite: bool = False,
    edge_weight: str | None = None,
    edge_features: Sequence[str] = (),
    edge_time: str | None = None,
    target: str | None = None,
) -> store.Store:
    """Partition a graph in memory, as `hpctrain partition` does one in files.

    Collective: every rank must pass the same graph.

    Args:
        guard: The job's guard or run.
        graph: A dict of arrays, or an object such as PyG's `Data`. It needs `edge_index`. It may
            have `x`, `y`, `node_ids`, and masks or lists of the splits. A typed graph is a
            `HeteroData`, or a dict with such arrays for each node type and each `(src, name, dst)`.
        out: The folder to write.
        num_parts: The number of parts. The default is the number of ranks.
        part_method: "metis" or "random".
        undirected: Whether to add each edge's reverse, and drop duplicate edges.
        balance_train: Whether to give the parts equal numbers of training nodes too.
        balance_edges: Whether to give the parts equal numbers of edges too.
        task: "classes", "multilabel", "regression" or "link". By default the labels decide.
        split: Which split to use, if the masks hold several.
        drop_dangling: Whether to leave out the edges of unknown nodes, and not refuse them.
        overwrite: Whether to replace a store that is already at `out`.
        edge_weight: The name of the array that weights the messages.
        edge_features: The names of the arrays to add to the messages.
        edge_time: The name of the array by which links are split in time.
        target: The node type to predict, if several types have labels.

    Returns:
        The store that was written.

    Raises:
        InputError: The graph or an option is wrong, or `out` exists.
    """
    if part_method not in ("metis", "random") or (num_parts is not None and num_parts < 1):
        raise InputError('part_method must be "metis" or "random", and num_parts 1 or more.')
    if task not in (None, "classes", "multilabel", "regression", "link"):
        raise InputError(f"task is {task!r}.\nUse classes, multilabel, regression or link.")
    reading = SourceSettings(task=task, split=str(split), drop_dangling=drop_dangling)
    reading.edge_weight, reading.edge_time, reading.target = edge_weight, edge_time, target
    reading.edge_features = (
        (edge_features,) if isinstance(edge_features, str) else (*edge_features,)
    )
    source = source_of_arrays("the graph", arrays_of("the graph", graph), reading)
    partitioning = PartitionSettings(
        num_parts, part_method, undirected, balance_train, balance_edges
    )
    written = partition(guard, source, Path(out), partitioning, overwrite)
    show_notes(guard, source)
    return written
