"""Drawing neighbours and relabelling ids, as compiled kernels and in plain torch."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np
import torch

from hpctrain.graph.ops.relabelling import Relabelled, Resident, relabel_compiled, relabel_in_torch
from hpctrain.graph.ops.threads import run_kernel
from hpctrain.numerics.compiled import kernel, mix, prefetch
from hpctrain.numerics.keyed import GAMMA
from hpctrain.numerics.torch_random import bits, shift, words

LARGEST_PADDED_FAN_OUT = 128  # The work of that kernel grows with the square of the fan-out.
_HALF_BITS = np.uint64(32)
_NUMBER_SHIFT = 33  # A LABOR number has 31 bits.
_PREFETCH_ROWS = 8
_TABLE_SIZE = 2048


class SamplingOps(Protocol):
    """The kernels that sampling calls."""

    def sample(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sample up to `fan_out` neighbours of each of `rows`, uniformly and without replacement.

        A `fan_out` of -1 takes all neighbours. A row's draws depend only on `stream` and its entry
        in `keys`. The result is the `indptr` and the `indices` of the sample.
        """

    def sample_labor(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        edge_keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Like `sample`, but rows that have the same neighbours tend to choose the same ones.

        `edge_keys` has the key of each of `indices`. Each key draws one number, and a row takes the
        `fan_out` neighbours whose numbers are lowest. The earlier edge wins a tie.
        """

    def relabel(
        self, nodes: torch.Tensor, neighbours: torch.Tensor, resident: Resident | None = None
    ) -> Relabelled:
        """Return the sorted unique ids, and the positions of `nodes` and `neighbours` in them.

        Ids that are `resident` are left out, and their rows are given instead. The positions of
        the other ids then count from the end of that table.
        """


@runtime_checkable
class PaddingOps(Protocol):
    """Sampling and relabelling that wait for the device once, and not twice."""

    def sample_padded(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Like `sample`, but the sampled neighbours may be followed by repeats of `rows`."""

    def relabel_padded(
        self, nodes: torch.Tensor, indptr: torch.Tensor, padded: torch.Tensor
    ) -> Relabelled:
        """Like `relabel`, for the result of `sample_padded` on the rows `nodes`."""

    def sample_rows(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        keys: torch.Tensor,
        first: int,
        nodes: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> torch.Tensor:
        """Return a row for each node: its number of sampled neighbours, its key, and those.

        `indptr` and `keys` have entries for the nodes from `first` on.
        """

    def relabel_rows(
        self,
        nodes: torch.Tensor,
        drawn: torch.Tensor,
        shares: torch.Tensor,
        resident: Resident | None,
    ) -> tuple[torch.Tensor, torch.Tensor, Relabelled, np.ndarray]:
        """Return the `indptr`, the keys and the result of `relabel` for that of `sample_rows`.

        The last entry has the position of each of `shares` among the unique ids.
        """


class NumbaSampling:
    """The implementation of `SamplingOps` for a CPU, and for ids of `id_type`."""

    def __init__(self, id_type: torch.dtype) -> None:
        self.id_type = id_type

    def sample(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out_indptr = sampled_indptr(indptr, rows, fan_out)
        out = indices.new_empty(int(out_indptr[-1]))
        run_kernel(_sample, len(rows), indptr, indices, rows, keys, stream, out_indptr, out)
        return out_indptr, out

    def sample_labor(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        edge_keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out_indptr = sampled_indptr(indptr, rows, fan_out)
        out = indices.new_empty(int(out_indptr[-1]))
        arguments = indptr, indices, rows, edge_keys, stream, out_indptr, out
        run_kernel(_sample_labor, len(rows), *arguments)
        return out_indptr, out

    def relabel(
        self, nodes: torch.Tensor, neighbours: torch.Tensor, resident: Resident | None = None
    ) -> Relabelled:
        ids = torch.cat([nodes, neighbours]).to(self.id_type)
        unique_ids, rows = relabel_compiled(ids, resident or Resident.nothing(ids))
        return unique_ids, rows[: len(nodes)], rows[len(nodes) :]


class TorchSampling:
    """The implementation of `SamplingOps` for any torch device."""

    def sample(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out_indptr, starts = sampled_indptr(indptr, rows, fan_out), indptr[rows]
        degrees, total = indptr[rows + 1] - starts, int(out_indptr[-1])
        shifts = torch.repeat_interleave(
            starts - out_indptr[:-1], out_indptr.diff(), output_size=total
        )
        # These positions are final for the nodes that keep all their neighbours.
        positions = torch.arange(total, device=out_indptr.device) + shifts
        if fan_out > 0 and len(sampled := torch.nonzero(degrees > fan_out)[:, 0]):
            picks = torch.arange(fan_out, device=out_indptr.device)
            tops = degrees[sampled, None] - fan_out + picks
            choices = shift(shift(words(keys[sampled], stream, fan_out), 32) * (tops + 1), 32)
            for pick in range(1, fan_out):
                taken = (choices[:, :pick] == choices[:, pick, None]).any(1)
                choices[:, pick] = torch.where(taken, tops[:, pick], choices[:, pick])
            positions[out_indptr[sampled, None] + picks] = starts[sampled, None] + choices
        return out_indptr, indices[positions]

    def sample_labor(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        rows: torch.Tensor,
        edge_keys: torch.Tensor,
        fan_out: int,
        stream: np.uint64,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        all_indptr = sampled_indptr(indptr, rows, -1)
        out_indptr, owners = (
            sampled_indptr(indptr, rows, fan_out),
            torch.repeat_interleave(all_indptr.diff()),
        )
        places = torch.arange(len(owners), device=owners.device) - all_indptr[owners]
        edges = indptr[rows][owners] + places
        numbers = shift(bits(edge_keys[edges], stream), _NUMBER_SHIFT)
        order = torch.argsort(owners << 32 | numbers, stable=True)
        return out_indptr, indices[edges[order[places < out_indptr.diff()[owners]].sort().values]]

    def relabel(
        self, nodes: torch.Tensor, neighbours: torch.Tensor, resident: Resident | None = None
    ) -> Relabelled:
        ids = torch.cat([nodes, neighbours])
        unique_ids, rows = relabel_in_torch(ids, resident or Resident.nothing(ids))
        return unique_ids, rows[: len(nodes)], rows[len(nodes) :]


def sampled_indptr(indptr: torch.Tensor, rows: torch.Tensor, fan_out: int) -> torch.Tensor:
    """Return the `indptr` of a sample of up to `fan_out` neighbours of each of `rows`."""
    degrees = indptr[rows + 1] - indptr[rows]
    out_indptr = degrees.new_zeros(len(rows) + 1)
    torch.cumsum(degrees if fan_out < 0 else degrees.clamp_(max=fan_out), 0, out=out_indptr[1:])
    return out_indptr


@kernel
def _sample(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    stream: np.uint64,
    out_indptr: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Sample neighbours with Floyd's algorithm, which needs one draw for each sampled neighbour."""
    # For each position in a neighbour list, modulo the table size: the last item that picked it.
    picked_by = np.full(_TABLE_SIZE, -1)
    for first in range(low, high, _PREFETCH_ROWS):
        group = range(first, min(first + _PREFETCH_ROWS, high))
        for item in group:  # Choose positions in the neighbour lists, and prefetch them.
            start, offset = indptr[rows[item]], out_indptr[item]
            degree, count = indptr[rows[item] + 1] - start, out_indptr[item + 1] - offset
            prefetch(indices, start)
            counter = mix(np.uint64(keys[item]) * GAMMA + stream)
            for pick in range(count if count < degree else 0):
                top = degree - count + pick
                counter += GAMMA
                choice = np.int64(((mix(counter) >> _HALF_BITS) * np.uint64(top + 1)) >> _HALF_BITS)
                taken = picked_by[choice & (_TABLE_SIZE - 1)] == item
                if degree > _TABLE_SIZE and taken:
                    taken = choice in out[offset : offset + pick]
                out[offset + pick] = choice = top if taken else choice
                picked_by[choice & (_TABLE_SIZE - 1)] = item
                prefetch(indices, start + choice)
        for item in group:
            start, offset, count = (
                indptr[rows[item]],
                out_indptr[item],
                out_indptr[item + 1] - out_indptr[item],
            )
            takes_all = count == indptr[rows[item] + 1] - start
            for pick in range(count):
                out[offset + pick] = indices[start + (pick if takes_all else out[offset + pick])]


@kernel
def _sample_labor(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    edge_keys: np.ndarray,
    stream: np.uint64,
    out_indptr: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Keep each row's neighbours that have the lowest numbers, in their stored order."""
    longest = 0
    for item in range(low, high):
        longest = max(longest, indptr[rows[item] + 1] - indptr[rows[item]])
    # A word has an edge's number in its upper half, and its place in the list in the lower half.
    words, kept = np.empty(longest, np.int64), np.empty(longest, np.int64)
    for item in range(low, high):
        ahead = indptr[rows[min(item + 2, high - 1)]]
        for line in range(4):
            prefetch(edge_keys, ahead + 16 * line)
            prefetch(indices, ahead + 16 * line)
        start, offset = indptr[rows[item]], out_indptr[item]
        degree, count = indptr[rows[item] + 1] - start, out_indptr[item + 1] - offset
        if count == degree:
            for place in range(count):
                out[offset + place] = indices[start + place]
            continue
        for place in range(degree):
            drawn = mix(np.uint64(edge_keys[np.uint64(start + place)]) * GAMMA + stream)
            words[place] = np.int64(drawn >> np.uint64(_NUMBER_SHIFT)) << 32 | place
        # Only the words below a bound are ranked. It is raised if too few of them pass.
        found, expected = 0, count + 1.5 * np.sqrt(count)
        while found < count:
            bound = np.int64(min(1.0, expected / degree) * (2**31 - 1)) << 32 | 0xFFFFFFFF
            found, expected = 0, 1.5 * expected
            for place in range(degree):
                kept[np.uint64(found)] = words[place]
                found += words[place] <= bound
        for _ in range(found - count):
            highest = np.int64(0)
            for place in range(found):
                highest = max(highest, kept[place] * (kept[place] <= bound))
            bound = highest - 1
        taken = 0
        for place in range(found):
            words[np.uint64(taken)] = kept[place]
            taken += kept[place] <= bound
        for pick in range(count):
            out[offset + pick] = indices[start + (words[pick] & 0xFFFFFFFF)]
