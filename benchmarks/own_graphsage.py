"""Measurements of hpctrain's GraphSAGE from inside the ranks. It prints one line of JSON.

own_graphsage.py floor|edges|infer|counts|serial STORE [FLAGS of train graph]
"""

import collections
import functools
import json
import statistics
import sys
import time

import numpy as np
import psutil
import torch
from common import fresh
from mpi4py import MPI

import hpctrain
from hpctrain.cli.train import parse_train
from hpctrain.cluster import launcher
from hpctrain.graph.ops import aggregators, numba_ops, products, threads
from hpctrain.guard.protocol import transfers
from hpctrain.guard.protocol.transport import Transport


def timed(run, work):
    run.barrier()
    start = time.perf_counter()
    work()
    return run.allreduce(time.perf_counter() - start, "max")


def first_blocks(workload):
    (seeds,) = next(iter(workload.data))
    return workload._sampler.sample(seeds.nodes, 1).blocks


def edges(run, workload):
    counts = (run.allreduce(len(block.indices), "mean") for block in first_blocks(workload))
    return {"edges_per_layer": list(map(round, counts))}


def floor(run, workload):
    """Time a step's dense products, forward and backward, with the faster of torch and NumPy."""
    operands = []
    for block, layer in zip(first_blocks(workload), workload.model.layers, strict=True):
        weight = layer.weight.detach()
        rows, outputs = (torch.randn(len(block.dst_index), width) for width in weight.shape)
        operands += [(rows, weight), (rows.T, outputs), *[(outputs, weight.T)] * bool(operands)]
    results = [torch.empty(len(a), b.shape[1]) for a, b in operands]

    def with_library(multiply):
        def work():
            for (a, b), out in zip(operands, results, strict=True):
                multiply(a, b, out=out)

        return statistics.median(timed(run, work) for _ in range(9))

    return {
        "floor": min(
            map(
                with_library,
                (torch.mm, lambda a, b, out: np.matmul(a.numpy(), b.numpy(), out.numpy())),
            )
        ),
        **edges(run, workload),
    }


def infer(run, workload):
    def work():
        shard = workload._shard
        nodes = np.arange(shard.first, shard.first + shard.count)
        workload._assembly.inference(nodes, run.folder).rows(workload._assembly.features())

    return {"inference": timed(run, work)}


def counts(run, workload, steps=3):
    """Count what one rank sends and samples in a step. These counts hold on any cluster."""
    # Each is the first of its epoch, since an epoch's last batch can be short.
    batches = [next(iter(workload.data.batches(epoch, 0))) for epoch in range(steps)]
    tally, alltoall, check = collections.Counter(), transfers.alltoall, Transport.check
    features = workload._assembly.features()
    locate, fetch = features.locate, features.fetch

    def counted_alltoall(comm, data, rows, row_bytes, *others):
        sizes = np.delete(rows, comm.rank) * row_bytes
        tally.update(bytes=sum(sizes), messages=np.count_nonzero(sizes))
        return alltoall(comm, data, rows, row_bytes, *others)

    def counted_locate(nodes, indptr, neighbours, in_place):
        needed = np.unique(np.concatenate([nodes, neighbours]))
        remote = np.count_nonzero(workload._shard.owners(needed) != run.rank)
        tally.update(edges=len(neighbours), rows=len(needed), remote=remote)
        return locate(nodes, indptr, neighbours, in_place)

    transfers.alltoall, features.locate = counted_alltoall, counted_locate
    features.fetch = lambda nodes: tally.update(fetched=len(nodes)) or fetch(nodes)
    Transport.check = lambda *arguments: tally.update(rounds=1) or check(*arguments)
    for _, batch in zip(run.steps(range(steps)), batches, strict=False):
        workload.step(run, batch)
    per_step = {name: int(value) / steps for name, value in tally.items()}
    per_step |= {"memory": psutil.Process().memory_info().rss}
    per_step = {
        name: per_step.get(name, 0)
        for name in "bytes messages rounds edges rows remote fetched memory".split()
    }
    mean, largest = run.allreduce(per_step, "mean"), run.allreduce(per_step, "max")
    hits = 1 - mean["fetched"] / max(1, mean["remote"])
    return mean | {
        "memory": largest["memory"],
        "imbalance": largest["edges"] / mean["edges"],
        "hits": hits,
    }


def serial(run, workload, steps=10):
    """Return the share of a step on one thread that more threads would not share."""
    shared, depth, shares = [0.0], [0], []

    def timing(function, is_shared):
        def timed_call(*arguments):
            start, depth[0] = time.perf_counter(), depth[0] + 1
            result = function(*arguments)
            depth[0] -= 1
            if not depth[0] and is_shared(*arguments):
                shared[0] += time.perf_counter() - start
            return result

        return timed_call

    # A whole tile has this many rows for each thread.
    ranges = timing(threads.map_ranges, lambda _, count, *more: count >= threads.ROWS_PER_THREAD)
    threads.map_ranges = numba_ops.map_ranges = aggregators.map_ranges = ranges
    products.Product.__call__ = timing(products.Product.__call__, lambda *_: True)
    for batch in run.steps(list(workload.data.batches(0, 0))[:steps]):
        shared[0] = 0.0
        seconds = timed(run, functools.partial(workload.step, run, batch))
        shares.append(1 - shared[0] / seconds)
    return {"serial": statistics.median(shares[2:])}


PARTS = {"floor": floor, "edges": edges, "infer": infer, "counts": counts, "serial": serial}

if __name__ == "__main__":
    comm = MPI.COMM_WORLD
    if sys.argv[1] == "counts":  # Each rank stands for a node, and so shares no memory.
        launcher.host = lambda: f"host{comm.rank}"
    workload = parse_train(["graph", *sys.argv[2:]]).make_workload()
    with hpctrain.run(comm.bcast(fresh("own") if comm.rank == 0 else None)) as run:
        workload.data = workload.build(run).data
        figures = PARTS[sys.argv[1]](run, workload)
    if comm.rank == 0:
        print(json.dumps(figures))
