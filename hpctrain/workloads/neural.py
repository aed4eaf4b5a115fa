"""What the workloads that train a torch model have in common."""

from __future__ import annotations

import abc
import dataclasses

import numpy as np
import torch

from hpctrain.checkpoint import layout
from hpctrain.errors import InputError
from hpctrain.numerics import cpu, keyed
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.run import Run
from hpctrain.storage import files
from hpctrain.text import counted, say
from hpctrain.training.devices import local_device, set_threads
from hpctrain.workloads.job_summary import describe_job
from hpctrain.workloads.settings import NeuralSettings
from hpctrain.workloads.workload import Setup, Workload


def uniform(stream: np.uint64, bound: float, rows: int, columns: int) -> torch.Tensor:
    """Return initial weights in float64, which depend only on `stream`."""
    draws = keyed.uniform(stream, np.arange(rows * columns)).reshape(rows, columns)
    return torch.from_numpy((2 * draws - 1) * bound)


def weights_dtype(settings: NeuralSettings) -> torch.dtype:
    """Return the type of the weights. With bfloat16, only the matrix products use that type."""
    return torch.float64 if settings.dtype == "float64" else torch.float32


def _warn_without_bfloat16(run: Run, device: torch.device) -> None:
    """Warn once if any rank computes on a CPU that has no bfloat16 instructions. Collective."""
    lacking = run.allreduce(int(device.type == "cpu" and not cpu.has_bfloat16()))
    if lacking and run.rank == 0:
        say(
            "warning: --dtype bfloat16 will not make training faster, because the CPU of "
            f"{counted(lacking, 'rank')} has no bfloat16 instructions. Use float32 on this CPU."
        )


def _warn_of_other_arithmetic(folder: RunFolder, computed_on: str) -> None:
    before = (files.read_json(folder.config) or {}).get("computed_on", computed_on)
    if before != computed_on and layout.newest_first(folder.checkpoints):
        say(
            f"warning: this run was computed on {before}, and continues on {computed_on}. Its "
            "results may differ from an unbroken run's by rounding."
        )


class NeuralWorkload(Workload):
    default_batch_size = 1024

    @abc.abstractmethod
    def build_on(self, run: Run, device: torch.device, global_batch_size: int) -> Setup:
        """Load the data and make the model, on this rank's device. Collective."""

    def build(self, run: Run) -> Setup:
        threads, device = set_threads(run), local_device(run, self.settings.device)
        if self.settings.dtype == "bfloat16":
            _warn_without_bfloat16(run, device)
        batch_size = self._global_batch_size(run)
        setup = self.build_on(run, device, batch_size)
        computed_on = setup.recorded.get("computed_on", device.type)
        if run.rank == 0:
            _warn_of_other_arithmetic(RunFolder(run.folder), computed_on)
        return dataclasses.replace(
            setup,
            identity={"global_batch_size": batch_size, **setup.identity},
            summary=[*setup.summary, describe_job(run, threads, computed_on)],
            recorded={**setup.recorded, "computed_on": computed_on},
        )

    @property
    def dtype(self) -> torch.dtype:
        return weights_dtype(self.settings)

    def _global_batch_size(self, run: Run) -> int:
        settings = self.settings
        if settings.batch_size is None:
            return settings.global_batch_size or self.default_batch_size
        if settings.global_batch_size is not None:
            raise InputError("Give --batch-size or --global-batch-size, not both.")
        before = run.broadcast(
            files.read_json(RunFolder(run.folder).config) if run.rank == 0 else None
        )
        if before and before.get("batch_size") == settings.batch_size:
            return before["global_batch_size"]
        return settings.batch_size * run.size
