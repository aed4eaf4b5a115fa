"""Training a model to tell a graph's edges from random pairs of nodes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpctrain.errors import InputError
from hpctrain.graph.links import bitmap, evaluation
from hpctrain.graph.links.batches import EdgeBatches, EdgeSpan
from hpctrain.graph.links.decoders import make_decoder
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.given_negatives import GivenNegatives
from hpctrain.graph.links.splitting import split_edges
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Sampler
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.graph.tasks import Minibatch
from hpctrain.numerics import keyed
from hpctrain.numerics.indexing import take
from hpctrain.runs.position.loader import ResumableLoader
from hpctrain.text import counted, say

# A batch's edges pass no messages in its step, so a batch must be a small part of the graph.
_FEWEST_STEPS = 16
_FEWEST_STEPS_WITHOUT_WARNING = 4


class LinkTask:
    """Link prediction.

    Each training edge is compared with the pairs in which a random node, a negative, replaces its
    destination. With K negatives, each group of K edges in a batch shares them. A step therefore
    computes the outputs of about three nodes for each edge, whatever K is.

    Creating the task is collective. It removes the validation and test edges from `shard`.
    `negatives` is the store's file of the negatives that came with the split, if it has one.
    """

    watched_metric = "val_mrr"
    _holds_out_duplicates = False
    _has_shared_negatives = False

    def __init__(
        self,
        shard: Shard,
        ends: Ends,
        settings: GraphSettings,
        global_batch_size: int,
        negatives: Path | None = None,
    ) -> None:
        self._ends, self._negatives = ends, negatives
        self._shard, self._settings, self.output_width = shard, settings, settings.num_hidden
        self.eval_nodes = np.arange(shard.first, shard.first + shard.count)
        self.decoder = make_decoder(
            settings.decoder or "dot", self.output_width, settings.seed, len(ends.kinds)
        )
        self.decoder.to(shard.indices.device, shard.dtype)
        self.modules = self.decoder.as_state()
        with shard.guard.internals.busy("holding edges out"):
            split = split_edges(shard, ends, settings.seed, self._holds_out_duplicates)
            if not split.training_count:
                names = ", ".join(str(ends.relation(number)) for number in ends.targets)
                owner = names if ends.types.is_typed else "the graph"
                raise InputError(f"{owner} has no edges to learn links from.\nCheck its edge list.")
            self._counts = {
                name: shard.guard.allreduce(len(edges)) for name, edges in split.held_out.items()
            }
            if "splits" in shard.edge_data and not any(self._counts.values()):
                raise InputError(
                    f"the given split has no held-out edges among {ends.describe()}.\n"
                    "Name the relation of the split's files with --target."
                )
            self._prepare_evaluations(
                {name: edges for name, edges in split.held_out.items() if self._counts[name]}
            )
            shard.keep_edges(split.is_training)
            is_small = self._has_shared_negatives and shard.nodes <= bitmap.MOST_NODES
            self._bitmap = bitmap.EdgeBitmap(shard) if is_small else None
        self._edge_count, self._split_notes = split.training_count, split.notes
        self.global_batch_size = self._fit_batch_size(global_batch_size)

    def _prepare_evaluations(self, held_out: dict[str, np.ndarray]) -> None:
        self._evaluations: dict[str, Any]
        if path := self._negatives:
            self._evaluations = {
                name: GivenNegatives(self._shard, self._ends, path, name) for name in held_out
            }
            if all(entry.are_shared for entry in self._evaluations.values()):
                self.watched_metric, self._has_shared_negatives = "val_hits@20", True
            return
        self._evaluations = {
            name: evaluation.Evaluation(
                self._shard, self._ends, name, edges, self.decoder.cost, self._settings.seed
            )
            for name, edges in held_out.items()
        }

    def _fit_batch_size(self, size: int) -> int:
        settings, fitting = self._settings, math.ceil(self._edge_count / _FEWEST_STEPS)
        if settings.global_batch_size is None and settings.batch_size is None:
            return min(size, fitting)
        if size * _FEWEST_STEPS_WITHOUT_WARNING > self._edge_count and self._shard.guard.rank == 0:
            say(
                f"warning: a step takes {min(size, self._edge_count):,} of the "
                f"{self._edge_count:,} training edges, and they pass no messages in that step.\n"
                f"The model will learn more from neighbours with --global-batch-size {fitting}."
            )
        return size

    def describe_step(self) -> str:
        negatives = counted(self._settings.num_negatives or 1, "negative")
        return (
            f"{self._settings.decoder} decoder, {counted(self.global_batch_size, 'edge')} a step, "
            f"each with {negatives}"
        )

    def notes(self) -> list[str]:
        return [
            f"links: {self._edge_count:,} train, {self._counts['val']:,} val, "
            f"{self._counts['test']:,} test; the candidates are {self._ends.describe()}",
            *self._split_notes,
            *(note for entry in self._evaluations.values() for note in entry.notes),
        ]

    def loader(self, prefetch_steps: int) -> ResumableLoader:
        self._batches = EdgeBatches(
            self._shard, self._ends, self.global_batch_size, self._settings.seed, prefetch_steps
        )
        return self._batches

    def minibatch(self, batch: Any, sampler: Sampler, step: int) -> Minibatch:
        span: EdgeSpan = batch
        shard, guard, count = self._shard, self._shard.guard, self._settings.num_negatives or 1
        edges, group_size = self._batches.edges(span), min(count, self.global_batch_size)
        queries, positions = _in_groups(self._ends, self._ends.queries(edges), group_size)
        start, stop = (len(queries) * rank // guard.size for rank in (guard.rank, guard.rank + 1))
        groups = np.unique(positions[start:stop] // group_size)
        # This rank may have only a part of its first and last groups. They are padded.
        slots = np.searchsorted(positions, groups[:, None] * group_size + np.arange(group_size))
        ends, kinds = np.split(queries[slots.clip(start, max(start, stop - 1))], [2], axis=2)
        stream = keyed.key(self._settings.seed, "negatives", step)
        draws = keyed.bits(stream, (groups[:, None] * count + np.arange(count)).ravel())
        negatives = self._ends.draw(shard, draws, kinds[:, 0, 0].repeat(count))
        ends, relations = ends.transpose(0, 2, 1), self._ends.decoder_rows(kinds)
        nodes, inverse = np.unique(np.append(ends, negatives), return_inverse=True)
        # A negative that is one of the edge's ends does not count, unless it could be an answer.
        others = negatives.reshape(len(groups), 1, count)
        is_void = ends[:, 1, :, None] == others
        if not self._ends.are_triples:
            is_void |= ends[:, 0, :, None] == others
        # Hits among shared negatives depend on the few highest scores. In a small graph many random
        # pairs are real edges, and training on those as negatives would flatten just these scores.
        if self._bitmap:
            is_void |= self._bitmap.has(ends[:, 0, :, None], others)
        own = torch.from_numpy(positions[start:stop] - groups[:1].sum() * group_size)

        def loss(outputs: torch.Tensor) -> torch.Tensor:
            places = torch.from_numpy(inverse).to(outputs.device, non_blocking=True)
            end_places = places[: ends.size].view(ends.shape)
            negative_places = places[ends.size :].view(len(groups), count)
            losses = self._losses(outputs, end_places, negative_places, relations, is_void)
            return (
                losses.flatten().index_select(0, own.to(outputs.device, non_blocking=True)).mean()
            )

        return Minibatch(nodes, stop - start, loss, self._ends.copies(edges, True))

    def _losses(
        self,
        outputs: torch.Tensor,
        ends: torch.Tensor,
        negatives: torch.Tensor,
        relations: np.ndarray,
        is_void: np.ndarray,
    ) -> torch.Tensor:
        """Return each edge's cross-entropy, in a softmax over the edge and its negatives.

        The tensors are rows of `outputs`, in the shapes (groups, 2, edges) and (groups, K).
        """
        end_rows, negative_rows = (
            take(outputs, places.flatten()).unflatten(0, places.shape)
            for places in (ends, negatives)
        )
        left = self.decoder.related(end_rows[:, 0], relations)
        positive = self.decoder.pairs(left, end_rows[:, 1])
        negative = self.decoder(left, negative_rows)
        mask = torch.from_numpy(is_void).to(outputs.device, non_blocking=True)
        negative = negative.masked_fill(mask, -math.inf)
        return torch.cat([positive[..., None], negative], -1).logsumexp(-1) - positive

    def scores(self, outputs: NodeRows) -> dict[str, float]:
        depths = evaluation.depths(self._settings.watch)
        return {
            f"{split}_{name}": value
            for split, entry in self._evaluations.items()
            for name, value in entry.metrics(self.decoder, outputs, depths).items()
        }


def _in_groups(ends: Ends, queries: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort queries by their candidates' type. Return them, and their positions in the groups.

    A group shares its negatives, so each type begins a new group.
    """
    _, types, counts = np.unique(
        ends.ranges[queries[:, 2], 0], return_inverse=True, return_counts=True
    )
    order, padding = np.argsort(types, kind="stable"), -counts % group_size
    return queries[order], np.arange(len(order)) + (padding.cumsum() - padding)[types[order]]
