"""The groups of ranks that share memory, and the arrays that they share."""

from __future__ import annotations

import contextlib
import copy
import math
import secrets
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.cluster import shared_memory
from hpctrain.errors import InputError, StorageError
from hpctrain.guard import Guard
from hpctrain.guard.placement import my_budget, ranks_by_host
from hpctrain.storage import visibility
from hpctrain.text import counted, name_bytes, name_ranks, say

_WARNED: weakref.WeakSet[Guard] = weakref.WeakSet()


class Hosts:
    """Divides the ranks into groups that share memory. Creating it is collective.

    A group is normally the ranks of one host, and is called a host here. If a host's ranks cannot
    share memory, or `share` is false, each of them counts as a host of its own.

    Attributes:
        ranks: All ranks, host by host.
        starts: Each host's first position in `ranks`, followed by the number of ranks.
        index: The number of this rank's host.
        members: The ranks of this host.
        local_rank: This rank's position in `members`.
        peers: For each host, the rank that answers this rank's requests. For this host, it is this
            rank itself.
    """

    def __init__(self, guard: Guard, share: bool = True) -> None:
        self.guard, groups = guard, ranks_by_host(guard)
        if len(groups) < guard.size:
            apart = _ranks_that_cannot_share(guard, groups) if share else set(range(guard.size))
            together = [group for group in groups if apart.isdisjoint(group)]
            joined = {rank for group in together for rank in group[1:]}
        else:
            joined = set()
        self.ranks = np.concatenate(groups)
        self.starts = np.flatnonzero([*(rank not in joined for rank in self.ranks), True])
        position = int(np.flatnonzero(self.ranks == guard.rank)[0])
        self.index = int(np.searchsorted(self.starts, position, "right")) - 1
        self.members = self.ranks[self.starts[self.index] : self.starts[self.index + 1]]
        self.local_rank = position - int(self.starts[self.index])
        self.peers = self.ranks[self.starts[:-1] + self.local_rank % np.diff(self.starts)]
        self._budget = my_budget(guard)

    def alone(self) -> Hosts:
        """Return the hosts as if this rank were the only one. The methods stay collective."""
        alone = copy.copy(self)
        alone.ranks = alone.members = alone.peers = np.array([self.guard.rank])
        alone.starts, alone.index, alone.local_rank = np.arange(2), 0, 0
        return alone

    def __len__(self) -> int:
        return len(self.peers)

    def gather(self, count: int) -> np.ndarray:
        """Return the `count` of each of `members`. Collective."""
        counts = np.zeros(self.guard.size, np.int64)
        counts[self.guard.rank] = count
        return self.guard.allreduce(counts)[self.members]

    def place(self, count: int) -> tuple[slice, int]:
        """Return where this rank's `count` rows are among the host's, and the total. Collective."""
        ends = self.gather(count).cumsum().tolist()
        return slice(ends[self.local_rank] - count, ends[self.local_rank]), ends[-1]

    def piece(self, count: int) -> slice:
        """Return this rank's piece of `count` rows that the members divide evenly."""
        ends = (count * n // len(self.members) for n in (self.local_rank, self.local_rank + 1))
        return slice(*ends)

    def memory_left(self) -> int:
        """Return the bytes that the members have left together. Collective."""
        return int(self.gather(self._budget.left()).sum())

    def require(self, needed: int, what: str, remedy: str) -> None:
        """Raise an InputError unless `needed` more bytes fit on this host. Collective."""
        left, sharers = self.memory_left(), len(self.members)
        if sharers == 1:
            self._budget.require(needed, what, remedy)
        elif needed > left:
            raise InputError(
                f"{what} needs {name_bytes(needed)} on a node, but only {name_bytes(max(left, 0))} "
                f"of its {name_bytes(sharers * self._budget.limit)} is available "
                f"({self._budget.source}).\n{remedy}"
            )

    def local_folder(self, preferred: Path | None, size: int) -> Path | None:
        """Return a folder on this host's own disk for `size` bytes, if it has one. Collective."""
        folder = visibility.local_folder(preferred, size) if self.local_rank == 0 else None
        return self.guard.allgather(folder)[self.members[0]]

    def empty(self, shape: tuple[int, ...], dtype: Any, folder: Path | None = None) -> np.ndarray:
        """Return an uninitialised array that the members share. Collective.

        The members must give the same shape. What one writes, the others may read after the next
        collective call. If `folder` is given, the array is on its disk instead of in memory.
        """
        size, sharers = math.prod(shape) * np.dtype(dtype).itemsize, len(self.members)
        is_mapped = size > 0 and (sharers > 1 or folder is not None)
        array = None if is_mapped else np.empty(shape, dtype)
        handle, problem = None, None
        # An error waits for the next collective call. If its cause is a rank's death, that call
        # reports the death, from which the job may recover.
        with contextlib.ExitStack() as stack:
            try:
                if is_mapped and self.local_rank == 0:
                    file = stack.enter_context(shared_memory.create(folder))
                    shared_memory.resize(file, size)
                    handle = shared_memory.Handle.of(file)
            except OSError as error:
                problem = error
            handle = self.guard.allgather(handle)[self.members[0]]
            try:
                if handle:
                    file = stack.enter_context(handle.open()) if self.local_rank else file
                    with self.guard.internals.busy("allocating shared memory"):
                        data = shared_memory.attach(
                            file, size, self.local_rank, sharers, folder is not None
                        )
                    array = np.frombuffer(data, dtype).reshape(shape)
            except OSError as error:
                problem = error
            failure = next(
                filter(None, self.guard.allgather(_failure(problem, size, folder))), None
            )
        if failure:
            raise StorageError(failure)
        assert array is not None
        return array

    def join(self, rows: np.ndarray) -> np.ndarray:
        """Return the members' `rows`, concatenated in one array that they share. Collective."""
        own, total = self.place(len(rows))
        joined = self.empty((total, *rows.shape[1:]), rows.dtype)
        joined[own] = rows
        self.guard.barrier()
        return joined


def _failure(error: OSError | None, size: int, folder: Path | None) -> str | None:
    if error is None:
        return None
    place = f"in {folder}" if folder else "of shared memory"
    remedy = "Free some space there, or name another --stage-dir" if folder else "Use more nodes"
    return f"could not allocate {name_bytes(size)} {place}: {error.strerror or error}.\n{remedy}."


def _ranks_that_cannot_share(guard: Guard, groups: list[list[int]]) -> set[int]:
    """Have each rank read memory of its host's first rank, and warn if some cannot. Collective."""
    members = next(group for group in groups if guard.rank in group)
    reason, offer = shared_memory.obstacle() if len(members) > 1 else None, None
    with contextlib.ExitStack() as stack:
        try:
            if not reason and guard.rank == members[0] and len(members) > 1:
                file, token = stack.enter_context(shared_memory.create()), secrets.token_bytes(16)
                file.write(token)
                offer = shared_memory.Handle.of(file), token
        except OSError as error:
            reason = str(error)
        offer = guard.allgather(offer)[members[0]]
        try:
            if offer and guard.rank != members[0]:
                with offer[0].open() as file:
                    if file.read(len(offer[1])) != offer[1]:
                        reason = "two machines have the same name"
        except OSError as error:
            reason = str(error)
        reasons = {rank: text for rank, text in enumerate(guard.allgather(reason)) if text}
    if reasons and guard.rank == 0 and guard not in _WARNED:
        _WARNED.add(guard)
        nodes = counted(len({guard.hosts[rank] for rank in reasons}), "node")
        say(
            f"warning: {name_ranks(reasons)} cannot share memory ({reasons[min(reasons)]}). On "
            f"{nodes}, each rank holds its own share and exchanges rows, which is slower.\n"
            "To share memory, start a node's ranks in one container and without such limits."
        )
    return set(reasons)
