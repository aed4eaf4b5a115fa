"""`hpctrain submit`."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from hpctrain.cli import command
from hpctrain.cli.flags import Parser, checked
from hpctrain.cluster import launcher, mpi, slurm
from hpctrain.errors import InputError
from hpctrain.jobs.script import Job, write_script
from hpctrain.settings import COUNT_OR_ZERO
from hpctrain.text import show

_SBATCH = {  # sbatch's name: what it is, and other spellings
    "job-name": ("the job's name (hpctrain)", ["-J"]),
    "nodes": ("nodes", ["-N"]),
    "ntasks": ("ranks in all", ["-n", "--tasks"]),
    "ntasks-per-node": ("ranks a node (1, unless --ntasks is given)", ["--tasks-per-node"]),
    "cpus-per-task": ("CPUs a rank", ["-c"]),
    "gpus-per-task": ("GPUs a rank", []),
    "gpus-per-node": ("GPUs a node", []),
    "mem": ("memory a node", []),
    "time": ("time limit; the job saves before it and is requeued", ["-t"]),
    "partition": ("partition", ["-p"]),
    "account": ("account", ["-A"]),
}


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "submit",
        "Write an sbatch script that runs COMMAND under srun, and submit it. COMMAND is a program, "
        "a Python script, or an hpctrain command. Any other --name=value goes to sbatch.",
        usage="%(prog)s [FLAGS] -- COMMAND...",
    )
    for name, (text, aliases) in _SBATCH.items():
        parser.flag(name, text, aliases, metavar="X")
    parser.flag(
        "setup", "a line of shell to run first; may be repeated", action="append", metavar="LINE"
    )
    parser.flag("wrap-ranks", "what to put before each rank's command", metavar="TEXT")
    parser.flag("mpi", "the value of srun --mpi (what fits the MPI library)", metavar="TYPE")
    count: dict[str, Any] = {"type": checked(COUNT_OR_ZERO), "metavar": "K"}
    parser.flag(
        "max-restarts", "restarts within the job, also after a lost node (0)", default=0, **count
    )
    parser.flag(
        "max-requeues",
        f"requeues allowed ({slurm.MAX_REQUEUES})",
        default=slurm.MAX_REQUEUES,
        **count,
    )
    parser.flag("dry-run", "print the script, and submit nothing", action="store_true")
    flags, rest = command.split_off(words)
    found, passed_on = parser.parse_known_args(flags)

    found.job_name = found.job_name or "hpctrain"
    if not found.ntasks:
        found.ntasks_per_node = found.ntasks_per_node or "1"
    values = {name: getattr(found, name.replace("-", "_")) for name in _SBATCH}
    directives = [f"--{name}={value}" for name, value in values.items() if value is not None]
    if not found.mpi:
        with contextlib.suppress(InputError):  # --setup may load it; then the site's default holds
            found.mpi = launcher.srun_plugin(mpi.library_without_starting())
    job = Job(
        directives=[*directives, *_joined(passed_on)],
        command=command.complete(rest, "python" if found.wrap_ranks else sys.executable),
        setup=found.setup or [],
        wrapper=found.wrap_ranks,
        plugin=found.mpi,
        max_restarts=found.max_restarts,
        max_requeues=found.max_requeues,
    )
    script = write_script(job)
    if found.dry_run:
        show(script.removesuffix("\n"))
    elif not shutil.which("sbatch"):
        raise InputError("there is no sbatch here.\nRun this on a login node, or pass --dry-run.")
    else:
        done = subprocess.run(["sbatch"], input=script, text=True, stderr=subprocess.PIPE)
        if done.returncode:
            raise InputError(
                f"sbatch refused the job:\n{done.stderr}Check the script with --dry-run."
            )
        sys.stderr.write(done.stderr)


def _joined(words: Sequence[str]) -> list[str]:
    """Turn `--qos high` into `--qos=high`."""
    options: list[str] = []
    for word in words:
        if options and not word.startswith("-") and "=" not in options[-1]:
            options[-1] += f"={word}"
        else:
            options.append(word)
    return options
