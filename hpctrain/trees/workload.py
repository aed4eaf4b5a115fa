"""Boosting as a workload of the training loop. Each round is an epoch of one step."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hpctrain.cluster import resources
from hpctrain.errors import InputError
from hpctrain.guard.placement import ASK_FOR_GPUS, my_budget, my_gpu, my_threads
from hpctrain.numerics import keyed, metrics
from hpctrain.runs.run import Run
from hpctrain.storage import files
from hpctrain.tables import predictions
from hpctrain.text import counted, say
from hpctrain.trees import folds
from hpctrain.trees import rows as moving
from hpctrain.trees.dataset import FileDataset, TreeDataset
from hpctrain.trees.encoding import Encoding
from hpctrain.trees.engines.interface import Job, engine_named
from hpctrain.trees.engines.parameters import DEFAULT_LOSSES
from hpctrain.trees.features import Features
from hpctrain.trees.model import BoostedModel, bin_sample
from hpctrain.trees.outputs import OutputColumns
from hpctrain.trees.rows import Rows
from hpctrain.trees.scores import Scorer
from hpctrain.trees.settings import TreeSettings
from hpctrain.workloads.class_weights import balanced_weights, when_set
from hpctrain.workloads.importances import IMPORTANCES_FILE, write_importances
from hpctrain.workloads.job_summary import describe_job
from hpctrain.workloads.workload import Setup, Workload, report_pooled

ENCODING_FILE, FOLDS_FILE, OUT_OF_FOLD_FILE = "encoding.json", "folds.json", "out_of_fold.csv"
_MOST_WARNINGS = 5


class TreeWorkload(Workload):
    """Train boosted trees.

    With --folds, a model for each fold is trained beside the main one, round by round.
    """

    Settings = TreeSettings
    booster: Any = None  # This is the finished model.

    def __init__(self, settings: TreeSettings) -> None:
        # The dataset gets a copy, so that the two objects do not keep each other alive.
        settings.dataset = settings.dataset or FileDataset(dataclasses.replace(settings))
        self._dataset: TreeDataset = settings.dataset
        # `build` may change a setting. A restart after a rank's death must get the user's again.
        super().__init__(copy.copy(settings))
        self._engine_type = engine_named(settings.engine)
        self._engine_type.check(dict(settings.param))
        self.output_files = [self._engine_type.model_file, ENCODING_FILE, IMPORTANCES_FILE]
        self.output_files += [FOLDS_FILE, OUT_OF_FOLD_FILE] if settings.folds else []

    def build(self, run: Run) -> Setup:
        settings = self.settings
        self._threads, self._device = my_threads(run), _device(run, settings)
        self._rows = rows = self._dataset.load(run)
        self._encoding = encoding = self._dataset.encoding
        self._config = self._engine_type.configure(dict(settings.param), encoding, run.size)
        self._scorer = Scorer(encoding.task, self._config, settings.watch)
        if settings.patience and "val" not in rows and not settings.folds:
            raise InputError("early stopping needs validation data.\nGive --valid, or --folds.")
        self._model = self._make_model(run, rows)
        identity = when_set(class_weight=settings.class_weight, folds=settings.folds)
        self._fold_models = []
        if settings.folds:
            assigned = folds.assign_folds(
                run, rows["train"], encoding, settings.folds, settings.seed
            )
            self._fold_models = list(self._make_fold_models(run, assigned))
            digest = keyed.digest(assigned.astype(np.uint64), rows["train"].numbers)
            identity["rows of each fold"] = run.allreduce(digest) % 2**64
        if len(rows) == 1 and not settings.folds:
            if self._config.requested:
                self._config.unused["that names the metrics"] = "without --valid, --test or --folds"
            if not settings.watch:  # An evaluation with nothing to score would only slow a round.
                settings.eval_every = settings.rounds
        for name, reason in self._config.unused.items() if run.rank == 0 else ():
            say(f"warning: the parameter {name} has no effect {reason}.")
        if run.rank == 0:
            _warn_of_rounding(self._model.job.sample, encoding)

        for split, split_rows in rows.items():
            identity[f"{split} data"] = moving.digest(run, split_rows, encoding.is_ranking)
        judged_split = "cv" if settings.folds else "val"
        main_metric = f"{judged_split}_{self._scorer.main_metric}"
        return Setup(
            state={"booster": self},
            data=range(1),
            watch=f"{judged_split}_{self._scorer.stopping_metric}" if settings.patience else None,
            identity=identity,
            summary=self._summary(run),
            recorded={
                "workload": "trees",
                "main_metric": [main_metric, metrics.is_higher_better(main_metric)],
            },
            checkpoint_best=False,  # Every later checkpoint holds the best model too.
        )

    def _make_model(self, run: Run, rows: Mapping[str, Rows]) -> BoostedModel:
        encoding, train = self._encoding, rows["train"]
        if self.settings.class_weight:
            classes = train.y.astype(np.int64) * (encoding.targets.task == "classes")
            sizes = np.bincount(classes, train.weights, len(encoding.targets.names))
            by_class = balanced_weights(encoding.targets.task, run.allreduce(sizes.astype(float)))
            weights = (train.weights * by_class[classes]).astype(np.float32)
            train = dataclasses.replace(train, weights=weights)
        job = Job(
            run,
            encoding,
            self._config,
            {**rows, "train": train},
            sample=bin_sample(run, train, encoding),
            is_weighted=run.allreduce(bool((train.weights != 1).any()), "max"),
            seed=self.settings.seed,
            threads=self._threads,
            device=self._device,
        )
        model = BoostedModel(self._engine_type, job)
        run.internals.resources.callback(model.close, failed=True)
        return model

    def _make_fold_models(self, run: Run, assigned: np.ndarray) -> Iterator[BoostedModel]:
        train, count = self._rows["train"], self.settings.folds
        size = 8 * train.x.nnz if train.is_sparse else train.x.nbytes
        remedy = "Use fewer folds, or more nodes or memory."
        my_budget(run).require(2 * count * size, f"--folds {count}", remedy)
        for fold in range(count):
            is_held_out = assigned == fold
            yield self._make_model(run, {"train": train[~is_held_out], "val": train[is_held_out]})

    def _summary(self, run: Run) -> list[str]:
        settings, encoding, config = self.settings, self._encoding, self._config
        counts = {split: run.allreduce(len(rows)) for split, rows in self._rows.items()}
        listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        labels = "ranking" if encoding.is_ranking else encoding.targets.describe()
        loss = "1 - " * encoding.is_ranking + config.loss
        details = [f"{settings.engine} with the objective {config.objective} (loss: {loss})"]
        details += ["weighted"] * self._model.job.is_weighted
        details += [f"also reporting {' and '.join(config.requested)}"] * bool(config.requested)
        details += [f"{settings.folds} folds"] * bool(settings.folds)
        notes = list(config.notes)
        if (np.diff(Features(encoding).user_order) < 0).any():
            notes.append(
                "the model has the numeric features first; given another order, the stock library "
                "breaks ties and samples features differently"
            )
        for column, origin in encoding.layout.times:
            name, start = encoding.layout.name(column), np.datetime64(origin, "s")
            notes += [f"the model takes {name} as seconds since {start}Z"] * bool(origin)
        if (sampled := len(self._model.job.sample)) < counts["train"]:
            notes.append(f"the bins are set by a sample of {sampled:,} rows")
        if self._model.job.is_weighted and config.objective.startswith("rank:") and run.size > 1:
            notes.append("each rank scales the weights of its own queries to a mean of 1")
        if self._device != "cpu":
            notes.append("--device cuda is passed to the engine, and has not been tested")
        return [
            *self._dataset.summary,
            f"{listed} rows of {counted(encoding.width, 'feature')}; {labels}",
            ", ".join(details),
            *(f"note: {note}" for note in notes),
            describe_job(run, self._threads, self._device.partition(":")[0]),
        ]

    def state_dict(self) -> dict[str, Any]:
        return self._model.state_dict() | {
            "loss": self._scorer.loss_metric,
            "folds": [model.state_dict() for model in self._fold_models],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state)
        for model, saved in zip(self._fold_models, state.get("folds", []), strict=True):
            model.load_state_dict(saved)
        # A run of version 0.1.0 keeps the task's default loss, so that its records stay comparable.
        if not self._scorer.has_several_quantiles:
            self._scorer.loss_metric = state.get("loss", DEFAULT_LOSSES[self._encoding.task])

    def step(self, run: Run, batch: int) -> None:
        rounds_done, main = run.epoch or 0, self._model
        for model in (main, *self._fold_models):
            if run.controller.history.best_step == rounds_done:
                model.keep_as_best(rounds_done)
            model.boost(rounds_done)
        assert main.engine is not None
        if (loss := main.engine.train_loss()) is None:
            loss = self._scorer.loss(run, main.outputs("train"), main.job.rows["train"])
        report_pooled(run, {"train_loss": loss})

    def evaluate(self, run: Run) -> None:
        by_split = {
            split: self._scorer.scores(run, self._model.outputs(split), rows)
            for split, rows in self._rows.items()
            if split != "train"
        }
        if fold_scores := [
            self._scorer.scores(run, model.outputs("val"), model.job.rows["val"])
            for model in self._fold_models
        ]:
            by_split["cv"] = folds.summarize(fold_scores)
        scores = {
            f"{split}_{name}": value
            for split in by_split
            for name, value in by_split[split].items()
        }
        report_pooled(run, scores)

    def finish(self, run: Run, best_step: int | None) -> None:
        boosters = []
        for model in (self._model, *self._fold_models):
            if best_step == run.step_number:
                model.keep_as_best(run.step_number)
            boosters.append(model.finish(best_step))
        self.booster = boosters[0]
        if self._fold_models:
            self._write_folds(run, boosters[1:])
        if run.rank == 0:
            features, engine = Features(self._encoding), self._engine_type
            exported = engine.export(self.booster, features.names if features.are_named else None)
            files.write_bytes(run.folder / engine.model_file, exported)
            measure, amounts = engine.importances(self.booster)
            columns = amounts if self._encoding.is_libsvm else features.user_order
            by_name = {features.names[column]: amounts.get(column, 0.0) for column in columns}
            write_importances(run.folder, measure, by_name)
            files.write_json(run.folder / ENCODING_FILE, self._encoding.save())

    def _write_folds(self, run: Run, boosters: list[Any]) -> None:
        """Write each fold's metrics, and each row's prediction by the model that did not see it."""
        output_columns = OutputColumns(self._encoding, dict(self.settings.param))
        targets, scores, parts = self._encoding.targets, [], []
        for fold, (model, booster) in enumerate(zip(self._fold_models, boosters, strict=True)):
            rows, outputs = model.job.rows["val"], model.predict(booster, "val")
            scores.append(self._scorer.scores(run, outputs, rows))
            part = {"row": rows.numbers, "fold": np.full(len(rows), fold), "label": rows.y}
            if targets.task == "classes":
                part["label"] = predictions.named(targets.names, rows.y.astype(np.int64))
            part |= output_columns.labels(outputs)
            if output_columns.has_probabilities:
                part |= output_columns.probabilities(outputs)
            parts += [part] * bool(len(rows))
        names = parts[0] if parts else {}
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        chunks = folds.in_row_order(run, columns or {"row": np.empty(0, np.int64)})
        if run.rank == 0:
            predictions.write_predictions(run.folder / OUT_OF_FOLD_FILE, chunks)
            finite = [
                {name: value if math.isfinite(value) else None for name, value in fold.items()}
                for fold in scores
            ]
            files.write_json(run.folder / FOLDS_FILE, {"folds": finite})
        for _ in chunks:  # The other ranks send their rows, and receive none.
            pass


def _warn_of_rounding(sample: Rows, encoding: Encoding) -> None:
    for column, value in list(moving.coarse_columns(sample).items())[:_MOST_WARNINGS]:
        say(
            f"warning: the values of {Features(encoding).names[column]} are near {value:.8g}, "
            f"where float32 merges differences below {np.spacing(np.float32(abs(value))):.2g}.\n"
            "If those matter, subtract a constant from the column in all your data."
        )


def _device(run: Run, settings: TreeSettings) -> str:
    """Only `--device cuda` takes a GPU, because the installed engine may be a CPU build."""
    if settings.device != "cuda":
        return "cpu"
    index = my_gpu(run, resources.count_gpus(), ASK_FOR_GPUS)
    engine_named(settings.engine).require_cuda(run.size)
    return f"cuda:{index}"
