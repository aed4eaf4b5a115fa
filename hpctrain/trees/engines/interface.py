"""The interface that both libraries implement."""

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
from hpctrain.trees.encoding import Encoding
from hpctrain.trees.engines.parameters import BoosterConfig
from hpctrain.trees.rows import Rows

# XGBoost 3.0 silently drops the intercept of a model that a later version wrote.
_OLDEST = {"xgboost": (3, 1), "lightgbm": (4, 3)}


@dataclass
class Job:
    """All that an engine needs to train one model."""

    guard: Guard
    encoding: Encoding
    config: BoosterConfig
    rows: Mapping[str, Rows]  # These are this rank's, by split.
    sample: Rows  # It sets the bins, and is the same on all ranks.
    is_weighted: bool
    seed: int
    threads: int
    device: str


class Engine(abc.ABC):
    """A booster that is being trained on all ranks."""

    model_file: ClassVar[str]

    @staticmethod
    @abc.abstractmethod
    def check(params: Mapping[str, Any]) -> None:
        """Refuse the parameters that are wrong for any data."""

    @staticmethod
    @abc.abstractmethod
    def require_cuda(ranks: int) -> None:
        """Refuse to train on GPUs if the installed library cannot do so on this many ranks."""

    @staticmethod
    @abc.abstractmethod
    def configure(given: Mapping[str, Any], encoding: Encoding, ranks: int) -> BoosterConfig:
        """Translate the user's parameters. Refuse those that do not fit the data or the ranks."""

    @abc.abstractmethod
    def __init__(self, job: Job, model: bytes) -> None:
        """Continue from `model`, unless it is empty. Collective."""

    @abc.abstractmethod
    def boost(self, round_number: int) -> None:
        """Train a round. The first has the number 0. Collective."""

    @abc.abstractmethod
    def outputs(self, split: str) -> np.ndarray:
        """Return the probabilities, amounts or scores of this rank's rows, after `boost`."""

    def train_loss(self) -> float | None:
        """Return the training loss, if that is faster than asking for `outputs`. Collective."""
        return None

    @abc.abstractmethod
    def iterations(self) -> int:
        """Return the length of the model. A round that finds no split may not add to it."""

    @abc.abstractmethod
    def dump(self) -> bytes:
        """Return the model for a checkpoint. It is the same on all ranks."""

    @abc.abstractmethod
    def close(self, failed: bool) -> None:
        """Release the threads and connections. It is collective unless `failed`."""

    @staticmethod
    @abc.abstractmethod
    def load(model: bytes, iterations: int | None = None) -> Any:
        """Return the library's own booster, cut to its first `iterations`."""

    @staticmethod
    @abc.abstractmethod
    def export(booster: Any, names: list[str] | None = None) -> bytes:
        """Return the contents of `model_file`, with these feature names."""

    @staticmethod
    @abc.abstractmethod
    def predict(booster: Any, x: Any, encoding: Encoding, threads: int) -> np.ndarray:
        """Return what `outputs` would for the rows of `x`."""

    @staticmethod
    @abc.abstractmethod
    def contributions(booster: Any, x: Any, encoding: Encoding, threads: int) -> np.ndarray:
        """Return SHAP values by row, output and column. The last column is the bias."""

    @staticmethod
    @abc.abstractmethod
    def importances(booster: Any) -> tuple[str, dict[int, float]]:
        """Return the name of a measure, and its amount for each column that the model uses."""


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
    return importlib.import_module(f"hpctrain.trees.engines.{name}_engine").ENGINE
