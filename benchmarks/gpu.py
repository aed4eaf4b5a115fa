"""A GraphSAGE step on one GPU beside PyG, on a synthetic graph that it makes itself.

Both train 3 layers of 256 in float32 on 1,000 seeds, with fan-out 15,10,5, with the graph on the
device. PyG's own samplers need pyg-lib, which is not on PyPI, and run on the CPU. Its layers get
their batches from plain torch operations on the device instead, and the time of its layers alone is
given too. Without a GPU, the CPU takes its place on a small graph, and no target applies.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import make_graph
import numpy as np
import torch
from common import alternate, check_ratio, show
from torch.nn import functional
from torch_geometric.nn import SAGEConv

import hpctrain
from hpctrain.cli.train import parse_train
from hpctrain.graph import write_store
from hpctrain.graph.ops.torch_ops import TorchOps
from hpctrain.numerics import keyed

FAN_OUT, HIDDEN, SEEDS = (5, 10, 15), 256, 1000  # The input layer comes first.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPARED_STEPS = 3


def median_seconds(steps):
    """Time each item of an iterator, and leave out the first third as a warm-up."""
    stamps = []
    for _ in itertools.chain([None], steps):
        getattr(torch, DEVICE).synchronize()
        stamps.append(time.perf_counter())
    return statistics.median(np.diff(stamps)[len(stamps) // 3 :])


def hpctrain_steps(store, count, *flags, device=DEVICE, losses=None):
    """Train, and yield the workload after each step."""
    words = f"--fan-out {','.join(map(str, FAN_OUT))} --num-hidden {HIDDEN} --weight-decay 0"
    words += f" --global-batch-size {SEEDS} --device {device}"
    workload = parse_train(["graph", str(store), *words.split(), *flags]).make_workload()

    def note(record):
        losses is None or losses.append(record.metrics["train_loss"])

    with tempfile.TemporaryDirectory() as folder, hpctrain.run(folder, on_report=note) as run:
        data = workload.build(run).data
        batches = itertools.chain.from_iterable(data.batches(epoch, 0) for epoch in range(count))
        for _ in run.steps(range(count)):
            workload.step(run, next(batches))
            yield workload


def pyg_steps(shard, classes, count, resamples=True):
    widths = [shard.features.shape[1], HIDDEN, HIDDEN, classes]
    layers = torch.nn.ModuleList(itertools.starmap(SAGEConv, itertools.pairwise(widths))).to(DEVICE)
    optimizer, ops = torch.optim.Adam(layers.parameters(), 0.01), TorchOps()
    labels, pool = (
        torch.from_numpy(shard.labels).long().to(DEVICE),
        np.flatnonzero(shard.split == 1),
    )
    for step in range(count):
        if resamples or step == 0:
            seeds = np.random.default_rng(step).choice(pool, SEEDS, replace=False)
            nodes = seeds = shard.to_ids(np.sort(seeds))
            hops = []
            for layer, fan_out in reversed(list(enumerate(FAN_OUT))):
                stream = keyed.key(step, layer)
                indptr, drawn = ops.sample(
                    shard.indptr, shard.indices, nodes, nodes, fan_out, stream
                )
                nodes, own, indices = ops.relabel(nodes, drawn)
                ones = torch.ones(len(indices), device=DEVICE)
                size = len(own), len(nodes)
                edges = torch.sparse_csr_tensor(indptr, indices, ones, size, check_invariants=False)
                hops.insert(0, (own, edges))
        h = shard.features.index_select(0, nodes)
        for layer, (own, edges) in zip(layers, hops, strict=True):
            h = layer((h, h.index_select(0, own)), edges)
            h = h if layer is layers[-1] else functional.dropout(h.relu_(), 0.5)
        loss = functional.cross_entropy(h, labels[seeds])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def compare_losses(store):
    """Return the workload on the device, and whether its first losses are the CPU's."""
    found, expected = [], []
    list(hpctrain_steps(store, COMPARED_STEPS, device="cpu", losses=expected))
    kernels = "triton" if DEVICE == "cuda" else "torch"
    *_, workload = hpctrain_steps(store, COMPARED_STEPS, "--kernels", kernels, losses=found)
    difference = np.abs(np.divide(found, expected) - 1).max()
    print(f"With {workload._ops.name} kernels on {DEVICE}, the first {len(found)} losses differ")
    print(f"from the numba kernels' by at most {difference:.1e} of their size (limit 1e-4)")
    return workload, difference <= 1e-4


def main(store, args):
    workload, is_same = compare_losses(store)
    graph = workload._shard, workload.model.widths[-1]
    contenders = {
        "hpctrain, default kernels": lambda: hpctrain_steps(store, args.steps),
        "hpctrain --kernels torch": lambda: hpctrain_steps(store, args.steps, "--kernels", "torch"),
        "PyG": lambda: pyg_steps(*graph, args.steps),
        "PyG without sampling": lambda: pyg_steps(*graph, args.steps, resamples=False),
    }
    figures = alternate(
        [lambda: {name: median_seconds(steps()) for name, steps in contenders.items()}], args.rounds
    )
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, in place of a GPU"
    show(figures, f"seconds a step on {place}")
    return is_same and (
        DEVICE == "cpu" or check_ratio(figures, "PyG", next(iter(contenders)), at_least=3)
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    parser, is_gpu = argparse.ArgumentParser(description=__doc__), DEVICE == "cuda"
    parser.add_argument("--scale", type=float, default=0.5 if is_gpu else 0.03)
    parser.add_argument("--steps", type=int, default=45 if is_gpu else 3)
    parser.add_argument("--rounds", type=int, default=3 if is_gpu else 1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with hpctrain.Guard() as guard:
            graph = make_graph.make_graph(args.scale)
            store = write_store(guard, graph, Path(folder, "store"), undirected=True)
        print(f"a synthetic graph: {store.describe()}")
        sys.exit(not main(store.path, args))
