"""Sets of integer or text ids, of which each rank holds a share."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.exchange.totals import running_total
from hpctrain.graph.sources.ids import by_owner
from hpctrain.guard import Guard
from hpctrain.tables.values import as_numpy, is_text, matches

_SAMPLES_PER_RANK = 64
_FORMATTED = r"\p{Nd}+|\d{1,3}([.,'\pZ]\d{3})+"


def union(groups: Sequence[pa.Array]) -> pa.Array:
    """Return the distinct ids of some groups. If all are integers, so is the result, sorted."""
    if any(map(is_text, groups)):
        return pc.unique(pa.concat_arrays([group.cast(pa.large_string()) for group in groups]))
    numbers = np.concatenate([np.empty(0, np.int64), *map(as_numpy, groups)])
    numbers.sort()  # A hash table would take several times the memory.
    return pa.array(np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1])))


def share_out(guard: Guard, groups: Sequence[pa.Array]) -> list[pa.Array]:
    """Return each group's distinct ids whose hash this rank owns. Collective.

    If any rank has a group of text, all become text. So an id is on the same rank in every group.
    """
    if guard.allreduce(any(map(is_text, groups)), "max"):
        groups = [group.cast(pa.large_string()) for group in groups]
    if guard.size == 1:
        return [union([ids]) for ids in groups]
    return [
        union(guard.alltoall([ids.take(rows) for rows in by_owner(ids, guard.size)]))
        for ids in groups
    ]


def overlap(guard: Guard, first: pa.Array, second: pa.Array) -> bool:
    """Return whether two sets have an id in common. Collective."""
    return guard.allreduce(pc.is_in(*share_out(guard, [first, second])).true_count > 0, "max")


def alike(guard: Guard, ids: pa.Array) -> list[str]:
    """Return two text ids that differ only in letter case, width or a last point. Collective."""
    plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(ids, "NFKD")), " .")
    if not guard.allreduce(not plain.equals(ids), "max"):
        return []
    sent = [(plain.take(rows), ids.take(rows)) for rows in by_owner(plain, guard.size)]
    plain, ids = map(pa.concat_arrays, zip(*guard.alltoall(sent), strict=True))
    values, counts = pc.value_counts(plain).flatten()
    first = pc.min(values.filter(pc.greater(counts, 1)))
    own = first.as_py(), ids.filter(pc.equal(plain, first)).sort()[:2].to_pylist()
    return min(filter(None, guard.allgather(own if first.is_valid else None)), default=("", []))[1]


def formatted_number(guard: Guard, ids: pa.Array) -> str | None:
    """If all text ids are numbers, return one with separators or wide digits. Collective."""
    if not guard.allreduce(matches(ids[:99], _FORMATTED).all(), "min"):  # This saves time.
        return None
    own = pc.min(ids.filter(~matches(ids, "[0-9]+"))).as_py()
    are_numbers, found = zip(*guard.allgather((matches(ids, _FORMATTED).all(), own)), strict=True)
    return min(filter(None, found), default=None) if all(are_numbers) else None


def in_order(guard: Guard, ids: pa.Array, start: int = 0) -> tuple[int, pa.Array]:
    """Sort a result of `share_out` over all ranks. Collective.

    Return the place of this rank's first id, counted from `start`, and its range of the ids.
    """
    ids = _sorted(ids)
    if guard.size > 1:
        own = ids[:: len(ids) // _SAMPLES_PER_RANK + 1].to_pylist()
        samples = sorted(itertools.chain(*guard.allgather(own))) or [None]
        limits = (samples[rank * len(samples) // guard.size] for rank in range(1, guard.size))
        # Python orders text by code point and Arrow by UTF-8 bytes, which is the same order.
        cuts = [bisect.bisect_left(ids, limit, key=lambda cell: cell.as_py()) for limit in limits]
        # Arrow would pickle a slice with all of its array's memory.
        ranges = itertools.pairwise([0, *cuts, len(ids)])
        pieces = guard.alltoall([pa.concat_arrays([ids[low:high]]) for low, high in ranges])
        ids = _sorted(pa.concat_arrays(pieces))
    return start + running_total(guard, len(ids))[0], ids


def _sorted(ids: pa.Array) -> pa.Array:
    return ids.sort() if is_text(ids) else pa.array(np.sort(as_numpy(ids)))
