"""The rows that `predict --pairs` and `predict --top-k` write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.links import scoring
from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.recommending import best_destinations
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.user_ids import UserIds, in_pieces
from hpctrain.tables.predictions import Rows

CHUNK_PAIRS = 1 << 14  # A rank scores this many pairs at once.
CHUNK_RESULTS = 1 << 18
_MOST_SOURCES = 1 << 13


def scored_pairs(
    shard: Shard,
    ends: Ends,
    decoder: Decoder,
    outputs: NodeRows,
    ids: UserIds,
    chunks: Iterable[np.ndarray],
    kinds: list[int],
) -> Iterator[Rows]:
    """Yield on rank 0 the scores of the edges that all ranks pass. Collective.

    The edges are queries of the `kinds`, with their answers. If there are several kinds, the rows
    name their relations.
    """
    guard = shard.guard
    names = np.array([ends.relation(kind).name for kind in range(2 * ends.count)], object)
    src_keys, dst_keys = (
        range(ends.ranges[own].min(), ends.ranges[own].max())
        for own in (list(map(ends.opposite, kinds)), kinds)
    )
    for edges in in_pieces(chunks, CHUNK_PAIRS * guard.size):
        start, stop = (len(edges) * rank // guard.size for rank in (guard.rank, guard.rank + 1))
        pairs = np.column_stack([edges[:, :2], ends.decoder_rows(edges[:, 2])])
        mine = scoring.fetch_scores(shard, decoder, outputs, pairs[start:stop])
        rows = {"src": ids.of(edges[:, 0], src_keys), "dst": ids.of(edges[:, 1], dst_keys)}
        if scores := guard.internals.gather(mine):
            rows["score"] = np.concatenate(scores)
            yield rows | ({"relation": names[edges[:, 2]]} if len(kinds) > 1 else {})


def recommendations(
    shard: Shard,
    ends: Ends,
    relation: int,
    decoder: Decoder,
    outputs: NodeRows,
    ids: UserIds,
    chunks: Iterable[np.ndarray],
    count: int,
) -> Iterator[Rows]:
    """Yield on rank 0 the best destinations of the sources that all ranks pass. Collective."""
    if not shard.guard.allreduce(bool(outputs.own.sum().isfinite()), "min"):
        raise InputError(
            "the model's outputs are not finite, so nodes cannot be ranked.\n"
            "Choose another --step, or look for very large features."
        )
    src_keys, dst_keys = ends.candidates(ends.opposite(relation)), ends.candidates(relation)
    count, is_empty = min(count, len(dst_keys)), True
    for sources in in_pieces(chunks, max(1, min(_MOST_SOURCES, CHUNK_RESULTS // count))):
        nodes, scores = best_destinations(shard, ends, relation, decoder, outputs, sources, count)
        rows, places = np.nonzero(scores > -np.inf)
        src, dst = ids.of(sources, src_keys), ids.of(nodes[rows, places], dst_keys)
        if len(rows):
            is_empty = False
            yield {"src": src[rows], "dst": dst, "score": scores[rows, places], "rank": places + 1}
    if is_empty and shard.guard.rank == 0:
        raise InputError(
            "there is nothing to recommend: each source already has an edge to every destination.\n"
            "To score known edges, use --pairs."
        )
