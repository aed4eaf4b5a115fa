"""The metrics of link prediction on one split's held-out edges."""

from __future__ import annotations

import math
import re

import numpy as np

from hpctrain.graph.links import scoring
from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.edges import are_edges
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.ranking import Ranking
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed, pooled

MOST_AUC_EDGES = 1 << 20
_CHUNK_PAIRS = 1 << 14
_DRAWS = 64  # An edge gets no negative if this many draws all give real edges.
_DEPTHS = (("hits", 1), ("hits", 3), ("hits", 10), ("recall", 10))


def depths(watch: str | None) -> list[tuple[str, int]]:
    """Return the name and K of each hits@K and recall@K to report, given the value of --watch."""
    asked = re.fullmatch(r"(?:val|test)_(hits|recall)@([1-9]\d*)(:\w+)?", watch or "")
    return sorted({*_DEPTHS, *([(asked[1], int(asked[2]))] if asked else [])})


class Evaluation:
    """Scores the held-out `edges` of the split `name`, of which some rank must have one.

    Creating it is collective, and the shard must still have its held-out edges.

    Attributes:
        count: The number of edges on all ranks.
        notes: A line for each metric that is estimated from a sample.
    """

    def __init__(
        self, shard: Shard, ends: Ends, name: str, edges: np.ndarray, cost: int, seed: int
    ) -> None:
        self._shard, self.notes = shard, []
        self.count = shard.guard.allreduce(len(edges))
        self._ranking = ranking = Ranking(shard, ends, edges, cost, keyed.key(seed, name, "ranked"))
        if ranking.sources < ranking.all_sources:
            self.notes.append(
                f"{name}_mrr, hits and recall are estimated from the edges of "
                f"{ranking.sources:,} of the {ranking.all_sources:,} sources, each ranked "
                "among all candidates"
            )

        streams = keyed.bits(keyed.key(seed, name), shard.keys_of(edges[:, 0].copy()))
        streams += edges[:, 2].astype(np.uint64)
        draws = keyed.bits(streams, shard.own_keys[edges[:, 1] - shard.first])
        if self.count > MOST_AUC_EDGES:
            is_used = keyed.uniform(keyed.key("auc"), draws) < MOST_AUC_EDGES / self.count
            edges, draws = edges[is_used], draws[is_used]
            used = shard.guard.allreduce(len(edges))
            self.notes.append(f"{name}_auc is estimated from {used:,} of the {self.count:,} edges")
        negatives = negatives_of(shard, ends, edges, draws)
        self._has_negative = negatives[:, 1] >= 0
        self._pairs = np.concatenate([edges, negatives[self._has_negative]])
        self._pairs[:, 2] = ends.decoder_rows(self._pairs[:, 2])

    def metrics(
        self, decoder: Decoder, outputs: NodeRows, depths: list[tuple[str, int]]
    ) -> dict[str, float]:
        """Return the metrics, given the outputs of all nodes. Collective."""
        guard, scores = self._shard.guard, scores_of(self._shard, decoder, outputs, self._pairs)
        ranked = self._ranking.ranks(decoder, outputs)
        results = {"mrr": float(np.mean(1 / ranked.ranks))}
        for name, depth in depths:
            hits = float(np.mean(ranked.ranks <= depth))
            results[f"{name}@{depth}"] = hits if name == "hits" else ranked.recall(depth)
        # A comparison with NaN is false, so a model that has diverged would get some rank.
        is_finite = bool(np.isfinite(scores).all()) and math.isfinite(outputs.own.sum())
        if not guard.allreduce(is_finite, "min"):
            results = dict.fromkeys(results, math.nan)
        positive, negative = np.split(scores.astype(np.float64), [len(self._has_negative)])
        auc = pooled.auc(guard, scores, np.arange(len(scores)) < len(positive))
        loss = pooled.mean(guard, np.logaddexp(0, negative - positive[self._has_negative]))
        return results | {"auc": auc, "loss": loss}


def scores_of(shard: Shard, decoder: Decoder, outputs: NodeRows, pairs: np.ndarray) -> np.ndarray:
    """Return the scores of any number of the rows that `fetch_scores` takes. Collective."""
    scores = np.empty(len(pairs), np.float32)
    for start in range(0, shard.guard.allreduce(len(pairs), "max"), _CHUNK_PAIRS):
        chunk = slice(start, start + _CHUNK_PAIRS)
        scores[chunk] = scoring.fetch_scores(shard, decoder, outputs, pairs[chunk])
    return scores


def negatives_of(shard: Shard, ends: Ends, edges: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Give each edge a random destination with which it is not an edge, or -1. Collective."""
    found, pending = edges.copy(), np.arange(len(edges))
    found[:, 1] = -1
    for _ in range(_DRAWS):
        pairs = edges[pending]
        pairs[:, 1] = ends.draw(shard, draws, pairs[:, 2])
        is_real = are_edges(shard, pairs) | (pairs[:, 0] == pairs[:, 1])
        found[pending[~is_real]] = pairs[~is_real]
        pending, draws = pending[is_real], keyed.mix(draws[is_real] + keyed.GAMMA)
        if not shard.guard.allreduce(len(draws)):
            break
    return found
