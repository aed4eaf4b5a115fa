"""The small interface behind which both libraries stand."""

from __future__ import annotations

import abc
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.trees import scores
from hpctrain.trees.encoding import Encoding
from hpctrain.trees.rows import Rows

# XGBoost 3.0 drops the intercept of a later version's model without a word.
_OLDEST = {"xgboost": (3, 1), "lightgbm": (4, 3)}


@dataclass
class Job:
    guard: Guard
    encoding: Encoding
    rows: Mapping[str, Rows]  # this rank's, by split
    sample: Rows  # sets the bins
    is_weighted: bool
    params: dict[str, Any]  # the user's
    seed: int
    threads: int
    device: str
    model: bytes  # to go on from, if not empty


class Engine(abc.ABC):
    """Making one is collective, as is `boost`."""

    model_file: ClassVar[str]
    objectives: ClassVar[Mapping[str, str]]  # by task
    _job: Job

    @abc.abstractmethod
    def __init__(self, job: Job) -> None: ...

    @abc.abstractmethod
    def boost(self) -> None:
        """Add a round."""

    @abc.abstractmethod
    def outputs(self, split: str) -> np.ndarray:
        """Return the probabilities, amounts or scores of this rank's rows."""

    def train_loss(self) -> float:
        """Return the loss over all ranks' training rows. Collective."""
        job = self._job
        return scores.loss(job.guard, job.encoding.task, self.outputs("train"), job.rows["train"])

    @abc.abstractmethod
    def dump(self) -> bytes:
        """Return the model for a checkpoint: the same on all ranks."""

    @abc.abstractmethod
    def close(self, failed: bool) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def load(model: bytes, rounds: int | None = None) -> Any:
        """Return the library's own booster, cut to its first `rounds`."""

    @staticmethod
    @abc.abstractmethod
    def export(booster: Any) -> bytes:
        """Return the contents of `model_file`."""

    @staticmethod
    @abc.abstractmethod
    def predict(booster: Any, x: Any, encoding: Encoding, threads: int) -> np.ndarray:
        """Return what `outputs` would for the rows of `x`."""


def engine_named(name: str) -> type[Engine]:
    try:
        version = importlib.import_module(name).__version__
    except ImportError as error:
        raise InputError(
            f"{name} cannot be imported ({error}).\nInstall it with: pip install 'hpctrain[trees]'"
        ) from error
    if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST[name]:
        raise InputError(
            f"{name} {version} is too old.\n"
            f"Upgrade it with: pip install '{name}>={'.'.join(map(str, _OLDEST[name]))}'"
        )
    return importlib.import_module(f"hpctrain.trees.{name}_engine").ENGINE


def refusal(library: str, error: Exception) -> InputError:
    reason = str(error).partition("Stack trace")[0].strip()
    return InputError(f"{library} refused: {reason}\nCheck --param, and the labels.")
