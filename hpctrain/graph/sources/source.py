"""What every kind of graph source offers the partitioner, and the checks that all share."""

from __future__ import annotations

import abc
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import NodeType, Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources import edge_columns
from hpctrain.graph.sources.edge_columns import Carried, EdgeColumns
from hpctrain.graph.sources.end_columns import end_columns
from hpctrain.graph.sources.ids import show_id
from hpctrain.graph.sources.nodes import splits
from hpctrain.graph.sources.nodes.joining import Nodes
from hpctrain.graph.sources.nodes.labels import Labels
from hpctrain.graph.sources.nodes.lists import read_lists
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.splits import Members
from hpctrain.graph.sources.prefixes import split_prefix
from hpctrain.graph.store import SPLITS
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats import streams
from hpctrain.tables.table import Table, Turns, account, chained, listed, warnings_of

NodeContents = tuple[NodeIds, Labels | None, Mapping[str, Members]]


class Edges(NamedTuple):
    ends: Sequence[Any]  # The cells of the sources and of the destinations, in Arrow or NumPy.
    describe: Callable[[int, int], str]  # It gives a node's place and id, from its side and edge.
    carried: Carried | None = None
    relations: pa.Array | None = None  # Each edge's relation by name, if the list has several.


class EdgeSet(NamedTuple):
    """Edges that one source reads, which are in one split and between the same two node types."""

    reader: Source
    split: int
    by_id: Sequence[bool]  # For each end, whether it is a node's id, and not its row.
    types: Sequence[int] = (0, 0)
    relations: Mapping[str, int] | None = None  # These are the numbers of their relations.


class Source(abc.ABC):
    """A graph in a user's format. Nodes are numbered by their row in the features.

    `notes` tell the user how the files were understood. `schema` names the columns that were used,
    and is saved in the store.
    """

    undirected = False  # It is true if the format implies each edge's reverse.
    edges_have_ids = True  # If it is false, the edges name rows even if the nodes have ids.
    requires_edge_columns = True  # If it is false, the edges may lack what the flags name.
    has_splits = False  # It is true if some edges are given as validation or test edges.
    reads_splits = False  # If it is true, the edges' own columns or masks may give their split.
    is_held_out = False  # It is true for a source of validation or test edges.
    needs_edge_ids = False  # It is true if no file lists the nodes, so that the edges name them.
    edge_ids: Sequence[pa.Array] = ()  # This rank then has some sources and destinations here.
    listed: NodeIds | None = None  # While the nodes are read, these are the ids of their table.
    labelled_type: int | None = None

    def __init__(self, name: str, settings: SourceSettings) -> None:
        self.name, self.settings = name, settings
        self.notes: list[str] = []
        self.schema: dict[str, Any] = {}
        self._trained: Mapping[str, Any] = {}
        self.files: list[streams.AnyPath] = []
        # Each has something unused that could hold features, and the flag that would read it.
        self.overlooked: list[tuple[str, str]] = []
        self._edge_accounts: list[tuple[str, Counter[tuple[str, str]], list[str]]] = []
        self.relations: list[Relation] = []
        self.node_types: list[NodeType] = []
        # These are a link split's own negatives, and the relations that its edges' numbers mean.
        self.negatives: dict[str, dict[str, np.ndarray]] = {}
        self.negative_relations: dict[str, list[Relation]] = {}
        self.id_columns: list[tuple[str, str]] = []  # Each has a file, and the name of its ids.
        self._split_readers: list[tuple[int, Source]] = []
        self._label_task = None if settings.task == "link" else settings.task

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of features."""

    @abc.abstractmethod
    def features(self, mine: Turns) -> Iterator[np.ndarray | None]:
        """Yield chunks of rows in node order, with None for those that are not `mine`."""

    @abc.abstractmethod
    def _nodes(self, guard: Guard) -> NodeContents:
        """Return this rank's share of the ids, of the labels and of the splits. Collective."""

    @abc.abstractmethod
    def edges(self, mine: Turns, nodes: int) -> Iterator[Edges | None]:
        """Yield the edges among `nodes` nodes in chunks, with None for those not `mine`."""

    def add_split(self, split: int, reader: Source) -> None:
        """Add the training (1), validation (2) or test (3) edges that another source reads."""
        reader.requires_edge_columns, reader.is_held_out = split == 1, split > 1
        self._split_readers.append((split, reader))
        self.has_splits |= split > 1
        self.files += reader.files

    def edge_sets(self) -> Iterator[EdgeSet]:
        """Yield all sets of edges. Each should be read before the next is taken."""
        yield EdgeSet(self, 1, [self.edges_have_ids] * 2)
        for split, reader in self._split_readers:
            reader.follow({"edges": self.schema.get("edges", ())})
            yield EdgeSet(reader, split, [reader.edges_have_ids] * 2)

    def add_notes_of(self, part: Source) -> None:
        """Take over the notes of a source that has read a part of this graph."""
        unused = "unused arrays"
        self.notes += [note.replace(unused, f"{unused} of {part.name}", 1) for note in part.notes]

    def of_type(self, name: str) -> Source:
        """Return the source that has the features of a node type."""
        return self

    @abc.abstractmethod
    def edge_data(self) -> tuple[set[str], int]:
        """Return which of the names in the flags these edges have, and their features' width."""

    def edge_layout(self) -> dict[str, int]:
        """Return the width of each column that the store's edges will have."""
        layout = {"relations": 1} if self.relations else {}
        requested, sets = edge_columns.requested(self.settings), list(self.edge_sets())
        may_mark = not self.has_splits and "times" not in requested
        for entry in sets:
            entry.reader.reads_splits = may_mark and bool(
                self.relations or self.settings.task == "link"
            )
        found = [
            entry.reader.edge_data() for entry in sets if requested or entry.reader.reads_splits
        ]
        present = set[str]().union(*(theirs for theirs, _ in found))
        for role, names in requested.items():
            for name in set(names) - present:
                raise InputError(
                    f"no edges of {self.name} have a column or an array {name!r}.\n"
                    f"Give {edge_columns.FLAGS[role]} a name, or a position from 0."
                )
            layout[role] = max(width for _, width in found) if role == "features" else 1
        if requested:
            self.schema["edge_flags"], held = requested, self.schema.setdefault("edge_columns", {})
            for entry, (theirs, _) in zip(sets, found, strict=True):
                owners = [str(self.relations[n]) for n in (entry.relations or {}).values()]
                for owner in owners * (entry.split == 1):
                    held[owner] = sorted({*held.get(owner, ()), *theirs} - {edge_columns.MARKED})
        if self.has_splits and "times" in layout:
            raise InputError(
                f"--edge-time would split the links of {self.name}, but their split is given.\n"
                "Leave out either --edge-time or the split."
            )
        return layout | ({"splits": 1} if self.has_splits or edge_columns.MARKED in present else {})

    def follow(self, trained: Mapping[str, Any]) -> None:
        """Find the columns by their names in the `schema` of a model's training graph."""
        self._trained = trained

    def survey(self, guard: Guard) -> None:  # noqa: B027
        """Infer the types of the nodes' columns, or verify the arrays. Collective."""

    def find_edge_ids(self, guard: Guard) -> None:  # noqa: B027
        """Find the ids of the nodes that no file lists, after `survey`. Collective."""

    def identity(self, whole: bool) -> str:
        """Return a digest of the files, or of their ends only, and of how they are read."""
        paths = ("edges", "triples", "nodes", "features", "labels", "train", "valid", "test")
        how = dataclasses.asdict(self.settings)
        # The files may move, but their roles must stay.
        roles = {name: [split_prefix(text)[0] for text in how.pop(name)] for name in paths}
        how = {name: value for name, value in how.items() if value and name != "task"}
        if self.relations or any(roles[name] for name in ("triples", *paths[-3:])):
            how["roles"] = roles
        marks = [streams.checksum(path, whole) for path in self.files]
        return xxhash.xxh3_64_hexdigest(repr((marks, how, self._label_task)).encode())

    def version(self) -> str | None:
        """Return a digest that changes when a file is written to, or None without files."""
        if not self.files:
            return None
        state = self.name, self.identity(False), self.settings, self._trained, self.file_times()
        return xxhash.xxh3_128_hexdigest(repr(state).encode())

    def file_times(self) -> dict[str, tuple[int, int]]:
        """Return when each file was last written to, and when it was last replaced."""
        paths = (str(path if isinstance(path, Path) else path.root.filename) for path in self.files)
        with streams.explaining(self.name):
            return {path: (os.stat(path).st_mtime_ns, os.stat(path).st_ctime_ns) for path in paths}

    def nodes(self, guard: Guard) -> list[Nodes]:
        """Return this rank's share of the nodes of each type. Collective."""
        nodes, self.listed = self.with_splits(*self._nodes(guard)), None
        return [nodes]

    def ids_of_rows(self, name: str, ids: NodeIds) -> NodeIds:
        """Return whose rows the file `name` has, if it has one for each node but no ids."""
        return ids

    def with_splits(
        self, ids: NodeIds, labels: Labels | None, members: Mapping[str, Members]
    ) -> Nodes:
        """Check the labels, and take the split from the flags, from `members` or by chance."""
        if ids.count == 0:
            raise InputError(f"{ids.origin} has no nodes.\nCheck the file.")
        settings = self.settings
        if settings.task != "link" and (settings.train or settings.valid or settings.test):
            given = zip(SPLITS, (settings.train, settings.valid, settings.test), strict=True)
            paths = {name: [split_prefix(text)[1] for text in texts] for name, texts in given}
            self.notes += [f"unused: the split in {where}" for where in dict(members.values())]
            count = ids.count
            ids, labels, members, notes, headers = read_lists(
                paths, settings, ids, labels, self.needs_edge_ids, self.ids_of_rows
            )
            self.notes += notes
            self.id_columns += headers
            if ids.count > count:
                self.schema.pop("sources", None)
        shares = ids.shares
        if labels is None or not shares.total(labels.known):
            if settings.task != "link":
                self.notes.append("there are no labels, so the graph serves for --task link only")
            return Nodes(ids, None, np.zeros(shares.size, np.uint8))
        if settings.task != "link":
            self.notes += splits.require_variety(self.name, shares, labels)
        self.notes += splits.count_missing(shares, labels)
        if members:
            split, notes = splits.given_split(self.name, ids, labels, members)
            self.notes += notes
            return Nodes(ids, labels, split)
        seed = settings.split_seed
        self.notes.append(
            f"there is no split, so the labelled nodes were split 60/20/20 (--split-seed {seed})"
        )
        return Nodes(ids, labels, splits.drawn_split(shares, labels.known, seed))

    def note_unused(self, nodes: int) -> None:  # noqa: B027
        """Add notes on what was not used. It is called after the nodes and edges have been read."""

    def warn_of_overlooked_features(self) -> None:
        """Call this last, if the graph has no features."""
        for what, flag in self.overlooked[:1]:
            self.notes.append(
                f"warning: no features were found in {self.name}, so a model will learn a row for "
                f"each node. {what} is unused.\nIf it holds the features, pass {flag}."
            )

    def account_for_edges(self, guard: Guard) -> None:
        """Add a note for each table of edges, with the rows that all ranks read. Collective."""
        everyone = guard.internals.gather([counts for _, counts, _ in self._edge_accounts])
        for (table, _, uses), *counts in zip(self._edge_accounts, *everyone, strict=True):
            total = sum(counts, Counter[Any]())
            self.notes.append("; ".join([table, account(total), *uses]))
            self.notes += warnings_of(table.rpartition(": ")[0], total)
        self.forget_edges()

    def forget_edges(self) -> None:
        """Leave the rows that have been read out of the account, as they will be read again."""
        self._edge_accounts = []

    def _edges_of(self, tables: Iterable[Table], mine: Turns) -> Iterator[Edges | None]:
        return chained((functools.partial(self._table_edges, table) for table in tables), mine)

    def _table_edges(self, table: Table, mine: Turns) -> Iterator[Edges | None]:
        def describe(batch: Batch, side: int, edge: int) -> str:
            return (
                f"{batch.place(edge)}: node {show_id(batch.columns[columns[side]][edge].as_py())}"
            )

        if not len(table.sample):
            counts = sum(
                (batch.counts for batch in table.turns(mine) if batch is not None), Counter[Any]()
            )
            self._edge_accounts.append((table.describe(), counts, []))
            return
        columns, counts = self._end_columns(table), Counter[Any]()
        carried, named = self.edge_columns(table), self._relation_column(table)
        for batch in table.turns(mine):
            counts.update(() if batch is None else batch.counts)
            if batch and (negative := carried.first_negative(batch, columns)):
                if self.is_held_out:
                    raise InputError(
                        f"{negative}, but every row of this file counts as a real edge.\n"
                        "Remove the negative rows, and score them with predict --pairs."
                    )
                counts["warning", "some rows are labelled negative, but all count as edges"] += 1
            if batch:
                relations = None if named is None else _relation_names(batch, named)
                ends, place = list(map(batch.ids, columns)), functools.partial(describe, batch)
                yield Edges(ends, place, carried.read(batch), relations)
            else:
                yield None
        used = {*columns, *carried.taken, named}
        uses = [f"edges from {' to '.join(table.titles[column] for column in columns)}"]
        uses += [] if named is None else [f"relations: {table.titles[named]}"]
        uses += carried.uses()
        if unused := [title for column, title in enumerate(table.titles) if column not in used]:
            uses.append(f"unused: {listed(unused, 8)}")
        self._edge_accounts.append((table.describe(), counts, uses))

    def edge_columns(self, table: Table) -> EdgeColumns:
        return EdgeColumns(table, self.settings, self.requires_edge_columns, self.reads_splits)

    def _relation_column(self, table: Table) -> int | None:
        return None

    def _end_names(self, table: Table) -> Sequence[str]:
        return self._known_ends()

    def _known_ends(self) -> Sequence[str]:
        """Return the names that the ends have in the training graph, or in an earlier file."""
        return self._trained.get("edges") or self.schema.get("edges") or ()

    def _end_columns(self, table: Table) -> list[int]:
        columns = end_columns(
            table, self.settings, self._end_names(table), self.edge_columns(table).taken
        )
        if table.names:
            self.schema.setdefault("edges", [table.names[column] for column in columns])
        return columns


def _relation_names(batch: Batch, column: int) -> pa.Array:
    names = batch.verbatim(column).fill_null("")
    if (row := pc.index(names, "").as_py()) >= 0:
        batch.refuse(row, column, "is not a relation", "Name the relation, or remove the row.")
    return names
