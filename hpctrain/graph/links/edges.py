"""The edges into a rank's nodes: going through them, and looking edges up.

A list of edges is an array of shape (n, 3). Each row has a source and a destination, as store ids,
and the number of a relation.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from hpctrain.graph.sampling.shard import Shard

CHUNK_EDGES = 1 << 20


def edges_at(shard: Shard, indptr: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the edges at some positions among the own edges, whose offsets are `indptr`."""
    positions = torch.from_numpy(places.astype(np.int64)).to(
        shard.indices.device, non_blocking=True
    )
    sources = shard.indices.index_select(0, positions + shard.indptr[shard.own.start]).cpu().numpy()
    relations, edges = shard.own_edge_data("relations"), np.zeros((len(places), 3), sources.dtype)
    edges[:, 0], edges[:, 1] = sources, _rows_of(indptr, places) + shard.first
    if relations is not None:
        edges[:, 2] = relations[places]
    return edges


def edges_into(shard: Shard, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the positions and the list of the edges into some own nodes, in chunks."""
    indptr, _ = shard.own_edges()
    starts = indptr[nodes - shard.first]
    offsets = np.append(0, (indptr[nodes - shard.first + 1] - starts).cumsum())
    for start in range(0, offsets[-1], CHUNK_EDGES):
        places = np.arange(start, min(start + CHUNK_EDGES, offsets[-1]))
        places += (starts - offsets[:-1])[_rows_of(offsets, places)]
        yield places, edges_at(shard, indptr, places)


def edges_from(shard: Shard, nodes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the edges from any `nodes` into this rank's nodes, in chunks."""
    indptr, sources = shard.own_edges()
    for start in range(0, len(sources), CHUNK_EDGES):
        is_from = np.isin(sources[start : start + CHUNK_EDGES], nodes)
        yield edges_at(shard, indptr, start + np.flatnonzero(is_from))


def at_owners(shard: Shard, edges: np.ndarray, end: int = 1) -> np.ndarray:
    """Send edges to the owners of their sources (0) or of their destinations (1). Collective."""
    return shard.route(edges[:, end].copy()).push(np.ascontiguousarray(edges))


def are_edges(shard: Shard, edges: np.ndarray) -> np.ndarray:
    """Return whether the graph has each of `edges`. Collective."""
    route = shard.route(edges[:, 1].copy())
    return route.reply(find_own(shard, route.push(np.ascontiguousarray(edges)))[0])


def find_own(
    shard: Shard, edges: np.ndarray, mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return which of `edges` are among the own edges, and the positions of all their copies.

    With `mask`, only the own edges for which it is true count.
    """
    nodes, relations = np.unique(edges[:, 1]), int(edges[:, 2].max(initial=0)) + 2

    def codes(rows: np.ndarray) -> np.ndarray:
        lists = np.searchsorted(nodes, rows[:, 1]) * relations + rows[:, 2].clip(max=relations - 1)
        return lists * shard.nodes + rows[:, 0]

    wanted, inverse = np.unique(codes(edges), return_inverse=True)
    is_edge, positions = np.zeros(len(wanted), bool), [np.empty(0, np.int64)]
    for places, existing in edges_into(shard, nodes):
        nearest = np.searchsorted(wanted, found := codes(existing)).clip(max=len(wanted) - 1)
        matches = (wanted[nearest] == found) & (True if mask is None else mask[places])
        is_edge[nearest[matches]] = True
        positions.append(places[matches])
    return is_edge[inverse], np.concatenate(positions)


def _rows_of(indptr: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.searchsorted(indptr, places, "right") - 1
