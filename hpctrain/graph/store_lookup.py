"""Finding the store that a command works on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpctrain.errors import InputError
from hpctrain.graph import store
from hpctrain.graph.settings import SourceSettings, StoreRequest
from hpctrain.guard import Guard, agreement


def store_for(
    guard: Guard,
    request: StoreRequest,
    out: Path,
    is_in_use: bool,
    schema: Mapping[str, Any] | None = None,
) -> Path:
    """Return the requested store, or `out` with the source partitioned into it. Collective.

    If `out` is in use, it is not replaced by another graph. A source's columns are found by the
    names in `schema`, if that is given.
    """
    if request.path is not None:
        agreement.require_visible(guard, request.path)
        if guard.broadcast(guard.rank == 0 and store.is_store(request.path)):
            _refuse_source_flags(request, request.path)
            return request.path

    # The readers take time and memory to load, so a store does without them.
    from hpctrain.graph.partition.importing import import_once

    import_once(guard, request, out, is_in_use, schema or {})
    return out


def _refuse_source_flags(request: StoreRequest, path: Path) -> None:
    plain = dataclasses.asdict(
        SourceSettings(task=request.source.task, target=request.source.target)
    )
    given = [name for name in plain if getattr(request.source, name) != plain[name]]
    if request.partitioning.undirected and not store.Store(path).manifest["undirected"]:
        given.append("undirected")
    if given:
        raise InputError(
            f"--{given[0].replace('_', '-')} cannot change {path}, which is already partitioned.\n"
            "Pass it to `hpctrain partition`."
        )
