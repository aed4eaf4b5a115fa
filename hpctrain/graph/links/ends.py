"""Which relations a link model predicts, and which nodes can be the ends of their links.

A *query* asks for the other end of a link. Its *kind* is the relation's number if it asks for the
destination, and that plus the number of relations if it asks for the source.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np

from hpctrain.graph.graph_types import REVERSE, Relation, name_two_kinds
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.store import Store
from hpctrain.text import say

_PASSIVE = r"(?i)^(rev|inv)(erse)?[\W_]|[\W_](by|to|of|inv|inverse|rev|reverse)$|edby$"


class Ends:
    """The ends of a store's links. `target` names one relation to predict.

    Attributes:
        targets: The numbers of the predicted relations.
        twins: Those of the store, to which `find_overlaps` adds.
        kinds: The kinds of query that are predicted. Each has its own row in a decoder.
        ranges: For each kind of query, the first key of its candidates and the key after the last.
        are_triples: Whether the standard protocol for triples applies. Both ends of an edge are
            then ranked, and a node may be linked to itself.
    """

    def __init__(self, store: Store, target: str | None = None) -> None:
        self.types, self.schema = types, schema = store.types, store.manifest.get("schema", {})
        self.count, self.are_triples = len(types.relations), bool(schema.get("triples"))
        if types.is_typed:
            sides = [
                [types.keys(types.names.index(relation[end])) for relation in types.relations]
                for end in (2, 0)
            ]
        else:  # In a bipartite graph, the sources come first.
            sources = schema.get("sources")
            sides = [[range(sources or 0, store.nodes)], [range(sources or store.nodes)]]
        self.ranges = np.array([(keys.start, keys.stop) for side in sides for keys in side])
        self.twins = [list(twins) for twins in types.twins]
        pool = (not self.are_triples and types.held_out) or range(self.count)
        self.targets = [number for number in pool if not self._is_reverse(number, pool)]
        self.notes = [
            f"{types.relations[number]} is taken as a reverse; to predict it, pass --target"
            for number in pool
            if not (target or number in self.targets or self.is_added(number))
        ]
        if target:
            self.targets = [types.find_relation(target, "--target")]
        for number in self.targets if types.is_typed else ():
            if len(self.candidates(number)) == 1:
                self.notes.append(
                    f"{types.relations[number]} has only one possible destination, so its ranks "
                    "are always 1 and it has no negatives; to predict another, pass --target"
                )
        self.kinds = self.targets + [*map(self.opposite, self.targets)] * self.are_triples
        self._is_target = np.isin(np.arange(self.count), self.targets)

    def is_added(self, number: int) -> bool:
        """Return whether a relation is named as the reverse of another."""
        relation = self.types.relations[number]
        return relation.name.startswith(REVERSE) and relation.reversed() in self.types.relations

    def _is_reverse(self, number: int, pool: Collection[int]) -> bool:
        """Of two relations that are each other's reverse, only one is predicted by default."""

        def priority(other: int) -> tuple[bool, bool, int]:
            name = self.types.relations[other].name
            return self.is_added(other), bool(re.search(_PASSIVE, name)), other

        others = [twin for twin, is_reversed in self.twins[number] if is_reversed and twin in pool]
        if self.are_triples:
            return self.is_added(number)
        return any(priority(twin) < priority(number) for twin in others)

    def candidates(self, kind: int) -> range:
        return range(*self.ranges[kind].tolist())

    def describe(self) -> str:
        destinations = self.candidates(first := self.targets[0])
        if not self.types.is_typed:
            kind = "nodes" if destinations == self.candidates(1) else "destinations"
            return f"all {len(destinations):,} {kind}"
        ends = "heads and tails" if self.are_triples else "destinations"
        if len(self.targets) > 1:
            return f"all nodes of the right type, as {ends} of {len(self.targets):,} relations"
        return f"all {len(destinations):,} {ends} of {self.types.relations[first]}"

    def is_link(self, relations: np.ndarray, dst_keys: np.ndarray) -> np.ndarray:
        """Return which edges are predicted. The others only pass messages."""
        if self.types.is_typed:
            return self._is_target[relations]
        return (dst_keys >= self.ranges[0, 0]) & (dst_keys < self.ranges[0, 1])

    def is_held(self, relations: np.ndarray) -> np.ndarray:
        """Return which relations would give a predicted edge away."""
        twins = [twin for number in self.targets for twin, _ in self.twins[number]]
        return np.isin(np.arange(self.count), twins)[relations]

    def copies(self, edges: np.ndarray, in_both_directions: bool) -> np.ndarray:
        """Return `edges`, and then the edges of their relations' twins between the same nodes."""
        found = [edges]
        for number in np.unique(edges[:, 2]).tolist():
            own, twins = edges[edges[:, 2] == number], set(self.twins[number])
            if in_both_directions:
                twins |= {(twin, not is_reversed) for twin, is_reversed in twins}
            for twin, is_reversed in sorted(twins - {(number, False)}):
                found.append(own[:, [1, 0, 2]] if is_reversed else own.copy())
                found[-1][:, 2] = twin
        return np.concatenate(found)

    def queries(self, edges: np.ndarray) -> np.ndarray:
        """Return the known end, the answer and the kind of each query that `edges` give."""
        if not self.are_triples:
            return edges
        return np.concatenate(
            [edges, edges[:, [1, 0, 2]] + np.array([0, 0, self.count], edges.dtype)]
        )

    def decoder_rows(self, kinds: np.ndarray) -> np.ndarray:
        """Return the position in `kinds` of each query's kind, or -1 if it is not predicted."""
        rows = np.full(2 * self.count, -1)
        rows[self.kinds] = np.arange(len(self.kinds))
        return rows[kinds]

    def opposite(self, kind: int) -> int:
        """Return the kind that asks for the other end of the same relation."""
        return (kind + self.count) % (2 * self.count)

    def relation(self, kind: int) -> Relation:
        """Return the relation whose destinations a kind of query asks for."""
        relation = self.types.relations[kind % self.count]
        return relation if kind < self.count else relation.reversed()

    def draw(self, shard: Shard, draws: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """Return a random candidate for each kind of query, from 64-bit `draws`. Collective."""
        first, stop = self.ranges[kinds].T
        return shard.nodes_of((draws % (stop - first).astype(np.uint64)).astype(np.int64) + first)


def warn_of_mixed_kinds(store: Store) -> None:
    """Warn if the edges' columns name two kinds of node, which the graph does not tell apart."""
    schema = store.manifest.get("schema", {})
    if name_two_kinds(names := schema.get("edges", [])) and not schema.get("sources"):
        say(
            f"warning: every node is a candidate for a link, whether it is in {names[0]!r} or in "
            f"{names[1]!r}.\nTo rank only {names[1]!r}, give the graph types: "
            f"--edges {names[0]}:links:{names[1]}=FILE."
        )
