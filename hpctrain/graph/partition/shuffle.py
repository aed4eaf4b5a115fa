"""Sorting data to the ranks that own it, into buckets that each fit in memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hpctrain.graph.partition.workspace import Ranges, Workspace, offsets_of
from hpctrain.numerics.compiled import kernel, prefetch

_APPEND_BYTES = 1 << 16  # Spilling waits until the buckets have about this much each.


class _Batch(NamedTuple):
    """What one exchange has brought. Each sender has sent a run of values for each bucket."""

    values: np.ndarray
    ends: np.ndarray


class Shuffle:
    """Collects values in buckets, on the buckets' owners. They go to disk when memory is short.

    The order within a bucket depends on the number of ranks. The values also go to disk whenever
    a rank holds more than `most_bytes`.
    """

    def __init__(
        self, work: Workspace, ranges: Ranges, dtype: Any, most_bytes: float = math.inf
    ) -> None:
        self.ranges, self.dtype = ranges, np.dtype(dtype)
        self._work, self._most_bytes, self._stem = work, most_bytes, work.new_path()
        self._first, stop = ranges.buckets[ranges.rank : ranges.rank + 2].tolist()
        self._batches: list[_Batch] = []
        self._held_bytes = 0
        # These are the numbers of values that each own bucket has in memory and in its file.
        self._held, self._spilled = np.zeros((2, stop - self._first), np.int64)

    def send(self, values: np.ndarray, counts: np.ndarray) -> None:
        """Send the first `counts[0]` values to bucket 0, and so on. Collective."""
        guard, buckets, own = self._work.guard, self.ranges.buckets, len(self._held)
        sent = np.diff(offsets_of(counts)[buckets])
        counts, _ = guard.internals.exchange_rows(
            counts, np.diff(buckets), np.full(guard.size, own)
        )
        counts = counts.reshape(guard.size, own)
        values, _ = guard.internals.exchange_rows(values, sent, counts.sum(axis=1))
        if len(values):
            self._batches.append(_Batch(values, offsets_of(counts.reshape(-1))))
        self._held += counts.sum(axis=0)
        self._held_bytes += values.nbytes + counts.nbytes
        is_worthwhile = self._held_bytes > own * _APPEND_BYTES
        if is_worthwhile and (self._held_bytes > self._most_bytes or self._work.must_spill()):
            self._spill()

    def _spill(self) -> None:
        for index in np.flatnonzero(self._held).tolist():
            self._copy_held(index, values := np.empty(self._held[index], self.dtype))
            with self._stem.with_suffix(f".{index}").open("ab") as file:
                file.write(values.data)
        self._spilled += self._held
        self._batches, self._held[:], self._held_bytes = [], 0, 0

    def _copy_held(self, index: int, out: np.ndarray) -> None:
        done = 0
        for batch in self._batches if len(out) else ():
            done = _copy_runs(*batch, index, len(self._held), out, done)

    def length(self, bucket: int) -> int:
        return int(self._spilled[bucket - self._first] + self._held[bucket - self._first])

    def take(self, bucket: int, keep: bool = False) -> np.ndarray:
        """Return the values of one of this rank's buckets, and forget them unless `keep` is set."""
        values, index = np.empty(self.length(bucket), self.dtype), bucket - self._first
        if spilled := self._spilled[index]:
            path = self._stem.with_suffix(f".{index}")
            with path.open("rb") as file:
                if file.readinto(values[:spilled].data) != spilled * values.itemsize:
                    raise OSError(f"{path} was cut short")
            if not keep:
                path.unlink()
        self._copy_held(index, values[spilled:])
        if not keep:
            self._held[index] = self._spilled[index] = 0
            self._batches = self._batches if self._held.any() else []
        return values


class ListShuffle(Shuffle):
    """Sends lists of integers to ids. A bucket holds an id, a length and the values for each."""

    def send_lists(self, ids: np.ndarray, indptr: np.ndarray, values: np.ndarray) -> None:
        """Send `values[indptr[i]:indptr[i + 1]]` to `ids[i]`. Collective."""
        counts = np.zeros(self.ranges.buckets[-1], np.int64)
        packed = np.empty(indptr[-1] - indptr[0] + 2 * len(ids), self.dtype)
        ids, values = ids.astype(np.int64, copy=False), np.require(values, self.dtype, ["C", "W"])
        _pack(ids, indptr, values, self.ranges.shift, counts, packed)
        self.send(packed[: counts.sum()], counts)

    def send_rows(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Send each row of a 2-D array to its id. Collective."""
        self.send_lists(ids, np.arange(len(ids) + 1) * rows.shape[1], rows.reshape(-1))

    def take_lists(
        self, bucket: int, count: int, keep: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets and values for a bucket's `count` ids. An id's lists are joined."""
        packed = self.take(bucket, keep)
        indptr, values = np.zeros(count + 2, np.int64), np.empty(len(packed), self.dtype)
        _unpack(packed, indptr, values)
        return indptr[:-1], values[: indptr[-1]]


def gather(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return `table[ids]`. It is faster than NumPy if the table is larger than the CPU's cache."""
    found = np.empty(len(ids), table.dtype)
    _gather(table, ids, found)
    return found


@kernel
def _gather(table: np.ndarray, ids: np.ndarray, found: np.ndarray) -> None:
    last = len(ids) - 1
    for index in range(len(ids)):
        prefetch(table, ids[np.uint64(min(index + 48, last))])
        found[index] = table[np.uint64(ids[index])]


# Unsigned indices spare numba's check for negative ones, which prevents vectorisation.
@kernel
def _copy_runs(
    values: np.ndarray, ends: np.ndarray, first: int, step: int, out: np.ndarray, done: int
) -> int:
    """Copy every `step`-th run to `out`, from position `done` on. Return the next position."""
    for run in range(first, len(ends) - 1, step):
        start, length = ends[run], ends[run + 1] - ends[run]
        for index in range(length):
            out[np.uint64(done + index)] = values[np.uint64(start + index)]
        done += length
    return done


@kernel
def _pack(
    ids: np.ndarray,
    indptr: np.ndarray,
    values: np.ndarray,
    shift: int,
    counts: np.ndarray,
    packed: np.ndarray,
) -> None:
    for row in range(len(ids)):
        length = indptr[row + 1] - indptr[row]
        counts[ids[row] >> shift] += length + 2 if length else 0
    cursors, total = np.empty(len(counts), np.int64), 0
    for bucket in range(len(counts)):
        cursors[bucket] = total
        total += counts[bucket]
    for row in range(len(ids)):
        start, length = indptr[row], indptr[row + 1] - indptr[row]
        if length:
            bucket = ids[row] >> shift
            at = cursors[bucket]
            packed[at], packed[at + 1] = ids[row] - (bucket << shift), length
            for index in range(length):
                packed[np.uint64(at + 2 + index)] = values[np.uint64(start + index)]
            cursors[bucket] = at + 2 + length


@kernel
def _unpack(packed: np.ndarray, indptr: np.ndarray, values: np.ndarray) -> None:
    at = 0
    while at < len(packed):
        indptr[packed[at] + 2] += packed[at + 1]
        at += packed[at + 1] + 2
    for row in range(2, len(indptr)):
        indptr[row] += indptr[row - 1]
    at = 0
    while at < len(packed):  # This advances each offset until it is the start of the next list.
        start, length = indptr[packed[at] + 1], packed[at + 1]
        for index in range(length):
            values[np.uint64(start + index)] = packed[np.uint64(at + 2 + index)]
        indptr[packed[at] + 1] = start + length
        at += length + 2
