"""The link training of version 0.1.0, with which the runs that it started continue."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from hpctrain.graph.links.evaluation import scores_of
from hpctrain.graph.links.task import LinkTask
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Sampler
from hpctrain.graph.sampling.seeds import SeedBatches
from hpctrain.graph.tasks import Minibatch
from hpctrain.numerics import keyed, pooled
from hpctrain.numerics.indexing import take
from hpctrain.runs.position.loader import ResumableLoader
from hpctrain.text import counted


class PerNodeLinkTask(LinkTask):
    """An epoch pairs each node with one neighbour and one random node. No edge is hidden.

    The evaluation is that version's too. Otherwise its scores could not be compared with the run's
    earlier ones to find the best epoch.
    """

    watched_metric = "val_auc"
    _holds_out_duplicates = True

    def _prepare_evaluations(self, held_out: dict[str, np.ndarray]) -> None:
        shard, self._evaluations, self._pairs = self._shard, {}, {}
        for name, edges in held_out.items():
            streams = keyed.bits(
                keyed.key(self._settings.seed, name), shard.keys_of(edges[:, 0].copy())
            )
            draws = keyed.bits(streams, shard.own_keys[edges[:, 1] - shard.first])
            others = shard.nodes_of((draws % np.uint64(shard.nodes)).astype(np.int64))
            self._pairs[name] = np.concatenate([edges, np.column_stack([others, edges[:, 1:]])])

    def scores(self, outputs: NodeRows) -> dict[str, float]:
        guard, results = self._shard.guard, {}
        for name, pairs in self._pairs.items():
            scores = scores_of(self._shard, self.decoder, outputs, pairs).astype(np.float64)
            is_link = np.arange(len(pairs)) < len(pairs) // 2
            losses = np.logaddexp(0, np.where(is_link, -scores, scores))
            results[f"{name}_auc"] = pooled.auc(guard, scores, is_link)
            results[f"{name}_loss"] = pooled.mean(guard, losses)
        return results

    def _fit_batch_size(self, size: int) -> int:
        return size

    def describe_step(self) -> str:
        return f"{counted(self.global_batch_size, 'seed')} a step"

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            "version 0.1.0 started this run, so it is trained and scored as it was then. Some "
            "negatives are real edges, which lowers the AUC. A new run has no such negatives",
        ]

    def loader(self, prefetch_steps: int) -> ResumableLoader:
        has_neighbours = np.diff(self._shard.own_edges()[0]) > 0
        return SeedBatches(
            self._shard, has_neighbours, self.global_batch_size, self._settings.seed, prefetch_steps
        )

    def minibatch(self, batch: Any, sampler: Sampler, step: int) -> Minibatch:
        shard, seed, seeds = self._shard, self._settings.seed, batch.nodes
        positives = sampler.sample_one_neighbour(seeds, keyed.key(seed, "links", step))
        # "strangers" keys the random stream of the negatives. Respelling it would change them.
        draws = keyed.bits(keyed.key(seed, "strangers", step), shard.keys_of(seeds))
        negatives = shard.nodes_of((draws % np.uint64(shard.nodes)).astype(seeds.dtype))
        nodes, inverse = np.unique([seeds, positives, negatives], return_inverse=True)

        def loss(outputs: torch.Tensor) -> torch.Tensor:
            places = torch.from_numpy(inverse.reshape(-1)).to(outputs.device)
            anchors, *others = take(outputs, places).chunk(3)
            scores = torch.stack([self.decoder.pairs(anchors, rows) for rows in others])
            targets = scores.new_tensor([[1], [0]]).expand_as(scores)
            return binary_cross_entropy_with_logits(scores, targets, reduction="none").mean()

        return Minibatch(nodes, len(seeds), loss)
