"""The best new destinations of some sources, found exactly among all nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch

from hpctrain.errors import InputError
from hpctrain.graph.links import scoring
from hpctrain.graph.links.decoders import Decoder
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.sampling.node_rows import NodeRows
from hpctrain.graph.sampling.shard import Shard

# A candidate is one int64, so that one comparison orders by the score and then by the node's row
# in the source. The high half has the score's bits, and the low half the row's complement.
_LOW_HALF = (1 << 32) - 1
_MAGNITUDE = (1 << 31) - 1


def best_destinations(
    shard: Shard,
    ends: Ends,
    relation: int,
    decoder: Decoder,
    outputs: NodeRows,
    sources: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best `count` candidates for each source, as store ids and scores. Collective.

    All ranks pass the same `sources`. Rank 0 gets a row for each, best first, and the other ranks
    get no rows. The answers that `Candidates` counts as known are left out. Of equal
    scores, the node that comes first in the source wins. If a source has too few candidates, its
    last scores are -inf.
    """
    if shard.nodes > _LOW_HALF:
        raise InputError(f"--top-k takes at most {_LOW_HALF:,} nodes.\nUse --pairs.")
    guard = shard.guard
    distinct, inverse = np.unique(sources, return_inverse=True)
    queries = np.stack([distinct, np.full_like(distinct, relation)], axis=1)
    rows = scoring.fetch_queries(
        shard, decoder, outputs, distinct, ends.decoder_rows(queries[:, 1])
    )
    with guard.internals.busy("scoring the candidates"):
        tiles = scoring.Candidates(shard, ends, queries).tiles(decoder, rows, outputs.own)
        best = _best_of_own_nodes(shard, tiles, len(distinct), count)

    # Each rank merges the lists of some sources, so that no rank receives all lists.
    shares = np.diff(np.arange(guard.size + 1) * len(distinct) // guard.size)
    lists, _ = guard.internals.exchange_rows(best.cpu().numpy(), shares)
    lists = lists.reshape(guard.size, shares[guard.rank], count).transpose(1, 0, 2)
    merged = torch.from_numpy(lists.reshape(len(lists), guard.size * count)).topk(count).values
    to_rank_0 = np.where(np.arange(guard.size) == 0, len(merged), 0)
    found, _ = guard.internals.exchange_rows(merged.numpy(), to_rank_0)
    found = found[inverse] if guard.rank == 0 else found
    nodes = shard.nodes_of((~found & _LOW_HALF).ravel()).reshape(found.shape)
    return nodes, _scores_of(torch.from_numpy(found)).numpy()


def _best_of_own_nodes(
    shard: Shard, tiles: Iterable[scoring.Tile], sources: int, count: int
) -> torch.Tensor:
    device = shard.indices.device
    nothing = torch.full((sources, count), -math.inf, dtype=torch.float32, device=device)
    best = _packed(nothing, torch.zeros(1, dtype=torch.int64, device=device))
    for tile in tiles:
        so_far = best[tile.sources]
        # After the first tiles, few have a candidate that is good enough.
        rows = torch.nonzero(tile.scores.amax(1) >= _scores_of(so_far[:, -1]))[:, 0]
        keys = torch.tensor(shard.own_keys[tile.rows], dtype=torch.int64, device=device)
        both = torch.cat([so_far[rows], _packed(tile.scores[rows], keys)], dim=1)
        so_far[rows] = both.topk(count).values
    return best


def _packed(scores: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    bits = (scores + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    return (_in_order(bits).long() << 32) | (_LOW_HALF - keys)


def _scores_of(candidates: torch.Tensor) -> torch.Tensor:
    return _in_order((candidates >> 32).int()).view(torch.float32)


def _in_order(bits: torch.Tensor) -> torch.Tensor:
    """Map the bits of floats to integers that have the floats' order, or back."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)
