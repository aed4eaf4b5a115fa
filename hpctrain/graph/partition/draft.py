"""The folder in which a store is made. It keeps the finished stages of an import that is killed."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.partition.workspace import ArrayFile, offsets_of
from hpctrain.graph.settings import PartitionSettings
from hpctrain.guard import Guard, agreement
from hpctrain.storage import files, visibility
from hpctrain.storage.lock import Lock
from hpctrain.text import say

_RECORD = "stages.json"
# Version 0.1.0 wrote the parts directly into the folder. Hidden files are locks and drafts.
_OWN_NAME = re.compile(
    r"\..*|(store|scratch|stages)(-\w{32})?|(stages|manifest)\.json.*|part-\d+.*"
)
_LAYOUT = 3  # Raise this when a stage's files or results change, so that older ones are not used.


class SavedArray:
    """An array of which each rank of an earlier job wrote a range. Any rank may read any range."""

    def __init__(self, folder: Path, receipts: Mapping[str, files.Receipt], dtype: Any) -> None:
        self._paths, self._dtype = [folder / name for name in receipts], np.dtype(dtype)
        self._ends = offsets_of([receipt["bytes"] for receipt in receipts.values()])

    def read(self, start: int, stop: int) -> np.ndarray:
        array, ends = np.empty(stop - start, self._dtype), self._ends
        data, start, stop = array.view(np.uint8), start * array.itemsize, stop * array.itemsize
        lows, highs = np.maximum(ends[:-1], start), np.minimum(ends[1:], stop)
        for index in np.flatnonzero(lows < highs):
            visibility.wait_for_size(self._paths[index], ends[index + 1] - ends[index])
            with self._paths[index].open("rb") as file:
                file.seek(lows[index] - ends[index])
                wanted = data[lows[index] - start : highs[index] - start]
                if file.readinto(wanted.data) != len(wanted):
                    raise OSError(f"{file.name} was cut short")
        return array


class Draft:
    """The folder `STORE.partial`. `store` is the new store in it, and `scratch` is for spilling.

    The stages' files are not synced. Their checksums show if a crash has damaged them.
    """

    def __init__(self, guard: Guard, out: Path) -> None:
        self._guard, self._folder = guard, out.with_name(f"{out.name}.partial")
        # A node may remember the files of an earlier attempt, so each attempt gets new names.
        attempt = guard.broadcast(uuid.uuid4().hex)
        self.store, self.scratch, self._saved = (
            self._folder / f"{kind}-{attempt}" for kind in ("store", "scratch", "stages")
        )
        self._lock = Lock(self._folder / ".lock")
        self._stages: dict[str, Any] = {}
        self._requests: dict[str, Any] = {}  # What each stage depends on.

    def acquire(self) -> None:
        if self._guard.rank == 0:
            files.make_folder(self._folder)
            names = (path.name for path in self._folder.iterdir())
            if foreign := [name for name in names if not _OWN_NAME.fullmatch(name)]:
                raise InputError(
                    f"the import needs the folder {self._folder}, but that holds {foreign[0]}.\n"
                    "Move it away, or choose another --out."
                )
            with self._guard.internals.busy("checking that no other job writes the store"):
                self._lock.acquire()

    def open(self, version: str | None, settings: PartitionSettings) -> None:
        """Make the folders, and find the finished stages that can be used. Collective.

        `version` identifies the state of the source's files. If it is None, nothing is saved.
        """
        guard, stages = self._guard, {}
        if version:
            edges = {"layout": _LAYOUT, "source": version, "undirected": settings.undirected}
            self._requests = {"edges": edges, "parts": edges | dataclasses.asdict(settings)}
        if guard.rank == 0:
            for name, stage in (files.read_json(self._folder / _RECORD) or {}).items():
                if isinstance(stage, dict) and stage.get("request") == self._requests.get(name, 0):
                    stages[name] = stage
            self._stages = stages
            self._write_record()
            self._remove_leftovers()
            for folder in (self._saved, self.store, self.scratch):
                folder.mkdir()
        stages, sound = guard.broadcast(stages), {}
        for folder in (self._saved, self.store, self.scratch):
            agreement.require_visible(guard, folder)
        for name, stage in stages.items():
            receipts = {
                path: receipt
                for array in stage["arrays"].values()
                for path, receipt in array.items()
            }
            mine = list(receipts)[guard.rank :: guard.size]
            if problem := agreement.find_damage(guard, self._folder.joinpath, receipts, mine):
                if guard.rank == 0:
                    say(f"warning: in {self._folder}, {problem}, so that stage is done again.")
                break
            sound[name] = stage
        self._stages = sound

    def _remove_leftovers(self) -> None:
        kept = {stage["folder"] for stage in self._stages.values()}
        for path in self._folder.iterdir():
            if path.name.startswith(("store", "scratch-", "stages-")) and path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def facts(self, stage: str) -> dict[str, Any] | None:
        """Return what was saved beside a stage's arrays, or None if the stage is not finished."""
        return self._stages[stage]["facts"] if stage in self._stages else None

    def array(self, stage: str, name: str, dtype: Any) -> SavedArray:
        return SavedArray(self._folder, self._stages[stage]["arrays"][name], dtype)

    def new_file(self, name: str) -> ArrayFile | None:
        """Return the file for this rank's range of an array, or None if nothing is saved."""
        return ArrayFile(self._saved / f"{name}-{self._guard.rank}") if self._requests else None

    def save(
        self, stage: str, facts: dict[str, Any], **arrays: ArrayFile | np.ndarray | None
    ) -> None:
        """Record a finished stage, with rank 0's `facts` and all ranks' arrays. Collective."""
        if not self._requests:
            return
        receipts: dict[str, dict[str, files.Receipt]] = {}
        for name, array in arrays.items():
            file = array if isinstance(array, ArrayFile) else self.new_file(name)
            assert file
            if isinstance(array, np.ndarray):
                file.append(array)
            path = os.path.relpath(file.path, self._folder)
            written = self._guard.internals.gather((path, file.receipt))
            receipts[name] = {path: receipt for path, receipt in written if receipt["bytes"]}
        if self._guard.rank == 0:
            self._stages[stage] = {
                "request": self._requests[stage],
                "folder": self._saved.name,
                "facts": facts,
                "arrays": receipts,
            }
            self._write_record()

    def _write_record(self) -> None:
        files.write_json(self._folder / _RECORD, self._stages, indent=None)

    def release(self, keep_stages: bool) -> None:
        """Remove the folder or, with `keep_stages`, all except its finished stages."""
        if self._guard.rank == 0:
            if keep_stages and self._stages:
                self._remove_leftovers()
                self._lock.release()
            else:
                self._lock.release()
                shutil.rmtree(self._folder, ignore_errors=True)
