"""Rows that are divided among the ranks, so that each owns a consecutive range of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.exchange import Route
from hpctrain.graph.sources.turns import Chunks, raise_first
from hpctrain.guard import Guard


class Shares:
    """Rank r owns the rows from `bounds[r]` to `bounds[r + 1]`. The methods are collective."""

    def __init__(self, guard: Guard, bounds: np.ndarray) -> None:
        self.guard, self._bounds, self.count = guard, bounds, int(bounds[-1])
        self.first, self.stop = bounds[guard.rank : guard.rank + 2].tolist()
        self.size = self.stop - self.first

    @classmethod
    def even(cls, guard: Guard, count: int) -> Shares:
        return cls(guard, np.arange(guard.size + 1) * count // guard.size)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first, self.stop)

    def collect(self, chunks: Chunks[Any], empty: Any) -> Any:
        """Return this rank's rows of a NumPy or Arrow array, of which all ranks have `chunks`.

        `empty` is such an array without rows.
        """
        join = np.concatenate if isinstance(empty, np.ndarray) else pa.concat_arrays
        outgoing: list[Chunks[Any]] = [[] for _ in range(self.guard.size)]
        for first, chunk in chunks:
            cuts = (self._bounds - first).clip(0, len(chunk))
            for rank in np.flatnonzero(np.diff(cuts)).tolist():
                piece = chunk[int(cuts[rank]) : int(cuts[rank + 1])]
                # Arrow would pickle a slice with all of its array's memory.
                piece = piece if rank == self.guard.rank else join([piece])
                outgoing[rank].append((first + int(cuts[rank]), piece))
        kept, outgoing[self.guard.rank] = outgoing[self.guard.rank], []
        pieces = dict(itertools.chain(kept, *self.guard.alltoall(outgoing)))
        return join([empty, *(pieces[first] for first in sorted(pieces))])

    def route(self, rows: np.ndarray) -> tuple[Route, np.ndarray]:
        """Send row numbers to their owners. Also return those that arrive, counted from `first`."""
        owners = self._bounds[1:].searchsorted(rows, "right")
        route = Route(self.guard, rows.astype(np.int64, copy=False), owners)
        return route, route.asked - self.first

    def mask(self, rows: np.ndarray) -> np.ndarray:
        """Return for each own row whether it is among any rank's `rows`."""
        mask = np.zeros(self.size, bool)
        mask[self.route(rows)[1]] = True
        return mask

    def total(self, mask: np.ndarray) -> int:
        """Return how many entries are set in all ranks' masks."""
        return int(self.guard.allreduce(int(np.count_nonzero(mask))))

    def refuse(self, is_wrong: np.ndarray, message: Callable[[int], str]) -> None:
        """Raise an InputError if any row `is_wrong`. `message` gets the first one's own index."""
        error = InputError(message(int(is_wrong.argmax()))) if is_wrong.any() else None
        raise_first(self.guard, self.guard.rank, error)
