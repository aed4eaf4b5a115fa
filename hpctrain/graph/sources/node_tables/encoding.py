"""Turning a node table's categories, gaps and large numbers into features."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch
from hpctrain.tables.values import as_numpy, canonical

MOST_CATEGORIES = 256  # A column's rarer categories get no feature of their own.
_LARGEST_UNSCALED = 10


@dataclass
class Encoding:
    """What a store's schema records. A position counts the table's numeric features.

    Attributes:
        gaps: For each column that has gaps, the position of its first feature, its number of
            features, and the value that fills them. It gets one more feature, which is 1 for a gap.
        scaled: The position, the mean and the standard deviation of each standardised feature.
        categories: The name and the categories of each categorical column. Each category gets a
            feature.
    """

    gaps: list[list[Any]] = field(default_factory=list)
    scaled: list[list[Any]] = field(default_factory=list)
    categories: list[list[Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.gaps or self.scaled or self.categories)

    def apply(self, numbers: np.ndarray, batch: Batch, columns: Sequence[int]) -> np.ndarray:
        """Return a batch's features, given its numeric ones and its categorical `columns`."""
        added = []
        for position, width, fill in self.gaps:
            block = numbers[:, position : position + width]
            added.append(np.isnan(block).any(axis=1, keepdims=True))
            block[np.isnan(block)] = fill
        for position, mean, deviation in self.scaled:
            numbers[:, position] = (numbers[:, position] - mean) / deviation
        for column, (_, known) in zip(columns, self.categories, strict=True):
            codes = pc.index_in(_texts(batch, column), pa.array(known, pa.string())).fill_null(-1)
            added.append(as_numpy(codes)[:, None] == np.arange(len(known)))
        return np.hstack([numbers, *added]) if added else numbers


def _texts(batch: Batch, column: int) -> pa.Array:
    return canonical(batch.texts(column), batch.notation.decimal)


def infer(
    guard: Guard,
    turns: Iterable[Batch | None],
    numbers_of: Callable[[Batch], np.ndarray],
    widths: Sequence[int],
    categorical: Mapping[str, int],
    scales: bool,
) -> Encoding:
    """Return the encoding of the batches that all ranks read. Collective.

    `widths` has the vector length of each numeric column, or 0 for a column of single numbers.
    """
    moments, counts = {}, {name: Counter[str]() for name in categorical}
    for turn, batch in enumerate(turns):
        if batch:
            moments[turn] = _moments(numbers_of(batch))
            for name, column in categorical.items():
                texts, times = pc.value_counts(_texts(batch, column).drop_null()).flatten()
                counts[name].update(dict(zip(texts.to_pylist(), times.to_pylist(), strict=True)))
    everyone = guard.allgather((moments, counts))
    by_turn = {turn: found for theirs, _ in everyone for turn, found in theirs.items()}
    # The sums are taken in the file's order, so that they do not depend on the number of ranks.
    in_order = np.stack([by_turn[turn] for turn in sorted(by_turn)])
    known, missing, totals, squares, _ = in_order.sum(axis=0)
    largest, means = in_order[:, 4].max(axis=0), totals / known.clip(1)
    encoding, position = Encoding(), 0
    for width in widths:
        mean = 0.0 if width else float(means[position])
        if missing[position : position + (width or 1)].any():
            encoding.gaps.append([position, width or 1, mean])
        if scales and not width and _LARGEST_UNSCALED < largest[position] < math.inf:
            variance = squares[position] / known[position] - mean**2
            encoding.scaled.append(
                [position, mean, max(math.sqrt(max(variance, 0)), 1e-6 * abs(mean))]
            )
        position += width or 1
    for name in categorical:
        total = sum((theirs[name] for _, theirs in everyone), Counter[str]())
        common = sorted(total, key=lambda text: (-total[text], text))[:MOST_CATEGORIES]
        encoding.categories.append([name, sorted(common)])
    return encoding


def _moments(numbers: np.ndarray) -> np.ndarray:
    is_missing = np.isnan(numbers)
    known = np.where(is_missing, 0, numbers)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = [~is_missing, is_missing, known, known * known]
        return np.stack([*(part.sum(axis=0) for part in sums), np.abs(known).max(axis=0)])
