"""The workload that trains a graph model."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch

from hpctrain.checkpoint import layout
from hpctrain.cluster.resources import keep_freed_memory
from hpctrain.errors import InputError
from hpctrain.graph.defaults import completed, link_batch_size, unused_edge_data
from hpctrain.graph.graph_types import Types
from hpctrain.graph.links.ends import Ends, warn_of_mixed_kinds
from hpctrain.graph.links.per_node import PerNodeLinkTask
from hpctrain.graph.links.task import LinkTask
from hpctrain.graph.nn.assembly import Assembly
from hpctrain.graph.nn.inference import Inference
from hpctrain.graph.nn.model import TITLES
from hpctrain.graph.ops.choosing import choose_ops, require_usable
from hpctrain.graph.sampling.cache import Sampling
from hpctrain.graph.sampling.loading import load_shard
from hpctrain.graph.sampling.sampler import Neighbourhood
from hpctrain.graph.settings import GraphSettings, GraphTrainSettings
from hpctrain.graph.store import Store
from hpctrain.graph.store_lookup import store_for
from hpctrain.graph.tasks import Minibatch, NodeTask, Task
from hpctrain.numerics.rounding import rounds_alike
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.run import Run
from hpctrain.storage import files
from hpctrain.text import say
from hpctrain.training.adam import Adam
from hpctrain.training.devices import SideStream
from hpctrain.training.gradients import average_gradients
from hpctrain.workloads.class_weights import when_set
from hpctrain.workloads.neural import NeuralWorkload
from hpctrain.workloads.objective import Objective
from hpctrain.workloads.workload import Setup, report_pooled


class GraphWorkload(NeuralWorkload):
    """Train one of the built-in graph models."""

    Settings = GraphTrainSettings

    def __init__(self, settings: GraphSettings) -> None:
        super().__init__(settings)
        self._inference: Inference | None = None
        # The keys are step numbers.
        self._prefetched: dict[int, tuple[Minibatch, Neighbourhood]] = {}

    def build_on(self, run: Run, device: torch.device, global_batch_size: int) -> Setup:
        require_usable(self.settings.kernels, device)
        store = Store.open(run, self.find_store(run), self.settings.stage_dir)
        objective = Objective(_task_of(store, self.settings.task), store.manifest["label_names"])
        is_link = objective.task == "link"
        earlier = _earlier_config(run) if is_link else {}
        # Version 0.1.0 had no decoders.
        is_per_node = earlier.get("task") == "link" and not earlier.get("decoder")
        if is_link and not (self.settings.global_batch_size or self.settings.batch_size):
            usual = link_batch_size(store, global_batch_size)
            global_batch_size = earlier.get("global_batch_size") or usual
        settings, chosen = completed(self.settings, store, is_link and not is_per_node)
        sampling = None if is_link else Sampling(settings.fan_out or (), global_batch_size)
        self._shard = shard = load_shard(run, store, self.dtype, settings, device, sampling)
        self._ops = ops = choose_ops(shard, settings.kernels)
        task: Task
        if is_link:
            if run.rank == 0:
                warn_of_mixed_kinds(store)
            ends = Ends(store, settings.target)
            kind = PerNodeLinkTask if is_per_node else LinkTask
            task = kind(shard, ends, settings, global_batch_size, store.negatives_file(run))
        else:
            task = NodeTask(shard, objective, settings, global_batch_size)
        objective.apply_flags(settings.class_weight, settings.watch)
        self._task = task
        self._assembly = assembly = Assembly(
            shard, ops, store, settings, task.output_width, sampling
        )
        self.model = model = assembly.model
        self._sampler = assembly.sampler()
        if not is_link:  # The sampler has the relations in a shorter form.
            shard.edge_data.pop("relations", None)
        for warning in unused_edge_data(store, is_link) if run.rank == 0 else ():
            say(warning)
        self._side_stream = SideStream(device)
        self._trained = torch.nn.ModuleList([model, *task.modules.values()])
        self._optimizer = Adam(
            self._trained.parameters(),
            settings.lr,
            settings.weight_decay or 0,
            portable=not rounds_alike(run),
        )
        batches = task.loader(
            device.type == "cuda" if settings.num_samplers is None else settings.num_samplers
        )

        path = store.path.absolute()
        path = path.relative_to(run.folder) if path.is_relative_to(run.folder) else path
        keep_freed_memory()
        labels = dataclasses.asdict(objective)
        rows, types = assembly.as_state(), store.types
        return Setup(
            state={"model": model, "optimizer": self._optimizer, "labels": labels}
            | task.modules
            | rows,
            data=batches,
            watch=task.watched_metric,
            identity={"graph": store.manifest["fingerprint"], "task": objective.task}
            | {"global_batch_size": task.global_batch_size, **chosen}
            | when_set(class_weight=settings.class_weight)
            | when_set(sampler=None if settings.sampler == "neighbor" else settings.sampler),
            summary=[
                f"{store.manifest['source']}: {store.describe()}",
                f"{TITLES[settings.model]} {'-'.join(map(str, model.widths))}"
                f"{_describe_rows(types)}, {task.describe_step()}; "
                f"{describe_fan_out(settings.fan_out or ())}{' of each relation' * types.is_typed}",
                *task.notes(),
                *["each GPU holds the whole graph"] * assembly.is_replicated,
            ],
            recorded={
                "workload": "graph",
                "computed_on": device.type + f" with {ops.name} kernels" * (ops.name != "numba"),
                "store": str(path),
                "undirected": store.manifest["undirected"],
                "schema": store.manifest.get("schema", {}) | when_set(layout=types.layout()),
            }
            | when_set(labelled_type=None if is_link else types.names[types.labelled] or None),
        )

    def find_store(self, run: Run) -> Path:
        """Return the store's path. A source is first partitioned into the run folder."""
        is_in_use = run.broadcast(run.rank == 0 and _has_checkpoints(run))
        return store_for(run, self.settings.request(), run.folder / "store", is_in_use)

    def step(self, run: Run, batch: list[Any]) -> None:
        step = run.step_number
        if step not in self._prefetched:
            self._prefetched[step] = self._prepare(run, batch[0], step)
        minibatch, sampled = self._prefetched.pop(step)
        with run.internals.phase("sample and fetch"):
            filled = self._assembly.with_inputs(sampled)
        self._optimizer.zero_grad()
        loss, count = None, minibatch.samples
        if count:
            with run.internals.phase("model"):
                loss = minibatch.loss(self.model(filled, step))
                del filled  # The backward pass does not need the fetched rows.
                loss.backward()
        # Sample the next steps while the GPU, or a slower rank, is still busy with this step.
        with self._side_stream.working():
            for later_step, later in enumerate(batch[1:], step + 1):
                if later_step not in self._prefetched:
                    self._prefetched[later_step] = self._prepare(run, later, later_step)
        with run.internals.phase("update"):
            average_gradients(run, self._trained, weight=count)
            self._optimizer.step()
            if self._assembly.learnt:
                self._assembly.learnt.update(count)
        if loss is not None:
            run.report({"train_loss": loss.detach()}, weight=count)

    def _prepare(self, run: Run, batch: Any, step: int) -> tuple[Minibatch, Neighbourhood]:
        with run.internals.phase("sample and fetch"):
            minibatch = self._task.minibatch(batch, self._sampler, step)
            return minibatch, self._sampler.sample(minibatch.nodes, step, minibatch.hidden)

    def evaluate(self, run: Run) -> None:
        assembly, scratch = self._assembly, Path(self.settings.stage_dir or run.folder)
        self._inference = self._inference or assembly.inference(self._task.eval_nodes, scratch)
        report_pooled(run, self._task.scores(self._inference.rows(assembly.features())))


def _has_checkpoints(run: Run) -> bool:
    return bool(layout.newest_first(RunFolder(run.folder).checkpoints))


def _earlier_config(run: Run) -> dict[str, Any]:
    """Return the settings of the run that is being resumed, or nothing. Collective."""
    is_resumed = run.rank == 0 and _has_checkpoints(run)
    return (
        run.broadcast(files.read_json(RunFolder(run.folder).config) if is_resumed else None) or {}
    )


def _task_of(store: Store, requested: str | None) -> str:
    """Return the task to train, after checking that the store has the labels for it."""
    stored = store.manifest["task"]
    if requested != "link" and (stored is None or requested not in (None, stored)):
        labels = f"labels for --task {stored}" if stored else "no labels"
        raise InputError(
            f"the store {store.path} has {labels}.\n"
            "Pass --task link, or partition the graph again with its labels and the right --task."
        )
    return requested or stored


def _describe_rows(types: Types) -> str:
    lacking = [entry.name or "node" for entry in types.node_types if not entry.features]
    return f" on a learnt row for each {' and '.join(lacking)}" * bool(lacking)


def describe_fan_out(fan_out: tuple[int, ...]) -> str:
    """Describe the fan-out hop by hop, since DGL and PyG list it in opposite orders."""
    hops = (
        f"hop {hop}: {'all' if count < 0 else count}"
        for hop, count in enumerate(reversed(fan_out), 1)
    )
    return f"neighbours from the seeds outward: {', '.join(hops)}"
