"""A graph's node types and relations, and the values that its edges carry.

The nodes of a type are one range of rows in the source, and so one range of keys. A graph without
types has a single node type and a single relation, whose names are empty.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctrain.errors import InputError
from hpctrain.text import counted, plain_name

# A part's dataset `edge_NAME` has this type. An edge's split is 1, 2 or 3, as a node's is.
EDGE_COLUMNS: dict[str, Any] = {
    "relations": np.int16,
    "weights": np.float32,
    "features": np.float32,
    "times": np.float64,
    "splits": np.uint8,
}
MOST_RELATIONS = (1 << 15) - 1
REVERSE = "rev_"  # This starts the name of a reverse relation, as in PyG.
_MOST_LISTED = 12


class NodeType(NamedTuple):
    name: str
    nodes: int
    features: int
    has_text_ids: bool = False


class Relation(NamedTuple):
    src: str
    name: str
    dst: str

    def __str__(self) -> str:
        return ":".join(self)

    def reversed(self) -> Relation:
        is_reverse = self.name.startswith(REVERSE)
        name = self.name.removeprefix(REVERSE) if is_reverse else REVERSE + self.name
        return Relation(self.dst, name, self.src)


class Types:
    """The types that a store's manifest describes.

    Attributes:
        starts: The first key of each node type, followed by the number of nodes.
        labelled: The number of the node type that has the labels.
        twins: For each relation, the relations that join the same pairs of nodes, each with whether
            it is reversed. A relation is its own twin.
        held_out: The relations of which the source has validation or test edges.
        edge_data: The width of each of `EDGE_COLUMNS` that the store has.
    """

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.is_typed = "relations" in manifest
        self.edge_data: dict[str, int] = manifest.get("edge_data", {})
        self.labelled: int = manifest.get("labelled_type") or 0
        if self.is_typed:
            self.node_types = [NodeType(**entry) for entry in manifest["node_types"]]
            entries = manifest["relations"]
            self.relations = [Relation(one["src"], one["name"], one["dst"]) for one in entries]
            self.twins = [list(map(tuple, entry["twins"])) for entry in entries]
            self.edge_counts = [entry["edges"] for entry in entries]
            self.held_out = [number for number, one in enumerate(entries) if one["held_out"]]
        else:
            self.edge_counts, self.held_out = [manifest["edges"]], []
            self.node_types = [NodeType("", manifest["nodes"], manifest["features"])]
            self.relations, self.twins = [Relation("", "", "")], [[(0, False), (0, True)]]
        self.names = [node_type.name for node_type in self.node_types]
        self.starts = np.cumsum([0, *(node_type.nodes for node_type in self.node_types)])

    @property
    def shapes_messages(self) -> bool:
        """Whether a message depends on its edge, and not only on its source node."""
        return self.is_typed or bool({"weights", "features"} & set(self.edge_data))

    def layout(self) -> dict[str, list[str]] | None:
        """Return what a model of this graph needs another graph to have too."""
        widths = [f"{name} ({features} features)" for name, _, features, _ in self.node_types]
        carried = [
            f"{name} ({self.edge_data[name]})"
            for name in ("weights", "features")
            if name in self.edge_data
        ]
        found = {
            "node types": widths * self.is_typed,
            "relations": list(map(str, self.relations)) * self.is_typed,
            "edge": carried,
        }
        return found if self.shapes_messages else None

    def keys(self, node_type: int) -> range:
        return range(*self.starts[node_type : node_type + 2].tolist())

    def of_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the number of each key's node type."""
        return np.searchsorted(self.starts[1:-1], keys, "right")

    def find_type(self, name: str, flag: str) -> int:
        if not self.is_typed:
            raise InputError(f"{flag} does not apply: the graph has no types.\nLeave it out.")
        if name not in self.names:
            raise unknown_name(flag, name, "node type", self.names)
        return self.names.index(name)

    def find_relation(self, name: str, flag: str) -> int:
        if not self.is_typed:
            raise InputError(f"{flag} does not apply: the graph has no types.\nLeave it out.")
        return self.relations.index(relation_named(self.relations, name, flag))

    def describe(self) -> str:
        nodes = [
            f"{name} ({count:,}, {counted(features, 'feature') if features else 'no features'})"
            for name, count, features, _ in self.node_types
        ]
        return f"node types: {_some(nodes)}; relations: {_some(list(map(str, self.relations)))}"


def relation_named(relations: Sequence[Relation], name: str, flag: str) -> Relation:
    """Find a relation by SRC:REL:DST or, if that is enough to tell, by REL."""
    found = [relation for relation in relations if name in (str(relation), relation.name)]
    if len(found) > 1:
        raise InputError(
            f"{flag} {name} could be {found[0]} or {found[1]}.\nGive it as SRC:REL:DST."
        )
    if not found:
        raise unknown_name(flag, name, "relation", list(map(str, relations)))
    return found[0]


def name_two_kinds(names: Sequence[str]) -> bool:
    """Return whether two columns' names suggest two kinds of node, as "user" and "item" do."""
    stems = {plain_name(name).rstrip("0123456789") for name in names}
    return len(stems) == 2 and not plain_name(names[0]).startswith(
        ("src", "source", "from", "head")
    )


def unknown_name(flag: str, name: str, kind: str, known: Sequence[str]) -> InputError:
    near = difflib.get_close_matches(name, known, 1)
    return InputError(
        f"{flag} names {name!r}, which is not a {kind} of the graph: it has {_some(known)}.\n"
        + (f"Did you mean {near[0]}?" if near else "Use one of those.")
    )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
