"""The metrics of a split that came with its own negatives, as OGB's evaluator defines them."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.evaluation import scores_of
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.storage import hdf5

_CHUNK_PAIRS = 1 << 18
_SHARED_DEPTHS = (20, 50, 100)


class GivenNegatives:
    """Scores the split `name` of a store's file of negatives. Each rank takes a range of edges."""

    def __init__(self, shard: Shard, ends: Ends, path: Path, name: str) -> None:
        self._shard, self._path, self._name, self._ends = shard, path, name, ends
        with hdf5.open_file(path) as file:
            shapes = {kind: dataset.shape for kind, dataset in file[name].items()}
        self.are_shared = "shared" in shapes
        self._kinds = [kind for kind in ("tails", "heads") if kind in shapes]
        count = shapes["shared"][0] if self.are_shared else shapes[self._kinds[0]][1]
        self._width = 1 if self.are_shared else 1 + count
        self.notes = [
            f"each {name} edge is ranked among the data set's own {count:,} negatives"
            + ", which all edges share" * self.are_shared
        ]

    def metrics(
        self, decoder: Decoder, outputs: NodeRows, depths: list[tuple[str, int]]
    ) -> dict[str, float]:
        """Return the metrics, given the outputs of all nodes. Collective."""
        guard, counts, is_finite = self._shard.guard, [np.empty((3, 0))], True

        def scores(src: np.ndarray, dst: np.ndarray, kinds: np.ndarray) -> np.ndarray:
            nonlocal is_finite
            src, dst, rows = np.broadcast_arrays(src, dst, self._ends.decoder_rows(kinds))
            nodes = self._shard.nodes_of(np.concatenate([src.ravel(), dst.ravel()])).reshape(2, -1)
            found = scores_of(self._shard, decoder, outputs, np.stack([*nodes, rows.ravel()], 1))
            is_finite &= bool(np.isfinite(found).all())
            return found.reshape(src.shape)

        with hdf5.open_file(self._path) as file:
            group = file[self._name]
            if self.are_shared:
                pairs = (group["shared"][span] for span in self._spans(len(group["shared"])))
                own = [scores(chunk[:, 0], chunk[:, 1], np.zeros(1, np.int64)) for chunk in pairs]
                shared = np.sort(np.concatenate(guard.allgather(np.concatenate([[], *own]))))
            for span in self._spans(len(group["edges"])):
                is_used = np.isin((edges := group["edges"][span])[:, 2], self._ends.targets)
                src, dst, relations = edges[is_used].T[..., None]
                if self.are_shared:
                    positives = scores(src, dst, relations)
                    sides = (
                        np.searchsorted(shared, positives[:, 0], side) for side in ("right", "left")
                    )
                    total = np.full(len(positives), len(shared))
                    counts.append(np.stack([*(total - below for below in sides), total]))
                for kind in self._kinds:
                    others = group[kind][span][is_used]
                    known, answers, kinds = src, dst, relations
                    if kind == "heads":
                        known, answers, kinds = dst, src, relations + self._ends.count
                    found = scores(known, np.hstack([answers, others]), kinds)
                    positives, negatives = found[:, :1], found[:, 1:]
                    masks = negatives > positives, negatives >= positives, negatives == negatives
                    counts.append(np.stack([mask.sum(axis=1) for mask in masks]))
        above, at_least, total = np.hstack(counts)
        ranks = 1 + (above + at_least) / 2
        values = {"mrr": 1 / ranks}
        wanted = {depth for name, depth in depths if name == "hits"}
        for depth in sorted(wanted.union(_SHARED_DEPTHS if self.are_shared else ())):
            # Among shared negatives a tie is a miss. Otherwise it costs half a place.
            values[f"hits@{depth}"] = at_least < depth if self.are_shared else ranks <= depth
        values["auc"] = 1 - (ranks - 1) / total.clip(1)
        count, *sums = guard.allreduce(
            np.array([len(ranks), *(v.sum() for v in values.values())], float)
        )
        divisor = count if count and guard.allreduce(is_finite, "min") else math.nan
        return {name: float(value / divisor) for name, value in zip(values, sums, strict=True)}

    def _spans(self, count: int) -> list[slice]:
        """Return this rank's chunks of `count` rows. All ranks have equally many."""
        guard, step = self._shard.guard, max(1, _CHUNK_PAIRS // self._width)
        share = -(-count // guard.size)
        first, stop = min(count, guard.rank * share), min(count, (guard.rank + 1) * share)
        starts = range(first, first + share, step)
        return [slice(min(start, stop), min(start + step, stop)) for start in starts]
