"""Checking the nodes' labels, and putting each labelled node in a split. All are collective."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.sources.nodes.labels import Labels
from hpctrain.graph.sources.nodes.node_ids import NodeIds
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.store import SPLITS
from hpctrain.numerics import keyed
from hpctrain.tables.labels import lookalikes, require_classes
from hpctrain.text import counted

# This is the file or array that gives a split, and which of this rank's nodes are in the split.
Members = tuple[str, np.ndarray]

_DRAWN_ENDS = (0.6, 0.8)  # These shares of the labelled nodes end the first two splits.


def require_variety(name: str, shares: Shares, labels: Labels) -> list[str]:
    """Refuse labels from which nothing can be learnt. Return warnings about the classes."""
    remedy = "Check the labels, or pass --task link."
    if labels.task == "classes":
        present = _classes_among(shares, labels, labels.values)
        require_classes(name, present, remedy)
        is_named = "-1" in present  # Only among numbers does it stand for no label.
        warning = "warning: the text '-1' is a class.\nIf it means no label, leave its cells empty."
        return lookalikes("classes", present) + [warning] * is_named
    values = labels.values[labels.known]
    highest = shares.guard.allreduce(np.fmax.reduce(values, initial=-np.inf), "max")
    lowest = shares.guard.allreduce(np.fmin.reduce(values, initial=np.inf), "min")
    if not (highest > lowest).any():
        raise InputError(f"all nodes of {name} have the same label.\n{remedy}")
    return []


def _classes_among(shares: Shares, labels: Labels, codes: np.ndarray) -> list[object]:
    occurs = np.zeros(len(labels.names) + 1, bool)  # The last entry is for no label.
    occurs[codes] = True
    occurs = shares.guard.allreduce(occurs, "max")
    return [labels.names[code] for code in np.flatnonzero(occurs[:-1])]


def count_missing(shares: Shares, labels: Labels) -> list[str]:
    """Return notes on the nodes and the entries that have no label."""
    known, notes = labels.known, []
    if (count := shares.total(known)) < shares.count:
        notes.append(f"{count:,} of {counted(shares.count, 'node')} have a label")
    if labels.task == "multilabel" and (missing := shares.total(np.isnan(labels.values[known]))):
        notes.append(f"left {counted(missing, 'missing label')} of those nodes out")
    return notes


def given_split(
    name: str, ids: NodeIds, labels: Labels, members: Mapping[str, Members]
) -> tuple[np.ndarray, list[str]]:
    """Return the number of each own node's split, or 0, and notes for the user."""
    shares, known, notes = ids.shares, labels.known, []
    split = np.zeros(shares.size, np.uint8)

    def add(code: int, where: str, mask: np.ndarray) -> None:
        shares.refuse(
            mask & (split > 0),
            lambda node: (
                f"{where}: node {ids.show(node)} is also in the {SPLITS[split[node] - 1]} split.\n"
                "Put each node in one split at most."
            ),
        )
        shares.refuse(
            mask & ~known,
            lambda node: (
                f"{where}: node {ids.show(node)} has no label.\n"
                "Label it, or leave it out of the split."
            ),
        )
        split[mask] = code

    for key, member in members.items():
        add(SPLITS.index(key) + 1, *member)
    if not shares.total(split == 1):
        raise InputError(f"{name} has no training nodes.\nMark some, or give no split.")
    if unused := shares.total(known & (split == 0)):
        notes.append(f"the splits leave out {counted(unused, 'labelled node')}")
    is_classes = labels.task == "classes"
    if is_classes and len(_classes_among(shares, labels, labels.values[split == 1])) == 1:
        notes.append("warning: all training nodes have the same class.")
    return split, notes


def drawn_split(shares: Shares, known: np.ndarray, seed: int) -> np.ndarray:
    """Split the `known` nodes 60/20/20, in the order of a random number for each."""
    draws = keyed.bits(keyed.key(seed, "split"), shares.first + np.flatnonzero(known))
    count, in_order = shares.total(known), np.sort(draws)
    sizes = [bisect.bisect_left(range(count), end, key=lambda n: n / count) for end in _DRAWN_ENDS]
    # The first draws of the last two splits are found bit by bit, so no draw leaves its rank.
    firsts = np.zeros(len(sizes), np.uint64)
    for bit in reversed(range(64)):
        tried = firsts | np.uint64(1 << bit)
        below = shares.guard.allreduce(in_order.searchsorted(tried))
        firsts = np.where(below <= sizes, tried, firsts)
    split = np.zeros(shares.size, np.uint8)
    split[known] = 1 + firsts.searchsorted(draws, "right")
    return split
