"""The quick mode of graphsage.py: hpctrain's options against each other, and against a release.

A job is stopped after its last timed step, so that it does not evaluate.
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from common import (
    AS_ROOT,
    HERE,
    PARTITION_FLAGS,
    WORK,
    alternate,
    check_ratio,
    fresh,
    graph_file,
    last_json,
    on_ranks,
    ranks_command,
    show,
    watched,
)

from hpctrain.numerics import cpu

STORE = WORK / "store-of-release"
UNTIMED_STEPS = 3  # The first steps touch new memory.
VARIANTS = {
    "GraphSAGE": [],
    "GCN": ["--model", "gcn"],
    "GAT": ["--model", "gat"],
    "--half-features": ["--half-features"],
    "--dtype bfloat16": ["--dtype", "bfloat16"],
}


def make_store(release):
    """Partition with the release, so that both versions can read the store."""
    if not STORE.exists():
        words = ["partition", graph_file(), "--out", STORE, "--num-parts", 2, *PARTITION_FLAGS]
        on_ranks(2, "-m", "hpctrain", *words, **release)


def model_flags(args):
    flags = f"--fan-out {args.fan_out} --num-hidden 256 --lr 0.003 --global-batch-size 2000"
    return [*flags.split(), "--device", "cpu"]


def time_steps(args, ranks, *flags, steps=None, name="run", **environment):
    """Return the seconds until the end of the first step, and the median seconds of a step."""
    log, steps = fresh(name) / "metrics.jsonl", steps or args.steps
    words = ["-m", "hpctrain", "train", "graph", STORE, *model_flags(args), *flags]
    words += ["--num-epochs", 100, "--eval-every", 100, "--out", log.parent]
    command = ranks_command(ranks, *words) if ranks > 1 else [sys.executable, *words]
    start, first, lines = time.perf_counter(), None, []
    with tempfile.TemporaryFile("w+") as output:
        options = {"env": os.environ | AS_ROOT | environment, "stdout": output, "stderr": output}
        with subprocess.Popen(list(map(str, command)), **options) as job:
            while len(lines) < steps and job.poll() is None:
                time.sleep(0.05)
                lines = log.read_text().split("\n")[:-1] if log.exists() else []
                first = first or (time.perf_counter() - start if lines else None)
            job.terminate()
        if len(lines) < steps:
            output.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read()}")
    times = [json.loads(line)["time"] for line in lines[min(UNTIMED_STEPS, steps - 1) - 1 :]]
    return first, statistics.median(b - a for a, b in itertools.pairwise(times))


def compare_models(args, release):
    """Time a step of each model and precision on 2 ranks, and the start."""

    def variant(name, flags, **environment):
        first, step = time_steps(args, 2, *flags, **environment)
        if flags:
            return {name: step}
        bare, _, _ = watched(ranks_command(2, "-c", "import torch, os; os._exit(0)"), len)
        return {name: step, f"{name}, start beyond importing torch": first - bare}

    make_store(release)
    # These runs compile the kernels, which would otherwise count towards the start.
    time_steps(args, 2, steps=2, **release)
    time_steps(args, 2, steps=2)
    contenders = [functools.partial(variant, "the release", [], **release)]
    contenders += [functools.partial(variant, *pair) for pair in VARIANTS.items()]
    figures = alternate(contenders, args.rounds)
    show(figures, "seconds")
    figures["1 s"] = [1] * args.rounds
    met = [
        check_ratio(figures, "the release", "GraphSAGE", at_least=1.2),
        check_ratio(figures, "GCN", "GraphSAGE", at_most=1),
        check_ratio(figures, "GAT", "GraphSAGE", at_most=2.5),
        check_ratio(figures, "--half-features", "GraphSAGE", at_most=1),
        check_ratio(figures, "GraphSAGE, start beyond importing torch", "1 s", at_most=3),
    ]
    if not cpu.has_bfloat16():
        print("This CPU has no bfloat16 instructions, so --dtype bfloat16 has no target.")
        return met
    return [*met, check_ratio(figures, "GraphSAGE", "--dtype bfloat16", at_least=1.5)]


def compare_cores(args, release):
    """Compare 2 threads and 2 ranks with what two independent jobs get from two cores."""

    def alone(threads, name="run"):
        return time_steps(args, 1, name=name, OMP_NUM_THREADS=str(threads))[1]

    def two_jobs():
        with ThreadPoolExecutor(2) as pool:
            return {"two jobs, halved": statistics.mean(pool.map(alone, (1, 1), "ab")) / 2}

    make_store(release)
    contenders = [
        lambda: {"1 thread": alone(1)},
        two_jobs,
        lambda: {"2 threads": alone(2)},
        lambda: {"2 ranks": time_steps(args, 2)[1]},
    ]
    figures = alternate(contenders, args.rounds)
    show(figures, "seconds a step")
    for model in ("sage", "gcn", "gat"):
        words = [HERE / "own_graphsage.py", "serial", STORE, *model_flags(args), "--model", model]
        share = last_json(on_ranks(1, *words, OMP_NUM_THREADS="1"))["serial"]
        print(f"{model}: {share:.1%} of a step on one thread is serial")
    return [
        check_ratio(figures, "two jobs, halved", name, at_least=0.9)
        for name in ("2 threads", "2 ranks")
    ]


QUICK_PARTS = {"models": compare_models, "cores": compare_cores}
