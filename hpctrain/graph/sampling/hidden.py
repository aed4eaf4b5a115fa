"""Leaving given edges out of a sample."""

from __future__ import annotations

import numpy as np
import torch

from hpctrain.graph.sampling.shard import Shard


class HiddenEdges:
    """A set of edges. Each row of `edges` has a source's id, a destination's id and a relation."""

    def __init__(self, shard: Shard, edges: np.ndarray) -> None:
        destinations, numbers = np.unique(edges[:, 1], return_inverse=True)
        self._nodes, self._destinations = shard.nodes, shard.to_ids(destinations)
        self._other = int(edges[:, 2].max(initial=0)) + 1  # This stands for all later relations.
        # Numbering the destinations keeps an edge's code within 64 bits on any graph.
        lists = numbers * (self._other + 1) + edges[:, 2]
        codes = np.sort(lists * shard.nodes + edges[:, 0].astype(np.int64))
        self._codes = torch.from_numpy(codes).to(shard.indices.device, non_blocking=True)

    def __len__(self) -> int:
        return len(self._codes)

    def remove(
        self,
        nodes: torch.Tensor,
        indptr: torch.Tensor,
        neighbours: torch.Tensor,
        carried: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Return the sample of the sorted `nodes` without these edges."""
        if len(nodes) == 0:
            return indptr, neighbours, carried
        if nodes.is_cuda:  # Testing all edges costs a GPU less than waiting for their number.
            numbers, is_listed = _find(self._destinations, nodes)
            lists = torch.where(is_listed, numbers, -1)
            numbers = lists.repeat_interleave(indptr.diff(), output_size=len(neighbours))
            kept = torch.nonzero(~self._has(numbers, neighbours, carried))[:, 0]
            carried = None if carried is None else carried[kept]
            return torch.searchsorted(kept, indptr), neighbours[kept], carried
        # Only the lists of the hidden edges' destinations are searched.
        rows, is_present = _find(nodes, self._destinations)
        lengths = (indptr[rows + 1] - indptr[rows]) * is_present
        numbers = torch.repeat_interleave(lengths)
        shifts = indptr[rows] - (lengths.cumsum(0) - lengths)
        edges = torch.arange(len(numbers)) + shifts[numbers]
        is_hidden = self._has(
            numbers, neighbours[edges], None if carried is None else carried[edges, :1]
        )
        removed = torch.bincount(rows[numbers[is_hidden]] + 1, minlength=len(indptr))
        is_kept = torch.ones_like(neighbours, dtype=torch.bool)
        is_kept[edges[is_hidden]] = False
        carried = None if carried is None else _masked(carried, is_kept)
        return indptr - removed.cumsum(0), _masked(neighbours, is_kept), carried

    def _has(
        self, numbers: torch.Tensor, sources: torch.Tensor, carried: torch.Tensor | None
    ) -> torch.Tensor:
        """Return which edges are hidden, given the numbers of their destinations, or -1."""
        relations = 0 if carried is None else carried[:, 0].long().clamp_(max=self._other)
        lists = numbers * (self._other + 1) + relations
        return _find(self._codes, lists * self._nodes + sources)[1]


def _masked(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """NumPy applies a mask several times faster than torch."""
    return torch.from_numpy(values.numpy().compress(mask.numpy(), axis=0))


def _find(ordered: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a position in `ordered` for each of `values`, and whether the value is there."""
    positions = torch.searchsorted(ordered, values).clamp_(max=len(ordered) - 1)
    return positions, ordered[positions] == values
