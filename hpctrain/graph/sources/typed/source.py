"""A typed graph, put together from a source for each node type and one for each list of edges."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import NodeType, Relation, unknown_name
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.end_columns import require_own_type
from hpctrain.graph.sources.ids import whole_numbers
from hpctrain.graph.sources.nodes.edge_ids import search_edges
from hpctrain.graph.sources.nodes.id_sets import overlap, union
from hpctrain.graph.sources.nodes.joining import Nodes
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.prefixes import split_prefix
from hpctrain.graph.sources.source import Edges, EdgeSet, Source
from hpctrain.graph.sources.table_source import TableSource
from hpctrain.guard import Guard
from hpctrain.tables.labels import lookalikes
from hpctrain.tables.table import Turns

_FEW_RELATIONS = 10


class EdgeList(NamedTuple):
    """Some edges of a relation. If its name is empty, each edge names its own relation."""

    relation: Relation
    reader: Source
    split: int = 1


class _End(NamedTuple):
    """This rank's share of the ids at one end of an edge list, and the place of the first."""

    node_type: str
    ids: pa.Array
    first: str


class TypedSource(Source):
    """A node type that is not among `types` has the ids that the edges name."""

    def __init__(
        self,
        name: str,
        settings: SourceSettings,
        types: Mapping[str, Source],
        lists: Sequence[EdgeList],
    ) -> None:
        super().__init__(name, settings)
        self._lists, self._ends = lists, list[_End]()
        names = {*types, *(end for entry in lists for end in entry.relation[::2])}
        self._types = {
            name: types.get(name) or TableSource(f"the {name} nodes", [], {}, for_type(settings))
            for name in sorted(names)
        }
        self.relations = sorted({entry.relation for entry in lists if entry.relation.name})
        self.has_splits = any(entry.split > 1 for entry in lists)
        if any(not entry.relation.name for entry in lists):
            self.schema["triples"] = True
        for entry in lists:
            entry.reader.requires_edge_columns, entry.reader.is_held_out = False, entry.split > 1
        for part in (*self._types.values(), *(entry.reader for entry in lists)):
            self.files += part.files

    @property
    def width(self) -> int:
        return next(iter(self._types.values())).width if len(self._types) == 1 else 0

    def features(self, mine: Turns) -> Iterator[np.ndarray | None]:
        return next(iter(self._types.values())).features(mine)

    def of_type(self, name: str) -> Source:
        return self._types[name]

    def follow(self, trained: Mapping[str, Any]) -> None:
        super().follow(trained)
        for name, source in self._types.items():
            source.follow(trained and {"times": [], **trained.get("types", {}).get(name, {})})

    def survey(self, guard: Guard) -> None:
        for source in (*self._types.values(), *(entry.reader for entry in self._lists)):
            source.survey(guard)

    def find_edge_ids(self, guard: Guard) -> None:
        relations = set(self.relations)
        for entry in self._in_turn():
            sides = [
                side for side in (0, 1) if self._types[entry.relation[2 * side]].needs_edge_ids
            ]
            if sides or not entry.relation.name:
                found = search_edges(guard, entry.reader, sides)
                types = (entry.relation[2 * side] for side in sides)
                self._ends += map(_End, types, found.ids, found.firsts)
                tails = guard.allreduce(len(found.ids[-1])) if found.ids else None
                if tails is not None and len(found.relations) > max(tails, _FEW_RELATIONS):
                    self.notes.append(
                        f"warning: {entry.reader.name} has {len(found.relations):,} relations, but "
                        f"only {tails:,} different tails.\nIf its last column holds the relations, "
                        "give it the header head,tail,relation."
                    )
                relations |= {entry.relation._replace(name=name) for name in found.relations}
        self.relations = sorted(relations)
        self.notes += lookalikes("relations", sorted({relation.name for relation in relations}))
        if not relations:
            raise InputError(f"{self.name} has no edges.\nCheck the files.")

    def edge_sets(self) -> Iterator[EdgeSet]:
        names = list(self._types)
        for relation, reader, split in self._in_turn():
            types = names.index(relation.src), names.index(relation.dst)
            by_id = [
                reader.edges_have_ids or self._types[name].needs_edge_ids for name in relation[::2]
            ]
            numbers = {
                other.name: number
                for number, other in enumerate(self.relations)
                if other[::2] == relation[::2] and relation.name in ("", other.name)
            }
            yield EdgeSet(reader, split, by_id, types, numbers)

    def _in_turn(self) -> Iterator[EdgeList]:
        """Yield the lists. Each finds its ends by the names that they have had in its relation."""
        for entry in self._lists:
            relation, reader = str(entry.relation), entry.reader
            known = self.schema.get("ends", {}) | self._trained.get("ends", {})
            if relation in known:
                reader.follow({"edges": known[relation]})
            yield entry
            if entry.relation.name and "edges" in reader.schema:
                self.schema.setdefault("ends", {}).setdefault(relation, reader.schema["edges"])

    def edges(self, mine: Turns, nodes: int) -> Iterator[Edges | None]:
        return iter(())  # The sources of `edge_sets` have them all.

    def edge_data(self) -> tuple[set[str], int]:
        return set(), 0

    def _nodes(self, guard: Guard) -> Any:
        raise TypeError("each node type has its own nodes")

    def nodes(self, guard: Guard) -> list[Nodes]:
        for name, source in self._types.items():
            if ends := [end.ids for end in self._ends if end.node_type == name]:
                source.edge_ids = [union(ends)] * 2
        read = {name: source._nodes(guard) for name, source in self._types.items()}
        self._check_types(guard, {name: ids for name, (ids, _, _) in read.items()})
        self._ends = []
        labelled = [
            name
            for name, (ids, labels, _) in read.items()
            if labels and ids.shares.total(labels.known)
        ]
        target = self._labelled_type(labelled)
        nodes = {
            name: Nodes(ids, None, np.zeros(ids.shares.size, np.uint8))
            for name, (ids, _, _) in read.items()
        }
        if target:
            source, given = self._types[target], self.settings
            source.settings = dataclasses.replace(
                source.settings, train=given.train, valid=given.valid, test=given.test
            )
            nodes[target] = source.with_splits(*read[target])
            self.labelled_type = list(nodes).index(target)
        elif self.settings.task != "link":
            self.notes.append("there are no labels, so the graph serves for --task link only")
        self.notes += [f"unused: the labels of {name}" for name in labelled if name != target]
        for name, source in self._types.items():
            ids = nodes[name].ids
            for where, header in source.id_columns if not self.settings.id else ():
                require_own_type(where, header, name, self._types, self.schema.get("ends", {}))
            ids.node_type, source.listed = name, None
            self.node_types.append(NodeType(name, ids.count, source.width, ids.are_text))
            source.note_unused(ids.count)
            if not source.width:
                source.warn_of_overlooked_features()
            self.add_notes_of(source)
            self.schema.setdefault("types", {})[name] = source.schema
        return list(nodes.values())

    def _labelled_type(self, labelled: list[str]) -> str | None:
        settings, names = self.settings, list(self._types)
        if settings.task == "link":
            return labelled[0] if len(labelled) == 1 else None
        lists = (*settings.train, *settings.valid, *settings.test)
        named = {split_prefix(text)[0]: "a split's file" for text in lists}
        if settings.target and settings.target not in self._relation_names():
            named[settings.target] = "--target"
        named.pop("", None)
        for name, flag in named.items():
            if name not in names:
                raise unknown_name(flag, name, "node type", names)
        choices = list(named) or labelled or (names if lists else [])
        if len(choices) > 1:
            raise InputError(
                f"{self.name}: the nodes to predict could be of the types {', '.join(choices)}.\n"
                f"Name one, such as --target {choices[0]}."
            )
        return next(iter(choices), None)

    def _relation_names(self) -> set[str]:
        return {name for relation in self.relations for name in (str(relation), relation.name)}

    def _check_types(self, guard: Guard, ids: Mapping[str, NodeIds]) -> None:
        """Without a table of a type's nodes, a wrong id or a misspelt type would make new nodes."""
        for end in self._ends:
            if guard.allreduce(bool(whole_numbers(end.ids)[1].all()), "min"):
                continue  # Numbers say nothing about their type.
            own = [other.ids for other in self._ends if other is not end and other[0] == end[0]]
            if any(overlap(guard, end.ids, theirs) for theirs in own):
                continue
            for name, theirs in ids.items():
                if name == end.node_type or theirs.shares.total(theirs.find(end.ids) < 0):
                    continue
                if own or difflib.get_close_matches(end.node_type.lower(), [name.lower()], 1, 0.7):
                    raise InputError(
                        f"{end.first} should be of the type {end.node_type}, but all ids in its "
                        f"column are of the type {name}.\nCorrect the relation's types, or name "
                        "its columns with --src and --dst."
                    )
        for name, other in itertools.permutations(self._types, 2):
            near = difflib.get_close_matches(name.lower(), [other.lower()], 1, 0.85)
            is_alike = bool(near) or sorted(name.lower()) == sorted(other.lower())
            is_first = name < other or not self._types[other].needs_edge_ids
            if is_alike and is_first and self._types[name].needs_edge_ids:
                self.notes.append(
                    f"warning: {name!r} and {other!r} look alike, but are different node types."
                )


def for_type(settings: SourceSettings, **changes: Any) -> SourceSettings:
    """Return the settings with which the nodes of one type are read."""
    return dataclasses.replace(settings, train=(), valid=(), test=(), **changes)
