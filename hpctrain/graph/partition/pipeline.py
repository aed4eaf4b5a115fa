"""The stages of an import, in order. All ranks share them, and each rank owns a range of nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hpctrain.graph.graph_types import NodeType
from hpctrain.graph.partition import adjacency, assign, edge_data
from hpctrain.graph.partition.adjacency import Graph
from hpctrain.graph.partition.draft import Draft
from hpctrain.graph.partition.parts import Contents, write_negatives, write_parts
from hpctrain.graph.partition.workspace import Ranges, Workspace, offsets_of
from hpctrain.graph.settings import PartitionSettings
from hpctrain.graph.sources import sharing
from hpctrain.graph.sources.nodes.joining import NodeShare, join_types
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.turns import failing_together
from hpctrain.graph.store import NEGATIVES, SPLITS
from hpctrain.text import counted, show

_BYTES_PER_OWN_NODE = 120


def run_stages(
    work: Workspace, draft: Draft, source: Source, settings: PartitionSettings
) -> dict[str, Any]:
    """Write the draft's parts. Return the manifest's entries on rank 0. Collective."""
    guard, parts = work.guard, settings.num_parts or work.guard.size
    undirected = settings.undirected or source.undirected
    ranges, nodes, ids, about = _read_nodes(work, source)
    layout = source.edge_layout()
    types = [NodeType(**entry) for entry in about.get("node_types", ())]
    types = types or [NodeType("", ranges.count, about["features"])]

    if edges := draft.facts("edges"):
        ids.clear()
        if guard.rank == 0:
            stage = "assigning the nodes to parts" if draft.facts("parts") else "sorting the edges"
            show(f"continuing an earlier import, which had finished {stage}")
        graph = _load_lists(work, draft, ranges, "indices", adjacency.id_type(ranges.count), 1)
        columns = {
            name: _load_lists(work, draft, ranges, name, np.dtype(np.int32), words)
            for name, words in edge_data.words_of(layout).items()
        }
        source.notes[:], source.schema = edges["notes"], edges["schema"]
    else:
        files = {name: draft.new_file(name) for name in ("indices", *layout)}
        chunks = _counting(work, sharing.read_edges(guard, source, ids, layout))
        columns, relations, digest = {}, list[dict[str, Any]](), 0
        if layout:
            graph, stats, columns, relations, digest = edge_data.build(
                work, ranges, chunks, layout, source.relations, undirected, files
            )
        else:
            graph, stats = adjacency.build(work, ranges, chunks, undirected, files["indices"])
        ids.clear()
        if not about["features"] and not source.relations:
            source.warn_of_overlooked_features()
        isolated = adjacency.count_isolated(work, graph, stats.is_symmetric and not layout)
        source.notes += _describe(stats, isolated, undirected, layout)
        is_simple = undirected or (stats.is_symmetric and not stats.duplicates)
        edges = {
            "stored": stats.stored,
            "is_simple": is_simple and not layout,
            "digest": _digest(work, graph, nodes) + f" {digest}" * bool(layout),
            "relations": relations,
            "notes": source.notes,
            "schema": source.schema,
        }
        draft.save("edges", edges, degrees=graph.degrees(), **files)

    if draft.facts("parts"):
        own = ranges.first, ranges.stop
        assignment = draft.array("parts", "assignment", np.int32).read(*own)
        new_ids = draft.array("parts", "new_ids", graph.dtype).read(*own)
    else:
        needs_copy = not edges["is_simple"] and assign.uses_metis(ranges.count, parts, settings)
        simple = adjacency.symmetric_copy(work, graph) if needs_copy else graph
        assignment, clusters = assign.assign_parts(
            work, simple, graph.degrees(), nodes.split == 1, parts, settings
        )
        if needs_copy:
            simple.discard()
        new_ids = assign.number_nodes(work, ranges, assignment, clusters, parts)
        del clusters
        draft.save("parts", {"parts": parts}, assignment=assignment, new_ids=new_ids)

    splits = guard.allreduce(np.array([np.count_nonzero(nodes.split == n) for n in (1, 2, 3)]))
    contents = Contents(graph, nodes, types, layout, columns)
    sizes, receipts, digest = write_parts(
        work, draft.store, source, contents, assignment, new_ids, parts
    )
    marks = f"{edges['digest']} {digest}"
    if source.relations:
        about["relations"] = edges["relations"]
        marks += f" {[list(entry[:3]) for entry in types]} {list(map(list, source.relations))}"
    if guard.rank == 0 and any(len(arrays) > 1 for arrays in source.negatives.values()):
        receipts[NEGATIVES] = write_negatives(draft.store / NEGATIVES, source, graph.dtype)
        marks += f" {receipts[NEGATIVES]['xxh3_128']}"
    return {
        "format": 2 if layout else 1,
        "undirected": undirected,
        "nodes": ranges.count,
        "edges": edges["stored"],
        **about,
        **({"edge_data": layout} if layout else {}),
        "schema": source.schema,
        "splits": dict(zip(SPLITS, splits.tolist(), strict=True)),
        "parts": sizes,
        "fingerprint": xxhash.xxh3_128_hexdigest(marks.encode()),
        "files": dict(sorted(receipts.items())),
    }


def _read_nodes(
    work: Workspace, source: Source
) -> tuple[Ranges, NodeShare, list[NodeIds], dict[str, Any]]:
    """Return the ranks' ranges, this rank's nodes, each type's ids, and facts about all nodes."""
    guard = work.guard
    with guard.internals.busy("reading the nodes"):
        types = source.nodes(guard)
    ranges = Ranges.even(guard, sum(nodes.ids.count for nodes in types))
    labels = next((nodes.labels for nodes in types if nodes.labels), None)
    about = {
        "nodes": ranges.count,
        "task": labels and labels.task,
        "label_names": labels.names if labels else [],
        "features": source.width,
    }
    if source.node_types:
        about["node_types"] = [entry._asdict() for entry in source.node_types]
        about["labelled_type"] = source.labelled_type
    table = ranges.count * adjacency.id_type(ranges.count).itemsize // len(work.hosts.members)
    work.reserved = _BYTES_PER_OWN_NODE * ranges.size + table
    with failing_together(guard):
        work.budget.require(
            work.reserved,
            f"partitioning {source.name}",
            "Run it on more nodes, or on a node with more memory.",
        )
    share = join_types(Shares(guard, ranges.bounds), types)
    return ranges, share, [nodes.ids for nodes in types], about


def _counting(
    work: Workspace, chunks: Iterator[Sequence[np.ndarray]]
) -> Iterator[Sequence[np.ndarray]]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += work.running_total(len(chunk[0]))[1]
        work.progress(f"reading the edges, {done:,} so far")


def _describe(
    stats: adjacency.EdgeStats, isolated: int, undirected: bool, layout: Mapping[str, int]
) -> Iterator[str]:
    are_dropped = stats.duplicates and (undirected or "splits" in layout)
    yield (
        f"{counted(stats.given, 'edge')} read, with {counted(stats.duplicates, 'duplicate')}"
        f"{' (dropped)' * bool(are_dropped)}, "
        f"{counted(stats.loops, 'self-loop')} and {counted(isolated, 'isolated node')}"
    )
    if not stats.is_symmetric and "relations" in layout:
        yield (
            "warning: some relations have no reverse, so their messages pass from source to "
            "destination only.\nTo add a reverse of each relation, pass --undirected."
        )
    elif not stats.is_symmetric:
        yield (
            "warning: the edges look one-directional, so messages pass from source to destination "
            "only.\nIf the graph is undirected, pass --undirected."
        )


def _digest(work: Workspace, graph: Graph, nodes: NodeShare) -> str:
    """Return on rank 0 the hash of the whole graph's indptr, indices, splits and labels.

    Runs identify their graph by it, so it must stay as it is. The hash can only be computed in
    order, so the ranks' pieces pass through rank 0 one at a time.
    """
    guard, digest = work.guard, xxhash.xxh3_128(np.zeros(1, np.int64).data)

    def offsets(before: int) -> Iterator[np.ndarray]:
        for piece in graph.pieces():
            yield piece.indptr[1:] + before
            before += len(piece.indices)

    def per_node(array: np.ndarray) -> Iterator[np.ndarray]:
        starts = ((piece.first - graph.ranges.first, piece.nodes) for piece in graph.pieces())
        return (array[start : start + count] for start, count in starts)

    counts, nothing = guard.allgather(sum(1 for _ in graph.pieces())), np.empty(0, np.uint8)
    for arrays in (
        offsets(work.running_total(graph.edges)[0]),
        (piece.indices for piece in graph.pieces()),
        per_node(nodes.split),
        per_node(nodes.split if nodes.labels is None else nodes.labels),
    ):
        for sender in np.repeat(np.arange(guard.size), counts):
            data = next(arrays).reshape(-1).view(np.uint8) if sender == guard.rank else nothing
            if sender:
                lengths = len(data) * (np.arange(guard.size) == 0)
                data, _ = guard.internals.exchange_rows(data, lengths)
            digest.update(data.data)
    return digest.hexdigest()


def _load_lists(
    work: Workspace, draft: Draft, ranges: Ranges, name: str, dtype: np.dtype[Any], width: int
) -> Graph:
    """Load a saved array that has `width` values for each edge."""
    graph, values = Graph(work, ranges, dtype), draft.array("edges", name, dtype)
    lengths = width * draft.array("edges", "degrees", np.int64).read(ranges.first, ranges.stop)
    indptr = offsets_of(lengths) + work.running_total(int(lengths.sum()))[0]
    for _, first, count in ranges.own_buckets():
        row = first - ranges.first
        graph.append(lengths[row : row + count], values.read(indptr[row], indptr[row + count]))
    return graph
