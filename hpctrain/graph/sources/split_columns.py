"""The columns of a table of nodes or edges that say which split each row is in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.graph.store import SPLITS
from hpctrain.tables.cells import Batch
from hpctrain.tables.table import Table
from hpctrain.tables.values import NO_TEXT, as_numpy, blank

SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
SPLIT_NAMES = ("split", "set")
_NO_SPLIT = ("none", "unlabeled", "unlabelled", "other", "-")


def mask_columns(table: Table) -> dict[str, int]:
    found = {
        split: table.guess(
            form.format(word) for word in words for form in ("{}_mask", "is_{}", "{}")
        )
        for split, words in SPLIT_WORDS.items()
    }
    return {split: column for split, column in found.items() if column is not None}


def splits_of(
    batch: Batch, column: int | None, masks: Mapping[str, int]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each split with a mask of its rows, from a `column` of names or else from `masks`."""
    if column is not None:
        words = pc.utf8_lower(blank(batch.verbatim(column), NO_TEXT)).fill_null("none")
        found = [as_numpy(pc.is_in(words, pa.array(usual))) for usual in SPLIT_WORDS.values()]
        if not (fits := np.any(found, 0) | as_numpy(pc.is_in(words, pa.array(_NO_SPLIT)))).all():
            batch.refuse(int(fits.argmin()), column, "is no split", "Use train, val or test.")
        yield from zip(SPLITS, found, strict=True)
        return
    for split, column in masks.items():
        values = np.nan_to_num(batch.numbers(column))
        if not (fits := np.isin(values, (0, 1))).all():
            batch.refuse(int(fits.argmin()), column, "is not a truth value", "Use True or False.")
        yield split, values == 1


def edge_splits(masks: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Return a column with each edge's split. An edge that is not held out is a training edge."""
    codes = np.ones((count, 1), np.int32)
    for code, split in enumerate(SPLITS, 1):
        if split in masks:
            codes[masks[split].reshape(-1) != 0] = code
    return codes
