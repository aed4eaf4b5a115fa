"""How a file differs from the training data, as notes and warnings among its batches' counts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from hpctrain.tables import values
from hpctrain.tables.cells import Batch
from hpctrain.tables.table import Table, listed

_UNITS = re.compile("[%#$€£¥]")


def of_columns(
    names: Sequence[str], table: Table, places: Sequence[int | None]
) -> Iterator[tuple[str, str]]:
    """Yield a topic and a detail for each column that a table adds, renames or leaves unnamed."""
    theirs, known = table.names or [], set(map(str.lower, names))
    for place in sorted(set(range(table.width)).difference(places, table.index)):
        is_twin = theirs and theirs[place].lower() in known
        yield "warning" if is_twin else "note", f"{table.titles[place]} is unused"
    found = [(name, at) for name, at in zip(names, places, strict=False) if at is not None]
    for name, place in found if theirs else ():
        if name.lower() != theirs[place].lower():
            topic = "note" if _UNITS.findall(name) == _UNITS.findall(theirs[place]) else "warning"
            yield topic, f"{table.titles[place]} is read as {name!r}"
    if found and not theirs:
        taken = f"the columns are taken for {listed([name for name, _ in found], 8)}"
        yield "note" if table.width == len(places) else "warning", f"without a header, {taken}"


def is_empty(batch: Batch, column: int) -> bool:
    cells = batch.texts(column) if values.is_text(batch.columns[column]) else batch.columns[column]
    return cells.null_count == len(cells) >= 20


def check_truths(batch: Batch, column: int) -> None:
    """Access writes true as -1, which a model would take for less than false."""
    numbers, _ = values.parse_numbers(batch.columns[column], batch.notation)
    if ((numbers < 0) | (numbers > 1)).any():
        what = "has numbers other than 0 and 1, but training has true and false"
        batch.counts["warning", f"{batch.titles[column]} {what}"] = 1


def check_times(
    batch: Batch, column: int, seconds: np.ndarray, origin: int, were_clocks: bool
) -> None:
    """Warn if only these times have dates, or only the training data's, which began at `origin`."""
    are_clocks = values.are_clocks(seconds[~np.isnan(seconds)])
    if len(are_clocks) and not pa.types.is_duration(batch.columns[column].type):
        if origin and are_clocks.all():
            batch.counts["warning", f"{batch.titles[column]} lacks training's dates"] = 1
        elif were_clocks and not are_clocks.any():
            batch.counts["warning", f"{batch.titles[column]} has dates, unlike training"] = 1
