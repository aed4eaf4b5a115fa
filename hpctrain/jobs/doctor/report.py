"""Running all checks, and laying out the results for a person or as JSON."""

from __future__ import annotations

import json
import os
import platform
import re
from dataclasses import asdict, astuple
from pathlib import Path
from typing import NamedTuple

from hpctrain.cluster import mpi, resources
from hpctrain.guard import Guard
from hpctrain.jobs.doctor import gpus, hardware, software
from hpctrain.jobs.doctor.check import Check
from hpctrain.jobs.doctor.folder import check_folder
from hpctrain.jobs.doctor.network import check_network
from hpctrain.runs.folder import versions
from hpctrain.text import columns, name_bytes

# A bug report may be public. Launchers also keep keys and tokens in variables, so name each kind.
_REPORTED_VARIABLES = re.compile(
    r"HPCTRAIN_(TIMEOUT|WARN_AFTER|GRADIENTS|SAVE_MARGIN|MAX_REQUEUES|END_TIME|EXPECTED_SIZE)"
    r"|MPI4PY_(LIBMPI|MPIABI|RC_\w+)|(OMP|MKL|OPENBLAS|NUMBA)_NUM_THREADS"
    r"|CUDA_VISIBLE_DEVICES|ATEN_CPU_CAPABILITY|MKL_CBWR"
    r"|SLURM_(JOB_NUM_NODES|JOB_CPUS_PER_NODE|NTASKS\w*|CPUS_\w+|GPUS\w*|MEM_PER_\w+|MPI_TYPE|HINT"
    r"|CPU_BIND\w*|THREADS_PER_CORE|ARRAY_TASK_ID|RESTART_COUNT)"
    r"|OMPI_MCA_(pml|btl|mtl|osc|coll|btl_tcp_if_\w+)|UCX_(TLS|NET_DEVICES)|FI_(PROVIDER|TCP_IFACE)"
    r"|I_MPI_(FABRICS|OFI_PROVIDER|OFFLOAD|PIN\w*|PMI|PMI_LIBRARY)|MPICH_GPU_SUPPORT_ENABLED"
    r"|MPIR_CVAR_CH4_NETMOD|(NCCL|GLOO)_SOCKET_IFNAME"
)


class Report(NamedTuple):
    ranks: list[hardware.Rank]
    checks: list[Check]
    environments: list[dict[str, str]]  # The reported variables of each rank.

    def as_text(self) -> str:
        table = [("rank", "host", "cores", "threads", "memory", "GPU")]
        table += [
            (str(rank), host, cpus, str(threads), name_bytes(memory), gpu or "none")
            for rank, host, cpus, threads, memory, gpu in map(astuple, self.ranks)
        ]
        rows = []
        for check in self.checks:
            text = check.finding if check.status == "ok" else f"{check.finding}\n{check.remedy}"
            first, *more = text.split("\n")
            rows += [(check.status, check.name, first), *(("", "", line) for line in more)]
        return "\n".join([*columns(table), "", *columns(rows)])

    def as_json(self) -> str:
        checks = [
            asdict(check) | ({"remedy": None} if check.status == "ok" else {})
            for check in self.checks
        ]
        common = set.intersection(*(set(theirs.items()) for theirs in self.environments))
        ranks = [
            asdict(rank) | {"environment": dict(sorted(theirs.items() - common))}
            for rank, theirs in zip(self.ranks, self.environments, strict=True)
        ]
        report = {
            "versions": versions() | {"mpi": mpi.library(), "system": platform.platform()},
            "checks": checks,
            "ranks": ranks,
            "environment": dict(sorted(common)),
        }
        return json.dumps(report, indent=2)


def examine(guard: Guard, folder: Path) -> Report:
    """Run every check. `folder` is where runs will be saved."""
    checks = [
        *software.check_mpi(guard),
        software.check_versions(guard),
        hardware.check_cpus(guard),
        hardware.check_cores(guard),
        hardware.check_open_files(guard),
        *gpus.check_gpus(guard),
        *check_network(guard),
        *check_folder(guard, folder),
    ]
    return Report(hardware.describe_ranks(guard), checks, guard.allgather(_environment()))


def _environment() -> dict[str, str]:
    names = set(filter(_REPORTED_VARIABLES.fullmatch, os.environ))
    if not resources.threads_asked_for():
        names.discard("OMP_NUM_THREADS")  # hpctrain has set it.
    return {name: os.environ[name] for name in names}
