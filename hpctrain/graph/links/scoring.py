"""Scoring some sources against all of a rank's destinations, a tile at a time.

Scores that are compared are computed in float64 and then rounded to float32. Nodes with equal
outputs therefore tie, although a matrix product rounds differently in different places of a tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.edges import at_owners, edges_from, edges_into
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard

TILE_VALUES = 1 << 18  # A tile fits in a core's cache.
_GPU_FACTOR = 64


class Tile(NamedTuple):
    """The scores of consecutive sources with some of this rank's nodes. A known pair has -inf."""

    sources: slice
    rows: np.ndarray  # These are positions among this rank's nodes.
    scores: torch.Tensor


@torch.no_grad()
def pair_scores(decoder: Decoder, left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """Return the score of each row of `left` with the same row of `right`."""
    return decoder.pairs(left.double(), right.double()).float().cpu().numpy()


@torch.no_grad()
def fetch_queries(
    shard: Shard, decoder: Decoder, outputs: NodeRows, nodes: np.ndarray, relations: np.ndarray
) -> torch.Tensor:
    """Return the decoder's left rows for any nodes and its rows of `relations`. Collective."""
    rows = outputs.fetch(shard.to_ids(nodes)).to(shard.indices.device)
    return decoder.related(rows.double(), relations)


def fetch_scores(
    shard: Shard, decoder: Decoder, outputs: NodeRows, pairs: np.ndarray
) -> np.ndarray:
    """Score rows of a source, a destination and the decoder's row of a relation. Collective."""
    left = fetch_queries(shard, decoder, outputs, pairs[:, 0], pairs[:, 2])
    return pair_scores(decoder, left, outputs.fetch(shard.to_ids(pairs[:, 1])).to(left))


class Candidates:
    """The nodes on this rank that are new answers to some queries. Creating it is collective.

    `queries` has sorted, distinct rows of a node and a kind, and all ranks pass the same. Their
    kinds have the same candidates. An answer is known if the shard now has that edge or, except
    among triples, if it is the node itself.
    """

    def __init__(self, shard: Shard, ends: Ends, queries: np.ndarray) -> None:
        self._shard, self._keys = shard, ends.candidates(queries[0, 1])
        nodes, asks_source = queries[:, 0], queries[:, 1] >= ends.count
        is_own = (nodes >= shard.first) & (nodes < shard.first + shard.count)
        found = [np.empty((0, 3), nodes.dtype), *edges_from(shard, nodes[~asks_source])]
        if not ends.are_triples:
            found.append(queries[is_own][:, [0, 0, 1]])
        if asks_source.any():
            into = (edges for _, edges in edges_into(shard, np.unique(nodes[asks_source & is_own])))
            edges = at_owners(shard, np.concatenate([found[0], *into]).astype(np.int64), 0)
            found.append(edges[:, [1, 0, 2]] + (0, 0, ends.count))
        known, rows = np.concatenate(found).astype(np.int64), self._rows()
        codes = nodes.astype(np.int64) * 2 * ends.count + queries[:, 1]
        asked, answers = known[:, 0] * 2 * ends.count + known[:, 2], known[:, 1] - shard.first
        is_used = np.isin(asked, codes) & np.isin(answers, rows)
        # Each row has a position in `queries`, and a position in `_rows()`.
        known = np.stack([codes.searchsorted(asked), rows.searchsorted(answers)], axis=1)[is_used]
        self._known = known[np.argsort(known[:, 0])]

    def _rows(self) -> np.ndarray:
        keys = self._shard.own_keys
        return np.flatnonzero((keys >= self._keys.start) & (keys < self._keys.stop))

    @torch.no_grad()
    def tiles(self, decoder: Decoder, sources: torch.Tensor, own: torch.Tensor) -> Iterator[Tile]:
        """Yield all scores, given the queries' rows and the outputs of this rank's nodes."""
        pairs = max(1, TILE_VALUES * (_GPU_FACTOR if sources.is_cuda else 1) // decoder.cost)
        height = max(1, min(len(sources), math.isqrt(pairs) // 2))
        width, rows = min(pairs // height, TILE_VALUES // 16), self._rows()
        firsts = range(0, len(rows), width)
        for top in range(0, len(sources), height):
            left = sources[top : top + height].double()
            known = self._known[slice(*np.searchsorted(self._known[:, 0], [top, top + height]))]
            known = known[np.argsort(known[:, 1])]
            bounds = np.searchsorted(known[:, 1], [*firsts, len(rows)]).tolist()
            for first, low, high in zip(firsts, bounds, bounds[1:], strict=False):
                chunk = rows[first : first + width]
                right = own.index_select(0, torch.from_numpy(chunk).to(own.device))
                scores = decoder(left, right.to(left)).float()
                if low < high:
                    places = torch.from_numpy(known[low:high] - (top, first)).to(scores.device)
                    scores[places[:, 0], places[:, 1]] = -math.inf
                yield Tile(slice(top, top + len(left)), chunk, scores)
