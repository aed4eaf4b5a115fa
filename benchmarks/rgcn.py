"""An R-GCN step in hpctrain beside DistDGL, on a synthetic graph with ogbn-mag's counts.

Both train hpctrain's default model in float32 on 2 ranks of one thread: 2 layers of 64, 512 seeds a
rank, fan-out 10,25 for each of 8 relations, a projection of the papers' features to 64, and sparse
Adam on a row of 64 for each other node.
"""

import argparse
import json
import sys

import make_mag_graph
import numpy as np
from common import (
    DGL,
    HERE,
    WORK,
    alternate,
    check_ratio,
    fresh,
    last_json,
    on_ranks,
    output_of,
    peer_python,
    ranks_command,
    show,
    watched,
)

MODEL = "--model rgcn --device cpu".split()


def prepared(scale):
    """Return the graph's file and its store, which are made on first use."""
    source, store = WORK / f"mag-{scale:g}.npz", WORK / f"store-mag-{scale:g}"
    if not store.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        np.savez(source, **make_mag_graph.make_graph(scale))
        on_ranks(
            2,
            "-m",
            "hpctrain",
            "partition",
            source,
            "--out",
            store,
            "--undirected",
            "--balance-train",
        )
    return source, store


def run_hpctrain(store, steps):
    log = fresh("run") / "metrics.jsonl"

    def pss(processes):
        """Leave out the evaluation, which the peer does not do."""
        done = log.read_text().count("\n") if log.exists() else 0
        return sum(one.memory_full_info().pss for one in processes) if done < steps - 1 else 0

    words = ["train", "graph", store, *MODEL, "--max-steps", steps, "--out", log.parent]
    _, _, peak = watched(ranks_command(2, "-m", "hpctrain", *words), pss, 1)
    result = json.loads(log.with_name("result.json").read_text())
    return {"hpctrain": result["seconds_per_step"], "hpctrain MiB": peak / 2**20}


def run_distdgl(source, steps):
    flags = f"--peer distdgl --model rgcn --fanout 25 10 --batch 512 --hidden 64 --steps {steps}"
    command = [peer_python("dgl", *DGL), HERE / "peer_graphsage.py", source, *flags.split()]
    found = last_json(output_of(command))
    print("DistDGL samples", found["edges_per_layer"], "edges a rank", flush=True)
    return {"DistDGL": found["step_s"], "DistDGL MiB": found["peak_pss_mib"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    source, store = prepared(args.scale)
    found = last_json(on_ranks(2, HERE / "own_graphsage.py", "edges", store, *MODEL))
    print("hpctrain samples", found["edges_per_layer"], "edges a rank", flush=True)
    contenders = lambda: run_hpctrain(store, args.steps), lambda: run_distdgl(source, args.steps)
    figures = alternate(contenders, args.rounds)
    show(figures, "seconds a step, or summed PSS")
    met = [
        check_ratio(figures, "DistDGL", "hpctrain", at_least=3),
        check_ratio(figures, "hpctrain MiB", "DistDGL MiB", at_most=0.5),
    ]
    sys.exit(not all(met))
