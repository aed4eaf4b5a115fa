"""A bit for each pair of nodes of a small graph, which says whether the pair is an edge."""

from __future__ import annotations

import numpy as np

from hpctrain.graph.links.edges import edges_into
from hpctrain.graph.sampling.shard import Shard

MOST_NODES = 1 << 14  # The bits then take 32 MiB on each rank.


class EdgeBitmap:
    """The edges that the shards have now. Creating it is collective."""

    def __init__(self, shard: Shard) -> None:
        bits = np.zeros((shard.nodes, -(-shard.nodes // 8)), np.uint8)
        for _, edges in edges_into(shard, np.arange(shard.first, shard.first + shard.count)):
            src, dst, _ = edges.T
            np.bitwise_or.at(bits, (dst, src >> 3), (1 << (src & 7)).astype(np.uint8))
        self._bits = shard.guard.allreduce(bits, "max")

    def has(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Return which pairs are edges. The arguments are broadcast against each other."""
        return (self._bits[dst, src >> 3] >> (src & 7).astype(np.uint8) & 1).view(bool)
