"""`hpctrain launch`: start a command on several ranks, and restart it after a failure."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

from hpctrain.cli.flags import Parser, checked
from hpctrain.cli.main import COMMANDS
from hpctrain.errors import InputError
from hpctrain.settings import COUNT, COUNT_OR_ZERO
from hpctrain.text import say


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "launch",
        "Start COMMAND on N ranks, with srun inside a Slurm job and mpirun elsewhere, and start it "
        "again after a failure. COMMAND is a program, a Python script, or an hpctrain command.",
        usage="%(prog)s -n N [FLAGS] -- COMMAND...",
    )
    parser.flag(
        "ranks",
        "the number of ranks (default: the Slurm job's tasks)",
        ["-n"],
        type=checked(COUNT),
        metavar="N",
    )
    parser.flag(
        "max-restarts",
        "the maximum number of restarts (default: 0)",
        type=checked(COUNT_OR_ZERO),
        default=0,
        metavar="K",
    )
    parser.flag(
        "elastic", "continue in the surviving processes when a rank dies", action="store_true"
    )
    parser.flag(
        "replace", "with --elastic, start a new rank for each dead one", action="store_true"
    )
    parser.flag(
        "mpi",
        "the value of srun --mpi (default: the site's, or one that fits the MPI library)",
        metavar="TYPE",
    )
    flags, rest = split_off(words)
    options = parser.read(flags)

    from hpctrain.cluster import slurm
    from hpctrain.jobs.launch import Launch
    from hpctrain.jobs.launchers import Mpirun, Srun, find_tool, offers_ulfm
    from hpctrain.runs.elastic import REPLACE_VARIABLE

    ranks = options.ranks or slurm.task_count()
    if ranks is None:
        parser.error("-n is needed, to say how many ranks to start")
    if options.replace and not options.elastic:
        parser.error("--replace needs --elastic")
    program, *arguments = complete(rest, sys.executable)
    if not (path := shutil.which(program) or find_tool(program)):
        raise InputError(f"there is no program {program!r}.\nCheck the command after --.")
    ulfm = options.elastic and offers_ulfm()
    restarts = options.max_restarts
    if options.elastic and not ulfm:
        restarts = restarts or 3
        say(f"this MPI has no ULFM, so a dead rank restarts the whole job, up to {restarts} times.")
    if options.replace:
        os.environ[REPLACE_VARIABLE] = "1"
    in_slurm = slurm.job_id() and shutil.which("srun") and not ulfm
    launcher = Srun(ranks, options.mpi) if in_slurm else Mpirun(ranks, ulfm, options.replace)
    try:
        sys.exit(Launch(launcher, [path, *arguments], ulfm).run(restarts))
    finally:
        slurm.remove_end_time_file()


def split_off(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words before the first `--`, and those after it."""
    index = words.index("--") if "--" in words else len(words)
    return list(words[:index]), list(words[index + 1 :])


def complete(command: Sequence[str], python: str) -> list[str]:
    """Put `python -m hpctrain` before hpctrain's own commands and flags, and before a script."""
    if not command or command[0] in COMMANDS or command[0].startswith("-"):
        return [python, "-m", "hpctrain", *command]
    if command[0].endswith(".py"):
        return [python, "-m", "hpctrain", "run", *command]
    return list(command)
