"""Choosing the kind of graph source from a path and the flags."""

from __future__ import annotations

import dataclasses
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.layouts import dgl
from hpctrain.graph.sources.layouts.ogb import open_ogb
from hpctrain.graph.sources.prefixes import split_prefix
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.table_source import TableSource
from hpctrain.graph.sources.typed.arrays import source_of_arrays
from hpctrain.graph.sources.typed.source import TypedSource
from hpctrain.graph.sources.typed.tables import is_typed, open_typed_tables, require_columns
from hpctrain.tables.files import files_in
from hpctrain.tables.formats import named_arrays, streams
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.table import listed

_ARRAY_FILES = (".npz", ".h5", ".hdf5", ".pt", ".pth")
_NOT_DATA = r"(?i)readme|release|licen[sc]e|citation|\.md$"
_PATTERNS = {  # A file has the first role that its name fits.
    "features": r"feat",
    "labels": r"label|target",
    "edges": r"edge|cites|links",
    "nodes": r"node|content|vertices",
}


def paths_of(path: Path | None, settings: SourceSettings) -> list[Path]:
    texts = [*settings.edges, *settings.nodes, *settings.features, *settings.labels]
    texts += [*settings.train, *settings.valid, *settings.test]
    named = [split_prefix(text)[1] for text in texts if text]
    return [*filter(None, [path]), *map(Path, settings.triples), *named]


def open_source(path: Path | None, settings: SourceSettings) -> Source:
    """Open a graph, with the files of its splits."""
    if path and streams.suffix_of(path) == ".nt":
        path, settings = None, dataclasses.replace(settings, triples=(str(path), *settings.triples))
    if _splits_are_links(path, settings):
        settings = dataclasses.replace(settings, task="link")
    source = _open_graph(path, settings)
    if isinstance(source, TypedSource):
        return source if settings.task == "link" else _with_node_lists(source)
    for text in (*settings.train, *settings.valid, *settings.test):
        if prefix := split_prefix(text)[0]:
            raise InputError(
                f"{text} names the type {prefix!r}, but the graph has none.\nGive only the file."
            )
    own = {str(file) for file in source.files}
    for split, text in settings.link_splits():
        files: list[AnyPath] = [file for file, _ in files_in(Path(text))]
        if split > 1 or not own.issuperset(map(str, files)):
            source.add_split(split, TableSource(text, files, {}, settings))
    return source if settings.task == "link" else _with_node_lists(source)


def _with_node_lists(source: Source) -> Source:
    settings = source.settings
    for text in (*settings.train, *settings.valid, *settings.test):
        source.files += [file for file, _ in files_in(split_prefix(text)[1])]
    return source


def _splits_are_links(path: Path | None, settings: SourceSettings) -> bool:
    """Without a task, the splits' files list edges if nothing could give any node a label."""
    has_labels = settings.nodes or settings.features or settings.labels or settings.label
    trains_on_edges = set(settings.train) <= {*settings.edges, *settings.triples}
    is_given = bool(settings.valid or settings.test) and path is None
    return is_given and settings.task is None and trains_on_edges and not has_labels


def _open_graph(path: Path | None, settings: SourceSettings) -> Source:
    if is_typed(settings) and path is not None:
        raise InputError(
            f"{path} has no types, but the flags give a typed graph.\n"
            f"Give each file with its types, such as --edges SRC:REL:DST={path}."
        )
    if path is None:
        name = ", ".join(map(str, paths_of(None, settings)[:4]))
        return (
            open_typed_tables(name, settings)
            if is_typed(settings)
            else _open_parts(name, {}, settings)
        )
    if path.name in ("meta.yaml", "metadata.json") or (
        path.suffix == ".json" and path == dgl.partition_config(path.parent)
    ):
        path = path.parent
    if path.is_dir():
        return _noting_unused(path, _open_folder(path, settings))
    if streams.suffix_of(path) == ".zip":
        with streams.explaining(path):
            return _noting_unused(root := zipfile.Path(path), _open_folder(root, settings))
    start = streams.first_bytes(path)
    if streams.suffix_of(path) in _ARRAY_FILES or start.startswith(
        (named_arrays.ZIP_MARK, named_arrays.HDF5_MARK)
    ):
        return _open_array_file(path, settings)
    return _open_parts(str(path), {"edges": [path]}, settings)


def _noting_unused(folder: AnyPath, source: Source) -> Source:
    """Add a note that names what a folder holds besides the files that `source` reads."""
    used = {os.path.abspath(str(path)) for path in source.files}

    def unused(parent: AnyPath, prefix: str) -> Iterator[str]:
        for child in streams.children(parent):
            name = os.path.abspath(str(child))
            if child.is_dir() and any(path.startswith(name + os.sep) for path in used):
                yield from unused(child, f"{prefix}{child.name}/")
            elif name not in used:
                yield prefix + child.name

    if names := list(unused(folder, "")):
        source.notes.append(f"unused files: {listed(names)}")
    flags = "--features with a table or a .npy file"
    source.overlooked += [(name, flags) for name in names if not re.search(_NOT_DATA, name)]
    return source


def _open_array_file(path: AnyPath, settings: SourceSettings) -> Source:
    source = source_of_arrays(str(path), named_arrays.open_arrays(path), settings)
    source.files.append(path)
    return _refusing_parts(source)


def _refusing_parts(source: Source) -> Source:
    if source.settings.edges or any((*source.settings.features, *source.settings.labels)):
        raise InputError(
            f"{source.name} is a whole graph, so it takes no --edges, --features or --labels.\n"
            "Leave out either the graph or those flags."
        )
    return source


def _open_folder(folder: AnyPath, settings: SourceSettings) -> Source:
    inside = streams.children(folder)
    names = {child.name for child in inside}
    for sign, opener in (
        ("raw", open_ogb),
        ("meta.yaml", dgl.open_csv_dataset),
        ("metadata.json", dgl.open_chunked),
    ):
        if sign in names:
            return _refusing_parts(opener(folder, settings))
    if config := dgl.partition_config(folder):
        return _refusing_parts(dgl.open_partition(config, settings))
    if len(inside) == 1 and inside[0].is_dir():
        return _open_folder(inside[0], settings)
    array_files = [child for child in inside if streams.suffix_of(child) in _ARRAY_FILES]
    found: dict[str, list[AnyPath]] = {}
    folders_by_role: dict[str, list[AnyPath]] = {}
    for child in inside:
        roles = (
            role for role, pattern in _PATTERNS.items() if re.search(pattern, child.name.lower())
        )
        if child not in array_files and (role := next(roles, None)):
            (found if child.is_file() else folders_by_role).setdefault(role, []).append(child)
    if isinstance(folder, Path) and not array_files:  # Spark writes each table as a folder.
        is_complete = "edges" in found and {"nodes", "features"}.intersection(found)
        found = found if is_complete else folders_by_role | found
    if "edges" in found or settings.edges:
        return _open_parts(str(folder), found, settings)
    if len(array_files) == 1:
        return _open_array_file(array_files[0], settings)
    raise InputError(
        f"{folder} is neither a finished store nor a graph in a known layout.\n"
        "Name a file in it, or give its parts with --edges, --nodes, --features and --labels."
    )


def _open_parts(name: str, found: dict[str, list[AnyPath]], settings: SourceSettings) -> Source:
    """Open a graph that consists of several files. Flags override those `found` in a folder."""
    edges: list[AnyPath] = []
    for path in [*map(Path, settings.edges)] or found.get("edges", []):
        edges += [file for file, _ in files_in(path)] if isinstance(path, Path) else [path]
    if not edges:
        raise InputError("the graph has no edges.\nGive a list of them with --edges.")
    tables: dict[str, AnyPath] = {}
    for role in ("nodes", "features", "labels"):
        given: list[AnyPath] = [Path(text) for text in getattr(settings, role)[-1:] if text]
        choices = given or found.get(role, [])
        if len(choices) > 1:
            raise InputError(
                f"{name} has both {choices[0].name} and {choices[1].name}.\nChoose with --{role}."
            )
        if choices:
            tables[role] = choices[0]
    named: dict[str, Any] = {role: (str(path),) for role, path in tables.items()}
    source = TableSource(name, edges, tables, dataclasses.replace(settings, **named))
    require_columns(settings, [source], "ignore", "categorical")
    return source
