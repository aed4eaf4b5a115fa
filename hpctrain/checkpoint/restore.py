"""Choosing an undamaged checkpoint, and loading it into the state on any number of ranks."""

from __future__ import annotations

import collections
from collections.abc import Collection, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.checkpoint import reshard, tree
from hpctrain.checkpoint.dtensors.loading import ShardLoader, match_optimizers
from hpctrain.checkpoint.generators import is_generator
from hpctrain.checkpoint.reader import (
    Checkpoint,
    CollectiveCheckpoint,
    as_table,
    candidates,
    explain_fallback,
    first_sound,
)
from hpctrain.checkpoint.state import (
    Leaf,
    Parts,
    RandomState,
    Restored,
    put_back,
    spec_in,
    take_apart,
)
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.protocol.values import Spec, storage_of
from hpctrain.storage.files import Damaged
from hpctrain.text import counted, say

_REMEDY = "Build the state as the saved run did, or use a new folder."


def agree_on_sound(guard: Guard, folders: list[Path]) -> tuple[Checkpoint, dict[Path, str]]:
    """Return the first of `folders` that is undamaged, and the damage of the earlier ones.

    Collective.
    """

    def attempt(folder: Path) -> Checkpoint:
        found: Any = None
        if guard.rank == 0:
            try:
                found = Checkpoint(folder).manifest
            except Damaged as damage:
                found = str(damage)
        found = guard.broadcast(found)
        if isinstance(found, str):
            raise Damaged(found)
        checkpoint = CollectiveCheckpoint(guard, folder, found)
        if problem := checkpoint.verify():
            raise Damaged(problem)
        return checkpoint

    return first_sound(folders, attempt)


def choose(guard: Guard, path: Path, step: int | str) -> Checkpoint:
    """Return a run's checkpoint. If it is damaged, warn and return an earlier one.

    Collective.
    """
    folders = guard.broadcast(candidates(path, step) if guard.rank == 0 else None)
    checkpoint, damaged = agree_on_sound(guard, folders)
    if damaged and guard.rank == 0:
        say(explain_fallback(checkpoint, damaged))
    return checkpoint


def restore(
    guard: Guard, checkpoint: Checkpoint, state: MutableMapping[str, Any], keys: Collection[str]
) -> None:
    """Load the entries `keys` of `state`, in place. Collective."""
    saved = dict(checkpoint.manifest["state"]["dict"])
    if missing := [key for key in keys if key not in saved]:
        raise InputError(f"{checkpoint.folder} has no state named {missing[0]!r}.\n{_REMEDY}")
    with guard.internals.busy("loading a checkpoint"), checkpoint.reading():
        loader = _Loader(guard, checkpoint, take_apart({key: state[key] for key in keys}))
        for key in saved:  # The saved order is the same on all ranks.
            if key in keys:
                value = tree.decode(saved[key], loader.load)
                state[key] = put_back(state[key], value, tree.child("", key))
        match_optimizers({key: state[key] for key in keys})


class _Loader:
    def __init__(self, guard: Guard, checkpoint: Checkpoint, live: Parts) -> None:
        self._guard, self._checkpoint, self._live = guard, checkpoint, live
        self._sharers = collections.Counter(map(_address, live.arrays.values()))
        self._shards = ShardLoader(checkpoint, live)

    def load(self, node: dict[str, Any]) -> Any:
        if self._shards.handles(node):
            return self._shards.load(node)
        if "array" in node:
            return self._replicated(node)
        return self._private(node) if "private" in node else self._sharded(node)

    def _replicated(self, node: dict[str, Any]) -> Any:
        spec, leaf = spec_in(node), self._live.arrays.get(node["array"])
        if leaf and leaf.spec[:2] != spec[:2] and leaf.has_fixed_shape:
            raise InputError(
                f"the state's {node['array']} is {leaf.spec.describe()}, but it was saved as "
                f"{spec.describe()}.\n{_REMEDY}"
            )
        if leaf and leaf.is_live and leaf.spec == spec:
            address = _address(leaf)
            if address and self._sharers[address] == 1:  # Read in place, to avoid a second copy.
                self._checkpoint.replicated(node, storage_of(leaf.value, spec))
                return leaf.value
        return spec.wrap(self._checkpoint.replicated(node))

    def _private(self, node: dict[str, Any]) -> Any:
        checkpoint, rank, path = self._checkpoint, self._guard.rank, node["private"]
        alike = path in checkpoint.manifest["alike"]
        marked, size = self._live.marked.get(path), self._guard.size
        if checkpoint.ranks == 1 < size and (type(marked) is RandomState or is_generator(marked)):
            # If all ranks gave a generator the same seed, they must draw the same numbers from it.
            alike = len(set(self._guard.allgather(self._live.private[path].fingerprint()))) == 1
        if checkpoint.ranks != size and getattr(marked, "resize", "") == "refuse" and not alike:
            before = counted(checkpoint.ranks, "rank")
            raise InputError(
                f"the state's {path} is private to the {before} that saved it, so it cannot move "
                f'to {size}.\nResume on {before}, or pass resize="keep" to its PerRank.'
            )
        if alike and checkpoint.ranks < size:
            return checkpoint.private_or_first(path, rank, Spec.wrap)
        return checkpoint.private(path, rank, Spec.wrap) if rank < checkpoint.ranks else marked

    def _sharded(self, node: dict[str, Any]) -> Any:
        live = self._live.sharded.get(node["sharded"])
        if live is None:
            raise InputError(f"the state's {node['sharded']} was saved as Sharded.\n{_REMEDY}")
        table = as_table(node, reshard.my_rows(self._guard, self._checkpoint, node, live))
        return Restored(table.ids, table.values)


def _address(leaf: Leaf) -> int | None:
    """Return an array's address, or None if a file cannot be read straight into it."""
    value = leaf.value
    if isinstance(value, np.ndarray):
        direct = value.flags.c_contiguous and value.flags.writeable and value.dtype.isnative
        return value.ctypes.data if direct else None
    direct = leaf.spec.device == "cpu" and value.is_contiguous() and not value.is_conj()
    return value.data_ptr() if direct else None
