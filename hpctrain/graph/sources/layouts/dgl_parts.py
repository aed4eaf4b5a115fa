"""The folder that `dgl.distributed.partition_graph` writes, read as one graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.array_source import ArraySource
from hpctrain.graph.sources.layouts import dgl_files
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.typed.arrays import node_arrays, relation_in
from hpctrain.graph.sources.typed.source import EdgeList
from hpctrain.graph.sources.typed.tables import typed_source
from hpctrain.tables.formats.arrays import Joined, Sliced
from hpctrain.tables.formats.named_arrays import NamedArrays

Spans = list[list[int]]  # DGL's ids of one type are a range in each part.


class _RelationEdges:
    """A relation's edges as a sliceable (2, edges) array, of which one part is in memory."""

    dtype = np.dtype(np.int64)

    def __init__(self, spans: Spans, read_part: Callable[[int], np.ndarray]) -> None:
        self._ends, self._read_part = _offsets(spans), read_part
        self.shape = 2, int(self._ends[-1])

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        start, stop, _ = (*index, slice(None))[1].indices(self.shape[1])
        lows, highs = np.maximum(self._ends[:-1], start), np.minimum(self._ends[1:], stop)
        pieces = [
            self._read_part(part)[:, lows[part] - self._ends[part] : highs[part] - self._ends[part]]
            for part in np.flatnonzero(lows < highs).tolist()
        ]
        return np.hstack([np.empty((2, 0), np.int64), *pieces])[index[0]]


def _offsets(spans: Spans) -> np.ndarray:
    return np.cumsum([0, *(stop - start for start, stop in spans)])


def build(folder: Path, settings: SourceSettings, config: Mapping[str, Any]) -> Source:
    """Return the graph that a partition's JSON file describes."""
    entries = [config[f"part-{part}"] for part in range(config["num_parts"])]
    if "part_graph" not in entries[0]:
        raise InputError(
            f"{folder} has only GraphBolt's form of its parts, which is a pickle.\n"
            "Partition the graph again without use_graphbolt."
        )
    node_map, edge_map = config["node_map"], config["edge_map"]
    paths = {
        key: [folder / entry[key] for entry in entries]
        for key in ("part_graph", "node_feats", "edge_feats")
    }
    originals = [path.with_name("orig_nids.dgl") for path in paths["part_graph"]]
    originals = originals if all(path.exists() for path in originals) else []
    tensors = {key: _joined(paths[key]) for key in ("node_feats", "edge_feats")}
    tensors["node_feats"] |= {f"{key}/node_ids": ids for key, ids in _joined(originals).items()}

    def arrays_of(kind: str, owner: str) -> NamedArrays:
        pairs = ((key.partition("/"), array) for key, array in tensors[kind].items())
        return {name: array for (prefix, _, name), array in pairs if prefix == owner}

    @functools.lru_cache(maxsize=1)
    def read_part(key: str, relation: Relation, part: int) -> np.ndarray:
        path, (start, stop) = paths["part_graph"][part], edge_map[key][part]
        graph = dgl_files.read_graph(path)
        try:
            ids, nodes = graph.edge_data["_ID"], graph.node_data["_ID"]
            is_own = (graph.edge_data["inner_edge"] != 0) & (ids >= start) & (ids < stop)
            own = np.flatnonzero(is_own)[np.argsort(ids[is_own])]
            ends = nodes[graph.src[own]], nodes[graph.dst[own]]
        except (LookupError, ValueError):
            ends = (np.empty(0),) * 2
        if len(ends[0]) != stop - start:
            raise InputError(
                f"{path} does not have the {stop - start:,} edges of {key} that the JSON file "
                "gives it.\nCopy the whole folder again."
            )
        pairs = zip(ends, relation[::2], strict=True)
        return np.stack([_within_type(ids, node_map[node_type]) for ids, node_type in pairs])

    edges: dict[Relation, NamedArrays] = {}
    for key, spans in edge_map.items():
        if (relation := relation_in(key)) is None and len(node_map) > 1:
            raise InputError(
                f"{folder} does not give the node types of the relation {key!r}.\n"
                "Run DGL's change_etype_to_canonical_etype.py on its JSON file."
            )
        relation = relation or Relation(next(iter(node_map)), key, next(iter(node_map)))
        ends = _RelationEdges(spans, functools.partial(read_part, key, relation))
        edges[relation] = arrays_of("edge_feats", key) | {
            "edge_index": Sliced(f"{folder}: {key}", ends)
        }
    counts = {node_type: int(_offsets(spans)[-1]) for node_type, spans in node_map.items()}
    name = str(folder)
    source: Source
    if len(counts) == len(edges) == 1:
        ((node_type, count),), (own,) = counts.items(), edges.values()
        own = {key if key == "edge_index" else f"edge_{key}": own[key] for key in own}
        source = ArraySource(name, arrays_of("node_feats", node_type) | own, settings, count=count)
    else:
        types: dict[str, Source] = {
            node_type: node_arrays(
                name, node_type, arrays_of("node_feats", node_type), settings, count
            )
            for node_type, count in counts.items()
        }
        lists = [
            EdgeList(relation, ArraySource(f"{name}, {relation}", arrays, settings))
            for relation, arrays in edges.items()
        ]
        source = typed_source(name, settings, types, lists)
    source.files += [*itertools.chain(*paths.values()), *originals]
    source.notes.append(f"a DGL partition of {len(entries):,} parts")
    if not originals and "ids" not in dict(settings.key):
        source.notes.append(
            "warning: DGL has renumbered the nodes, and predictions will have its new ids.\n"
            "Translate them with the result of return_mapping=True or, if a node feature holds "
            "your own ids, name it with --key ids=NAME."
        )
    return source


def _joined(paths: list[Path]) -> NamedArrays:
    pieces: dict[str, list[Any]] = {}
    for path in paths:
        for key, array in dgl_files.read_tensors(path).items():
            pieces.setdefault(key, []).append(Sliced(f"{path}: {key}", array))
    return {key: Joined(arrays) for key, arrays in pieces.items()}


def _within_type(ids: np.ndarray, spans: Spans) -> np.ndarray:
    """Turn DGL's ids, which count all nodes, into ids that count one type. Others become -1."""
    starts, stops = np.array(spans).T
    parts = np.searchsorted(stops, ids, "right").clip(max=len(spans) - 1)
    is_own = (ids >= starts[parts]) & (ids < stops[parts])
    return np.where(is_own, ids - starts[parts] + _offsets(spans)[parts], -1)
