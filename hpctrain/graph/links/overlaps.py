"""Finding relations that share most of a predicted relation's pairs, and so give its edges away."""

from __future__ import annotations

import numpy as np

from hpctrain.graph.links import edges as edge_lists
from hpctrain.graph.links.edges import are_edges, edges_at
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed
from hpctrain.text import say

_SAMPLED_EDGES = 2000
_TWIN_SHARE, _WARNING_SHARE = 0.8, 0.5


def find_overlaps(shard: Shard, ends: Ends) -> list[str]:
    """Make each near copy or near reverse of a target its twin, and warn of lesser overlaps.

    Collective. It returns a note for each new twin. Triples keep their standard protocol.
    """
    relations, sizes, notes = ends.types.relations, ends.types.edge_counts, []
    for target in ends.targets if ends.types.is_typed and not ends.are_triples else ():
        others = [
            (number, is_reversed)
            for number, other in enumerate(relations)
            for is_reversed in (False, True)
            if (other.reversed() if is_reversed else other)[::2] == relations[target][::2]
            and (number, is_reversed) not in ends.twins[target]
        ]
        if not others:
            continue
        sample = _sample(shard, target, _SAMPLED_EDGES / max(1, sizes[target]))
        count = max(1, shard.guard.allreduce(len(sample)))
        for number, is_reversed in others:
            asked = sample[:, [1, 0, 2]] if is_reversed else sample.copy()
            asked[:, 2] = number
            share = shard.guard.allreduce(int(are_edges(shard, asked).sum())) / count
            overlap = (
                f"{share:.0%} of the pairs of {relations[target]} are in {relations[number]} too"
            )
            # An added reverse overlaps just as much as its original, which has its own warning.
            is_echo = number == target or ends.is_added(number)
            if share >= _TWIN_SHARE and share * sizes[target] >= _TWIN_SHARE * sizes[number]:
                ends.twins[target].append((number, is_reversed))
                notes.append(f"{overlap}, so they are held out and hidden there as well")
            elif share >= _WARNING_SHARE and not is_echo and shard.guard.rank == 0:
                say(
                    f"warning: {overlap}, where they still pass messages.\nIf those edges will not "
                    "be known when you predict, the metrics are too high. Then leave them out."
                )
    return notes


def _sample(shard: Shard, relation: int, share: float) -> np.ndarray:
    """Return a share of a relation's own edges that does not depend on the partition."""
    (indptr, _), relations = shard.own_edges(), shard.own_edge_data("relations")
    assert relations is not None
    found, step = [np.empty((0, 3), np.int64)], edge_lists.CHUNK_EDGES
    for start in range(0, len(relations), step):
        places = start + np.flatnonzero(relations[start : start + step] == relation)
        rows = (edges := edges_at(shard, indptr, places))[:, 1] - shard.first
        streams = keyed.bits(keyed.key("overlaps"), shard.own_keys[rows])
        found.append(edges[keyed.uniform(streams, places - indptr[rows]) < share])
    return np.concatenate(found)
