"""The files of --train, --valid and --test that list nodes, with or without their labels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.exchange.totals import running_total
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import has_column
from hpctrain.graph.sources.ids import ID_NAMES, LABEL_NAMES, as_text_ids, show_id
from hpctrain.graph.sources.nodes.id_sets import in_order, share_out
from hpctrain.graph.sources.nodes.labels import Labels, node_labels
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.nodes.splits import Members
from hpctrain.graph.sources.split_columns import SPLIT_NAMES, mask_columns, splits_of
from hpctrain.graph.sources.turns import (
    Chunks,
    failing_together,
    numbered_rounds,
    raise_first,
    read_chunks,
)
from hpctrain.tables.cells import Batch
from hpctrain.tables.files import files_in
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.table import Table, Turns, account, listed, warnings_of
from hpctrain.tables.values import as_numpy
from hpctrain.text import counted, plain_name

_EDGES_REMEDY = "If the file lists edges, pass --task link."


class Listed(NamedTuple):
    ids: NodeIds
    labels: Labels | None
    members: dict[str, Members]
    notes: list[str]
    id_columns: list[tuple[str, str]]  # Each has a file, and the name of its column of ids.


class _List(NamedTuple):
    split: str
    table: Table
    rows: int
    ids: Chunks[pa.Array]
    labels: Chunks[Batch] | None = None
    header: str = ""


def read_lists(
    paths: Mapping[str, Sequence[Path]],
    settings: SourceSettings,
    ids: NodeIds,
    known: Labels | None,
    may_add: bool,
    ids_of_rows: Callable[[str, NodeIds], NodeIds],
) -> Listed:
    """Return the nodes of each split. The files give the labels too, unless those are `known`.

    With `may_add`, a labelled node that the graph lacks is added, as a node without edges.
    `ids_of_rows` says whose rows a mask has. Collective.
    """
    notes: list[str] = []

    def read(split: str, table: Table) -> _List:
        if not len(table.sample):
            raise InputError(f"{table.name} lists no nodes.\nGive an id on each line.")
        if (mask := _as_mask(table, ids.shares)) is None:
            return _read(split, table, settings, ids, known is None, may_add, notes)
        masked = _masked(split, table, mask, ids_of_rows(table.name, ids), ids)
        notes.append(f"{table.name}: a mask of {masked.rows:,} nodes")
        return masked

    lists = [
        read(split, _open(file, settings, ids))
        for split, given in paths.items()
        for path in given
        for file, _ in files_in(path)
    ]
    # The rows of all lists are numbered as one list, of which each rank gets a share.
    starts = np.cumsum([0, *(entry.rows for entry in lists)])
    shares = Shares.even(ids.guard, int(starts[-1]))
    cells = shares.collect(_joined(starts, [one.ids for one in lists]), as_text_ids(np.empty(0)))
    if shares.total(is_new := (rows := ids.find(cells)) < 0):
        ids = _with_new_nodes(ids, cells.filter(is_new), notes)
        rows = ids.find(cells)
    members: dict[str, Members] = {}
    cuts = (starts - shares.first).clip(0)
    for entry, low, high in zip(lists, cuts, cuts[1:], strict=False):
        name, before = members.get(entry.split, (entry.table.name, False))
        members[entry.split] = name, before | ids.shares.mask(rows[low:high])
    if known is None:
        known = _labels_of(lists, starts, shares, rows, settings, ids)
    if "train" not in members:
        is_listed = np.any([mask for _, mask in members.values()], axis=0)
        members["train"] = "the other labelled nodes", known.known & ~is_listed
        notes.append("there is no --train, so all other labelled nodes are training nodes")
    return Listed(ids, known, members, notes, [(one.table.name, one.header) for one in lists])


def _joined(starts: np.ndarray, lists: Sequence[Chunks[Any]]) -> Chunks[Any]:
    pairs = zip(starts.tolist(), lists, strict=False)
    return [(start + first, chunk) for start, chunks in pairs for first, chunk in chunks]


def _with_new_nodes(ids: NodeIds, unknown: pa.Array, notes: list[str]) -> NodeIds:
    """Put all ranks' `unknown` ids after the others, in their order."""
    guard = ids.guard
    first, new = in_order(guard, share_out(guard, [unknown])[0], ids.count)
    count = guard.allreduce(len(new))
    (example,) = next(filter(None, guard.allgather(new[:1].to_pylist())))
    notes.append(
        f"warning: {count:,} of the listed nodes have no edge, such as {show_id(example)}."
    )
    chunks = [(ids.shares.first, as_text_ids(ids.own)), (first, new)]
    return NodeIds.of(ids.origin, Shares.even(guard, ids.count + count), chunks)


def _open(path: Path, settings: SourceSettings, ids: NodeIds) -> Table:
    """A column of text ids does not show whether its first row is a header, but the graph does."""
    headless = dataclasses.replace(settings, header=(("", "no"), *settings.header))
    try:
        table = open_table(path, settings, [settings.id, *settings.label, *ID_NAMES[:4]])
    except InputError:
        table = open_table(path, headless)
        if ids.find(table.sample.ids(0)[:1]).max(initial=-1) < 0:
            raise
    if table.names and not table.names[0].isdigit() and ids.find(pa.array(table.names[:1]))[0] >= 0:
        return open_table(path, headless)
    return table


def _read(
    split: str,
    table: Table,
    settings: SourceSettings,
    ids: NodeIds,
    needs_labels: bool,
    may_add: bool,
    notes: list[str],
) -> _List:
    column = _id_column(table, settings, ids)
    label_columns = _label_columns(table, settings, column) if needs_labels else []
    titles = [table.titles[place] for place in label_columns]
    cells, labels, counts, count = [], [], Counter[tuple[str, str]](), 0
    for first, batch, count in numbered_rounds(ids.guard, table.turns):  # noqa: B007
        counts.update(() if batch is None else batch.counts)
        with failing_together(ids.guard):
            own = as_text_ids(batch.ids(column) if batch else np.empty(0)).fill_null("")
        is_unknown = ids.find(own) < 0
        if may_add and label_columns and not is_unknown.all():
            is_unknown &= as_numpy(pc.equal(own, ""))
        with failing_together(ids.guard):
            if batch and is_unknown.any():
                remedy = f"Remove it, or name the column of ids with --id. {_EDGES_REMEDY}"
                row = int(is_unknown.argmax())
                batch.refuse(row, column, f"is not a node of {ids.origin}", remedy)
        cells.append((first, own))
        counts.update(_marks(split, table, batch) if batch else {})
        if batch and label_columns:
            columns = [batch.columns[place] for place in label_columns]
            labels.append((first, Batch(columns, titles, batch.place, batch.notation)))
    counts = sum(ids.guard.allgather(counts), Counter())
    others = [place for place in range(table.width) if place not in (column, *label_columns)]
    uses = [
        f"{role}: {listed([table.titles[place] for place in places], 8)}"
        for role, places in {"ids": [column], "labels": label_columns, "unused": others}.items()
        if places
    ]
    notes.append("; ".join([table.describe(), account(counts), *uses]))
    notes += warnings_of(table.name, counts)
    if counts["marked", "in"] and (outside := counts["marked", "out"]):
        notes.append(
            f"warning: {table.name} marks {counted(outside, 'row')} as not in the {split} split, "
            "but all its rows are put in it.\nTo use its marks, pass it as --nodes or --labels."
        )
    header = table.names[column] if table.names else ""
    return _List(split, table, count, cells, labels if label_columns else None, header)


def _marks(split: str, table: Table, batch: Batch) -> dict[tuple[str, str], int]:
    """Count the rows that a list's own columns put in a split, and those that they leave out."""
    with contextlib.suppress(InputError):  # A column of such a name may mean something else.
        masks = dict(splits_of(batch, table.guess(SPLIT_NAMES), mask_columns(table)))
        if (mask := masks.get(split)) is not None:
            return {("marked", "in"): int(mask.sum()), ("marked", "out"): int((~mask).sum())}
    return {}


def _masked(split: str, table: Table, mask: np.ndarray, rows: NodeIds, ids: NodeIds) -> _List:
    """Return the list that a mask stands for. `rows` has the id of each of the mask's rows."""
    ids.shares.refuse(
        mask & (ids.find(rows.own) < 0),
        lambda row: (
            f"{table.name} marks node {rows.show(row)}, which is not in {ids.origin}.\n"
            "Check --row-order, or list the nodes' ids."
        ),
    )
    first, count = running_total(ids.guard, int(mask.sum()))
    return _List(split, table, count, [(first, as_text_ids(rows.own.filter(mask)))])


def _as_mask(table: Table, shares: Shares) -> np.ndarray | None:
    """Return which own nodes are set, if the table has a truth value for each node."""
    if table.width > 1 or shares.count < 3:
        return None
    words = pa.array(["0", "1", "false", "true"])
    if not pc.all(pc.is_in(pc.utf8_lower(table.sample.verbatim(0)), words)).as_py():
        return None

    def read(mine: Turns) -> Iterator[np.ndarray | None]:
        return (batch.numbers(0) == 1 if batch else None for batch in table.turns(mine))

    chunks, count = read_chunks(shares.guard, read)
    return shares.collect(chunks, np.empty(0, bool)) if count == shares.count else None


def _id_column(table: Table, settings: SourceSettings, ids: NodeIds) -> int:
    """Take the column that names most different nodes. A usual name only breaks a tie."""
    if settings.id and has_column(table, settings.id):
        return table.column(settings.id, "--id")

    def fit(column: int) -> tuple[int, bool]:
        if table.kind(column) == "vector":
            return 0, False
        rows = ids.find(table.sample.ids(column))
        is_named = column == table.guess(ID_NAMES)
        found = int((rows >= 0).sum()) if is_named else len(np.unique(rows[rows >= 0]))
        return found, is_named

    return max(_plain_columns(table), key=fit)


def _plain_columns(table: Table) -> list[int]:
    return [column for column in range(table.width) if column or column not in table.index]


def _label_columns(table: Table, settings: SourceSettings, id_column: int) -> list[int]:
    if settings.label:
        return [table.column(name, "--label") for name in settings.label]
    spare = [column for column in _plain_columns(table) if column != id_column]
    if (named := table.guess(LABEL_NAMES)) in spare:
        return [named]
    names = table.names or [""] * table.width
    likely = [
        column for column in spare if plain_name(names[column]).startswith(("label", "class"))
    ]
    if len(found := likely or spare) > 1:
        raise InputError(
            f"which column of {table.name} has the labels? {table.list_columns()}.\n"
            f"Name it with --label. {_EDGES_REMEDY}"
        )
    return found


def _labels_of(
    lists: list[_List],
    starts: np.ndarray,
    shares: Shares,
    rows: np.ndarray,
    settings: SourceSettings,
    ids: NodeIds,
) -> Labels:
    """Return the own nodes' labels. `rows` has the nodes in this rank's share of the lists."""
    if lacking := next((entry for entry in lists if entry.labels is None), None):
        raise InputError(
            f"{lacking.table.name} lists nodes, but neither it nor the graph has their labels.\n"
            "Add a column of labels, or give them with --labels."
        )
    batches = _joined(starts, [entry.labels or [] for entry in lists])
    found = node_labels(lists[0].table.name, shares, batches, settings.task, settings.label)
    labels, (route, nodes) = found.spread(ids.shares, rows), ids.shares.route(rows)
    given, places = route.push(found.values), route.push(shares.rows)
    differs = np.nan_to_num(labels.values[nodes]) != np.nan_to_num(given)
    error, place = None, 0
    if len(wrong := np.nonzero(differs)[0]):
        place = int(places[wrong[0]])
        where = lists[int(starts.searchsorted(place, "right")) - 1].table.name
        error = InputError(
            f"{where}: node {ids.show(int(nodes[wrong[0]]))} is listed again with another label.\n"
            f"List each node once. {_EDGES_REMEDY}"
        )
    raise_first(ids.guard, place, error)
    return labels
