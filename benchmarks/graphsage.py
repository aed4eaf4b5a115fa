"""GraphSAGE in hpctrain beside DistDGL, DGL, GraphBolt and PyG, in alternating runs.

All train 3 layers of 256 in float32 on 2 ranks of one thread, with 1,000 seeds a rank, on the
synthetic graph of make_graph.py. The first run installs the peers in environments of their own
(PyG needs micromamba) and partitions the graph.

With --against COMMIT, the only contender is hpctrain as it was at that commit. With --quick,
there are no peers either: it compares the models, precisions or core counts with each other.
"""

import argparse
import functools
import json
import sys
import time

from common import (
    DGL,
    HERE,
    alternate,
    check_ratio,
    fresh,
    graph_file,
    graph_store,
    last_json,
    on_ranks,
    output_of,
    peer_python,
    ranks_command,
    show,
    source_in,
    source_of,
    watched,
)
from quick_graphsage import QUICK_PARTS

ACCURACY = 0.85
LESS_WORK = ["--sampler", "labor", "--half-features"]
RELEASE = "c273c3b"
PEERS = {
    "DistDGL": ["--peer", "distdgl"],
    "DGL": ["--peer", "dgl"],
    "GraphBolt": ["--peer", "dgl", "--graphbolt"],
    "PyG": ["--peer", "pyg"],
}
PYG = ["python=3.11", "pytorch=2.7.1=cpu_mkl*", "pyg-lib=0.4.0=cpu*", "pytorch_geometric=2.7.0"]


def model_flags(args):
    flags = f"--fan-out {args.fan_out} --num-hidden 256 --lr 0.003 --weight-decay 0"
    return [graph_store(), *flags.split(), "--global-batch-size", 2000, "--device", args.device]


def peer(name, args, *flags):
    python = (
        peer_python("dgl", *DGL) if name != "PyG" else args.pyg_python or peer_python("pyg", *PYG)
    )
    command = [python, HERE / "peer_graphsage.py", graph_file(), *PEERS[name], *flags]
    flags = ["--device", args.device, "--fanout", *reversed(args.fan_out.split(","))]
    return last_json(output_of(command + flags))


def train(args, ranks, *flags, measure_memory=True, **environment):
    """Train, and return result.json, the records, and the peak summed PSS in MiB.

    Reading PSS slows the ranks down. The peers are measured in the same way, but the floor (the
    dense products alone) is not.
    """
    folder = fresh("run")
    log = folder / "metrics.jsonl"

    def pss(processes):
        steps = log.read_text().count("\n") if log.exists() else 0
        # Leave out the evaluation, as the peers' figure does.
        is_training = measure_memory and 0 < steps < args.steps - 2
        return sum(name.memory_full_info().pss for name in processes) if is_training else 0

    words = ["-m", "hpctrain", "train", "graph", *model_flags(args), *flags, "--out", folder]
    _, _, peak = watched(ranks_command(ranks, *words), pss, 1, **environment)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    return json.loads((folder / "result.json").read_text()), records, peak / 2**20


def compare_steps(args):
    short = ["--max-steps", args.steps, "--eval-every", 100]

    def run_hpctrain():
        result, _, memory = train(args, 2, *short)
        return {"hpctrain": result["seconds_per_step"], "hpctrain MiB": memory}

    def without_memory_sampling():
        result, _, _ = train(args, 2, *short, measure_memory=False)
        phases = result["timings"][0]["seconds"]
        names = ("sample and fetch", "model", "update")
        return {"2 ranks": result["seconds_per_step"]} | {
            f"  rank 0, mean of {name}": phases[name] / args.steps for name in names
        }

    def one_rank():
        return {"1 rank": train(args, 1, *short, measure_memory=False)[0]["seconds_per_step"]}

    def floor():
        found = last_json(on_ranks(2, HERE / "own_graphsage.py", "floor", *model_flags(args)))
        print("hpctrain samples", found["edges_per_layer"], "edges a rank", flush=True)
        return {"floor": found["floor"]}

    def run_peer(name):
        found = peer(name, args, "--steps", args.steps)
        print(name, "samples", found["edges_per_layer"], "edges a rank", flush=True)
        return {name: found["step_s"], f"{name} MiB": found["peak_pss_mib"]}

    if args.device == "cuda":
        figures = alternate([run_hpctrain, functools.partial(run_peer, "PyG")], args.rounds)
        show(figures, "seconds a step")
        return [check_ratio(figures, "PyG", "hpctrain", at_least=1)]
    contenders = [
        floor,
        without_memory_sampling,
        one_rank,
        run_hpctrain,
    ]
    figures = alternate(
        [*contenders, *(functools.partial(run_peer, name) for name in PEERS)], args.rounds
    )
    show(figures, "seconds a step, or summed PSS")
    fastest = min(list(PEERS)[1:], key=lambda name: sorted(figures[name])[args.rounds // 2])
    return [
        check_ratio(figures, "DistDGL", "hpctrain", at_least=5),
        check_ratio(figures, fastest, "hpctrain", at_least=1.9),
        check_ratio(figures, "floor", "2 ranks", at_least=0.7),
        check_ratio(figures, "hpctrain MiB", "DistDGL MiB", at_most=0.5),
        check_ratio(figures, "1 rank", "2 ranks", at_least=1.8),
    ]


def compare_models(args):
    """Time a GCN step and a GAT step against DGL's."""

    def run_hpctrain(model):
        flags = ["--model", model, "--max-steps", args.steps, "--eval-every", 100]
        return {f"hpctrain {model}": train(args, 2, *flags)[0]["seconds_per_step"]}

    def run_peer(model):
        found = peer("DGL", args, "--model", model, "--steps", 6, "--warmup", 2)
        return {f"DGL {model}": found["step_s"]}

    targets = {"gcn": 4, "gat": 5}
    contenders = [
        functools.partial(run, model) for model in targets for run in (run_hpctrain, run_peer)
    ]
    show(figures := alternate(contenders, args.rounds), "seconds a step")
    return [
        check_ratio(figures, f"DGL {model}", f"hpctrain {model}", at_least=target)
        for model, target in targets.items()
    ]


def compare_accuracy(args):
    """Compare the training time until the first epoch that reaches the validation accuracy."""

    def run_hpctrain(name, *flags):
        _, records, _ = train(args, 2, "--num-epochs", 5, *flags)
        spent, before = 0, records[0]["time"] - (records[2]["time"] - records[1]["time"])
        for record in records:
            spent += (record["time"] - before) * ("train_loss" in record["metrics"])
            before = record["time"]
            if record["metrics"].get("val_accuracy", 0) >= ACCURACY:
                print(name, "took", record["step"], "steps", flush=True)
                return {name: spent}
        sys.exit(f"{name} did not reach {ACCURACY}")

    def run_peer(name):
        found = peer(name, args, "--epochs", 12, "--until", ACCURACY)
        print(name, "took", found["steps"], "steps to", found["val_accuracy"], flush=True)
        return {name: found["training_s"]}

    contenders = [
        functools.partial(run_hpctrain, "hpctrain"),
        functools.partial(run_hpctrain, "hpctrain with less work", *LESS_WORK),
        *(functools.partial(run_peer, name) for name in ("DGL", "PyG")),
    ]
    figures = alternate(contenders, args.rounds)
    show(figures, f"seconds of training to {ACCURACY}")
    fastest = min(("DGL", "PyG"), key=lambda name: sum(figures[name]))
    return [
        check_ratio(figures, fastest, "hpctrain", at_least=3),
        check_ratio(figures, fastest, "hpctrain with less work", at_least=10),
    ]


def compare_inference(args):
    def run_hpctrain():
        found = last_json(on_ranks(2, HERE / "own_graphsage.py", "infer", *model_flags(args)))
        return {"hpctrain": found["inference"]}

    def run_peer():
        return {"DGL": peer("DGL", args, "--infer", "--steps", 2, "--warmup", 1)["inference_s"]}

    figures = alternate([run_hpctrain, run_peer], args.rounds)
    show(figures, "seconds of inference over all nodes")
    return [check_ratio(figures, "DGL", "hpctrain", at_least=2)]


def time_start(args):
    def run_hpctrain():
        log, start, first = fresh("run") / "metrics.jsonl", time.perf_counter(), []

        def record_first_step(_):
            first.extend([time.perf_counter() - start] * (log.exists() and log.stat().st_size > 0))
            return 0

        words = ["train", "graph", *model_flags(args), "--max-steps", 1, "--out", log.parent]
        watched(ranks_command(2, "-m", "hpctrain", *words), record_first_step)
        bare, _, _ = watched(ranks_command(2, "-c", "import torch, os; os._exit(0)"), len)
        return {
            "to the end of step 1": first[0],
            "import torch": bare,
            "beyond": first[0] - bare,
            "1 s": 1,
        }

    figures = alternate([run_hpctrain], args.rounds)
    met = check_ratio(figures, "beyond", "1 s", at_most=3)
    del figures["1 s"]
    show(figures, "seconds")
    return [met]


def compare_commits(args):
    """Time a step, and the whole of `make demo`, here and at the commit `args.against`."""
    versions = {"now": {}, args.against: source_of(args.against)}

    def step(name):
        flags = ["--max-steps", args.steps, "--eval-every", 100]
        result, _, _ = train(args, 2, *flags, measure_memory=False, **versions[name])
        return {f"a step, {name}": result["seconds_per_step"]}

    def demo(name):
        command = [sys.executable, "-m", "hpctrain", "launch", "-n", 2, "--", "--out", fresh("run")]
        return {f"the demo, {name}": watched(command, len, **versions[name])[0]}

    for name in versions:  # The first run compiles the kernels and the bytecode.
        demo(name)
    figures = {}
    # The demo is short and noisy, so it gets more rounds.
    for job, rounds in ((step, args.rounds), (demo, 3 * args.rounds)):
        figures |= alternate([functools.partial(job, name) for name in versions], rounds)
    show(figures, "seconds")
    return [
        check_ratio(figures, f"{job}, now", f"{job}, {args.against}", at_most=1.05)
        for job in ("a step", "the demo")
    ]


PARTS = {
    "steps": compare_steps,
    "models": compare_models,
    "accuracy": compare_accuracy,
    "inference": compare_inference,
    "start": time_start,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--fan-out", default="15,10,5", help="input layer first, as in DGL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--pyg-python", help="a Python with PyG, pyg-lib and CUDA, for --device cuda"
    )
    parser.add_argument("--against", metavar="COMMIT", help="compare with that commit of hpctrain")
    parser.add_argument("--quick", nargs="?", const="models", choices=QUICK_PARTS)
    parser.add_argument(
        "--release", metavar="FOLDER", help=f"for --quick: a source tree to use for {RELEASE}"
    )
    args = parser.parse_args()
    if args.quick:
        release = source_in(args.release) if args.release else source_of(args.against or RELEASE)
        sys.exit(not all(QUICK_PARTS[args.quick](args, release)))
    if args.against:
        sys.exit(not all(compare_commits(args)))
    chosen = ["steps"] if args.device == "cuda" else args.only
    sys.exit(not all([met for name in chosen for met in PARTS[name](args)]))
