"""Graphs in DGL's folders: its CSVDataset, its chunked format and its partitions."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.array_source import ArraySource
from hpctrain.graph.sources.layouts import dgl_parts
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.table_source import TableSource
from hpctrain.graph.sources.typed.arrays import node_arrays
from hpctrain.graph.sources.typed.source import EdgeList
from hpctrain.graph.sources.typed.tables import RelationTables, node_tables, typed_source
from hpctrain.tables.formats import arrays, streams
from hpctrain.tables.formats.array_tables import Matrix
from hpctrain.tables.formats.named_arrays import NamedArrays
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.table import Table

_METADATA_BYTES = 1 << 24


def _described(
    path: AnyPath, parse: Callable[[str], Any], build: Callable[[Any], Source]
) -> Source:
    try:
        source = build(parse(streams.whole_text(path, None, _METADATA_BYTES)))
    except InputError:
        raise
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        problem = "it lacks " * isinstance(error, KeyError) + " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not as DGL writes it: {problem}.\nCorrect it.") from error
    source.files.append(path)
    return source


def _inside(folder: AnyPath, name: str) -> AnyPath:
    return Path(name) if os.path.isabs(name) else folder / os.path.normpath(name)


def _require_types(path: AnyPath, relations: list[Relation], types: Mapping[str, Any]) -> None:
    for relation in relations:
        if unknown := {relation.src, relation.dst}.difference(types):
            raise InputError(
                f"{path}: the relation {relation} names {min(unknown)!r}, which is no node type: "
                f"there are {', '.join(types)}.\nCorrect it."
            )


def open_csv_dataset(folder: AnyPath, settings: SourceSettings) -> Source:
    def build(meta: dict[str, Any]) -> Source:
        nodes, edges, separator = meta["node_data"], meta["edge_data"], meta.get("separator")
        if meta.get("graph_data"):
            raise InputError(f"{folder} holds many graphs (graph_data).\nGive one.")

        def reading(own_nodes: dict[str, Any], own_edges: dict[str, Any]) -> SourceSettings:
            return dataclasses.replace(
                settings,
                header=(("", "yes"), *settings.header),
                delimiter=(("", separator),) * bool(separator) + settings.delimiter,
                id=settings.id or own_nodes.get("node_id_field", "node_id"),
                src=settings.src or own_edges.get("src_id_field", "src_id"),
                dst=settings.dst or own_edges.get("dst_id_field", "dst_id"),
            )

        def path(entry: dict[str, Any]) -> AnyPath:
            return _inside(folder, entry["file_name"])

        if len(nodes) == len(edges) == 1:
            own = dataclasses.replace(reading(*nodes, *edges), nodes=(nodes[0]["file_name"],))
            return TableSource(str(folder), [path(*edges)], {"nodes": path(*nodes)}, own)
        types = {
            name: node_tables(name, {"nodes": path(entry)}, reading(entry, {}))
            for name, entry in ((entry.get("ntype", "_V"), entry) for entry in nodes)
        }
        relations = [Relation(*entry.get("etype", ("_V", "_E", "_V"))) for entry in edges]
        _require_types(folder / "meta.yaml", relations, types)
        lists = [
            EdgeList(relation, RelationTables(relation, [path(entry)], reading({}, entry)))
            for relation, entry in zip(relations, edges, strict=True)
        ]
        return typed_source(str(folder), settings, types, lists)

    return _described(folder / "meta.yaml", yaml.safe_load, build)


def open_chunked(folder: AnyPath, settings: SourceSettings) -> Source:
    files: list[AnyPath] = []

    def paths(entry: dict[str, Any]) -> list[AnyPath]:
        files.extend(found := [_inside(folder, name) for name in entry["data"]])
        return found

    def tables(entry: dict[str, Any]) -> list[Table]:
        mark = entry["format"].get("delimiter")
        reading = dataclasses.replace(
            settings, header=(("", "no"),), delimiter=(("", mark),) * bool(mark)
        )
        return [open_table(path, reading) for path in paths(entry)]

    def named(entries: dict[str, Any], count: int | None = None) -> NamedArrays:
        found: NamedArrays = {}
        for key, entry in entries.items():
            if entry["format"]["name"] == "numpy":
                found[key] = arrays.Joined(list(map(arrays.open_npy, paths(entry))))
            else:
                found[key] = Matrix(tables(entry), count)
            if count is not None and found[key].shape[0] != count:
                raise InputError(
                    f"{folder}: {key} has {found[key].shape[0]:,} rows, but there are {count:,} "
                    "nodes.\nList all of its chunks in metadata.json."
                )
        return found

    def build(meta: dict[str, Any]) -> Source:
        sizes = meta.get("num_nodes_per_type") or map(sum, meta["num_nodes_per_chunk"])
        name, counts = str(folder), dict(zip(meta["node_type"], sizes, strict=True))
        nodes = {key: named(meta["node_data"].get(key, {}), count) for key, count in counts.items()}
        edges = {key: tables(meta["edges"][key]) for key in meta["edge_type"]}
        carried = {key: named((meta.get("edge_data") or {}).get(key, {})) for key in edges}
        source: Source
        if len(nodes) == len(edges) == 1:
            ((node_type, count),), (key,) = counts.items(), edges
            own = nodes[node_type] | {f"edge_{one}": array for one, array in carried[key].items()}
            source = ArraySource(name, own, settings, edges[key], count)
        else:
            relations = [Relation(*key.split(":")) for key in edges]
            _require_types(folder / "metadata.json", relations, counts)
            types = {
                key: node_arrays(name, key, nodes[key], settings, counts[key]) for key in nodes
            }
            lists = [
                EdgeList(
                    relation, ArraySource(f"{name}, {key}", carried[key], settings, edges[key])
                )
                for relation, key in zip(relations, edges, strict=True)
            ]
            source = typed_source(name, settings, types, lists)
        source.files += files
        return source

    return _described(folder / "metadata.json", json.loads, build)


def partition_config(folder: AnyPath) -> Path | None:
    """Return the JSON file of a folder that `dgl.distributed.partition_graph` wrote."""
    if not isinstance(folder, Path) or not (folder / "part0").is_dir():
        return None
    found = [path for path in sorted(folder.glob("*.json")) if b'"node_map"' in path.read_bytes()]
    if len(found) > 1:
        raise InputError(
            f"{folder} has both {found[0].name} and {found[1].name}.\nKeep only one of them there."
        )
    return next(iter(found), None)


def open_partition(config: Path, settings: SourceSettings) -> Source:
    return _described(
        config, json.loads, functools.partial(dgl_parts.build, config.parent, settings)
    )
