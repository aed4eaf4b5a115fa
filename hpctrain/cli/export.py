"""`hpctrain export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hpctrain.cli.flags import Parser
from hpctrain.cluster import launcher
from hpctrain.errors import InputError
from hpctrain.text import show


def main(words: Sequence[str]) -> None:
    parser = Parser("export", "Write a graph model as a state_dict for PyG. It needs no MPI.")
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a trained graph run")
    parser.flag("out", "the folder to write", type=Path, metavar="FOLDER")
    parser.flag("step", "the checkpoint: best, last or a step number (best)", default="best")
    parser.flag("overwrite", "replace the files of an earlier export", action="store_true")
    found = parser.read(words)
    if found.out is None:
        parser.error("--out is needed, to say where the model goes")
    if launcher.rank():
        return

    from hpctrain.runs.folder import RunFolder
    from hpctrain.storage import files

    config = files.read_json(RunFolder(found.run).config) or {}
    if config.get("workload") != "graph":
        raise InputError(
            f"{found.run} is not a run of `hpctrain train graph`.\nGive the --out folder of one."
        )
    if found.out.exists() and not (found.overwrite and found.out.is_dir()):
        raise InputError(f"{found.out} exists.\nChoose another --out, or pass --overwrite.")

    from hpctrain.graph.export import export

    export(found.run, config, int(found.step) if found.step.isdigit() else found.step, found.out)
    show(f"{found.out}: state_dict.pt, model.json and nodes.parquet")
