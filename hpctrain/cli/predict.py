"""`hpctrain predict`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from hpctrain.cli.flags import Parser, settings_from
from hpctrain.errors import InputError
from hpctrain.jobs.built_in import BUILT_IN
from hpctrain.text import counted, show


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "predict", "Write a trained model's predictions, with your ids and in your order."
    )
    for built_in in BUILT_IN.values():
        parser.add_settings(built_in.predict_settings)
    found = parser.read(words)
    if found.out is None:
        parser.error("--out is needed, to say where the predictions go")

    from hpctrain.guard import Guard, agreement
    from hpctrain.runs.folder import RunFolder
    from hpctrain.runs.preemption import SIGNALS
    from hpctrain.storage import files, visibility
    from hpctrain.tables import predictions
    from hpctrain.workloads.gpu_memory import explaining_full_gpu

    with (
        SIGNALS.listen(),
        Guard(timeout=found.timeout, warn_after=found.warn_after) as guard,
        SIGNALS.abandoning("predicting"),
        explaining_full_gpu(found),
    ):
        agreement.require_visible(guard, found.run)
        path = RunFolder(found.run).config
        config = guard.broadcast(files.read_json(path) if guard.rank == 0 else None) or {}
        if (entry := BUILT_IN.get(config.get("workload", ""))) is None:
            what = "is not a run of `hpctrain train`"
            if "workload" in config:
                what = f"is a run of {config['workload']}, a workload that has no predict function"
            raise InputError(
                f"{found.run} {what}.\nGive the --out folder of a built-in workload. For your own "
                "model, use load_checkpoint."
            )
        _refuse_unused_flags(parser, found, config, entry.predict_settings)
        if guard.rank == 0:
            visibility.exists(found.out)  # It waits if this node wrongly remembers no such file.
            predictions.check_target(found.out, found.overwrite)
        guard.barrier()
        predict = entry.load(entry.predict)
        chunks = predict(guard, config, settings_from(entry.predict_settings, found))
        if guard.rank == 0:
            count = predictions.write_predictions(found.out, chunks)
            show(f"{found.out}: {counted(count, 'row')}")
        for _ in chunks:  # The other ranks take part in the work, but are given no rows.
            pass


def _refuse_unused_flags(
    parser: Parser, found: argparse.Namespace, config: dict[str, Any], settings: type
) -> None:
    """Refuse a flag that this workload would ignore, unless it repeats what the run recorded."""
    own = Parser("predict", "")
    own.add_settings(settings)
    implied = {"label": [config.get("label")], "id": config.get("id"), "device": "cpu"}
    for name, value in vars(found).items():
        if name not in own.fields and value not in (parser.get_default(name), implied.get(name)):
            raise InputError(
                f"--{name.replace('_', '-')} does not apply to {found.run}, a run of "
                f"`train {config['workload']}`.\nLeave it out."
            )
