"""Writing a source graph as a store.

The ranks write the parts into a draft. One rename then publishes the whole store or, if it
replaces another, its manifest.
"""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import psutil

from hpctrain.errors import InputError
from hpctrain.graph import store
from hpctrain.graph.partition.draft import Draft
from hpctrain.graph.partition.pipeline import run_stages
from hpctrain.graph.partition.workspace import Workspace
from hpctrain.graph.settings import PartitionSettings
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.turns import failing_together
from hpctrain.guard import Guard, agreement
from hpctrain.storage import files, visibility


def partition(
    guard: Guard,
    source: Source,
    out: Path,
    settings: PartitionSettings,
    overwrite: bool = False,
    origin: dict[str, Any] | None = None,
) -> store.Store:
    """Partition `source` into the store `out`, and record `origin` in its manifest. Collective."""
    # The other ranks must not look for the name yet, or their nodes may remember it as missing.
    out = guard.broadcast(out.resolve() if guard.rank == 0 else None)
    draft = Draft(guard, out)
    remedy = "Give all nodes the same copy of the graph."
    agreement.require_same(guard, {source.name: source.identity(whole=False)}, remedy)
    times = source.file_times() if guard.rank == 0 else {}
    if guard.rank == 0:
        _check_target(out, overwrite)
    source.survey(guard)
    source.find_edge_ids(guard)
    settings = dataclasses.replace(settings, num_parts=settings.num_parts or guard.size)
    version = guard.broadcast(source.version() if guard.rank == 0 else None)
    draft.acquire()
    may_resume = True
    try:
        with files.writing(out), guard.internals.busy("partitioning the graph"):
            draft.open(version, settings)
            entries = run_stages(Workspace(guard, draft.scratch), draft, source, settings)
            with failing_together(guard):
                _require_unchanged(source, times)
            if guard.rank == 0:
                header = {"kind": store.KIND, "format": entries["format"], "source": source.name}
                header |= {"origin": origin, "method": settings.part_method}
                files.write_manifest(draft.store, header | entries)
                _publish(draft.store, out)
        may_resume = False
    except InputError:
        may_resume = False
        _require_unchanged(source, times)  # A changed file is the likely cause.
        raise
    finally:
        draft.release(keep_stages=may_resume)
    guard.barrier()
    return store.Store.as_on_rank_0(guard, out)


def _require_unchanged(source: Source, times: dict[str, Any]) -> None:
    """A file is read more than once, so a change would mix its versions. Rank 0 has the `times`."""
    for name, now in source.file_times().items() if times else ():
        if now != times.get(name):
            raise InputError(
                f"{name} changed while the graph was being imported, so no store was written.\n"
                "Run the same command again, and leave the files as they are until it ends."
            ) from None


def _publish(new: Path, out: Path) -> None:
    """Make the store `new` the one at `out`. After a kill at any moment, `out` is a whole store.

    NFS and Lustre cannot swap two folders. So the new parts go into a subfolder of the old store,
    where readers of the new manifest look first, and the manifest is replaced in one rename.
    """
    if not out.exists() or not any(out.iterdir()):
        new.rename(out)
        files.sync(out.parent)
        return
    _move_incoming_parts(out)  # A killed job may have left some.
    checksum = files.read_manifest(new, store.KIND, store.FORMAT)["checksum"]
    incoming = new.rename(store.incoming_folder(out, checksum))
    files.sync(out)
    (incoming / files.MANIFEST).replace(out / files.MANIFEST)
    files.sync(out)
    _move_incoming_parts(out)
    kept = files.read_manifest(out, store.KIND, store.FORMAT)["files"]
    for path in out.glob("part-*.h5"):
        if path.name not in kept:
            path.unlink()


def _move_incoming_parts(out: Path) -> None:
    current = (files.read_json(out / files.MANIFEST) or {}).get("checksum", "")
    for folder in out.glob(store.incoming_folder(out, "*").name):
        if folder == store.incoming_folder(out, current):
            for path in list(folder.glob("part-*.h5")):
                path.replace(out / path.name)
            files.sync(out)
        shutil.rmtree(folder)


def _check_target(out: Path, overwrite: bool) -> None:
    if str(out) in (disk.mountpoint for disk in psutil.disk_partitions(all=True)):
        raise InputError(
            f"{out} is a mount point, so a new store cannot be renamed to it.\n"
            f"Name a folder inside it, such as --out {out / 'store'}."
        )
    if not visibility.exists(out) or (out.is_dir() and not any(out.iterdir())):
        return
    is_store = (files.read_json(out / files.MANIFEST) or {}).get("kind") == store.KIND
    if not is_store and not (out / store.part_file(0)).exists():
        raise InputError(f"{out} exists, and is not a store.\nChoose another --out.")
    if not overwrite:
        raise InputError(f"the store {out} exists.\nChoose another --out, or pass --overwrite.")
