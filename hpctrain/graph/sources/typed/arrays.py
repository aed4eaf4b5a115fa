"""A typed graph given as named arrays, as PyG's `HeteroData` and DGL's and OGB's files have it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hpctrain.graph.graph_types import Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.array_source import ArraySource
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.typed.source import EdgeList, for_type
from hpctrain.graph.sources.typed.tables import typed_source
from hpctrain.tables.formats.arrays import Array
from hpctrain.tables.formats.named_arrays import NamedArrays
from hpctrain.tables.table import listed

_RELATION_FORMS = (
    r"\('(.+)', '(.+)', '(.+)'\)",
    r"([^:]+):([^:]+):([^:]+)",
    r"(.+?)___(.+)___(.+)",
)


def relation_in(text: str) -> Relation | None:
    """Read a relation as PyG's tuple, as DGL's `src:rel:dst` or as OGB's `src___rel___dst`."""
    found = next(filter(None, (re.fullmatch(form, text) for form in _RELATION_FORMS)), None)
    return Relation(*found.groups()) if found else None


def node_arrays(
    name: str, node_type: str, arrays: NamedArrays, settings: SourceSettings, count: int = 0
) -> ArraySource:
    """Return the source of one node type. --key applies to the types that have its array."""
    keys = tuple(pair for pair in settings.key if pair[1] in arrays)
    return ArraySource(f"{name}, {node_type}", arrays, for_type(settings, key=keys), count=count)


def source_of_arrays(name: str, arrays: Mapping[str, Array], settings: SourceSettings) -> Source:
    """Return a typed source if some keys are `RELATION/ARRAY`, and otherwise a plain one."""
    groups: dict[str, NamedArrays] = {}
    for key, array in arrays.items():
        group, _, stem = key.partition("/") if "_dict/" in key else key.rpartition("/")
        if group.endswith("_dict"):  # These are PyG's x_dict and edge_index_dict.
            group, stem = stem, group.removesuffix("_dict")
        groups.setdefault(group, {})[stem] = array
    relations = {group: relation for group in groups if (relation := relation_in(group))}
    if not relations:
        return ArraySource(name, arrays, settings)
    lists = [
        EdgeList(relation, ArraySource(f"{name}, {relation}", groups.pop(group), settings))
        for group, relation in relations.items()
    ]
    unused = [key for group in ("", "_global_store") for key in groups.pop(group, {})]
    types: dict[str, Source] = {}
    for node_type, own in groups.items():
        count = int(own.pop("num_nodes").read()[0]) if "num_nodes" in own else 0
        source = node_arrays(name, node_type, own, settings, count)
        if count or source.lists_nodes():
            types[node_type] = source
        else:
            unused += [f"{node_type}/{key}" for key in own]
    typed = typed_source(name, settings, types, lists)
    typed.notes += [f"unused arrays: {listed(unused)}"] * bool(unused)
    return typed
