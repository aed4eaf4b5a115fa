"""XGBoost. It runs on its own thread, because a round may never return after a rank has died."""

from __future__ import annotations

import json
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
import scipy.special
import xgboost
from xgboost.core import XGBoostError

from hpctrain.errors import InputError
from hpctrain.trees.encoding import Encoding
from hpctrain.trees.engines import xgboost_parameters
from hpctrain.trees.engines.interface import Engine, Job
from hpctrain.trees.engines.parameters import refusal
from hpctrain.trees.engines.rendezvous import Rendezvous, set_thread_logging
from hpctrain.trees.features import distinct
from hpctrain.trees.rows import Rows

T = TypeVar("T")

_POLL_SECONDS = 0.02
_DIAGNOSIS_SECONDS = 3.0  # After a socket error, wait this long for the guard to name a dead rank.


class XGBoost(Engine):
    model_file = "model.json"
    configure = staticmethod(xgboost_parameters.configure)

    @staticmethod
    def check(params: Mapping[str, Any]) -> None:
        xgboost_parameters.checked_names(params)

    @staticmethod
    def require_cuda(ranks: int) -> None:
        if not xgboost.build_info()["USE_CUDA"]:
            raise InputError(
                "--device cuda was asked for, but this XGBoost is a CPU build.\n"
                "Install xgboost in place of xgboost-cpu, or use --device cpu."
            )

    def __init__(self, job: Job, model: bytes) -> None:
        self._job, self._rendezvous = job, Rendezvous(job.guard)
        self._draws_samples = xgboost_parameters.draws_samples(job.config)
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="hpctrain-xgboost", daemon=True).start()
        try:
            self._call(lambda: self._start(model))
        except BaseException:
            self.close(failed=True)
            raise

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        set_thread_logging(False)

    def _call(self, function: Callable[[], T]) -> T:
        """Run a function on XGBoost's thread. Raise if the guard finds a failure meanwhile."""
        future: futures.Future[T] = futures.Future()
        self._calls.put((function, future))
        transport = self._job.guard.internals.transport
        while not futures.wait([future], _POLL_SECONDS).done:
            transport.raise_if_failed()
        if isinstance(error := future.exception(), XGBoostError):
            if "/collective/" not in str(error).partition("Stack trace")[0]:
                raise refusal("XGBoost", error) from None
            deadline = time.monotonic() + _DIAGNOSIS_SECONDS
            while time.monotonic() < deadline:
                transport.raise_if_failed()
                time.sleep(_POLL_SECONDS)
        return future.result()

    def _start(self, model: bytes) -> None:
        job, encoding = self._job, self._job.encoding
        set_thread_logging(job.guard.rank == 0)
        params = {
            "seed": job.seed,
            "seed_per_iteration": True,  # Otherwise a resumed run would draw other samples.
            "nthread": job.threads,
            "device": job.device,
        } | job.config.params
        feature_weights = params.pop("feature_weights", None)
        options = {"nthread": params["nthread"], **_feature_types(encoding)}
        bins = {"max_bin": job.config.number("max_bin", 256)}
        weights = job.sample.weights if job.is_weighted and not encoding.is_ranking else None
        # This comes before joining. Otherwise the bins would depend on the number of ranks.
        reference = xgboost.QuantileDMatrix(job.sample.x, weight=weights, **options, **bins)
        self._rendezvous.join(log=job.guard.rank == 0)
        is_binned = params.get("tree_method", "hist") in ("hist", "auto")
        is_binned &= params.get("booster") != "gblinear"

        def matrix(split: str, rows: Rows) -> xgboost.DMatrix:
            info: dict[str, Any] = {
                "label": rows.y,
                "weight": rows.weights if job.is_weighted else None,
                "feature_weights": feature_weights,
            }
            if encoding.is_ranking and len(rows) and job.config.objective.startswith("rank:"):
                info["group"] = sizes = rows.query_sizes()
                info["weight"] = rows.weights[sizes.cumsum() - sizes] if job.is_weighted else None
            if split == "train" and is_binned:
                return xgboost.QuantileDMatrix(rows.x, ref=reference, **info, **options, **bins)
            return xgboost.DMatrix(rows.x, **info, **options)

        self._matrices = {split: matrix(split, rows) for split, rows in job.rows.items()}
        cache = list(self._matrices.values())
        self._booster = xgboost.Booster(params, cache, bytearray(model) or None)
        self._booster.set_param({"validate_parameters": False})  # `configure` names unused ones.

    def boost(self, round_number: int) -> None:
        def update() -> None:
            if self._draws_samples:
                # An updater seeds its sampler once, and no model saves that state. Loading the
                # configuration makes a new updater, which takes the seed of this round.
                self._booster.load_config(self._booster.save_config())
            self._booster.update(self._matrices["train"], round_number)

        self._call(update)

    def outputs(self, split: str) -> np.ndarray:
        matrix, encoding = self._matrices[split], self._job.encoding
        return self._call(lambda: _outputs(self._booster, matrix, encoding))

    def iterations(self) -> int:
        return self._call(self._booster.num_boosted_rounds)

    def dump(self) -> bytes:
        return self._call(lambda: bytes(self._booster.save_raw("ubj")))

    def close(self, failed: bool) -> None:
        if failed:
            self._rendezvous.abandon()
        else:
            self._call(self._rendezvous.leave)
        self._calls.put(None)

    @staticmethod
    def load(model: bytes, iterations: int | None = None) -> xgboost.Booster:
        booster = xgboost.Booster(model_file=bytearray(model))
        return booster if iterations is None or _is_linear(booster) else booster[:iterations]

    @staticmethod
    def export(booster: xgboost.Booster, names: list[str] | None = None) -> bytes:
        if names:
            booster = booster.copy()
            booster.feature_names = distinct([re.sub(r"[][<]", "_", name) for name in names])
        return bytes(booster.save_raw("json"))

    @staticmethod
    def predict(booster: xgboost.Booster, x: Any, encoding: Encoding, threads: int) -> np.ndarray:
        return _outputs(booster, _matrix_for(booster, x, encoding, threads), encoding)

    @staticmethod
    def contributions(
        booster: xgboost.Booster, x: Any, encoding: Encoding, threads: int
    ) -> np.ndarray:
        matrix = _matrix_for(booster, x, encoding, threads)
        try:
            values = booster.predict(matrix, pred_contribs=True, validate_features=False)
        except XGBoostError as error:
            raise refusal("XGBoost", error, "Leave out --what contributions.") from None
        return values.reshape(x.shape[0], -1, encoding.width + 1)

    @staticmethod
    def importances(booster: xgboost.Booster) -> tuple[str, dict[int, float]]:
        measure, kind = "gain", "total_gain"
        if _is_linear(booster):
            measure, kind = "absolute coefficients", "weight"
        try:
            scores = booster.get_score(importance_type=kind)
        except XGBoostError:  # Some versions have no gains for trees with several outputs.
            measure, scores = "splits", booster.get_score(importance_type="weight")
        return measure, {int(name[1:]): float(np.abs(scores[name]).sum()) for name in scores}


def _is_linear(booster: xgboost.Booster) -> bool:
    learner = json.loads(booster.save_config())["learner"]
    return learner["learner_train_param"]["booster"] == "gblinear"


def _feature_types(encoding: Encoding) -> dict[str, Any]:
    types = ["q"] * encoding.first_categorical + ["c"] * len(encoding.categories)
    return {"feature_types": types, "enable_categorical": True} if encoding.categories else {}


def _matrix_for(
    booster: xgboost.Booster, x: Any, encoding: Encoding, threads: int
) -> xgboost.DMatrix:
    booster.set_param({"nthread": threads})
    return xgboost.DMatrix(x, nthread=threads, **_feature_types(encoding))


def _outputs(booster: xgboost.Booster, matrix: xgboost.DMatrix, encoding: Encoding) -> np.ndarray:
    """For classes it starts from the margins, because some objectives give no probabilities."""
    is_classes = encoding.targets.task == "classes"
    values = booster.predict(matrix, output_margin=is_classes, validate_features=False)
    if encoding.task == "multiclass":
        return scipy.special.softmax(values.reshape(-1, len(encoding.targets.names)), axis=1)
    if is_classes:  # A multi: objective gives two margins for two classes.
        return scipy.special.expit(values[:, -1] - values[:, 0] if values.ndim == 2 else values)
    return values if len(values) else values.reshape(0)


ENGINE = XGBoost
