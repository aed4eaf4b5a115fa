"""What the training loop needs from a graph task, and the task of predicting nodes' labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.sampler import Sampler
from hpctrain.graph.sampling.seeds import SeedBatches
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import GraphSettings
from hpctrain.guard.placement import my_budget
from hpctrain.runs.position.loader import ResumableLoader
from hpctrain.text import counted
from hpctrain.workloads.objective import Objective


class Minibatch(NamedTuple):
    """The nodes whose outputs this rank needs in a step, and the loss on those outputs."""

    nodes: np.ndarray  # Sorted.
    samples: int  # The number of this rank's samples.
    loss: Callable[[torch.Tensor], torch.Tensor]  # Returns the mean over the samples.
    hidden: np.ndarray | None = None  # The edges that pass no messages. All ranks have the same.


class Task(Protocol):
    """What the training loop needs to know about a task."""

    output_width: int
    global_batch_size: int
    eval_nodes: np.ndarray  # The own nodes whose outputs an evaluation needs.
    modules: dict[str, torch.nn.Module]  # What is trained besides the model, by its saved name.

    @property
    def watched_metric(self) -> str:
        """The metric that picks the best epoch. It may depend on the training labels."""

    def describe_step(self) -> str:
        """Say what a step trains on."""

    def notes(self) -> list[str]:
        """Return more lines to print before training starts."""

    def loader(self, prefetch_steps: int) -> ResumableLoader:
        """Return a loader of lists: a step's batch, and then later steps' batches. Collective."""

    def minibatch(self, batch: Any, sampler: Sampler, step: int) -> Minibatch:
        """Return the minibatch for one of the loader's batches. Collective."""

    def scores(self, outputs: NodeRows) -> dict[str, float]:
        """Return the metrics, given the model's outputs for `eval_nodes`. Collective."""


class NodeTask:
    """Classification or regression on the nodes' labels."""

    def __init__(
        self, shard: Shard, objective: Objective, settings: GraphSettings, global_batch_size: int
    ) -> None:
        self._shard, self._objective, self._seed = shard, objective, settings.seed
        self.output_width, self.global_batch_size = len(objective.names), global_batch_size
        self._train_mask, self._eval_rows = shard.split == 1, np.flatnonzero(shard.split > 1)
        self.eval_nodes = self._eval_rows + shard.first
        self.modules: dict[str, torch.nn.Module] = {}
        self._require_memory_for_scores()
        objective.standardise(shard.guard, shard.labels[self._train_mask])

    def _require_memory_for_scores(self) -> None:
        """Refuse a task that has too many classes for this rank's memory."""
        guard = self._shard.guard
        seeds = min(self.global_batch_size // guard.size + 1, int(self._train_mask.sum()))
        # Evaluation holds float32 scores, a split's copy of them, and three float64 copies of that.
        bytes_per_class = 20 * len(self.eval_nodes) + 16 * seeds
        my_budget(guard).require(
            bytes_per_class * self.output_width,
            f"scoring {self.output_width:,} classes for each node",
            "Use more nodes or memory, or make room with --half-features or --features-on-disk."
            + " If the labels are amounts, pass --task regression." * (self.output_width > 100),
        )

    @property
    def watched_metric(self) -> str:
        return f"val_{self._objective.main_metric}"

    def describe_step(self) -> str:
        return f"{counted(self.global_batch_size, 'seed')} a step"

    def notes(self) -> list[str]:
        return []

    def loader(self, prefetch_steps: int) -> ResumableLoader:
        return SeedBatches(
            self._shard, self._train_mask, self.global_batch_size, self._seed, prefetch_steps
        )

    def minibatch(self, batch: Any, sampler: Sampler, step: int) -> Minibatch:
        nodes, labels = batch
        return Minibatch(nodes, len(nodes), lambda outputs: self._objective.loss(outputs, labels))

    def scores(self, outputs: NodeRows) -> dict[str, float]:
        shard = self._shard
        results: dict[str, float] = {}
        for code, name in ((2, "val"), (3, "test")):
            mask = shard.split[self._eval_rows] == code
            labels = shard.labels[self._eval_rows][mask]
            results |= self._objective.scores(shard.guard, name, outputs.own.cpu()[mask], labels)
        return results
