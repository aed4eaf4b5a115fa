"""LightGBM's data-parallel learner, on the guard's MPI."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse
from lightgbm.basic import LightGBMError

from hpctrain.errors import InputError
from hpctrain.numerics import pooled
from hpctrain.text import counted
from hpctrain.trees.encoding import Encoding
from hpctrain.trees.engines import lightgbm_parameters
from hpctrain.trees.engines.interface import Engine, Job
from hpctrain.trees.engines.lightgbm_machine import COUNT_OBJECTIVES, Machine
from hpctrain.trees.engines.lightgbm_network import MpiLink, ThreadLink
from hpctrain.trees.engines.parameters import refusal
from hpctrain.trees.features import distinct
from hpctrain.trees.rows import starts_of

# The library sums these losses faster than it returns its outputs.
_FAST_LOSSES = {"binary": "binary_logloss", "multiclass": "multi_logloss", "regression": "l2"}
# These objectives start from 0, or pool their initial score over the machines.
_POOLED_START = ("binary", "multiclass", "multiclassova", "lambdarank", "rank_xendcg")
# A tree without a split counts only this machine's rows, so the ranks' models would differ.
_CONSTANT_TREE = re.compile(r"(\nnum_leaves=1\n(?:.+\n)*?leaf_count=)\d*")


class LightGBM(Engine):
    """Each rank is one of LightGBM's machines.

    On one machine LightGBM uses its serial learner, which counts the rows of a leaf differently
    and so grows other trees. To get the same model as several ranks, a single rank therefore runs
    a second machine on a thread, which holds its last row.
    """

    model_file = "model.txt"
    configure = staticmethod(lightgbm_parameters.configure)

    @staticmethod
    def check(params: Mapping[str, Any]) -> None:
        lightgbm_parameters.checked_names(params)

    @staticmethod
    def require_cuda(ranks: int) -> None:
        if ranks > 1:
            raise InputError(
                "LightGBM's CUDA learner is not distributed, so it takes one rank.\n"
                "Use one rank, --engine xgboost or --device cpu."
            )
        try:  # LightGBM does not say how it was built.
            trial = lightgbm.Dataset(np.arange(64.0)[:, None], np.arange(64.0))
            lightgbm.train({"device_type": "cuda", "verbosity": -1}, trial, 1)
        except LightGBMError as error:
            raise InputError(
                f"this LightGBM cannot train on CUDA: {str(error).strip().splitlines()[0]}\n"
                "Build it with USE_CUDA=ON, or use --engine xgboost or --device cpu."
            ) from None

    def __init__(self, job: Job, model: bytes) -> None:
        self._job, config = job, job.config
        self._total_rows = job.guard.allreduce(len(job.rows["train"]))
        params: dict[str, Any] = {
            "seed": job.seed,
            "num_threads": job.threads,
            "device_type": job.device.partition(":")[0],
            "verbosity": -1,
            # Without either of these, LightGBM times both ways and takes the faster one.
            "force_col_wise": not config.is_on("force_row_wise"),
            "feature_pre_filter": False,
            "pre_partition": True,
        }
        if job.device != "cpu":
            params["gpu_device_id"] = int(job.device.partition(":")[2])
        params |= config.params
        self._has_fast_loss = config.objective == job.encoding.task in _FAST_LOSSES
        params["metric"] = _FAST_LOSSES[job.encoding.task] if self._has_fast_loss else "None"
        initial_score = 0.0
        is_forest = str(params.get("boosting")).lower() in ("rf", "random_forest")
        if not (config.is_serial or is_forest or config.objective in _POOLED_START):
            initial_score = 0.0 if model else _initial_score(job)
            params["boost_from_average"] = False
        self._thread = self._second = None
        if job.guard.size > 1 or config.is_serial:
            _require_rows_to_bag(job)
            link = None if config.is_serial else MpiLink(job.guard)
            self._machine = Machine(job, params, job.rows, model, initial_score, link)
            return

        train = job.rows["train"]
        last = starts_of(train.queries)[-1] if job.encoding.is_ranking else len(train) - 1
        if config.objective in COUNT_OBJECTIVES and not job.encoding.is_ranking:
            last = np.flatnonzero(train.y).max(initial=0)
        self._link, self._thread = ThreadLink(), ThreadPoolExecutor(1, "hpctrain-lightgbm")
        rows = {**job.rows, "train": train[:last]}
        self._machine = Machine(job, params, rows, model, initial_score, self._link)
        # It gets the same `num_threads`, because LightGBM has one such setting for the process.
        rows, second_link = {"train": train[last:]}, ThreadLink(self._link)
        self._second = self._thread.submit(
            Machine, job, params, rows, model, initial_score, second_link
        ).result()

    def boost(self, round_number: int) -> None:
        if not (self._thread and self._second):
            self._machine.boost(round_number)
            return
        second = self._thread.submit(self._second.boost, round_number)
        second.add_done_callback(
            lambda done: self._link.barrier.abort() if done.exception() else None
        )
        try:
            self._machine.boost(round_number)
        except threading.BrokenBarrierError:
            second.result()
            raise
        second.result()

    def outputs(self, split: str) -> np.ndarray:
        values = self._machine.outputs(split)
        if self._thread and self._second and split == "train":
            rest = self._thread.submit(self._second.outputs, split).result()
            values = np.concatenate([values, rest])
        return _for_task(values, self._job.encoding)

    def train_loss(self) -> float | None:
        if not self._has_fast_loss:
            return None
        losses = [self._machine.train_loss()]
        if self._thread and self._second:
            losses.append(self._thread.submit(self._second.train_loss).result())
        return pooled.mean(self._job.guard, *np.array(losses).T)

    def iterations(self) -> int:
        return self._machine.booster.current_iteration()

    def dump(self) -> bytes:
        # The parameters at the end are left out, because they hold this rank's thread count.
        text = self._machine.booster.model_to_string().partition("\nparameters:\n")[0]
        text, constant_trees = _CONSTANT_TREE.subn(rf"\g<1>{self._total_rows}", text)
        if constant_trees:  # The trees' lengths have changed, and the library can do without them.
            text = re.sub(r"\ntree_sizes=.*", "", text, count=1)
        return text.encode()

    def close(self, failed: bool) -> None:
        if self._thread and self._second:
            self._link.barrier.abort()
            self._thread.shutdown()
            self._second.close()
        self._machine.close()

    @staticmethod
    def load(model: bytes, iterations: int | None = None) -> lightgbm.Booster:
        booster = lightgbm.Booster(model_str=model.decode())
        if iterations is None:
            return booster
        return lightgbm.Booster(model_str=booster.model_to_string(iterations))

    @staticmethod
    def export(booster: lightgbm.Booster, names: list[str] | None = None) -> bytes:
        text = booster.model_to_string()
        if names:
            allowed = distinct([re.sub(r'[][{}",:=\s]', "_", name) for name in names])
            line = f"feature_names={' '.join(allowed)}"
            text = re.sub(r"(?m)^feature_names=.*", lambda _: line, text, count=1)
            text = lightgbm.Booster(model_str=text).model_to_string()  # It lists them again.
        return text.encode()

    @staticmethod
    def predict(booster: lightgbm.Booster, x: Any, encoding: Encoding, threads: int) -> np.ndarray:
        if x.shape[0] == 0:
            is_multiclass = encoding.task == "multiclass"
            return np.empty((0, len(encoding.targets.names)) if is_multiclass else 0)
        return _for_task(np.asarray(booster.predict(x, num_threads=threads)), encoding)

    @staticmethod
    def contributions(
        booster: lightgbm.Booster, x: Any, encoding: Encoding, threads: int
    ) -> np.ndarray:
        if "\nis_linear=1\n" in booster.model_to_string(2):  # LightGBM would ignore their slopes.
            raise InputError(
                "LightGBM has no SHAP values for linear_tree.\nLeave out --what contributions."
            )
        dense = x.toarray() if scipy.sparse.issparse(x) else x
        try:
            values = np.asarray(booster.predict(dense, pred_contrib=True, num_threads=threads))
        except LightGBMError as error:
            raise refusal("LightGBM", error, "Leave out --what contributions.") from None
        return values.reshape(len(dense), -1, encoding.width + 1)

    @staticmethod
    def importances(booster: lightgbm.Booster) -> tuple[str, dict[int, float]]:
        gains = booster.feature_importance("gain")
        return "gain", {int(column): float(gains[column]) for column in np.flatnonzero(gains)}


def _for_task(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Keep the second class's probability, if a multiclass objective was used for two classes."""
    return values[:, 1] if encoding.task == "binary" and values.ndim == 2 else values


def _require_rows_to_bag(job: Job) -> None:
    """Refuse a rank whose bag would be empty, because LightGBM fails on it. Collective."""
    if (fraction := lightgbm_parameters.bagging_fraction(job.config)) < 1 and job.guard.size > 1:
        fewest = job.guard.allreduce(len(job.rows["train"]), "min")
        if fewest * fraction < 1:
            raise InputError(
                f"a rank has {counted(fewest, 'training row')}, which is too few for a "
                f"bagging_fraction of {fraction}.\nUse fewer ranks, or a larger fraction."
            )


def _initial_score(job: Job) -> float:
    """Return the score that one machine with all rows would start from. Collective.

    By default, several machines take the mean of their own initial scores.
    """
    config, train = job.config, job.rows["train"]
    if not config.is_on("boost_from_average", True):
        return 0.0
    labels, weights = job.sample.y, job.sample.weights
    is_percentile = config.objective in lightgbm_parameters.PERCENTILE_OBJECTIVES
    if not is_percentile and not config.is_on("reg_sqrt"):
        labels, weights = np.full(2, pooled.mean(job.guard, train.y, train.weights)), np.ones(2)
    params = {"verbosity": -1, "num_threads": job.threads} | {
        name: config.params[name]
        for name in ("objective", "alpha", "reg_sqrt")
        if name in config.params
    }
    constant = np.zeros((len(labels), 1))  # With no split to make, the model is its initial score.
    dataset = lightgbm.Dataset(constant, labels, weight=weights if job.is_weighted else None)
    try:
        return lightgbm.train(params, dataset, 1).get_leaf_output(0, 0)
    except LightGBMError as error:
        raise refusal("LightGBM", error) from None


ENGINE = LightGBM
