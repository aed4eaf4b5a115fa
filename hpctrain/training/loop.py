"""The one training loop, which every built-in workload plugs into."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpctrain.checkpoint import layout
from hpctrain.cluster import mpi
from hpctrain.cluster.mpi import MPI
from hpctrain.errors import InputError
from hpctrain.guard import Guard, Record
from hpctrain.numerics.metrics import is_better_high
from hpctrain.settings import split_by_effect
from hpctrain.text import counted, say, show
from hpctrain.training import agreement
from hpctrain.training.elastic import run_elastic
from hpctrain.training.folder import RunFolder
from hpctrain.training.position import Dealt
from hpctrain.training.preemption import SIGNALS
from hpctrain.training.progress import Progress, show_metrics
from hpctrain.training.run import Run


class Workload(abc.ABC):
    """A kind of model and its data. Every method is collective."""

    settings: Any  # LoopSettings, with num_epochs
    saves_best = True
    has_evaluation = True
    writes: tuple[str, ...] = ()  # files of its own in the run folder

    state: dict[str, Any]  # `build` sets this and what follows
    data: Dealt | range
    steps_per_epoch: int
    watched: str | None  # the validation metric that picks the best epoch
    origin: dict[str, Any]  # what `predict` needs to know: the workload's name, and its data
    identity: dict[str, Any]  # what tells this data from other data
    summary: list[str]  # lines that say what is being trained

    @abc.abstractmethod
    def build(self, run: Run) -> None:
        """Load the data and make the model."""

    @abc.abstractmethod
    def step(self, run: Run, batch: Any) -> None:
        """Train on one of `data`'s batches, and report the loss."""

    @abc.abstractmethod
    def evaluate(self, run: Run) -> dict[str, float]:
        """Return the validation and test metrics, the same on all ranks."""

    def finish(self, run: Run, best_step: int | None) -> None:  # noqa: B027
        """Called after the last epoch."""


def has_checkpoints(run: Run) -> bool:
    return bool(layout.newest_first(RunFolder(run.folder).checkpoints))


def train(make_workload: Callable[[], Workload], folder: Path) -> None:
    """Train on all ranks of the job, or go on from the folder's checkpoint. Collective."""
    with SIGNALS.listen():
        run_elastic(lambda comm: train_on(make_workload(), folder, comm), folder)


def train_on(workload: Workload, folder: Path, comm: MPI.Intracomm) -> None:
    """Train on the ranks of `comm`. Collective."""
    settings = workload.settings
    with _WorkloadRun(workload, folder, comm) as run:
        for epoch in run.epochs(settings.num_epochs):
            for batch in run.steps(workload.data):
                workload.step(run, batch)
            if run.needs_evaluation(epoch):
                with run.evaluate():
                    run.report_scores(workload.evaluate(run))
            if run.is_out_of_patience():
                break
        workload.finish(run, run._history.best.step if run._history.best else None)
    if run.rank == 0:
        show(run.closing_words())


class _WorkloadRun(Run):
    """A run whose state is built once the guard is open, so that loading data is guarded too."""

    def __init__(self, workload: Workload, folder: Path, comm: MPI.Intracomm) -> None:
        settings = workload.settings
        super().__init__(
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
            on_report=self._show,
        )
        self._workload = workload
        self._progress: Progress | None = None

    def _begin(self) -> None:
        workload, plan, settings = self._workload, self._keeper.plan, self._workload.settings
        fixed, free = split_by_effect(settings)
        agreement.require_same(self, agreement.as_json(fixed | free), "Give all ranks one command.")
        self._keeper.claim(workload.writes)
        with SIGNALS.abandoning("loading the data"):
            workload.build(self)
        plan.state.update(workload.state)
        plan.settings = fixed | workload.identity
        plan.options, plan.watches_optimizers = free | workload.origin, False
        plan.has_weights = hasattr(settings, "init_from")
        self._watched, self._saves_best = settings.watch or workload.watched, workload.saves_best
        self._history.watch(self._watched, 1 if is_better_high(self._watched or "") else -1)
        super()._begin()
        if self.rank == 0 and not self._keeper.position.finished:
            show(*workload.summary)
            per_epoch = workload.steps_per_epoch
            total = min(settings.num_epochs * per_epoch, settings.max_steps or 2**63)
            self._progress = Progress(total, self.step_number, per_epoch, settings.log_every)
            self._resources.enter_context(contextlib.closing(self._progress))

    def report_scores(self, scores: dict[str, float]) -> None:
        settings = self._workload.settings
        if (settings.watch or settings.patience) and self._watched not in scores:
            raise InputError(
                f"there is no metric {self._watched} to watch: the evaluation has "
                f"{', '.join(scores) or 'no data'}.\nGive validation data, or choose with --watch."
            )
        self.report(scores, weight=int(self.rank == 0))

    def _show(self, record: Record) -> None:
        if self._progress:
            self._progress.show(record)

    def needs_evaluation(self, epoch: int) -> bool:
        settings = self._workload.settings
        is_last = epoch + 1 == settings.num_epochs or self._is_at_limit()
        is_due = is_last or (
            self._workload.has_evaluation and (epoch + 1) % settings.eval_every == 0
        )
        return is_due and self._history.evaluated_at != self.step_number

    def is_out_of_patience(self) -> bool:
        return self._history.since_best >= (self._workload.settings.patience or math.inf)

    def closing_words(self) -> str:
        summary = self._history.summary()
        best = f", best at step {summary['best_step']}" if "best_step" in summary else ""
        scores = {name: value for name, value in summary["metrics"].items() if "train_" not in name}
        scores = scores or summary["metrics"]
        return (
            f"finished {counted(self.step_number, 'step')}{best}:  {show_metrics(scores)}\n"
            f"results are in {self.folder}"
        )


def describe_job(guard: Guard, threads: int, device: str) -> str:
    nodes = len(set(guard.hosts))
    text = (
        f"{counted(guard.size, 'rank')} on {counted(nodes, 'node')}, "
        f"{counted(threads, 'thread')} a rank, {device}"
    )
    if nodes == 1:
        return text
    if guard.rank == 0 and (warning := mpi.shadowing_warning()):
        say(warning)
    return f"{text}, {mpi.library()} ({mpi.library_path()})"
