"""Inferring the task and the classes from the nodes' labels, of which each rank has some chunks."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.sources.nodes.shares import Shares
from hpctrain.graph.sources.turns import Chunks, convert_chunks
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch
from hpctrain.tables.labels import MOST_CLASSES, Targets
from hpctrain.tables.values import vector_width

_MOST_WHOLE_NUMBERS = 1000  # More than this, and than a twentieth of the nodes, look like amounts.


@dataclass
class Labels:
    """The labels of this rank's nodes.

    For "classes", `values` has an index into `names` for each node, or -1. For "multilabel" and
    "regression" it has a row for each node and a column for each name, with NaN for no label.
    """

    task: str
    values: np.ndarray
    names: list[Any]

    @property
    def known(self) -> np.ndarray:
        """Whether each node has a label. In multi-label data, one known entry is enough."""
        if self.task == "classes":
            return self.values >= 0
        return (np.any if self.task == "multilabel" else np.all)(~np.isnan(self.values), axis=1)

    def missing(self, count: int) -> np.ndarray:
        """Return the values for `count` nodes that have no label."""
        none = -1 if self.task == "classes" else np.nan
        return np.full((count, *self.values.shape[1:]), none, self.values.dtype)

    def spread(self, shares: Shares, rows: np.ndarray) -> Labels:
        """Return the labels of the own nodes, given that these are of `rows`. Collective."""
        (route, places), values = shares.route(rows), self.missing(shares.size)
        values[places] = route.push(self.values)
        return dataclasses.replace(self, values=values)


def node_labels(
    where: str, shares: Shares, chunks: Chunks[Batch], task: str | None, names: Sequence[str] = ()
) -> Labels:
    """Infer the labels from batches of nothing else. A label may be missing, or -1. Collective."""
    guard, chunks = shares.guard, [(first, batch) for first, batch in chunks if len(batch)]
    columns = range(guard.allreduce(len(chunks[0][1].columns) if chunks else 1, "max"))
    found = convert_chunks(guard, chunks, lambda batch: list(map(batch.evidence, columns)))
    own = [sum((counts[column] for _, counts in found), Counter[Any]()) for column in columns]
    evidence = [sum(counts, Counter[Any]()) for counts in zip(*guard.allgather(own), strict=True)]
    targets, widths = Targets.of(evidence[0], task, None), list(map(vector_width, evidence))
    if widths != [0] or not targets.is_text:
        rows = convert_chunks(guard, chunks, lambda batch: batch.matrix(columns, widths))
        width = sum(width or 1 for width in widths)
        return number_labels(where, shares, rows, width, task, names)
    keys = convert_chunks(guard, chunks, lambda batch: targets.keys(batch, 0))
    _require_few(guard, where, len(targets.seen), "texts", "Check the labels.")
    targets.settle(set().union(*guard.allgather(targets.seen)), MOST_CLASSES)
    classes = _collect(shares, keys, targets.values, np.empty(0, np.int32))
    return Labels("classes", classes, [False, True] if targets.are_truths else targets.names)


def number_labels(
    where: str,
    shares: Shares,
    chunks: Chunks[np.ndarray],
    width: int,
    task: str | None,
    names: Sequence[str] = (),
) -> Labels:
    """Infer the labels from `width` numbers for each node. NaN and -1 mean no label. Collective."""
    guard, is_wide = shares.guard, width > 1
    distinct, (odd, fraction), (largest, ones) = _survey(guard, chunks, width)
    if largest > np.finfo(np.float32).max:
        raise InputError(f"{where} has a label that is infinite or too large.\nCorrect it.")
    titles: list[Any] = list(names if len(names) == width > 1 else range(width))
    has_odd, has_fraction = odd < np.inf, fraction < np.inf
    if is_wide and not has_odd and task in (None, "classes") and ones == 1:
        return Labels("classes", _collect(shares, chunks, _hot, np.empty(0, np.int32)), titles)
    if task == "multilabel" and has_odd:
        raise InputError(f"{where} has the label {odd:g}.\nFor multilabel, give 0 or 1.")
    if task == "classes" and (is_wide or has_fraction):
        what = "several labels a row" if is_wide else f"the label {fraction:g}"
        raise InputError(f"{where} has {what}, which is not a class.\nChoose another --task.")
    if task in ("multilabel", "regression") or is_wide or has_fraction:
        as_floats = functools.partial(np.asarray, dtype=np.float64)
        values = _collect(shares, chunks, as_floats, np.empty((0, width), np.float32))
        return Labels(task or ("regression" if has_odd else "multilabel"), values, titles)
    _require_few(guard, where, len(distinct), "whole numbers", "Pass --task regression.")
    distinct = np.unique(np.concatenate(guard.allgather(distinct)))
    targets = Targets(False, None, task)
    seen = distinct if list(distinct) == [-1, 1] else distinct[distinct != -1]
    targets.settle(seen.tolist(), max(_MOST_WHOLE_NUMBERS, shares.count // 20))
    if targets.task == "regression":
        raise InputError(
            f"{where} has {len(distinct):,} different whole numbers as labels.\n"
            "Pass --task regression, or --task classes if each is a class."
        )
    codes = np.append(targets.values(distinct), -1)  # NaN is sorted last.

    def classes(rows: np.ndarray) -> np.ndarray:
        return codes.take(distinct.searchsorted(rows[:, 0].astype(np.float64)))

    values = _collect(shares, chunks, classes, np.empty(0, np.int32))
    return Labels("classes", values, targets.names)


def _survey(
    guard: Guard, chunks: Chunks[np.ndarray], width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return this rank's distinct labels, up to a little more than there may be classes.

    Also return two pairs about all ranks' labels. One is the smallest label that is neither 0 nor 1
    and the smallest fraction, or infinity. The other is the largest magnitude and row sum.
    """
    distinct, smallest, largest = np.empty(0), np.full(2, np.inf), np.zeros(2)
    for _, rows in chunks:
        values = np.sort(rows, axis=None)
        values = np.append(values[:1], values[1:][values[1:] != values[:-1]]).astype(np.float64)
        values = values[~np.isnan(values)]
        kinds = values[(values != 0) & (values != 1)], values[values != np.floor(values)]
        smallest = np.minimum(smallest, [kind.min(initial=np.inf) for kind in kinds])
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.nansum(rows, axis=1, dtype=np.float64) if width > 1 else values[:0]
        largest = np.fmax(largest, [np.abs(values).max(initial=0), sums.max(initial=0)])
        if len(distinct) <= MOST_CLASSES + 1:
            distinct = np.union1d(distinct, values)
    return distinct, guard.allreduce(smallest, "min"), guard.allreduce(largest, "max")


def _require_few(guard: Guard, where: str, distinct: int, what: str, remedy: str) -> None:
    """Refuse too many classes before every rank gets them all. One more value means no label."""
    if guard.allreduce(distinct, "max") > MOST_CLASSES + 1:
        raise InputError(
            f"{where} has more than {MOST_CLASSES:,} different {what} as labels, which is the most "
            f"classes that a model can have.\n{remedy}"
        )


def _hot(rows: np.ndarray) -> np.ndarray:
    """Return the column that has each row's 1, or -1."""
    return np.where((rows == 1).any(axis=1), (rows == 1).argmax(axis=1), -1)


def _collect(
    shares: Shares,
    chunks: Chunks[np.ndarray],
    convert: Callable[[np.ndarray], np.ndarray],
    empty: np.ndarray,
) -> np.ndarray:
    converted = [(first, convert(rows).astype(empty.dtype)) for first, rows in chunks]
    return shares.collect(converted, empty)
