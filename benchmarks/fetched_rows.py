"""The feature rows that a rank fetches in a step, on 8 nodes of one rank, with a 10% cache.

It compares a cache of the rows with the most local edges, one chosen by the chance of being
sampled, and the latter with --sampler labor. These are counts, which hold on any machine.
"""

import argparse
import sys
from pathlib import Path

from common import graph_store, on_ranks

NODES, STEPS, TARGET = 8, 20, 0.7


def count(args):
    import torch
    from mpi4py import MPI

    from hpctrain import Guard
    from hpctrain.cluster import launcher
    from hpctrain.graph.ops.choosing import choose_ops
    from hpctrain.graph.sampling.cache import Sampling
    from hpctrain.graph.sampling.loading import load_shard
    from hpctrain.graph.sampling.node_rows import NodeRows
    from hpctrain.graph.sampling.sampler import Sampler
    from hpctrain.graph.sampling.seeds import SeedBatches
    from hpctrain.graph.settings import StorageSettings
    from hpctrain.graph.store import Store

    def fetched(sampling, is_labor=False):
        shard = load_shard(guard, store, torch.float32, StorageSettings(), cpu, sampling)
        ops = choose_ops(shard, "auto")
        features = NodeRows.from_features(shard, ops)
        sampler = Sampler(shard, ops, features, fan_out, 0, in_place=True, is_labor=is_labor)
        loader, rows = SeedBatches(shard, shard.split == 1, batch_size, 0), 0
        for step in range(STEPS):  # An epoch's last batch can be short, so each is a first.
            (seeds,) = next(loader.batches(step, 0))
            rows += len(sampler.sample(seeds.nodes, step).inputs[1])
        return guard.allreduce(rows / STEPS, "mean")

    launcher.host = lambda: f"host{MPI.COMM_WORLD.rank}"
    fan_out, cpu = list(map(int, args.fan_out.split(","))), torch.device("cpu")
    with Guard() as guard:
        store = Store.open(guard, args.store)
        for batch_size in (NODES * size for size in args.batch_size):
            sampling = Sampling(fan_out, batch_size)
            rows = fetched(None), fetched(sampling), fetched(sampling, is_labor=True)
            if guard.rank == 0:
                print(batch_size // NODES, *rows, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", type=Path, help="in 8 parts (default: the synthetic graph's)")
    parser.add_argument("--fan-out", default="15,10,5")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1000, 100])
    parser.add_argument("--on-ranks", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_ranks:
        count(args)
        sys.exit()
    store = args.store or graph_store(NODES)
    lines = on_ranks(NODES, __file__, *sys.argv[1:], "--store", store, "--on-ranks").splitlines()
    is_met = True
    for line in filter(lambda line: line[:1].isdigit(), lines):
        size, by_edges, by_chance, labor = map(float, line.split())
        is_met &= by_chance <= TARGET * by_edges
        print(
            f"{size:,.0f} seeds a rank: {by_edges:,.0f} rows by edges, {by_chance:,.0f} by chance "
            f"({by_chance / by_edges:.2f}), {labor:,.0f} with labor ({labor / by_edges:.2f})"
        )
    print(f"target for the cache alone, at most {TARGET}: {'met' if is_met else 'MISSED'}")
    sys.exit(not is_met)
