"""The user's ids of all nodes of one type, divided among the ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.graph.sources.ids import (
    IdIndex,
    as_text_ids,
    by_owner,
    rows_among,
    show_id,
    whole_numbers,
)
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.turns import Chunks, raise_first
from hpctrain.tables.values import as_numpy, is_text

_BATCH_IDS = 1 << 19  # A rank looks up this many ids at a time.


class NodeIds:
    """A rank holds the ids of its own rows, and the row of each id whose hash it owns.

    `values` is int64 or text, or None if a node's id is its row. `origin` names the ids' file.
    With `values`, the constructor is collective, and refuses an id that occurs twice.
    """

    node_type = ""  # In a typed graph, this names the type in messages.

    def __init__(self, origin: str, shares: Shares, values: pa.Array | None = None) -> None:
        self.origin, self.shares, self.values = origin, shares, values
        self.guard, self.count, self.are_rows = shares.guard, shares.count, values is None
        self.are_text = values is not None and is_text(values)
        if values is None:
            return
        places, received = self._send(values)
        rows = self.guard.internals.exchange([shares.first + rows for rows in places])[0]
        self._rows = np.append(rows, -1)  # An unknown id has the position -1.
        self._index, error, second = IdIndex(pa.concat_arrays(received)), None, 0
        if pair := self._index.repeated:
            first, second = rows[list(pair)].tolist()
            error = InputError(
                f"{origin} has node {show_id(self._index.values[pair[0]].as_py())} twice (rows "
                f"{first} and {second}).\nGive each node one row, or name the column of ids with "
                "--id."
            )
        raise_first(self.guard, second, error)

    @classmethod
    def of(cls, origin: str, shares: Shares, chunks: Chunks[Any]) -> NodeIds:
        """Return the ids in all ranks' chunks of cells, as integers if all are. Collective."""
        numbers, are_whole, are_rows = [], True, True
        for first, cells in chunks:
            values, is_whole = whole_numbers(cells)
            if not (are_whole := bool(is_whole.all())):
                break
            numbers.append((first, values))
            are_rows = are_rows and np.array_equal(values, np.arange(first, first + len(values)))
        are_whole, are_rows = shares.guard.allreduce(np.array([are_whole, are_rows]), "min")
        if not are_whole:
            texts = [(first, as_text_ids(cells)) for first, cells in chunks]
            return cls(origin, shares, shares.collect(texts, pa.array([], pa.large_string())))
        if are_rows:
            return cls(origin, shares)
        return cls(origin, shares, pa.array(shares.collect(numbers, np.empty(0, np.int64))))

    @property
    def own(self) -> pa.Array:
        """The ids of this rank's rows, also if they are the rows' numbers."""
        return pa.array(self.shares.rows) if self.values is None else self.values

    def are_shuffled_rows(self) -> bool:
        """Return whether the ids are 0, 1, 2, ... in another order. Collective."""
        if self.are_rows or self.are_text:
            return False
        return not self.shares.total(rows_among(self.count, as_numpy(self.own)) < 0)

    def find(self, cells: pa.Array | np.ndarray) -> np.ndarray:
        """Return the row of each id, or -1. Collective, unless the ids are the rows."""
        if self.are_rows:
            return rows_among(self.count, cells)
        rows, most = np.empty(len(cells), np.int64), self.guard.allreduce(len(cells), "max")
        for start in range(0, most, _BATCH_IDS):
            batch = slice(start, start + _BATCH_IDS)
            rows[batch] = self._find_batch(cells[batch])
        return rows

    def _find_batch(self, cells: pa.Array | np.ndarray) -> np.ndarray:
        if self.are_text:
            ids, is_valid = as_text_ids(cells), np.array(True)
        else:
            numbers, is_valid = whole_numbers(cells)
            ids = pa.array(numbers)
        places, received = self._send(ids)
        found = self._rows[self._index.find(pa.concat_arrays(received))]
        answers, _ = self.guard.internals.exchange_rows(found, np.array(list(map(len, received))))
        rows = np.empty(len(ids), np.int64)
        rows[np.concatenate(places)] = answers
        return np.where(is_valid, rows, -1)

    def _send(self, ids: pa.Array) -> tuple[list[np.ndarray], list[pa.Array]]:
        """Return the positions of the ids that went to each rank, and the ids from each rank."""
        if self.guard.size == 1:
            return [np.arange(len(ids))], [ids]
        places = by_owner(ids, self.guard.size)
        return places, self.guard.alltoall([ids.take(rows) for rows in places])

    def show(self, index: int) -> str:
        """Return for a message the id of one of this rank's rows, counted from its first."""
        return show_id(self.shares.first + index if self.are_rows else self.own[index].as_py())
