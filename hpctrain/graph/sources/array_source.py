"""A graph given as named arrays. Each role has several names that are in common use."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources import edge_columns
from hpctrain.graph.sources.ids import show_id, whole_numbers
from hpctrain.graph.sources.nodes import of_arrays
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.of_arrays import wrong_shape
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.source import Edges, NodeContents, Source
from hpctrain.graph.sources.split_columns import SPLIT_WORDS, edge_splits
from hpctrain.graph.sources.turns import failing_together
from hpctrain.guard import Guard
from hpctrain.tables.files import is_turn_of
from hpctrain.tables.formats.arrays import Array, Npy, Sliced, Sparse
from hpctrain.tables.table import Table, Turns, listed
from hpctrain.tables.values import as_text
from hpctrain.text import plain_name

_FORMS = "{}_idx {}_mask {}_masks idx_{} {}_index {}_indices {}_ids {}_nodes {}_nid mask_{} {}"
NAMES = {
    "edges": ["edge_index", "edges", "edge_list", "edge", "adj", "adj_matrix", "adjacency"],
    "features": "x features feat feats node_features node_feat node_feats attr attr_matrix".split(),
    "labels": ["y", "labels", "label", "node_labels", "node_label", "targets"],
    "ids": ["node_ids", "node_id", "ids"],
} | {
    split: [form.format(word) for word in words for form in _FORMS.split()]
    for split, words in SPLIT_WORDS.items()
}
_PAIRS = (("src", "dst"), ("source", "target"), ("senders", "receivers"), ("row", "col"))
_MOST_FEATURES = 1 << 24
_MOST_UNLISTED_NODES = 1 << 32

_Turn = tuple[int, np.ndarray | None]  # A chunk of edges, if it is this rank's, and its first edge.


class ArraySource(Source):
    """If there are `edge_tables`, the edges are read from them and not from an array.

    `count` is the number of nodes, for a graph that has no features. `relations` names the array
    that has each edge's relation.
    """

    def __init__(
        self,
        name: str,
        arrays: Mapping[str, Array],
        settings: SourceSettings | None = None,
        edge_tables: Sequence[Table] = (),
        count: int = 0,
        relations: str | None = None,
    ) -> None:
        super().__init__(name, settings or SourceSettings())
        self._arrays, self._edge_tables, self._count = arrays, edge_tables, count
        self._used: set[str] = set()
        self.edges_have_ids = bool(edge_tables)
        self._carried = {
            role: [
                (name, array)
                for name in names
                if (array := self._named(f"edge_{name}") or self._named(name))
            ]
            for role, names in edge_columns.requested(self.settings).items()
        }
        if relations:
            self._carried["relations"] = [(relations, self._require_named(relations))]
        self._features = self._find("features")
        if self._features is None:
            return
        if len(self._features.shape) != 2 or 0 in self._features.shape:
            raise wrong_shape(self._features, "(nodes, features)")
        if self.width > _MOST_FEATURES:
            raise wrong_shape(self._features, f"at most {_MOST_FEATURES:,} wide")

    @property
    def width(self) -> int:
        return self._features.shape[1] if self._features else 0

    def features(self, mine: Turns) -> Iterator[np.ndarray | None]:
        return self._features.turns(mine) if self._features else iter(())

    def lists_nodes(self) -> bool:
        """Return whether an array has a row for each node."""
        return bool(self._features or self._find("ids", True) or self._find("labels", True))

    def first_values(self, name: str) -> list[int]:
        """Return a list of an array's first value, if it has one."""
        rows = next(self._require_named(name).rows(), np.empty(0))
        return rows.reshape(-1)[:1].astype(np.int64).tolist()

    def edge_data(self) -> tuple[set[str], int]:
        widths = (math.prod(array.shape[1:]) for _, array in self._carried.get("features", ()))
        # In a whole graph, the masks that have no prefix are those of the nodes.
        prefixes = ("edge_",) if self.requires_edge_columns else ("edge_", "")
        for split, words in SPLIT_WORDS.items() if self.reads_splits else ():
            masks = (self._named(f"{prefix}{word}_mask") for prefix in prefixes for word in words)
            if mask := next(filter(None, masks), None):
                self._carried[split] = [(split if split == "train" else edge_columns.MARKED, mask)]
        return {name for pairs in self._carried.values() for name, _ in pairs}, sum(widths)

    def survey(self, guard: Guard) -> None:
        for array in filter(
            None, [self._features, None if self._edge_tables else self._find("edges")]
        ):
            array.allow_seeking(guard)

    def _count_nodes(self, guard: Guard) -> tuple[str, int]:
        """Return the name and the length of an array of the nodes, or else count the edges' ids."""
        if self._count and not self._features:
            return self.name, self._count
        array = self._features or self._find("ids", text=True) or self._find("labels", text=True)
        if array and array.shape:
            return array.name, array.shape[0]
        edges = self._find("edges") or self._sparse("")
        if edges and len(edges.shape) == 2 and (isinstance(edges, Sparse) or 2 not in edges.shape):
            return edges.name, edges.shape[0]  # It is an adjacency matrix.
        name, turns = self._edge_turns(0, functools.partial(is_turn_of, guard.rank, guard.size))
        with failing_together(guard):
            ends = (whole_numbers(chunk)[0] for _, chunk in turns if chunk is not None)
            largest = max((int(chunk.max(initial=-1)) for chunk in ends), default=-1)
        if (largest := guard.allreduce(largest, "max")) >= _MOST_UNLISTED_NODES:
            raise InputError(
                f"{name} has the node {largest}, but an array numbers the nodes from 0.\n"
                "Renumber them, or give the edges as a table with --edges."
            )
        return name, largest + 1

    def _nodes(self, guard: Guard) -> NodeContents:
        origin, count = self._count_nodes(guard)
        shares, given = Shares.even(guard, count), self._find("ids", text=True)
        ids = of_arrays.read_ids(given, shares) if given else NodeIds(origin, shares)
        if not self.edges_have_ids and ids.are_shuffled_rows():
            self.notes.append(f"the edges and the splits name rows, and not ids of {ids.origin}")
        members = {
            split: (array.name, of_arrays.read_members(array, shares, self._chosen(array, count)))
            for split in SPLIT_WORDS
            if (array := self._find(split))
        }
        given = self._find("labels", text=True)
        labels = of_arrays.read_labels(given, shares, self._label_task) if given else None
        return ids, labels, members

    def _chosen(self, array: Array, nodes: int) -> int | None:
        """Return which of an array's splits to use, if it holds several."""
        if (count := of_arrays.count_splits(array, nodes)) is None:
            return None
        chosen = self.settings.split or "0"
        if not chosen.isdigit() or int(chosen) >= count:
            raise InputError(
                f"{array.name} has no split {chosen!r}.\n"
                f"Give --split a number from 0 to {count - 1}."
            )
        if (note := f"using split {chosen} of {count} (--split)") not in self.notes:
            self.notes.append(note)
        return int(chosen)

    def note_unused(self, nodes: int) -> None:
        if unused := [key for key in self._arrays if key not in self._used]:
            self.notes.append(f"unused arrays: {listed(unused)}")
        sizes = {key: math.prod(self._arrays[key].shape) for key in unused}
        key = max(sizes, key=lambda key: (nodes in self._arrays[key].shape, sizes[key]), default="")
        if key and sizes[key] > 1:
            key = re.sub(r"_(data|indices|indptr)$", "", key)
            self.overlooked.insert(0, (key, f"--key features={key}"))

    def edges(self, mine: Turns, nodes: int) -> Iterator[Edges | None]:
        if not any(self._carried.values()):
            yield from self._ends(mine, nodes)
            return
        # Every rank goes through all edges, to count those before its own.
        with contextlib.ExitStack() as stack:
            readers = {
                role: [(array, stack.enter_context(array.reading())) for _, array in pairs]
                for role, pairs in self._carried.items()
            }
            done = 0
            for turn, edges in enumerate(self._ends(lambda _: True, nodes)):
                span = range(done, done := done + (len(edges.ends[0]) if edges else 0))
                if edges is None or not mine(turn):
                    yield None
                    continue
                carried = {
                    role: np.hstack([_edge_rows(role, *pair, span) for pair in pairs])
                    for role, pairs in readers.items()
                    if pairs
                }
                if masks := {name: carried.pop(name) for name in SPLIT_WORDS if name in carried}:
                    carried["splits"] = edge_splits(masks, len(span))
                numbers = carried.pop("relations", None)
                names = None if numbers is None else as_text(pa.array(numbers[:, 0]))
                yield edges._replace(carried=carried, relations=names)
            for array, _ in itertools.chain(*readers.values()):
                if array.shape[0] != done:
                    raise wrong_shape(array, f"({done},), with a row for each edge")

    def edge_columns(self, table: Table) -> edge_columns.EdgeColumns:
        return edge_columns.EdgeColumns(table, SourceSettings(), False)  # The arrays have them.

    def _ends(self, mine: Turns, nodes: int) -> Iterator[Edges | None]:
        def describe(chunk: np.ndarray, first: int, side: int, edge: int) -> str:
            return f"{name}, edge {first + edge}: node {show_id(chunk[side, edge])}"

        if self._edge_tables:
            yield from self._edges_of(self._edge_tables, mine)
            return
        name, turns = self._edge_turns(nodes, mine)
        for first, chunk in turns:
            yield (
                None
                if chunk is None
                else Edges(list(chunk), functools.partial(describe, chunk, first))
            )

    def _edge_turns(self, nodes: int, mine: Turns) -> tuple[str, Iterator[_Turn]]:
        array = self._find("edges") or self._sparse("", nodes)
        for pair in _PAIRS if array is None else ():
            src, dst = (self._named(name) for name in pair)
            if src and dst and src.shape == dst.shape and len(src.shape) == 1:
                return src.name, _dealt(_side_by_side(src, dst), mine)
        array = array or self._require("edges")
        if isinstance(array, Sparse):
            return array.name, _dealt(array.entries(), mine)
        if len(array.shape) == 2 and array.shape[0] == 2:
            return array.name, array.column_turns(mine)
        if len(array.shape) == 2 and array.shape[1] == 2:
            return array.name, _transposed(array, mine)
        if array.shape == (nodes, nodes):
            return array.name, _dealt(_entries(array), mine)
        raise wrong_shape(array, "(2, edges)")

    def _named(self, name: str) -> Array | None:
        """Find an array whatever its letter case, and in whichever group it is."""
        if name in self._arrays:
            self._used.add(name)
            return self._arrays[name]
        for part in (lambda key: key, lambda key: key.rpartition("/")[2]):
            keys = [key for key in self._arrays if plain_name(part(key)) == plain_name(name)]
            if len(keys) > 1:
                raise InputError(
                    f"{self.name} has both {keys[0]} and {keys[1]}.\nChoose with --key ROLE=NAME."
                )
            if keys:
                self._used.add(keys[0])
                return self._arrays[keys[0]]
        return None

    def _require_named(self, name: str) -> Array:
        if (array := self._named(name)) is None:
            raise InputError(f"{self.name} lacks the array {name}.\nCopy it again.")
        return array

    def _sparse(self, stem: str, width: int | None = None) -> Array | None:
        indptr, indices, values, shape = (
            self._named(f"{stem}_{part}") for part in ("indptr", "indices", "data", "shape")
        )
        if not (indptr and indices):
            return None
        width = int(shape.read()[-1]) if shape else width
        return Sparse(f"{self.name}: {stem or 'indptr'}", indptr, indices, values, width)

    def _find(self, role: str, text: bool = False) -> Array | None:
        given = dict(self.settings.key).get(role)
        names = NAMES[role] if given is None else [given]
        array = next(filter(None, (self._named(key) or self._sparse(key) for key in names)), None)
        if array is None and given is not None:
            raise self._lacks(f"array {given!r}", role)
        if array and array.dtype.kind not in "biuf" + "USO" * text:
            kind = "pickled objects, which are never loaded" * array.dtype.hasobject or array.dtype
            raise InputError(f"{array.name} holds {kind}.\nSave it as a dense array of numbers.")
        return array

    def _require(self, role: str) -> Array:
        if (array := self._find(role)) is None:
            raise self._lacks(role, role)
        return array

    def _lacks(self, what: str, role: str) -> InputError:
        held = ", ".join(list(self._arrays)[:30]) or "nothing"
        return InputError(
            f"{self.name} has no {what}: it holds {held}.\n"
            f"Save them as {NAMES[role][0]}, or name their array with --key {role}=NAME."
        )


def _edge_rows(
    role: str, array: Array, read: Callable[[int, int], np.ndarray], span: range
) -> np.ndarray:
    width = math.prod(array.shape[1:])
    if array.shape[0] < span.stop or array.dtype.kind not in "biuf":
        raise wrong_shape(array, "an array of numbers with a row for each edge")
    if width != 1 and role != "features":
        raise wrong_shape(array, "(edges,)")
    rows = read(span.start, span.stop).reshape(len(span), width)
    if role in edge_columns.FLAGS:
        edge_columns.require_finite(
            role, rows, lambda row, entry: f"{array.name}, edge {span[row]}: {rows[row, entry]}"
        )
    return rows


def _dealt(chunks: Iterator[np.ndarray], mine: Turns) -> Iterator[_Turn]:
    first = 0
    for turn, chunk in enumerate(chunks):
        yield first, chunk if mine(turn) else None
        first += chunk.shape[1]


def _transposed(pairs: Array, mine: Turns) -> Iterator[_Turn]:
    if isinstance(pairs, Npy | Sliced):
        for turn, rows in enumerate(pairs.turns(mine)):
            yield turn * pairs.chunk_length(2), None if rows is None else rows.T
    else:
        yield from _dealt((rows.T for rows in pairs.rows()), mine)


def _side_by_side(src: Array, dst: Array) -> Iterator[np.ndarray]:
    done = 0
    with dst.reading() as read:
        for chunk in src.rows():
            yield np.stack([chunk, read(done, done := done + len(chunk))])


def _entries(matrix: Array) -> Iterator[np.ndarray]:
    done = 0
    for rows in matrix.rows():
        yield np.stack(np.nonzero(rows)) + np.array([[done], [0]])
        done += len(rows)
