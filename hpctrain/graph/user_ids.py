"""Translating between the user's node ids and the store's. Each rank reads only its own nodes'."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hpctrain.graph.graph_types import Types
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.sources.ids import IdIndex
from hpctrain.graph.sources.turns import failing_together
from hpctrain.graph.store import Store
from hpctrain.tables.cells import Batch, as_numpy
from hpctrain.tables.predictions import Rows
from hpctrain.tables.table import Table
from hpctrain.workloads.objective import Objective

_CHUNK_NODES = 1 << 18
_CHUNK_VALUES = 1 << 22


class NodeList(NamedTuple):
    """A table of nodes or of edges, its columns of ids, and what gives its rows' kinds."""

    table: Table
    columns: Sequence[int]
    kinds: Callable[[Batch], np.ndarray] = lambda batch: np.zeros(len(batch), np.int64)


class UserIds:
    """The methods are collective. An id belongs to its node type, which a range of keys gives."""

    def __init__(self, store: Store, shard: Shard) -> None:
        self._shard, self._source, self._types = shard, store.manifest["source"], store.types
        self._indexes: dict[range, tuple[np.ndarray, IdIndex]] = {}
        with shard.guard.internals.busy("reading the nodes' ids"):
            self._own = store.user_ids(shard.first, shard.first + shard.count)

    def _typed(self, ids: pa.Array, keys: range) -> pa.Array:
        """A store keeps all ids as text if one type's are. Turn the others back into numbers."""
        first, last = self._types.of_keys(np.array([keys.start, keys.stop - 1]))
        has_text = any(entry.has_text_ids for entry in self._types.node_types[first : last + 1])
        return ids.cast(pa.int64()) if self._types.is_typed and not has_text else ids

    def _find(self, ids: pa.Array, keys: range) -> np.ndarray:
        """Return the own node that has each id and one of the `keys`, or -1."""
        shard = self._shard
        if keys not in self._indexes:
            rows = np.flatnonzero((shard.own_keys >= keys.start) & (shard.own_keys < keys.stop))
            with shard.guard.internals.busy("sorting the nodes' ids"):
                index = IdIndex(self._typed(self._own.take(rows), keys))
            self._indexes[keys] = np.append(rows + shard.first, -1), index
        nodes, index = self._indexes[keys]
        return nodes[index.find(ids)]

    def read(self, listed: NodeList | None, ranges: np.ndarray) -> Iterator[np.ndarray]:
        """Yield on every rank the nodes in the columns of rank 0's list, and then each row's kind.

        `ranges` has the first key and the key after the last, for each kind and each column.

        Raises:
            InputError: A cell is not the id of a node that has such a key.
        """
        guard, batches = self._shard.guard, listed.table.batches() if listed else iter(())
        while True:
            asked = None
            with failing_together(guard), guard.internals.busy("reading a list of nodes"):
                if listed and (batch := next(batches, None)):
                    # A copy leaves out the rest of the buffer that a slice would be pickled with.
                    cells = [pa.concat_arrays([batch.ids(column)]) for column in listed.columns]
                    asked = cells, listed.kinds(batch)
            if (asked := guard.broadcast(asked)) is None:
                return
            cells, kinds = asked
            nodes = np.full((len(kinds), len(cells)), -1)
            for place, ids in enumerate(cells):
                for first, stop in np.unique(ranges[np.unique(kinds), place], axis=0).tolist():
                    rows = np.flatnonzero(ranges[kinds, place, 0] == first)
                    nodes[rows, place] = self._find(ids.take(rows), range(first, stop))
            nodes = guard.allreduce(nodes, "max")
            with failing_together(guard):
                if listed and batch and (nodes < 0).any():
                    row, place = np.argwhere(nodes < 0)[0].tolist()
                    what = f"is not {self._describe(*ranges[kinds[row], place])} of {self._source}"
                    remedy = "Remove it from the list"
                    remedy += ", or name the columns with --src and --dst" * (len(cells) > 1)
                    batch.refuse(row, listed.columns[place], what, f"{remedy}.")
            yield np.column_stack([nodes, kinds])

    def _describe(self, first: int, stop: int) -> str:
        if self._types.is_typed:
            return f"a node of the type {self._types.names[self._types.of_keys(np.array(first))]}"
        return "a node" if stop - first == self._shard.nodes else "a source"

    def of(self, nodes: np.ndarray, keys: range) -> np.ndarray:
        """Return the user's ids of rank 0's `nodes`. The other ranks' argument is ignored."""
        return self.of_each(nodes if self._shard.guard.rank == 0 else nodes[:0], keys)

    def of_each(self, nodes: np.ndarray, keys: range) -> np.ndarray:
        """Return the user's ids of this rank's `nodes`, which have some of the `keys`."""
        shard, owners = self._shard, self._shard.owners(nodes)
        order = np.argsort(owners, kind="stable")
        pieces = np.split(
            nodes[order], np.bincount(owners, minlength=shard.guard.size).cumsum()[:-1]
        )
        asked = shard.guard.alltoall(pieces)
        replies = shard.guard.alltoall([self._own.take(theirs - shard.first) for theirs in asked])
        if not len(nodes):
            return nodes
        found = pa.concat_arrays(list(filter(len, replies))).take(np.argsort(order))
        return as_numpy(self._typed(found, keys))


def nodes_in_order(shard: Shard, keys: range) -> Iterator[np.ndarray]:
    """Yield on every rank the nodes that have `keys`, in the source's order. Collective."""
    for start in keys[::_CHUNK_NODES]:
        yield shard.nodes_of(np.arange(start, min(start + _CHUNK_NODES, keys.stop)))


def in_pieces(chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yield the rows of `chunks` in pieces of at most `size`."""
    return (chunk[start : start + size] for chunk in chunks for start in range(0, len(chunk), size))


def node_rows(
    shard: Shard,
    types: Types,
    outputs: NodeRows,
    ids: UserIds,
    chunks: Iterable[np.ndarray],
    keys: range,
    objective: Objective | None,
    what: str,
) -> Iterator[Rows]:
    """Yield on rank 0 the predictions for the nodes that all ranks pass. Collective.

    Without an `objective`, they are the `outputs` themselves. If the `keys` span several types, the
    rows name theirs.
    """
    is_mixed = len(set(types.of_keys(np.array([keys.start, keys.stop - 1])).tolist())) > 1
    for nodes in in_pieces(chunks, max(1, _CHUNK_VALUES // outputs.own.shape[1])):
        mine = nodes if shard.guard.rank == 0 else nodes[:0]
        values, own = outputs.fetch(shard.to_ids(mine)).cpu(), {"id": ids.of(mine, keys)}
        if is_mixed:
            own["type"] = np.array(types.names, object)[types.of_keys(shard.keys_of(mine))]
        if len(mine):
            yield own | (
                objective.columns(values, what) if objective else {"embedding": values.numpy()}
            )
