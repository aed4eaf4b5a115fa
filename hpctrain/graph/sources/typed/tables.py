"""A typed graph that flags give as tables: a file or folder for each node type and relation."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation, relation_named, unknown_name
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import has_column
from hpctrain.graph.sources.end_columns import column_of_type, end_columns, is_guessed, spellings
from hpctrain.graph.sources.prefixes import relation_of, split_prefix
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.table_source import TableSource
from hpctrain.graph.sources.typed.source import EdgeList, TypedSource, for_type
from hpctrain.graph.sources.typed.triples import TRIPLES, TripleTables
from hpctrain.tables.files import files_in
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.table import Table

_ROLES = ("nodes", "features", "labels")


class RelationTables(TableSource):
    """The edges of one relation. Columns that are named for its node types are its ends."""

    def __init__(
        self, relation: Relation, paths: Sequence[AnyPath], settings: SourceSettings
    ) -> None:
        super().__init__(str(paths[0]), paths, {}, settings)
        self._relation = relation

    def _expected_names(self) -> list[str | None]:
        names = (name for end in self._relation[::2] for name in spellings(end))
        return [*super()._expected_names(), *names]

    def _end_columns(self, table: Table) -> list[int]:
        taken = self.edge_columns(table).taken
        settings = settings_for_ends(table, self._relation, self.settings)
        columns = end_columns(table, settings, self._known_ends(), taken)
        if table.names:
            self.schema.setdefault("edges", [table.names[column] for column in columns])
        if is_guessed(table, settings, (), len(taken)):
            self.warn_of_guessed_ends(table, columns)
        return columns


def settings_for_ends(table: Table, relation: Relation, settings: SourceSettings) -> SourceSettings:
    """Keep --src and --dst if the table has those columns, or else look for the types' names."""
    ends = []
    for given, types in ((settings.src, relation[::2]), (settings.dst, relation[::-2])):
        named = column_of_type(table, *types) if relation.src != relation.dst else None
        own = None if named is None else str(named)
        ends.append(given if given and has_column(table, given) else own)
    return dataclasses.replace(settings, src=ends[0], dst=ends[1])


def is_typed(settings: SourceSettings) -> bool:
    texts = (*settings.edges, *settings.nodes, *settings.features, *settings.labels)
    return bool(settings.triples) or any(split_prefix(text)[0] for text in texts)


def open_typed_tables(name: str, settings: SourceSettings) -> Source:
    lists = [
        EdgeList(TRIPLES, TripleTables(_files(Path(text)), settings)) for text in settings.triples
    ]
    for text in settings.edges:
        prefix, path = split_prefix(text)
        relation = relation_of(prefix, text)
        lists.append(EdgeList(relation, RelationTables(relation, _files(path), settings)))
    if not lists:
        raise InputError("the graph has no edges.\nGive them with --edges SRC:REL:DST=FILE.")
    names = sorted({end for entry in lists for end in entry.relation[::2]})
    paths: dict[str, dict[str, AnyPath]] = {}
    for role in _ROLES:
        for text in getattr(settings, role):
            node_type, path = split_prefix(text)
            if not node_type and len(names) > 1:
                raise InputError(
                    f"--{role} {text} does not name a node type: the graph has {', '.join(names)}."
                    f"\nWrite it as TYPE=FILE, such as {names[0]}={text}."
                )
            if node_type and node_type not in names:
                raise unknown_name(f"--{role} {text}", node_type, "node type", names)
            if paths.setdefault(node_type or names[0], {}).setdefault(role, path) != path:
                raise InputError(
                    f"--{role} is given twice for {node_type or names[0]}.\n"
                    "Put the files in one folder, and name that."
                )
    types = {
        node_type: node_tables(node_type, tables, settings) for node_type, tables in paths.items()
    }
    require_columns(settings, types.values(), "ignore", "categorical")
    require_columns(settings, types.values(), *["label"] * (not settings.train))
    return typed_source(name, settings, types, lists)


def require_columns(
    settings: SourceSettings, sources: Collection[TableSource], *flags: str
) -> None:
    """Refuse a flag that names a column which no table of nodes has."""
    for flag in flags:
        for name in getattr(settings, flag):
            if not any(source.has_column(name) for source in sources):
                raise InputError(f"no table of nodes has a column {name!r}.\nCorrect --{flag}.")


def node_tables(
    node_type: str, tables: dict[str, AnyPath], settings: SourceSettings
) -> TableSource:
    """Open the tables of one node type. They look for labels only if no other file gives them."""
    has_other_labels = "labels" not in tables and bool(settings.labels)
    given = {role: (str(tables[role]),) if role in tables else () for role in _ROLES}
    own = for_type(settings, **given)
    if has_other_labels:
        own = dataclasses.replace(own, task="link", label=())
    return TableSource(f"the {node_type} nodes", [], tables, own, spellings(node_type))


def typed_source(
    name: str, settings: SourceSettings, types: Mapping[str, Source], lists: list[EdgeList]
) -> TypedSource:
    """Add the edges of --train, --valid and --test to a typed graph, if they are links."""
    relations = sorted({entry.relation for entry in lists if entry.relation.name})
    has_triples = any(entry.relation == TRIPLES for entry in lists)
    given = {str(path) for entry in lists for path in entry.reader.files}
    for split, text in settings.link_splits():
        prefix, path = split_prefix(text)
        if split == 1 and set(map(str, _files(path))) <= given:
            continue
        if has_triples and not prefix and not (relations and settings.target):
            lists = [*lists, EdgeList(TRIPLES, TripleTables(_files(path), settings), split)]
            continue
        if not (wanted := prefix or settings.target) and len(relations) > 1:
            raise InputError(
                f"{path} does not say which relation its edges are of.\n"
                f"Name it, such as --target {relations[0]}."
            )
        flag = f"the prefix of {path}" if prefix else "--target"
        relation = relation_named(relations, wanted, flag) if wanted else relations[0]
        lists = [
            *lists,
            EdgeList(relation, RelationTables(relation, _files(path), settings), split),
        ]
    return TypedSource(name, settings, types, lists)


def _files(path: Path) -> list[AnyPath]:
    return [file for file, _ in files_in(path)]
