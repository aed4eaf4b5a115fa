"""The loss, the metrics and the predictions of a neural model, for each kind of label."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.numerics import metrics
from hpctrain.numerics.predictions import Predictions
from hpctrain.workloads.class_weights import balanced_weights

# If one class has this share of the labels, predicting it always gives a good accuracy.
_DOMINANT_SHARE = 0.6


@dataclass
class Objective:
    """A model has an output for each of `names`. For regression, the outputs are standardized.

    The fields are saved in checkpoints.
    """

    task: str  # This is "classes", "multilabel" or "regression".
    names: list[Any]
    centre: Any = 0.0
    spread: Any = 1.0

    def __post_init__(self) -> None:
        self._class_shares = np.zeros(len(self.names))
        self._class_weights: np.ndarray | None = None
        self._metric_names = metrics.default_names(self._metric_task)

    @property
    def _metric_task(self) -> str:
        if self.task != "classes":
            return self.task
        return "binary" if len(self.names) == 2 else "multiclass"

    def standardise(self, guard: Guard, labels: np.ndarray) -> None:
        """Take the units of a regression, or the sizes of the classes, from the training labels.

        Collective: each rank gives its own labels.
        """
        if self.task == "regression":
            count = max(1, guard.allreduce(len(labels)))
            centre = guard.allreduce(labels.sum(axis=0, dtype=np.float64)) / count
            spread = np.sqrt(guard.allreduce(np.square(labels - centre).sum(axis=0)) / count)
            self.centre, self.spread = centre.tolist(), np.where(spread > 0, spread, 1).tolist()
        elif self.task == "classes":
            sizes = np.bincount(labels.astype(np.int64), minlength=len(self.names))
            self.set_class_sizes(guard.allreduce(sizes))

    def set_class_sizes(self, sizes: np.ndarray) -> None:
        self._class_shares = sizes / max(sizes.sum(), 1e-300)

    def apply_flags(self, class_weight: str | None, watch: str | None) -> None:
        """Follow --class-weight and --watch. The sizes of the classes must be known."""
        self._metric_names += metrics.named_in(watch, self._metric_task)
        if class_weight:
            self._class_weights = balanced_weights(self.task, self._class_shares)

    @property
    def main_metric(self) -> str:
        """The metric that picks the best epoch. It is accuracy only if no class dominates."""
        if self.task != "classes":
            return "f1" if self.task == "multilabel" else "rmse"
        if self._class_shares.max(initial=0) < _DOMINANT_SHARE:
            return "accuracy"
        if len(self.names) > 2:
            return "f1"
        return "auprc" if self._class_shares.argmin() == 1 else "auc"

    def loss(
        self, outputs: torch.Tensor, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> torch.Tensor:
        """Return the training loss: the mean over the samples of their losses times their weights.

        It is divided by the number of samples, and not by their weight, so that the gradients of
        the ranks can be averaged by their numbers of samples.
        """
        if self._class_weights is not None:
            by_class = self._class_weights[labels.astype(np.int64)]
            weights = by_class if weights is None else weights * by_class
        if weights is None:
            return self._losses(outputs, labels, "mean")
        losses = self._losses(outputs, labels, "none").reshape(len(labels), -1)
        return (losses * losses.new_tensor(weights)[:, None]).mean()

    def _losses(self, outputs: torch.Tensor, labels: np.ndarray, reduction: str) -> torch.Tensor:
        if self.task == "classes":
            classes = torch.from_numpy(labels).long().to(outputs.device, non_blocking=True)
            return functional.cross_entropy(outputs, classes, reduction=reduction)
        standardized = (labels.astype(np.float64) - self.centre) / self.spread
        targets = torch.from_numpy(standardized).to(outputs, non_blocking=True)
        if self.task == "regression":
            return functional.mse_loss(outputs, targets, reduction=reduction)
        is_known = (~targets.isnan()).to(outputs)  # A missing entry adds nothing to the loss.
        return functional.binary_cross_entropy_with_logits(
            outputs, targets.nan_to_num(), is_known, reduction=reduction
        )

    def scores(
        self,
        guard: Guard,
        split: str,
        outputs: torch.Tensor,
        labels: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> dict[str, float]:
        """Return the metrics over all ranks' samples, or none if there are none. Collective."""
        if not guard.allreduce(len(labels)):
            return {}
        outputs, task = outputs.double(), self._metric_task
        if task == "regression":
            data = Predictions(task, labels, outputs.numpy() * self.spread + self.centre, weights)
        elif task == "multiclass":
            data = Predictions(task, labels, outputs.softmax(dim=1).numpy(), weights)
        else:
            logits = outputs[:, 1] - outputs[:, 0] if task == "binary" else outputs
            data = Predictions(task, labels, logits.sigmoid().numpy(), weights, logits.numpy())
        results = metrics.compute(guard, self._metric_names, data)
        results["loss"] = data.mean(guard, self._losses(outputs, labels, "none").numpy())
        if task == "multilabel":
            results["loss"] /= data.mean(guard, ~np.isnan(labels)) or math.nan
        return {f"{split}_{name}": value for name, value in results.items()}

    def columns(self, outputs: torch.Tensor, what: str) -> dict[str, np.ndarray]:
        """Return the columns that `predict` writes: the "labels" or the "probabilities"."""
        if what not in ("labels", "probabilities"):
            raise InputError(f"this model has no {what}.\nLeave out --what.")
        if self.task == "regression":
            if what == "probabilities":
                raise InputError("a regression has no probabilities.\nLeave out --what.")
            values = outputs.double().numpy() * self.spread + self.centre
            if len(self.names) == 1:
                return {"prediction": values[:, 0]}
        elif self.task == "multilabel":
            values = (
                outputs.sigmoid() if what == "probabilities" else (outputs > 0).byte()
            ).numpy()
        elif what == "probabilities":
            values = outputs.softmax(dim=1).numpy()
        else:
            from hpctrain.tables.predictions import named  # Training does not need pyarrow.

            return {"prediction": named(self.names, outputs.argmax(dim=1).numpy())}
        stem = "probability" if what == "probabilities" else "prediction"
        return {f"{stem}_{name}": column for name, column in zip(self.names, values.T, strict=True)}
