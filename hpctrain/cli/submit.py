"""`hpctrain submit`: write an sbatch script for a command, and submit it."""

from __future__ import annotations

import contextlib
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from hpctrain.cli.flags import Parser, checked
from hpctrain.cli.launch import complete, split_off
from hpctrain.cluster import slurm
from hpctrain.errors import InputError
from hpctrain.jobs.launchers import choose_plugin
from hpctrain.jobs.script import Job, write_script
from hpctrain.settings import COUNT_OR_ZERO
from hpctrain.text import say, show

_SBATCH = {  # For each sbatch option: its help text, and its other spellings.
    "job-name": ("the job's name (default: hpctrain)", ["-J"]),
    "nodes": ("the number of nodes", ["-N"]),
    "ntasks": ("the total number of ranks", ["-n", "--tasks"]),
    "ntasks-per-node": (
        "ranks per node (default: 1, unless other options set the number of ranks)",
        ["--tasks-per-node"],
    ),
    "cpus-per-task": ("CPUs per rank (default: the ranks share the job's CPUs)", ["-c"]),
    "gpus-per-task": ("GPUs per rank", []),
    "gpus-per-node": ("GPUs per node", []),
    "mem": ("memory per node", []),
    "time": ("the time limit; the job saves before it and is requeued", ["-t"]),
    "partition": ("the Slurm partition", ["-p"]),
    "account": ("the account to charge", ["-A"]),
}
# The names of sbatch's other short options.
_LONG_NAMES = dict(
    pair.split(":")
    for pair in (
        "a:array B:extra-node-info b:begin C:constraint D:chdir d:dependency e:error F:nodefile "
        "G:gpus H:hold i:input k:no-kill L:licenses M:clusters m:distribution O:overcommit "
        "o:output Q:quiet q:qos S:core-spec s:oversubscribe v:verbose W:wait w:nodelist x:exclude"
    ).split()
)

# --gpus-per-task can hide a node's other GPUs from a rank, which breaks NCCL's peer links. Without
# these, srun gives each rank the job's GPUs. With --gpu-bind=none, Slurm 22.05 names none at all.
_UNBIND_GPUS = "unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND"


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
    parser.flag("wrap-ranks", "shell text to put before each rank's command", metavar="TEXT")
    parser.flag(
        "mpi",
        "the value of srun --mpi (default: the site's, or one that fits the MPI library)",
        metavar="TYPE",
    )
    count: dict[str, Any] = {"type": checked(COUNT_OR_ZERO), "metavar": "K"}
    parser.flag(
        "max-restarts",
        "the maximum number of restarts within the job, also after a lost node (default: 0)",
        default=0,
        **count,
    )
    parser.flag(
        "max-requeues",
        f"the maximum number of requeues (default: {slurm.MAX_REQUEUES})",
        default=slurm.MAX_REQUEUES,
        **count,
    )
    parser.flag("dry-run", "print the script, and submit nothing", action="store_true")
    flags, rest = split_off(words)
    options, sbatch_words = parser.parse_known_args(flags)

    options.job_name = options.job_name or "hpctrain"
    values = {name: getattr(options, name.replace("-", "_")) for name in _SBATCH}
    directives = [f"--{name}={value}" for name, value in values.items() if value is not None]
    directives += _join_values(sbatch_words)
    directives += _default_rank_count(directives)
    for option in directives:
        if re.match(r"(?i)--signal=(?!([BR]+:)?((SIG)?USR[12]|10|12)(@|$))", option):
            say(
                f"warning: after the signal of {option}, the job is not requeued.\n"
                "Ask for USR1, or for none: the job saves before its time limit without a signal."
            )
    if not options.mpi:
        # MPI may only be loaded by --setup. In that case, srun uses the site's default.
        with contextlib.suppress(InputError):
            options.mpi = choose_plugin()
    has_binding = any(word.startswith(("--gpu-bind", "--tres-bind")) for word in directives)
    # The workloads choose among all GPUs. Another program may expect to see only its own.
    unbinds = options.gpus_per_task and not has_binding and rest[:1] in (["train"], ["doctor"])
    if rest[:1] == ["train"] and _gpu_count(options.gpus_per_task or "") > 1:
        say("warning: a rank uses one GPU.\nPass --gpus-per-task 1, and start more ranks.")
    job = Job(
        directives=directives,
        command=complete(rest, "python" if options.wrap_ranks else sys.executable),
        setup=[*(options.setup or []), *[_UNBIND_GPUS] * bool(unbinds)],
        wrapper=options.wrap_ranks,
        plugin=options.mpi,
        max_restarts=options.max_restarts,
        max_requeues=options.max_requeues,
    )
    script = write_script(job)
    if options.dry_run:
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


def _default_rank_count(directives: Sequence[str]) -> list[str]:
    """Return the option that sets the ranks on a node, unless `directives` settle that."""
    given = {name: value for name, _, value in (word[2:].partition("=") for word in directives)}
    gres = [entry for entry in given.get("gres", "").split(",") if entry.startswith("gpu:")]
    on_node = _gpu_count(given.get("gpus-per-node") or ",".join(gres))
    per_rank = _gpu_count(given.get("gpus-per-task", ""))
    if given.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        return []
    if per_rank and on_node:
        return [f"--ntasks-per-node={max(1, on_node // per_rank)}"]
    if not per_rank and max(on_node, _gpu_count(given.get("gpus", ""))) > 1:
        say(
            "warning: this job has one rank on each node, and a rank uses one GPU.\n"
            "To use all GPUs, pass --ntasks-per-node with the number of GPUs on a node."
        )
    # With --gpus, Slurm works out the nodes. A count for each node would make it choose one node.
    return [] if "gpus" in given else ["--ntasks-per-node=1"]


def _gpu_count(request: str) -> int:
    """Return the number of GPUs in a request such as "4", "a100:4" or "gpu:a100:2,gpu:v100:2"."""
    return sum(map(int, re.findall(r"(?:^|:)(\d+)(?=,|$)", request)))


def _join_values(words: Sequence[str]) -> list[str]:
    """Turn `--qos high`, `-q high` and `-qhigh` into `--qos=high`."""
    options: list[str] = []
    for word in words:
        if short := re.fullmatch(r"(?s)-(\w)=?(.*)", word):
            if short[1] not in _LONG_NAMES:
                raise InputError(
                    f"{word!r} is not an option of submit or sbatch.\n"
                    "Check it with `sbatch --help`, and put -- before the command."
                )
            options.append(f"--{_LONG_NAMES[short[1]]}" + f"={short[2]}" * bool(short[2]))
        elif options and not word.startswith("-") and "=" not in options[-1]:
            options[-1] += f"={word}"
        else:
            options.append(word)
    return options
