"""What every stage of partitioning uses: the ranks' ranges of nodes, memory, files and progress.

A stage's result may depend on the number of nodes, but never on the ranges. That is why the store
is the same for any number of ranks.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from hpctrain.exchange import Hosts
from hpctrain.exchange.totals import running_total
from hpctrain.guard import Guard
from hpctrain.guard.placement import my_budget
from hpctrain.storage.files import Receipt
from hpctrain.text import show

T = TypeVar("T")

BATCH_VALUES = 1 << 19  # A rank sends about this many values at a time.
SPILL_SHARE = 1 / 3  # A rank that uses this share of its memory keeps further edges on disk.
PROGRESS_SECONDS = 10.0
_BUCKETS, _BUCKETS_PER_RANK = 64, 16
_BUCKET_VALUES = 1 << 16, 1 << 23  # A bucket should hold between this many values.
_LARGEST_SHIFT = 19
_STRIPES_BITS = 14  # This is the log2 of the number of stripes in a large graph.
_RETURN_FREED_MEMORY = getattr(ctypes.CDLL(None), "malloc_trim", None)


def stripe_bits(nodes: int) -> int:
    """Return the log2 of a stripe, which is a run of nodes that is never split between ranks."""
    return min(max(nodes.bit_length() - _STRIPES_BITS, 0), 16)


def offsets_of(lengths: Any) -> np.ndarray:
    """Return 0, followed by the running totals of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def bucket_shift(count: int, values: int, ranks: int) -> int:
    """Return the log2 of the ids in a bucket, for `count` ids that have `values` in all."""
    wanted = min(values // _BUCKET_VALUES[0], max(_BUCKETS, _BUCKETS_PER_RANK * ranks))
    wanted = max(wanted, values // _BUCKET_VALUES[1], 2 * ranks - 1)
    return min(max((count // wanted).bit_length() - 1, 0), _LARGEST_SHIFT)


@dataclass(frozen=True)
class Ranges:
    """Id i is in bucket `i >> shift`. Rank r owns the buckets `buckets[r]` to `buckets[r + 1]`."""

    count: int
    shift: int
    buckets: np.ndarray
    rank: int

    @classmethod
    def even(cls, guard: Guard, count: int, values: int | None = None) -> Ranges:
        """Divide `count` nodes evenly. `values` estimates their edges, to size the buckets."""
        shift = max(bucket_shift(count, values or 16 * count, guard.size), stripe_bits(count))
        total = -(-count >> shift)
        return cls(count, shift, np.arange(guard.size + 1) * total // guard.size, guard.rank)

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """Each rank's first id, followed by the number of ids."""
        return np.minimum(self.buckets << self.shift, self.count)

    @property
    def first(self) -> int:
        return int(self.bounds[self.rank])

    @property
    def stop(self) -> int:
        return int(self.bounds[self.rank + 1])

    @property
    def size(self) -> int:
        return self.stop - self.first

    def own_buckets(self) -> Iterator[tuple[int, int, int]]:
        """Yield each of this rank's buckets, with its first id and its number of ids."""
        for bucket in range(*self.buckets[self.rank : self.rank + 2]):
            first = bucket << self.shift
            yield bucket, first, min(1 << self.shift, self.count - first)

    def owners(self, ids: np.ndarray) -> np.ndarray:
        ranks = np.arange(len(self.buckets) - 1, dtype=np.min_scalar_type(len(self.buckets)))
        return np.repeat(ranks, np.diff(self.buckets)).take(ids >> self.shift)


class Workspace:
    """One rank's part in an import. `scratch` is a folder for its temporary files."""

    def __init__(self, guard: Guard, scratch: Path) -> None:
        self.guard, self.hosts, self.budget = guard, Hosts(guard), my_budget(guard)
        self.reserved = 0  # The edges leave this many bytes free for the arrays of the nodes.
        self._scratch, self._numbers = scratch, itertools.count()
        self._started = self._last_shown = time.monotonic()

    def new_path(self) -> Path:
        return self._scratch / f"{self.guard.rank}-{next(self._numbers)}"

    def must_spill(self) -> bool:
        """Return whether this rank has no memory for more edges."""
        wanted = max((1 - SPILL_SHARE) * self.budget.limit, self.reserved)
        if self.budget.left() < wanted and _RETURN_FREED_MEMORY:
            _RETURN_FREED_MEMORY(0)  # glibc would otherwise keep what earlier spills have freed.
        return self.budget.left() < wanted

    def progress(self, text: str) -> None:
        """Show what the ranks are doing, unless a line was shown a short time ago."""
        now = time.monotonic()
        if self.guard.rank == 0 and now - self._last_shown >= PROGRESS_SECONDS:
            self._last_shown = now
            show(f"{now - self._started:,.0f} s: {text}")

    def rounds(self, items: Iterable[T], nothing: T) -> Iterator[T]:
        """Yield this rank's items, and then `nothing` until all ranks have run out. Collective."""
        for item in itertools.chain(items, itertools.repeat(nothing)):
            if not self.guard.allreduce(np.array(item is not nothing), "max"):
                return
            yield item

    def batches(self, count: int, width: int = 1) -> Iterator[slice]:
        """Cut this rank's `count` rows into batches. All ranks get equally many. Collective."""
        step = max(1, BATCH_VALUES // width)
        most = int(self.guard.allreduce(np.array(count), "max"))
        return (slice(min(at, count), min(at + step, count)) for at in range(0, most, step))

    def running_total(self, count: int) -> tuple[int, int]:
        """Return the sum of `count` over the lower ranks, and over all ranks. Collective."""
        return running_total(self.guard, count)


class ArrayFile:
    """A file to which arrays are appended. It is created by the first of them."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self._digest = path, 0, xxhash.xxh3_128()

    def append(self, array: np.ndarray) -> int:
        """Write an array, and return its offset in bytes."""
        offset, data = self.size, np.ascontiguousarray(array).data
        with self.path.open("ab") as file:
            self.size += file.write(data)
        self._digest.update(data)
        return offset

    @property
    def receipt(self) -> Receipt:
        return Receipt(bytes=self.size, xxh3_128=self._digest.hexdigest())


class NodeTable:
    """A number for every node of the graph, such as its cluster, in one copy on each host.

    All ranks read `values`, and each sets those of its own nodes. The methods are collective.
    """

    def __init__(self, work: Workspace, ranges: Ranges, own: np.ndarray) -> None:
        self._work, self._ranges = work, ranges
        self.values = work.hosts.empty((ranges.count,), own.dtype)
        self.own = self.values[ranges.first : ranges.stop]
        self.fill(own)

    def fill(self, own: np.ndarray) -> None:
        """Set the values of all of this rank's nodes."""
        self._work.guard.barrier()  # The host's other ranks may still be reading.
        self.own[:] = own
        if len(self._work.hosts) > 1:
            for batch in self._work.batches(len(own), len(self._work.hosts)):
                self._send(np.arange(batch.start, batch.stop) + self._ranges.first, own[batch])
        self._work.guard.barrier()

    def update(self, nodes: np.ndarray, values: np.ndarray) -> None:
        """Set the values of some of this rank's nodes."""
        self._work.guard.barrier()
        self.values[nodes] = values
        if len(self._work.hosts) > 1:
            for batch in self._work.batches(len(nodes), len(self._work.hosts)):
                self._send(nodes[batch], values[batch])
        self._work.guard.barrier()

    def _send(self, nodes: np.ndarray, values: np.ndarray) -> None:
        """Have one rank of each other host write the values."""
        guard, hosts = self._work.guard, self._work.hosts
        counts = np.zeros(guard.size, np.int64)
        counts[np.delete(hosts.peers, hosts.index)] = len(nodes)
        pairs = np.stack([nodes, values], axis=1, dtype=np.int64)
        pairs, _ = guard.internals.exchange_rows(np.tile(pairs, (len(hosts) - 1, 1)), counts)
        self.values[pairs[:, 0]] = pairs[:, 1]
