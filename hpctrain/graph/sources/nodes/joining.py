"""Putting the nodes of all types end to end, in the ranges that the partitioner's ranks own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hpctrain.graph.sources.nodes.labels import Labels
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares


class Nodes(NamedTuple):
    """This rank's share of the nodes of one type."""

    ids: NodeIds
    labels: Labels | None
    split: np.ndarray


class NodeShare(NamedTuple):
    """The arrays of this rank's nodes, which may be of several types."""

    split: np.ndarray
    labels: np.ndarray | None
    user_ids: pa.Array | None


def join_types(shares: Shares, types: Sequence[Nodes]) -> NodeShare:
    """Return this rank's range of all nodes. Only one type may have labels. Collective."""
    starts = itertools.accumulate((nodes.ids.count for nodes in types), initial=0)
    own = [(start + one.ids.shares.first, one) for start, one in zip(starts, types, strict=False)]
    split = shares.collect([(first, nodes.split) for first, nodes in own], np.empty(0, np.uint8))
    labels = user_ids = None
    if given := next((nodes.labels for nodes in types if nodes.labels), None):
        chunks = [
            (first, given.values if nodes.labels else given.missing(len(nodes.split)))
            for first, nodes in own
        ]
        labels = shares.collect(chunks, given.missing(0))
    if len(types) > 1 or not types[0].ids.are_rows:
        kind = pa.large_string() if any(nodes.ids.are_text for nodes in types) else pa.int64()
        ids = [(first, nodes.ids.own.cast(kind)) for first, nodes in own]
        user_ids = shares.collect(ids, pa.array([], kind))
    return NodeShare(split, labels, user_ids)
