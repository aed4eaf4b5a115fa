"""The files of --train, --valid and --test that list nodes, with or without their labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import has_column
from hpctrain.graph.sources.ids import ID_NAMES, LABEL_NAMES, NodeIds, show_id
from hpctrain.tables import labels
from hpctrain.tables.cells import Batch
from hpctrain.tables.files import files_in
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.table import Table, account, listed
from hpctrain.tables.values import as_text
from hpctrain.text import plain_name

Members = tuple[str, np.ndarray]  # The file or array that gives a split, and the split's rows.
_EDGES_REMEDY = "If the file lists edges, pass --task link."


class Listed(NamedTuple):
    ids: NodeIds
    labels: labels.Labels | None
    members: dict[str, Members]
    notes: list[str]
    id_columns: list[tuple[str, str]]  # Each has a file, and the name of its column of ids.


class _List(NamedTuple):
    split: str
    table: Table
    ids: pa.Array
    label_batches: list[Batch]
    header: str = ""


def read_lists(
    paths: Mapping[str, Sequence[Path]],
    settings: SourceSettings,
    ids: NodeIds,
    known: labels.Labels | None,
    may_add: bool,
) -> Listed:
    """Return the nodes of each split. The files give the labels too, unless those are `known`.

    With `may_add`, a labelled node that the graph lacks is added, as a node without edges.
    """
    notes: list[str] = []
    lists = [
        _read(split, _open(file, settings, ids), settings, ids, known is None, may_add, notes)
        for split, given in paths.items()
        for path in given
        for file, _ in files_in(path)
    ]
    every = pa.concat_arrays([entry.ids for entry in lists])
    if len(new := pc.unique(every.filter(ids.find(every) < 0)).sort()):
        own = pa.array(np.arange(ids.count)) if ids.values is None else ids.values
        ids = NodeIds.of(ids.origin, pa.concat_arrays([own.cast(pa.large_string()), new]))
        notes.append(
            f"warning: {len(new):,} of the listed nodes have no edge, such as "
            f"{show_id(new[0].as_py())}."
        )
    members: dict[str, Members] = {}
    for entry in lists:
        name, before = members.get(entry.split, (entry.table.name, np.empty(0, np.int64)))
        members[entry.split] = name, np.append(before, ids.find(entry.ids))
    if known is None:
        known = _labels_of(lists, settings, ids)
    if "train" not in members:
        rest = known.known.copy()
        rest[np.concatenate([rows for _, rows in members.values()])] = False
        members["train"] = "the other labelled nodes", np.flatnonzero(rest)
        notes.append("there is no --train, so all other labelled nodes are training nodes")
    return Listed(ids, known, members, notes, [(one.table.name, one.header) for one in lists])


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
    if not len(table.sample):
        raise InputError(f"{table.name} lists no nodes.\nGive an id on each line.")
    if (rows := _as_mask(table, ids.count)) is not None:
        notes.append(f"{table.name}: a mask of {len(rows):,} nodes")
        own = pa.array(rows) if ids.values is None else ids.values.take(rows)
        return _List(split, table, own.cast(pa.large_string()), [])
    column = _id_column(table, settings, ids)
    label_columns = _label_columns(table, settings, column) if needs_labels else []
    cells, label_batches = [], []
    for batch in table.batches():
        cells.append(as_text(batch.ids(column)).fill_null("").cast(pa.large_string()))
        is_unknown = ids.find(cells[-1]) < 0
        if may_add and label_columns and not is_unknown.all():
            is_unknown &= pc.equal(cells[-1], "").to_numpy(zero_copy_only=False)
        if is_unknown.any():
            remedy = f"Remove it, or name the column of ids with --id. {_EDGES_REMEDY}"
            batch.refuse(int(is_unknown.argmax()), column, f"is not a node of {ids.origin}", remedy)
        if label_columns:
            columns = [batch.columns[place] for place in label_columns]
            titles = [batch.titles[place] for place in label_columns]
            label_batches.append(Batch(columns, titles, batch.place, batch.notation))
    others = [place for place in range(table.width) if place not in (column, *label_columns)]
    uses = [
        f"{role}: {listed([table.titles[place] for place in places], 8)}"
        for role, places in {"ids": [column], "labels": label_columns, "unused": others}.items()
        if places
    ]
    notes.append("; ".join([table.describe(), account(table.counts), *uses]))
    return _List(
        split,
        table,
        pa.concat_arrays(cells),
        label_batches,
        table.names[column] if table.names else "",
    )


def _as_mask(table: Table, count: int) -> np.ndarray | None:
    """Return the rows that are set, if the table has a truth value for each of `count` nodes."""
    if table.width > 1 or count < 3:
        return None
    words = pa.array(["0", "1", "false", "true"])
    if not pc.all(pc.is_in(pc.utf8_lower(table.sample.verbatim(0)), words)).as_py():
        return None
    mask = np.concatenate([batch.numbers(0) for batch in table.batches()])
    return np.flatnonzero(mask == 1) if len(mask) == count else None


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


def _labels_of(lists: list[_List], settings: SourceSettings, ids: NodeIds) -> labels.Labels:
    if lacking := next((entry for entry in lists if not entry.label_batches), None):
        raise InputError(
            f"{lacking.table.name} lists nodes, but neither it nor the graph has their labels.\n"
            "Add a column of labels, or give them with --labels."
        )
    batches = [batch for entry in lists for batch in entry.label_batches]
    found = labels.node_labels(lists[0].table.name, batches, settings.task, settings.label)
    rows = np.concatenate([ids.find(entry.ids) for entry in lists])
    spread = found.spread(rows, ids.count)
    differs = np.nan_to_num(spread.values[rows]) != np.nan_to_num(found.values)
    if (is_wrong := differs.reshape(len(rows), -1).any(axis=1)).any():
        ends = np.cumsum([len(entry.ids) for entry in lists])
        where = lists[int(np.searchsorted(ends, is_wrong.argmax(), "right"))].table.name
        raise InputError(
            f"{where}: node {ids.show(rows[is_wrong.argmax()])} is listed again with another label."
            f"\nList each node once. {_EDGES_REMEDY}"
        )
    return spread
