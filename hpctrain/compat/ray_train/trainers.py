"""Ray Train's trainers. Every rank makes one and calls it, and every rank gets the result."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpctrain.compat.ray_train.checkpoints import Checkpoint, read_state
from hpctrain.compat.ray_train.configs import RunConfig, ScalingConfig, refuse, unknown_name
from hpctrain.compat.ray_train.session import Session


class TorchConfig:
    def __init__(self, backend: str | None = None, **others: Any) -> None:
        refuse("TorchConfig", others)
        self.backend = backend


@dataclass
class Result:
    metrics: dict[str, Any]  # the last value of each name
    checkpoint: Checkpoint | None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]]
    path: str
    history: list[dict[str, float]]
    error: None = None  # a failure ends the job

    @property
    def metrics_dataframe(self) -> Any:
        import pandas

        return pandas.DataFrame(self.history)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        scored = [pair for pair in self.best_checkpoints if metric in pair[1]]
        return {"max": max, "min": min}[mode](scored, key=lambda pair: pair[1][metric])[0]


def _call(
    session: Session, function: Callable[..., Any], config: Any, torch_config: TorchConfig
) -> Any:
    import torch.distributed as dist

    from hpctrain.training import devices, process_group

    devices.set_threads(session)
    session.device = devices.local_device(session, session.device_kind)
    if not dist.is_initialized():  # as under Ray, the function may use torch.distributed itself
        backend = torch_config.backend or ("nccl" if session.device.type == "cuda" else "gloo")
        process_group.init_for_guard(session, backend)
    result = function(config or {}) if inspect.signature(function).parameters else function()
    session.meet(finished=True)
    return result


class TorchTrainer:
    """2.x. A run with a name in its RunConfig resumes from its last checkpoint."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
        **others: Any,
    ) -> None:
        refuse("TorchTrainer", others)
        self._function, self._config = train_loop_per_worker, train_loop_config
        self._torch = torch_config or TorchConfig()
        self._scaling = scaling_config or ScalingConfig()
        self._run, self._resume = run_config or RunConfig(), resume_from_checkpoint

    def fit(self) -> Result:
        with Session(self._run, self._scaling.num_workers, self._scaling.use_gpu) as session:
            session.shelf.first_choice = self._resume
            _call(session, self._function, self._config, self._torch)
            metrics = session.broadcast(session.others)
        for record in session.history:
            metrics |= {name: int(one) if one.is_integer() else one for name, one in record.items()}
        shelf = session.shelf
        return Result(metrics, shelf.latest, shelf.kept, str(session.folder), session.history)

    def __getattr__(self, name: str) -> Any:
        raise unknown_name(f"TorchTrainer.{name}")


class Trainer:
    """1.x."""

    def __init__(
        self,
        backend: str | TorchConfig = "torch",
        num_workers: int | None = None,
        use_gpu: bool = False,
        resources_per_worker: object = None,
        logdir: str | None = None,
        **others: Any,
    ) -> None:
        refuse("Trainer", others)
        if backend != "torch" and not isinstance(backend, TorchConfig):
            raise unknown_name(f"the backend {backend!r}")
        self._torch = backend if isinstance(backend, TorchConfig) else TorchConfig()
        self._workers, self._use_gpu, self._logdir = num_workers, use_gpu, logdir
        self.latest_checkpoint: dict[str, Any] | None = None
        self.latest_checkpoint_path: Path | None = None
        self.latest_run_dir: Path | None = None

    def start(self, initialization_hook: Callable[[], object] | None = None) -> None:
        if initialization_hook:
            initialization_hook()

    def run(
        self,
        train_func: Callable[..., Any],
        config: Mapping[str, Any] | None = None,
        checkpoint: dict[str, Any] | str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> list[Any]:
        """Return what the function returned on each rank."""
        refuse("Trainer.run", others)
        with Session(RunConfig(storage_path=self._logdir), self._workers, self._use_gpu) as session:
            is_state = checkpoint is None or isinstance(checkpoint, dict)
            session.state = checkpoint if is_state else read_state(Checkpoint(checkpoint))  # type: ignore[assignment, arg-type]
            results = session.allgather([_call(session, train_func, config, self._torch)])
        self.latest_run_dir = session.folder
        if latest := session.shelf.latest:
            self.latest_checkpoint = read_state(latest)
            self.latest_checkpoint_path = Path(latest.path)
        return [result for (result,) in results]

    def shutdown(self) -> None:
        """The ranks belong to the launcher, so there is nothing to stop."""

    def __getattr__(self, name: str) -> Any:
        raise unknown_name(f"Trainer.{name}")
