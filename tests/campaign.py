"""A seeded campaign of faults against all workloads and users' loops of several shapes.

    python tests/campaign.py --trials 200 [--seed 0] [--only NUMBER]

A fault comes while the job starts, while it trains, or while it ends. A trial passes if the job
ends before its deadline with the right status and diagnosis, the same command then gives the
unbroken run's metrics, and no process or shared memory is left. Lost nodes and cut links need the
Slurm sandbox, and a full disk needs a mount; each is left out, and said to be, where it cannot
be had.
"""

import argparse
import collections
import contextlib
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import sandbox
from support import (
    PROGRAMS,
    Job,
    on_small_disk,
    python_on,
    read_json,
    records,
    run_cli,
    saved_steps,
    step_reached,
    write_table,
)

DEADLINE = 120
COMMON = "--checkpoint-every 3 --out {run}"
NEURAL = "--dtype float64 --global-batch-size 20 --num-epochs 10 " + COMMON
TREES = "train trees {table} --valid {table} --rounds 60 --param max_depth=2 " + COMMON
WORKLOADS = {  # each takes 60 steps
    "graph": "train graph {graph} --fan-out 3,3 --num-hidden 8 " + NEURAL,
    "typed": "train graph {typed} --model rgcn --undirected --fan-out 3,3 --num-hidden 8 " + NEURAL,
    "links": "train graph --edges user:buys:item={links} --task link --undirected --fan-out 3 "
    "--edge-time day --num-hidden 8 " + NEURAL,
    "xgboost": TREES,
    "lightgbm": TREES + " --engine lightgbm",
    "sparse": "train sparse {table} --valid {table} --min-count 2 --dim 4 --hidden 8 " + NEURAL,
    "user": f"run {PROGRAMS / 'user_loop.py'} {{run}} --portable",
    **{f"shapes {n}": f"run {PROGRAMS / 'loop_shapes.py'} {{run}} {n}" for n in (0, 2, 4)},
}
BUILT_IN = ("graph", "typed", "links", "xgboost", "lightgbm", "sparse")
STEPS = 60
# About how many guarded calls follow the start of the last step. A user's loop is struck before
# its last one, since a script that stalls after its guard has closed only gets a warning.
LAST_CALLS = {
    "graph": 62,
    "typed": 62,
    "links": 62,
    "xgboost": 30,
    "lightgbm": 30,
    "sparse": 42,
    "user": 13,
}
LAST_CALLS |= {name: 13 for name in WORKLOADS if name.startswith("shapes")}
PREEMPTED = 75, r"and saved|stopped by SIG\w+ while loading"
ENDINGS = {  # the status that a fault must end with, and what must be said
    "SIGKILL": (137, "signal 9"),
    "SIGSTOP": (3, r"rank {rank} .*not answering|for the other ranks to exit"),
    "SIGUSR1": PREEMPTED,
    "SIGUSR2": PREEMPTED,
    "SIGTERM": PREEMPTED,
    "exception": (3, r"(?s)rank {rank} .*failed.*the injected fault"),
    "full disk": (1, "No space left on device"),
    "damage": PREEMPTED,
}
FATAL = ("SIGKILL", "SIGSTOP", "exception")  # the others may come too late to stop a job
ON_SLURM = ("lost node", "cut link")


class Trial(NamedTuple):
    number: int
    workload: str
    fault: str
    ranks: int
    rank: int
    step: int
    calls: int
    ranks_after: int

    @property
    def moment(self):
        return {0: "starting", STEPS: "ending"}.get(self.step, "training")


class Campaign:
    def __init__(self, root, seed):
        self.root, self.seed, self.cluster = root, seed, None
        draw = np.random.default_rng(0)
        x, edges = draw.standard_normal((200, 4)).round(2), draw.integers(0, 200, (2, 900))
        y = (x[:, 0] * x[:, 1] + draw.standard_normal(200) / 2 > 0).astype(int)
        np.savez(root / "g.npz", edge_index=edges, x=x, y=y)  # 120 nodes are drawn for training
        write_table(None, root / "t.csv", a=x[:120, 0], b=x[:120, 1], y=y[:120])
        typed = {"a:r:a/edge_index": edges, "b:s:a/edge_index": edges % [[7], [200]]}
        np.savez(root / "typed.npz", **typed, **{"a/x": x, "a/y": y})
        pairs = np.divmod(draw.permutation(600)[:141], 20)  # The earliest 119 are for training.
        write_table(None, root / "links.csv", user=pairs[0], item=pairs[1], day=range(141))
        self._expected = {}

    def words(self, workload, run):
        paths = {"graph": self.root / "g.npz", "table": self.root / "t.csv", "run": run}
        paths |= {"typed": self.root / "typed.npz", "links": self.root / "links.csv"}
        return WORKLOADS[workload].format(**paths).split()

    def expected(self, workload):
        if workload not in self._expected:
            with tempfile.TemporaryDirectory() as folder:
                run_cli(0, *self.words(workload, folder)).succeeded()
                self._expected[workload] = records(folder)
        return self._expected[workload]

    def draw(self, number, faults):
        draw = random.Random(f"{self.seed} {number}")
        weights = [0.3 if fault in ON_SLURM else 0.5 if "USR" in fault else 1 for fault in faults]
        (fault,), ranks = draw.choices(faults, weights), draw.choice([2, 2, 3])
        after = draw.choice([ranks, 1, 1, 2, 3])
        workload, step = draw.choice(list(WORKLOADS)), draw.randrange(7, 35)
        if fault not in ON_SLURM:
            step = draw.choice([step, step, STEPS, *[0] * (fault != "damage")])
        most = {0: 60 if workload in BUILT_IN else 15, STEPS: LAST_CALLS[workload]}.get(step, 15)
        rank, calls = draw.randrange(ranks), draw.randrange(most)
        return Trial(number, workload, fault, ranks, rank, step, calls, after)

    def run(self, trial):
        folder = self.root / str(trial.number)
        (folder / "disk").mkdir(parents=True)
        (folder / "shm").mkdir()
        environment = {
            "CAMPAIGN_TRIAL": folder,
            "OMPI_MCA_btl_sm_backing_directory": folder / "shm",
        }
        strike = self._strike_on_slurm if trial.fault in ON_SLURM else self._strike
        run = strike(trial, folder, environment)
        (folder / "go").touch()
        words = self.words(trial.workload, run)
        ended = run_cli(trial.ranks_after, *words, seconds=DEADLINE, **environment).succeeded()
        assert "may not be exact" not in ended.err, ended.err
        assert trial.fault != "damage" or "is damaged" in ended.err
        assert read_json(run / "result.json")["status"] == "finished"
        tolerance = 1e-6 if trial.workload in ("xgboost", "lightgbm") else 1e-8
        for found, expected in zip(records(run), self.expected(trial.workload), strict=True):
            assert found["step"] == expected["step"]
            assert list(found["metrics"]) == list(expected["metrics"])
            for name, value in expected["metrics"].items():
                assert abs(found["metrics"][name] - value) <= tolerance, (found, expected)
        _assert_nothing_left(folder)
        shutil.rmtree(folder)

    def _strike(self, trial, folder, environment):
        run, draw = folder / "disk" / "run", random.Random(trial.number)
        fault = "SIGUSR1" if trial.fault == "damage" else trial.fault
        delay = 0 if trial.moment == "ending" else draw.random() / 50
        faulty = PROGRAMS / "faulty.py", fault, trial.rank, trial.step, trial.calls, delay
        command = python_on(trial.ranks, *faulty, *self.words(trial.workload, run))
        if fault == "full disk":
            command = on_small_disk(command, run.parent, "8m", folder / "copy")
            run = folder / "copy/run"
        # Only a stop needs the deadline: a loaded machine could meet a short one by itself.
        limit = {"HPCTRAIN_TIMEOUT": 15} if fault == "SIGSTOP" else {}
        with Job(command, folder, **environment, **limit) as job:
            ended = job.end(DEADLINE)
        assert (folder / "struck").exists(), ended
        if ended.status == 0 and trial.moment == "ending" and fault not in FATAL:
            assert read_json(run / "result.json")["status"] == "finished"
        else:
            status, words = ENDINGS[trial.fault]
            assert ended.status == status, ended
            assert len(re.findall(words.format(rank=trial.rank), ended.err)) == 1, ended.err
        _assert_nothing_left(folder)
        if trial.fault == "damage":
            newest = run / "checkpoints" / f"step-{saved_steps(run)[-1]:08d}"
            path = draw.choice(sorted(newest.iterdir()))
            data, at = bytearray(path.read_bytes()), draw.randrange(path.stat().st_size - 1)
            data[at] ^= 1 << draw.randrange(8)
            damaged = draw.choice([data, data[:at], None])
            path.unlink() if damaged is None else path.write_bytes(damaged)
        return run

    def _strike_on_slurm(self, trial, folder, environment):
        cluster, run, node = self.cluster, folder / "disk" / "run", 2 + trial.rank % 2
        cluster.cwd = folder
        faulty = "python", PROGRAMS / "faulty.py", "none", 0, 0, 0, 0
        program = *faulty, *self.words(trial.workload, run)
        submit = "python -m hpctrain submit -N 3 --max-restarts 2 --"
        job = cluster.submit(submit, *program, HPCTRAIN_TIMEOUT=15, **environment)
        cluster.wait_until(lambda: step_reached(run) >= 38, job)
        link = ["exec", "head", "ip", "link", "set", f"node{node}"]
        cluster.control(*["kill-node", node] if trial.fault == "lost node" else [*link, "down"])
        try:
            (folder / "go").touch()
            assert cluster.end(job) == ("COMPLETED", 0), cluster.output(job)
            assert read_json(run / "result.json")["ranks"] == 2
        finally:
            cluster.control("kill-node", node)  # as a node that was cut off is rebooted
            cluster.control("start-node", node)
            cluster.run(f"scontrol update NodeName=node{node} State=RESUME")
            cluster.wait_until(cluster.is_idle)
        return run


def _assert_nothing_left(folder):
    def left():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("CAMPAIGN_TRIAL") == str(folder):
                    yield process
        yield from (folder / "shm").iterdir()

    deadline = time.monotonic() + 5  # a killed process takes a moment to go
    while found := list(left()):
        assert time.monotonic() < deadline, f"left behind: {found}"
        time.sleep(0.05)


def run_campaign(root, numbers, seed=0, slurm=False, parallel=1):
    """Return the trials that failed."""
    campaign, faults = Campaign(root, seed), [*ENDINGS, *ON_SLURM]
    trials = [campaign.draw(number, faults) for number in numbers]
    lacking = [*ON_SLURM * (not slurm), *["full disk"] * (not on_small_disk([], root, "1m", root))]
    if skipped := [trial for trial in trials if trial.fault in lacking]:
        print(f"{len(skipped)} trials are left out, for want of: {', '.join(lacking)}")

    def attempt(trial):
        start, problem = time.monotonic(), None
        try:
            campaign.run(trial)
        except Exception:
            problem = traceback.format_exc()
        print(f"{'FAILED' if problem else 'passed'} in {time.monotonic() - start:.0f} s: {trial}")
        print(problem or "", end="", flush=True)
        return problem and trial

    local = [trial for trial in trials if trial.fault not in (*ON_SLURM, *lacking)]
    remote = [trial for trial in trials if trial not in local and trial not in skipped]
    with ThreadPoolExecutor(parallel) as pool:
        outcomes = pool.map(attempt, local)
        with sandbox.started() if remote else contextlib.nullcontext() as campaign.cluster:
            outcomes = [*map(attempt, remote), *outcomes]
    for field in ("workload", "fault", "moment"):
        print(dict(collections.Counter(getattr(trial, field) for trial in local + remote)))
    return list(filter(None, outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    parser.add_argument("--parallel", type=int, default=1)
    args, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="campaign-"))
    numbers = args.only or range(args.trials)
    if failed := run_campaign(root, numbers, args.seed, sandbox.can_run(), args.parallel):
        sys.exit(f"{len(failed)} trials failed; their folders are in {root}")
    shutil.rmtree(root)
