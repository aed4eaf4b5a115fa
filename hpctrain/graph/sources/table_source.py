"""A graph given as a list of edges, with tables of nodes, features and labels."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import name_two_kinds
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources import edge_columns
from hpctrain.graph.sources.end_columns import is_guessed, user_and_item
from hpctrain.graph.sources.node_tables.columns import Columns
from hpctrain.graph.sources.node_tables.contents import Contents, read_contents
from hpctrain.graph.sources.nodes.edge_ids import ids_of_edges, search_edges
from hpctrain.graph.sources.nodes.id_sets import alike, formatted_number, union
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.nodes.splits import Members
from hpctrain.graph.sources.source import Edges, NodeContents, Source
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch, is_text
from hpctrain.tables.files import Files
from hpctrain.tables.folder import as_one_table
from hpctrain.tables.formats.array_tables import ArrayTable
from hpctrain.tables.formats.arrays import Sliced
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.formats.typed import ArrowTable
from hpctrain.tables.labels import lookalikes
from hpctrain.tables.table import Table, Turns, chained, warnings_of


class TableSource(Source):
    """`tables` has the path for each of "nodes", "features" and "labels" that is given.

    `type_names` is given for the nodes of one type. It has the spellings of the type's name.
    """

    def __init__(
        self,
        name: str,
        edges: Sequence[AnyPath],
        tables: Mapping[str, AnyPath],
        settings: SourceSettings,
        type_names: Sequence[str] = (),
    ) -> None:
        super().__init__(name, settings)
        self.files, self._edge_paths = list(edges), edges
        asked = [settings.id, settings.split, *settings.label, *type_names]
        self._tables: dict[str, Columns] = {}
        for role, path in tables.items():
            parts = Files([str(path)], settings, *asked) if os.path.isdir(str(path)) else None
            table = as_one_table(str(path), parts) if parts else open_table(path, settings, asked)
            self._tables[role] = Columns(table, role, settings, type_names=type_names)
            self.files += parts.paths if parts else [path]
        is_asked = "" in (*settings.features, *settings.nodes) or "features" in dict(settings.key)
        self.needs_edge_ids = self._main is None
        if is_asked and not self._main and edges and not settings.link_splits():
            raise InputError(
                f"{name} has no features: --features or --nodes is empty, or --key was given "
                "without a file of arrays.\nGive --features FILE, or leave those flags out."
            )
        if self._main and not len(self._main.table.sample):
            raise InputError(f"{self._main.table.name} has no rows.\nCheck the file.")

    @property
    def _main(self) -> Columns | None:
        """The table that lists the nodes. Without one, the edges and the labels name them."""
        return self._tables.get("features") or self._tables.get("nodes")

    def survey(self, guard: Guard) -> None:
        for columns in self._tables.values():
            cells = () if columns.is_plain_array else columns.table.sample.columns
            if any(is_text(column) or pa.types.is_temporal(column.type) for column in cells):
                columns.table.survey(guard)
        self.follow(self._trained)
        if self._main:
            self._main.infer_encoding(guard)
        if (given := self._tables.get("features")) and not given.has_features:
            raise InputError(
                f"{self.name} has no features: {given.table.describe()}, and none holds numbers.\n"
                "Give columns of numbers. If the file only lists the nodes, pass it as --nodes."
            )

    def follow(self, trained: Mapping[str, Any]) -> None:
        super().follow(trained)
        for role, columns in self._tables.items():
            self._tables[role] = dataclasses.replace(columns, trained=trained)

    @functools.cached_property
    def width(self) -> int:
        chunks = self.features(lambda _: True)
        return next((rows.shape[1] for rows in chunks if rows is not None and len(rows)), 0)

    def features(self, mine: Turns) -> Iterator[np.ndarray | None]:
        return self._main.feature_rows(mine) if self._main and self._main.has_features else iter(())

    def edges(self, mine: Turns, nodes: int) -> Iterator[Edges | None]:
        return self._edges_of(self._edge_tables(), mine)

    def _edge_tables(self) -> Iterator[Table]:
        for path in self._edge_paths:
            table = open_table(path, self.settings, self._expected_names())
            if isinstance(table, ArrowTable):  # Ids may be URLs.
                table.expect_long_texts()
            yield _upright(table)

    def _expected_names(self) -> list[str | None]:
        """Return names that show a row of an edge table to be its header."""
        carried = edge_columns.requested_names(self.settings)
        return [self.settings.src, self.settings.dst, *self._known_ends(), *carried]

    def edge_data(self) -> tuple[set[str], int]:
        found = [self.edge_columns(table) for table in self._edge_tables() if len(table.sample)]
        names = {name for columns in found for name in columns.names}
        return names, max((columns.feature_width for columns in found), default=0)

    def has_column(self, name: str) -> bool:
        """Return whether a table of nodes has a column."""
        tables = (columns.table for columns in self._tables.values())
        return any(edge_columns.has_column(table, name) for table in tables)

    def _end_names(self, table: Table) -> Sequence[str]:
        return self._known_ends() or ([] if self._main else user_and_item(table))

    def find_edge_ids(self, guard: Guard) -> None:
        if not self.needs_edge_ids:
            return
        # Any two columns would make a graph here, so a guess needs a warning.
        if table := next((table for table in self._edge_tables() if len(table.sample)), None):
            taken = len(self.edge_columns(table).taken)
            if is_guessed(table, self.settings, self._end_names(table), taken):
                self.warn_of_guessed_ends(table, self._end_columns(table))
        found = [search_edges(guard, entry.reader, (0, 1)).ids for entry in self.edge_sets()]
        self.edge_ids = [union(side) for side in zip(*found, strict=True)]

    def warn_of_guessed_ends(self, table: Table, columns: list[int]) -> None:
        ends = " to ".join(table.titles[column] for column in columns)
        if not any("edges are taken to" in note for note in self.notes):
            self.notes.append(
                f"warning: {table.name} has {table.width} columns, and the edges are taken to "
                f"go from {ends}.\nName the two columns with --src and --dst."
            )

    def _ids_of_edges(self, guard: Guard, labelled: Contents | None) -> NodeIds:
        known = labelled.ids if labelled else NodeIds("", Shares.even(guard, 0))
        found = ids_of_edges(guard, self.name, self.edge_ids, known.own)
        self.edge_ids = ()
        if known.count == found.unlinked:
            known.shares.refuse(
                np.ones(known.shares.size, bool),
                lambda row: (
                    f"no node of {known.origin} has an edge: node {known.show(row)} is the first."
                    "\nGive the labels a column of the nodes' ids, and name it with --id."
                ),
            )
        if found.ids.are_text:
            self.notes += lookalikes("nodes", alike(guard, found.ids.own))
            if number := formatted_number(guard, found.ids.own):
                self.notes.append(
                    f"warning: ids such as {number!r} are not plain numbers, so all ids are text.\n"
                    "If they are meant as numbers, write them with the digits 0 to 9 alone."
                )
        names = self.schema.get("edges", [])
        if found.sources:
            self.schema["sources"] = found.sources
            self.notes.append(
                f"the graph is bipartite: {found.sources:,} nodes are only sources, and "
                f"{found.ids.count - found.sources:,} are only destinations"
            )
        elif found.shared and name_two_kinds(names):
            self.notes.append(
                f"warning: an id that is both in {names[0]!r} and in {names[1]!r} names one node "
                f"({found.shared:,} such).\nIf the columns hold different kinds of thing, give "
                "their ids different prefixes."
            )
        return found.ids

    def _nodes(self, guard: Guard) -> NodeContents:
        read = {
            role: read_contents(guard, columns, self._label_task)
            for role, columns in self._tables.items()
        }
        main, listed = self._main, read.get("nodes")
        self.listed = listed.ids if listed and listed.columns.id is not None else None
        ids = read[main.role].ids if main else self._ids_of_edges(guard, read.get("labels"))
        if main and main.id is None and listed and self._follows_nodes(read[main.role], listed):
            ids = listed.ids
        tables = [read[role] for role in ("features", "nodes", "labels") if role in read]
        labelled = next((table for table in reversed(tables) if table.labels), None)
        found = None
        members: dict[str, Members] = {}
        for table in tables:
            columns = table.columns
            self.notes.append(columns.describe(columns is self._main, table is labelled))
            self.notes += warnings_of(columns.table.name, columns.table.counts)
            if columns.id is None and columns.table.omits_index:
                self.notes.append(
                    f"warning: {columns.table.name} has no ids, so its rows are taken in order.\n"
                    "If its pandas index holds the ids, name the index id."
                )
            rows = self._rows_of(table, ids, listed)
            found = table.labels.spread(ids.shares, rows) if table.labels else found
            where = columns.table.name
            for split, mask in table.splits.items():
                members[split] = where, ids.shares.mask(rows[mask])
            if columns.table.names and columns.id is not None:
                self.schema.setdefault("ids", []).append(columns.table.names[columns.id])
                self.id_columns.append((where, columns.table.names[columns.id]))
        if main is None:
            if labelled and labelled.columns.features:
                title = labelled.columns.table.titles[labelled.columns.features[0]]
                self.overlooked.insert(0, (f"In the labels' file, {title}", "that file as --nodes"))
            return ids, found, members
        self.notes += main.warnings()
        if main.encoding:
            self.schema["encoding"] = dataclasses.asdict(main.encoding)
        if main.times:
            self.schema["times"] = [main.features.index(column) for column in main.times]
            self.schema["date_order"] = main.date_order
        if main.table.names and all(
            names := [main.table.names[column] for column in main.features]
        ):
            widths = [self.width] if main.index_width else main.widths
            self.schema["features"] = list(map(list, zip(names, widths, strict=True)))
        return ids, found, members

    def ids_of_rows(self, name: str, ids: NodeIds) -> NodeIds:
        listed = self.listed if self.listed and self.listed.count == ids.count else ids
        return listed if self._follows(name, listed) else NodeIds(name, ids.shares)

    def _follows_nodes(self, nameless: Contents, nodes: Contents) -> bool:
        _require_as_many(nameless, nodes.ids)
        return self._follows(nameless.columns.table.name, nodes.ids)

    def _follows(self, name: str, listed: NodeIds) -> bool:
        """Whether rows that have no id are in the node table's order, not in that of the ids."""
        if listed.are_shuffled_rows() and self.settings.row_order is None:
            raise InputError(
                f"{name} has no ids, and those of {listed.origin} are not in order.\nPass "
                "--row-order nodes if the two files' rows go together, or --row-order id if row i "
                "is node i."
            )
        return self.settings.row_order != "id"

    def _rows_of(self, contents: Contents, ids: NodeIds, nodes: Contents | None) -> np.ndarray:
        """Return the node of each of this rank's rows of a table."""
        own_ids = contents.ids
        if contents.columns is self._main:
            return ids.shares.rows
        if contents.columns.id is None:
            _require_as_many(contents, ids)
            beside = nodes or contents._replace(ids=ids)
            own_ids = beside.ids if self._follows_nodes(contents, beside) else own_ids
        rows, shares = ids.find(own_ids.own), own_ids.shares
        unknown, listed = shares.total(rows < 0), (self._main.table if self._main else self).name
        shares.refuse(
            rows < 0,
            lambda row: (
                f"{own_ids.origin}, row {shares.first + row}: node {own_ids.show(row)} is not in "
                f"{listed} ({unknown:,} such).\n"
                "Give it features, or remove it. If the ids are in another column, pass --id."
            ),
        )
        return rows


def _require_as_many(nameless: Contents, ids: NodeIds) -> None:
    if nameless.ids.count != ids.count:
        raise InputError(
            f"{nameless.ids.origin} has {nameless.ids.count:,} rows and no ids, but {ids.origin} "
            f"has {ids.count:,} nodes.\nGive a row for each node, or name a column with --id."
        )


def _upright(table: Table) -> Table:
    """Turn an array of shape (2, edges) into rows."""
    if not isinstance(table, ArrayTable) or table.array.shape[0] != 2 or table.width <= 2:
        return table
    return _Transposed(table)


class _Transposed(Table):
    width, names, form = 2, None, "an array"

    def __init__(self, table: ArrayTable) -> None:
        self.name, self._array = table.name, table.array

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        def readers() -> Iterator[Callable[[Turns], Iterator[Batch | None]]]:
            first = 0
            for chunk in self._array.columns():
                yield ArrayTable(Sliced(self.name, chunk.T), first).turns
                first += chunk.shape[1]

        return chained(readers(), mine)
