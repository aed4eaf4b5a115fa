"""Splitting the links for training, validation and the test: as given, by time or by chance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.links import edges as edge_lists
from hpctrain.graph.links.edges import at_owners, edges_at, find_own
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.overlaps import find_overlaps
from hpctrain.graph.sampling.shard import Shard
from hpctrain.numerics import keyed
from hpctrain.text import counted, say

_VAL, _TEST = 0.05, 0.10  # These fractions of the links are held out.
_NAMES = {2: "val", 3: "test"}


class EdgeSplit(NamedTuple):
    """How the edges into this rank's nodes are used."""

    is_training: np.ndarray  # It has an entry for each of `shard.own_edges()`.
    held_out: dict[str, np.ndarray]  # These are the "val" and "test" edges.
    training_count: int  # The number of links to train on, on all ranks.
    notes: list[str]


def split_edges(shard: Shard, ends: Ends, seed: int, keeps_duplicates: bool = False) -> EdgeSplit:
    """Find the validation and test edges, and those that would give them away. Collective.

    By chance, all edges between two nodes get the same split. A self-loop is a link only among
    triples. In a bipartite graph, the reverse edges only pass messages, so they are not counted.
    """
    (indptr, sources), guard = shard.own_edges(), shard.guard
    given, times = shard.own_edge_data("splits"), shard.own_edge_data("times")
    splits, is_link = np.ones(len(sources), np.uint8), np.empty(len(sources), bool)
    stream, step, notes = (
        keyed.key(seed, "held out"),
        edge_lists.CHUNK_EDGES,
        [*ends.notes, *find_overlaps(shard, ends)],
    )
    for start in range(0, guard.allreduce(len(sources), "max"), step):
        chunk = slice(start, start + step)
        src, dst, relations = edges_at(shard, indptr, np.arange(*chunk.indices(len(sources)))).T
        dst_keys, is_plain = shard.own_keys[dst - shard.first], ends.are_triples | (src != dst)
        is_link[chunk] = ends.is_link(relations, dst_keys) & is_plain
        if given is None and times is None:
            low, high = np.sort([shard.keys_of(src), dst_keys], axis=0)
            draws = keyed.uniform(keyed.bits(stream, low), high)
            drawn = np.array([2, 3, 1])[np.searchsorted([_VAL, 0.15], draws, "right")]
            splits[chunk] = np.where(ends.is_held(relations) & is_plain, drawn, 1)
    if given is not None:
        splits = given
    elif times is not None:
        limits = _time_limits(shard, times[is_link])
        splits += times > limits[0]
        splits += times > limits[1]
        notes.append(
            f"the links are split by time: training ends at {_show_time(limits[0])}, and "
            f"validation at {_show_time(limits[1])}"
        )
    held_out, is_training = {}, splits == 1
    for code, name in _NAMES.items():
        edges = edges_at(shard, indptr, np.flatnonzero(is_link & (splits == code)))
        # A neighbour list is sorted, so an edge's duplicates follow it.
        is_first = np.diff(edges, axis=0, prepend=-1).any(axis=1)
        held_out[name] = edges[is_first | keeps_duplicates]
    if times is not None:
        notes += _leave_out_repeats(shard, held_out, is_training)
        _warn_of_late_relations(shard, ends, is_training)
    if times is not None or (given is not None and not ends.schema.get("keeps_splits")):
        mask = is_training if times is None else is_training & np.isnan(times)
        copies = remove_copies(shard, ends, np.concatenate([*held_out.values()]), is_training, mask)
        notes += [
            f"left {counted(copies, 'edge')} out of training, as held-out ones or their reverses"
        ] * bool(copies)
    count = guard.allreduce(int(np.count_nonzero(is_training & is_link)))
    return EdgeSplit(is_training, held_out, count, notes)


def _warn_of_late_relations(shard: Shard, ends: Ends, is_training: np.ndarray) -> None:
    if (relations := shard.own_edge_data("relations")) is None:
        return
    is_kept = np.zeros(ends.count, bool)
    is_kept[relations[is_training]] = True
    is_late = ~shard.guard.allreduce(is_kept, "max") & (np.array(ends.types.edge_counts) > 0)
    late = [
        str(ends.types.relations[n])
        for n in range(ends.count)
        if is_late[n] and not ends.is_added(n)
    ]
    if late and shard.guard.rank == 0:
        say(
            f"warning: all edges of {', '.join(late)} are later than the training links, so they "
            "pass no messages.\nCheck that all times have one unit. A date counts as seconds."
        )


def _show_time(time: float) -> str:
    """A date is stored as seconds since 1970, and a number of that size probably is one too."""
    date = f" ({np.datetime64(int(time), 's')} UTC)" if 1e8 < time < 1e10 else ""
    return f"{time:.12g}{date}"


def remove_copies(
    shard: Shard, ends: Ends, held_out: np.ndarray, is_training: np.ndarray, mask: np.ndarray
) -> int:
    """Clear `is_training` for the copies of `held_out` in `mask`. Count them. Collective."""
    _, positions = find_own(shard, at_owners(shard, ends.copies(held_out, False)), mask)
    is_training[positions] = False
    return shard.guard.allreduce(len(positions))


def _leave_out_repeats(
    shard: Shard, held_out: dict[str, np.ndarray], is_training: np.ndarray
) -> list[str]:
    """Remove the later edges between nodes that were already linked, since they are not new."""
    repeats = 0
    for name, edges in held_out.items():
        is_known, _ = find_own(shard, edges, is_training)
        held_out[name], repeats = edges[~is_known], repeats + int(is_known.sum())
    if repeats := shard.guard.allreduce(repeats):
        return [f"not evaluated: {counted(repeats, 'later link')} that training already has"]
    return []


def _time_limits(shard: Shard, times: np.ndarray) -> list[float]:
    """Return the last times of training and of validation. Collective."""
    guard, times = shard.guard, np.sort(times)
    if guard.allreduce(bool(np.isnan(times).any()), "max"):
        raise InputError(
            "some of the links to predict have no time, so they cannot be split by time.\n"
            "Name a relation that has times with --target, or leave out --edge-time."
        )
    total = guard.allreduce(len(times))

    def count_up_to(limit: float) -> int:
        return guard.allreduce(int(np.searchsorted(times, limit, "right")))

    def time_at(position: int) -> float:
        """Return the time at a position in the order of all ranks' times, by bisection."""
        low = guard.allreduce(float(times.min(initial=np.inf)), "min")
        high = guard.allreduce(float(times.max(initial=-np.inf)), "max")
        while low < high:
            middle = min(low / 2 + high / 2, float(np.nextafter(high, low)))
            below = int(np.searchsorted(times, middle, "right"))
            if count_up_to(middle) > position:
                high = guard.allreduce(float(times[:below].max(initial=-np.inf)), "max")
            else:
                low = guard.allreduce(float(times[below:].min(initial=np.inf)), "min")
        return low

    # Links of the same time stay together, so a split may be larger than its share.
    limits, end = list[float](), total
    for share in (1 - _TEST, 1 - _TEST - _VAL) if total else ():
        first = time_at(min(int(share * total), end - 1))
        if not (end := count_up_to(float(np.nextafter(first, -np.inf)))):
            raise InputError(
                "the links have too few different times to be split by time.\n"
                "Give a finer --edge-time, or leave it out."
            )
        limits.insert(0, time_at(end - 1))
    return limits or [0.0, 0.0]
