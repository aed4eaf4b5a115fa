"""The one training loop, which runs the built-in workloads and users' own."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hpctrain.cluster.mpi import MPI
from hpctrain.errors import InputError
from hpctrain.guard import Record, agreement
from hpctrain.runs.config import RunConfig, require_state
from hpctrain.runs.elastic import run_elastic
from hpctrain.runs.position.iterables import length_of
from hpctrain.runs.preemption import SIGNALS
from hpctrain.runs.run import Run
from hpctrain.settings import split_by_effect
from hpctrain.text import counted, format_metrics, show
from hpctrain.workloads.divergence import DivergenceCheck
from hpctrain.workloads.gpu_memory import explaining_full_gpu
from hpctrain.workloads.mistakes import StateAliases, digest_input_files
from hpctrain.workloads.progress import Progress
from hpctrain.workloads.watching import Watching
from hpctrain.workloads.workload import Setup, Workload


def train(make_workload: Callable[[], Workload], folder: Path) -> None:
    """Train on all ranks of the job, and continue on the survivors if one dies. Collective."""
    with SIGNALS.listen():
        run_elastic(lambda comm: train_on(make_workload(), folder, comm), folder)


def train_on(workload: Workload, folder: Path, comm: MPI.Intracomm) -> None:
    """Train on the ranks of `comm`, from the folder's checkpoint if it has one. Collective."""
    _TrainingLoop(workload, folder, comm).train()


class _TrainingLoop:
    def __init__(self, workload: Workload, folder: Path, comm: MPI.Intracomm) -> None:
        self._workload = workload
        self._settings = settings = workload.settings
        self._progress: Progress | None = None
        self._divergence: DivergenceCheck | None = None
        self._run = Run(
            folder,
            comm=comm,
            max_steps=settings.max_steps,
            checkpoint_every=settings.checkpoint_every,
            checkpoint_minutes=settings.checkpoint_minutes,
            keep=settings.keep,
            tensorboard=settings.tensorboard,
            init_from=getattr(settings, "init_from", None),
            timeout=settings.timeout,
            warn_after=settings.warn_after,
            on_report=self._on_report,
        )
        self._history = self._run.controller.history
        # The workload is built once the guard is open, so that loading the data is guarded too.
        self._run.controller.defer_config(self._build, workload.output_files)

    def train(self) -> None:
        run, workload, settings = self._run, self._workload, self._settings
        with run, explaining_full_gpu(settings):
            self._start_progress()
            for epoch in run.epochs(settings.num_epochs):
                for batch in run.steps(self._setup.data):
                    self._step(batch)
                if run.step_number == 0 and not run.controller.is_at_step_limit:
                    raise InputError(
                        f"the data of {type(workload).__name__} has no batches on any rank.\n"
                        "Check the files and the filters that build uses."
                    )
                if self._is_evaluation_due(epoch):
                    self._evaluate()
                if self._history.since_best >= (settings.patience or math.inf):
                    break
            assert self._divergence is not None
            self._divergence.check_weights()
            workload.finish(run, self._history.best_step)
        if run.rank == 0:
            show(self._outcome())

    def _build(self) -> RunConfig:
        run, settings, name = self._run, self._settings, type(self._workload).__name__
        fixed, changeable = split_by_effect(settings)
        everything = agreement.as_json(fixed | changeable)
        agreement.require_same(run, everything, "Give all ranks the same command.")
        if run.allreduce("torch" in sys.modules, "min"):
            from hpctrain.training.devices import set_threads

            set_threads(run)
        with SIGNALS.abandoning("loading the data"), explaining_full_gpu(settings):
            self._setup = setup = _checked(self._workload.build(run), name)
        self._divergence = DivergenceCheck(run, setup.state, settings)
        self._watching = Watching(settings.watch, setup.watch, settings.patience)
        self._aliases = StateAliases(self._workload, setup.state)
        recorded = {"workload": name, "watched": self._watching.metric, **setup.recorded}
        if run.rank == 0 and not setup.identity:
            recorded["input_files"] = digest_input_files(fixed, run.folder)
        return dataclasses.replace(
            run.controller.config,
            state=setup.state,
            settings={**fixed, **setup.identity},
            recorded=changeable | recorded,
            watched=self._watching.metric,
            checkpoint_best=setup.checkpoint_best,
            offers_init_from=hasattr(settings, "init_from"),
            compare_optimizers=False,
            variables={"self": self._workload},
        )

    def _start_progress(self) -> None:
        run, settings = self._run, self._settings
        length = length_of(self._setup.data)
        longest = run.allreduce(math.inf if length is None else length, "max")
        if run.rank != 0 or run.controller.is_finished:
            return
        if self._setup.summary:
            show(*self._setup.summary)
        total = min(settings.num_epochs * longest, settings.max_steps or math.inf)
        self._progress = Progress(
            int(total) if total < math.inf else None, run.step_number, longest, settings.log_every
        )
        run.internals.resources.enter_context(contextlib.closing(self._progress))

    def _on_report(self, record: Record) -> None:
        if self._divergence:
            self._divergence.check_loss(record)
        if self._progress:
            self._progress.show(record, self._history.step_epoch)

    def _step(self, batch: Any) -> None:
        if self._workload.step(self._run, batch) is not None:
            raise InputError(
                f"{type(self._workload).__name__}.step returned a value, which would be ignored.\n"
                "Call loss.backward() and the optimizer in step, and pass the loss to run.report."
            )
        self._aliases.check()

    def _is_evaluation_due(self, epoch: int) -> bool:
        run, settings = self._run, self._settings
        is_last = epoch + 1 == settings.num_epochs or run.controller.is_at_step_limit
        is_due = is_last or (epoch + 1) % settings.eval_every == 0
        return is_due and self._history.evaluated_at != run.step_number

    def _evaluate(self) -> None:
        with self._run.evaluate() as scores:
            if self._workload.evaluate(self._run) is not None:  # type: ignore[func-returns-value]
                raise InputError(
                    f"{type(self._workload).__name__}.evaluate returned a value, which would be "
                    "ignored.\nPass the metrics to run.report(metrics, weight=samples) instead."
                )
        self._watching.check(scores, self._run.rank)

    def _outcome(self) -> str:
        metrics, best_step = self._history.summary()["metrics"], self._history.best_step
        scores = {name: value for name, value in metrics.items() if "train_" not in name}
        best = "" if best_step is None else f", best at step {best_step}"
        return (
            f"finished {counted(self._run.step_number, 'step')}{best}:  "
            f"{format_metrics(scores or metrics)}\nresults are in {self._run.folder}"
        )


def _checked(setup: object, name: str) -> Setup:
    if not isinstance(setup, Setup):
        raise InputError(
            f"{name}.build returned {type(setup).__name__}.\n"
            "Return hpctrain.Setup(state=..., data=...)."
        )
    require_state(setup.state)
    is_iterable = isinstance(setup.data, Iterable) or hasattr(setup.data, "__getitem__")
    if isinstance(setup.data, Iterator) or not is_iterable:
        raise InputError(
            f"the data of {name} is a {type(setup.data).__name__}, which cannot be iterated once "
            "in each epoch.\nGive a list, a range, a DataLoader or hpctrain.training.loader(...)."
        )
    return setup
