"""Checking what the ranks were given: CPUs, cores and open files."""

from __future__ import annotations

import contextlib
import platform
import re
import resource
from dataclasses import dataclass
from pathlib import Path

import torch

from hpctrain.cluster import resources, slurm
from hpctrain.guard import Guard
from hpctrain.guard.placement import gpu_index, my_budget, my_threads
from hpctrain.jobs.doctor.check import Check, name_hosts
from hpctrain.jobs.doctor.gpus import granted
from hpctrain.numerics.rounding import rounds_alike
from hpctrain.text import counted, name_numbers, name_ranks

_FEWEST_FILES = 1024  # This is Linux's default.
_FILES_OF_A_RANK = 256


@dataclass(frozen=True)
class Rank:
    """What one rank was given."""

    rank: int
    host: str
    cpus: str
    threads: int
    memory_bytes: int
    gpu: str | None


def describe_ranks(guard: Guard) -> list[Rank]:
    index, _ = gpu_index(guard, len(gpus := granted()))
    mine = Rank(
        guard.rank,
        guard.hosts[guard.rank],
        name_numbers(resources.allowed_cpus()),
        my_threads(guard),
        my_budget(guard).limit,
        None if index is None else gpus[index],
    )
    return guard.allgather(mine)


def check_cpus(guard: Guard) -> Check:
    """Compare the ranks' processors, and their results for the same arithmetic."""
    models: dict[str, list[int]] = {}
    for rank, model in enumerate(guard.allgather(_cpu_model())):
        models.setdefault(model, []).append(rank)
    is_rounding_alike = rounds_alike(guard)
    if is_rounding_alike and len(models) == 1:
        return Check("CPUs", "ok", _cpu_model())
    lines = [
        "mixed; the slowest sets the pace"
        if is_rounding_alike
        else "mixed; they round differently, so the last digits depend on which nodes a job gets",
        *(
            f"{name_ranks(ranks)} ({name_hosts(guard, ranks)}): {model}"
            for model, ranks in models.items()
        ),
    ]
    remedy = "Ask for one kind of node with --constraint; `sinfo -o '%N %f'` lists the features."
    if len(models) == 1:
        remedy = "Give all ranks the same libraries, and the same MKL_CBWR and ATEN_CPU_CAPABILITY."
    return Check("CPUs", "warning", "\n".join(lines), remedy)


def _cpu_model() -> str:
    model = platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            model = match[1]
    return f"{model}, torch uses {torch.backends.cpu.get_cpu_capability()}"


def check_cores(guard: Guard) -> Check:
    """Look for ranks that compete for cores, and for cores that no rank uses."""
    mine, threads = resources.allowed_cpus(), my_threads(guard)
    masks = guard.allgather(mine)
    here = [rank for rank, host in enumerate(guard.hosts) if host == guard.hosts[guard.rank]]
    share = resources.core_share(mine, [masks[rank] for rank in here])
    # A thread for each hardware thread gains nothing, but does not wait for a CPU either.
    cpus = share * len(mine) / len(resources.cores_of(mine))
    nodes: dict[str, list[int]] = {}
    for rank, host in enumerate(guard.hosts):
        nodes.setdefault(host, []).append(rank)
    states = guard.allgather((threads, share, cpus, resources.job_cores()))
    used = {host: sum(states[rank][0] for rank in ranks) for host, ranks in nodes.items()}
    available = {host: states[ranks[0]][3] for host, ranks in nodes.items()}
    # The ranks' shares add up to the cores that any of them may use.
    usable = sum(
        min(available[host], round(sum(states[rank][1] for rank in ranks)))
        for host, ranks in nodes.items()
    )
    summary = f"{counted(sum(used.values()), 'thread')} on {counted(usable, 'core')}"
    if usable < (total := sum(available.values())):
        summary += f" of the job's {total:,}"

    if crowded := [rank for rank, state in enumerate(states) if state[1] < 0.99]:
        host = guard.hosts[crowded[0]]
        finding = f"{name_ranks(crowded)} ({name_hosts(guard, crowded)}) share cores"
        if len(nodes[host]) > available[host]:
            remedy = f"Start at most {counted(available[host], 'rank')} on a node, or ask for more."
        else:
            remedy = "They are bound to the same cores. Use srun --cpus-per-task, or mpirun's "
            remedy += "--bind-to none."
        return Check("cores", "warning", f"{finding}; {summary}", remedy)
    if crowded := [rank for rank, state in enumerate(states) if state[0] > state[2] + 0.01]:
        finding = f"the threads of {name_ranks(crowded)} share cores; {summary}"
        return Check("cores", "warning", finding, "Unset OMP_NUM_THREADS, or lower it.")
    if idle := [ranks[0] for host, ranks in nodes.items() if 2 * used[host] <= available[host]]:
        host = guard.hosts[idle[0]]
        finding = f"half of the cores or more are idle on {name_hosts(guard, idle)}; {summary}"
        return Check("cores", "warning", finding, _idle_remedy(available[host] // len(nodes[host])))
    return Check("cores", "ok", summary)


def _idle_remedy(cores_for_a_rank: int) -> str:
    if (asked := resources.threads_asked_for()) and asked < cores_for_a_rank:
        return f"OMP_NUM_THREADS is {asked}. Unset it, or start more ranks."
    if slurm.job_id():
        return f"Give each rank {cores_for_a_rank} cores with --cpus-per-task, or start more ranks."
    return "Start more ranks, or let each use more cores: pass --bind-to none to mpirun."


def check_open_files(guard: Guard) -> Check:
    """Over TCP, MPI and torch.distributed each keep a socket open for every other rank."""
    mine = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits = guard.allgather([2**63 if limit < 0 else limit for limit in mine])
    needed = max(_FEWEST_FILES, _FILES_OF_A_RANK + 2 * guard.size)
    soft, hard = map(min, zip(*limits, strict=True))
    if not (short := [rank for rank, pair in enumerate(limits) if pair[0] < needed]):
        most = (soft - _FILES_OF_A_RANK) // 2
        finding = f"the limit is {soft:,}, enough for {counted(most, 'rank')}"
        return Check("open files", "ok", "no limit" if soft == 2**63 else finding)
    finding = f"the limit is {soft:,} on {name_ranks(short)}, and this job may need {needed:,}"
    remedy = f"Run `ulimit -n {min(hard, 65536)}` before srun or mpirun."
    if hard < needed:
        remedy = f"The hard limit (ulimit -Hn) is {hard:,}. Ask the administrators to raise it."
    return Check("open files", "warning", finding, remedy)
