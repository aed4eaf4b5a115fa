"""The entry point: pick the command, and end the whole job with one message if it fails."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import io
import sys
from collections.abc import Sequence

from hpctrain.cluster import launcher, mpi
from hpctrain.cluster.ending import end_with, limit_the_exit
from hpctrain.cluster.excepthook import install_excepthook
from hpctrain.errors import InputError, JobError
from hpctrain.text import show
from hpctrain.version import __version__

COMMANDS = {
    "partition": "import a graph and write the partitioned HDF5 store",
    "train": "train a graph model, boosted trees, or a model with sharded embeddings",
    "sweep": "train several models at once in one job",
    "predict": "write a trained model's predictions",
    "export": "write a graph model as a state_dict for PyG",
    "inspect": "describe and verify a store or a run",
    "plot": "draw runs' curves, and each rank's time by phase",
    "run": "run your own script, with launch checks and an abort on error",
    "check": "test that your own script resumes exactly",
    "launch": "start the ranks, and restart them after a failure",
    "submit": "write and submit an sbatch script",
    "doctor": "check a cluster; run it under the launcher",
}
_OUTSIDE_THE_JOB = ("launch", "submit")

HELP = """usage: hpctrain [COMMAND] [FLAGS]

Distributed training on MPI and Slurm. With no command, it trains GraphSAGE on a built-in
synthetic graph, and takes the flags of `train graph`.

commands:
{commands}

`hpctrain COMMAND --help` lists a command's flags. Flags take hyphens or underscores."""


def main(words: Sequence[str] | None = None) -> None:
    install_excepthook()
    if words is None and sys.argv[1:2] != ["run"]:  # a user's script may need its finalizers
        atexit.register(gc.freeze)  # or Python's last collections take a second over torch
        atexit.register(limit_the_exit)
    words = sys.argv[1:] if words is None else words
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(words)
    except JobError as error:
        if launcher.expected_size() > 1 and words[:1] not in [[name] for name in _OUTSIDE_THE_JOB]:
            with contextlib.suppress(InputError):
                mpi.world()  # the ranks need it to settle which of them speaks
        end_with(error)


def _dispatch(words: Sequence[str]) -> None:
    first = words[0] if words else "--"
    if first in ("-h", "--help", "--version"):
        listed = "\n".join(f"  {name:<10} {text}" for name, text in COMMANDS.items())
        if launcher.rank() == 0:
            show(
                f"hpctrain {__version__}" if first == "--version" else HELP.format(commands=listed)
            )
    elif first.startswith("-"):
        importlib.import_module("hpctrain.cli.train").train_example(words)
    elif first in COMMANDS:
        importlib.import_module(f"hpctrain.cli.{first}").main(words[1:])
    else:
        raise InputError(f"there is no command {first!r}.\nUse one of: {', '.join(COMMANDS)}.")
