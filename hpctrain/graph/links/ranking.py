"""Ranking the ends of each held-out edge among all other nodes, by the filtered protocol."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from hpctrain.graph.links import scoring
from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.edges import at_owners
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed

# A larger task is cut down to a sample of the sources. The candidates are never sampled.
MOST_PRODUCTS = 1 << 28
FEWEST_SOURCES = 1024
_MOST_EDGES = 1 << 20
_GIVEN_FACTOR = 16


class Ranks(NamedTuple):
    """How each held-out edge scores beside the candidates for its source."""

    sources: np.ndarray  # Edges with the same source have the same number here.
    scores: np.ndarray
    above: np.ndarray  # The number of candidates that score higher.
    tied: np.ndarray  # The number of candidates that score the same.

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each edge. As in OGB's evaluator, a tie costs half a place."""
        return 1 + self.above + self.tied / 2

    def recall(self, depth: int) -> float:
        """Return the share of a source's edges that are in its best `depth`, as a mean.

        The source's other held-out edges compete for the places. If a tie straddles the last
        place, each edge in it counts by its chance of being taken.
        """
        order = np.lexsort((-self.scores, self.sources))
        sources, scores = self.sources[order], self.scores[order]
        is_new = np.append(True, (np.diff(sources) != 0) | (np.diff(scores) != 0))
        groups = is_new.cumsum() - 1
        above = self.above[order] + np.flatnonzero(is_new)[groups]
        above -= np.searchsorted(sources, sources)
        shares = np.clip((depth - above) / (self.tied[order] + np.bincount(groups)[groups]), 0, 1)
        return float(np.mean(np.bincount(sources, shares) / np.bincount(sources)))


class Ranking:
    """Ranks the answer to each query that this rank's `edges` give among the query's candidates.

    Creating it is collective, and the shard must still have its held-out edges.

    Attributes:
        sources: The number of distinct queries that are used.
        all_sources: Their number before sampling.
    """

    def __init__(
        self, shard: Shard, ends: Ends, edges: np.ndarray, cost: int, stream: np.uint64
    ) -> None:
        guard, queries = shard.guard, at_owners(shard, ends.queries(edges), 0)
        distinct = np.unique(queries[:, 0].astype(np.int64) * 2 * ends.count + queries[:, 2])
        candidates = np.diff(ends.ranges)[distinct % (2 * ends.count)].sum()
        counts = guard.allreduce(np.array([len(distinct), len(queries), candidates]))
        self.all_sources, edge_count, products = counts.tolist()
        # A split that the user gave is often a benchmark's, whose figures should be exact.
        most = MOST_PRODUCTS * (_GIVEN_FACTOR if "splits" in shard.edge_data else 1)
        affordable = min(
            most / (products // self.all_sources * cost),
            _MOST_EDGES * self.all_sources / edge_count,
        )
        share = max(affordable, FEWEST_SOURCES / min(cost, 4)) / self.all_sources
        queries = queries[
            keyed.uniform(stream, shard.own_keys[queries[:, 0] - shard.first]) < share
        ]
        queries = np.concatenate(guard.allgather(queries))
        firsts = ends.ranges[queries[:, 2], 0]
        self._by_type = [
            _TypeRanking(shard, ends, queries[firsts == first]) for first in np.unique(firsts)
        ]
        self.sources = sum(len(entry.queries) for entry in self._by_type)

    def ranks(self, decoder: Decoder, outputs: NodeRows) -> Ranks:
        """Return the same result on every rank. Collective."""
        found, done = [], 0
        for entry in self._by_type:
            ranks = entry.ranks(decoder, outputs)
            found.append(ranks._replace(sources=ranks.sources + done))
            done += len(entry.queries)
        return Ranks(*map(np.concatenate, zip(*found, strict=True)))


class _TypeRanking:
    """The queries that have the same candidates. `rows` has a node, an answer and a kind."""

    def __init__(self, shard: Shard, ends: Ends, rows: np.ndarray) -> None:
        self._shard, self._candidate_count = shard, len(ends.candidates(rows[0, 2]))
        rows = rows[np.lexsort((rows[:, 2], rows[:, 0]))]
        is_new = np.diff(rows[:, ::2], axis=0, prepend=-1).any(axis=1)
        self.queries, self._source_of = rows[is_new][:, ::2], is_new.cumsum() - 1
        self._destinations, self._relations = rows[:, 1], ends.decoder_rows(self.queries[:, 1])
        self._candidates = scoring.Candidates(shard, ends, self.queries)

    def ranks(self, decoder: Decoder, outputs: NodeRows) -> Ranks:
        shard, guard, source_of = self._shard, self._shard.guard, self._source_of
        sources = scoring.fetch_queries(
            shard, decoder, outputs, self.queries[:, 0], self._relations
        )
        scores = guard.allreduce(self._own_scores(decoder, sources, outputs.own))
        thresholds = torch.from_numpy(scores).to(sources.device)
        numbers = torch.from_numpy(source_of).to(sources.device)
        counts = torch.zeros(2, len(scores), dtype=torch.float64, device=sources.device)
        firsts = np.searchsorted(source_of, np.arange(len(sources) + 1)).tolist()
        with guard.internals.busy("ranking the held-out edges"):
            for tile in self._candidates.tiles(decoder, sources, outputs.own):
                stop, step = firsts[tile.sources.stop], len(tile.scores) * decoder.cost
                for start in range(firsts[tile.sources.start], stop, step):
                    span = slice(start, min(start + step, stop))
                    rows = tile.scores.index_select(0, numbers[span] - tile.sources.start)
                    # Sums of floats are much faster than counts of booleans.
                    signs = rows.sub_(thresholds[span, None]).sign_()
                    counts[0, span] += signs.sum(1)
                    counts[1, span] += signs.abs_().sum(1)
        balance, unequal = guard.allreduce(counts.cpu().numpy())
        return Ranks(source_of, scores, (unequal + balance) / 2, self._candidate_count - unequal)

    def _own_scores(self, decoder: Decoder, sources: torch.Tensor, own: torch.Tensor) -> np.ndarray:
        """Return the scores of the edges whose destination is on this rank, and otherwise 0."""
        rows = self._destinations - self._shard.first
        scores = np.zeros(len(rows), np.float32)
        mine = np.flatnonzero((rows >= 0) & (rows < len(own)))
        step = max(1, scoring.TILE_VALUES // own.shape[1])
        for start in range(0, len(mine), step):
            chunk = mine[start : start + step]
            left, right = sources[self._source_of[chunk]], own[rows[chunk].astype(np.int64)]
            scores[chunk] = scoring.pair_scores(decoder, left, right.to(left))
        return scores
