"""A batch of rows that have been read. A cell that does not fit is refused with its line."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.cluster.resources import memory_budget
from hpctrain.errors import InputError
from hpctrain.tables import values
from hpctrain.tables.values import NO_TEXT, Evidence, Notation, as_numpy, as_text, is_text

__all__ = ["Batch", "CellError", "as_numpy", "as_text", "is_text"]


class CellError(InputError):
    """A cell does not fit the type that its column has been given."""


@dataclass
class Batch:
    """Consecutive rows of a table. `place(row)` names a row's file and line for a message."""

    columns: Sequence[pa.Array]
    titles: Sequence[str]  # These name the columns in messages.
    place: Callable[[int], str]
    notation: Notation = values.PLAIN
    # The keys are a topic and a detail, such as ("set aside", "comment line").
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    remedy: str = ""  # This is a further remedy for a cell that does not fit its column's type.

    def __len__(self) -> int:
        return len(self.columns[0])

    def evidence(self, column: int) -> Evidence:
        found = values.gather_evidence(self.columns[column], self.notation)
        if found["vector"] and values.kind_of(found) == "vector":
            found.update(("width", size) for size in self._lists(column)[1].tolist() if size > 0)
        return found

    def verbatim(self, column: int) -> pa.Array:
        """Return a column as text, in which words such as "NA" are kept."""
        try:
            return as_text(self.columns[column])
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            self.refuse(0, column, "is neither text nor a number", "Leave it out with --ignore.")

    def texts(self, column: int, kept: Collection[str] = ()) -> pa.Array:
        """Return a column as text, with null for missing cells. The `kept` words are values."""
        missing = frozenset([""]) if self.notation.has_nulls else NO_TEXT.difference(kept)
        return values.blank(self.verbatim(column), missing)

    def ids(self, column: int) -> pa.Array:
        """Return a column as integers if the file stores integers, and as text otherwise."""
        array = self.columns[column]
        return array if pa.types.is_integer(array.type) else self.verbatim(column)

    def numbers(self, column: int) -> np.ndarray:
        """Return a column as float64, with NaN for missing cells."""
        return self.matrix([column])[:, 0]

    def weights(self, column: int) -> np.ndarray:
        """Return a column of row weights, none of which may be missing or negative."""
        weights = self.numbers(column)
        if not (fits := (weights >= 0) & (weights < 1e38)).all():
            self.refuse(int(fits.argmin()), column, "is no weight", "Give a number of 0 or more.")
        return weights

    def seconds(self, column: int) -> np.ndarray:
        """Return a column of dates or times as seconds since 1970, with NaN for missing cells."""
        seconds, wrong = values.parse_times(self.columns[column], self.notation.date_order)
        if len(wrong):
            remedy = f"Write it as 2024-01-31, or leave the cell empty. {self.remedy}"
            if re.match(r"\d\d?[-/.] ?\d\d?[-/.]", str(self.columns[column][int(wrong[0])])):
                remedy = f"Correct it, or pass --date-order dmy, mdy or ymd. {self.remedy}"
            self.refuse(int(wrong[0]), column, "is not a clear date or time", remedy, CellError)
        # A year such as 45 is put within 50 years of today, which is wrong for a birthday.
        is_late = seconds > time.time() + 366 * values.DAY
        late = self.columns[column].filter(is_late)
        if is_text(late) and not values.matches(late, r".*\d{4}.*").all():
            what = "has years of two digits, some of which are taken to be in the future"
            self.counts["warning", f"{self.titles[column]} {what}"] = 1
        return seconds

    def matrix(self, columns: Sequence[int], widths: Sequence[int] = (), dtype: Any = float) -> Any:
        """Return columns of numbers side by side. `widths` is 0 for each that holds no vectors."""
        widths = widths or [0] * len(columns)
        starts = np.cumsum([0, *(width or 1 for width in widths)])
        if (size := 16 * len(self) * int(starts[-1])) > 1 << 28:
            what = f"reading {starts[-1]:,} numbers a row from {self.place(0)}"
            memory_budget(1).require(size, what, "Use fewer features, or the LibSVM format.")
        matrix = np.empty((len(self), starts[-1]), dtype, order="F")
        for column, width, start in zip(columns, widths, starts, strict=False):
            numbers = self._vectors(column, width) if width else self._numbers(column)[:, None]
            with np.errstate(over="ignore"):
                matrix[:, start : start + (width or 1)] = numbers
        return matrix

    def _numbers(self, column: int) -> np.ndarray:
        numbers, wrong = values.parse_numbers(self.columns[column], self.notation)
        if len(wrong):
            cell = str(self.columns[column][int(wrong[0])].as_py())
            remedy = f"Correct it, or leave the cell empty. {self.remedy}"
            if re.fullmatch(r"[-+]?\d*([.,]\d+)+", cell):
                remedy = "Say which mark is the decimal one: --decimal point, or --decimal comma."
            elif column == 0 and cell.startswith(("#", "%", "//")):
                remedy += " If such lines are comments, pass --comments yes."
            self.refuse(int(wrong[0]), column, "is not a number", remedy, CellError)
        return numbers

    def _lists(self, column: int) -> tuple[pa.Array, np.ndarray, pa.Array | None]:
        """Return a column's lists, each vector's length, and the indices of Spark's sparse ones."""
        lists, parts = self.columns[column], {}
        if values.is_spark_vector(lists):
            parts = dict(zip((part.name for part in lists.type), lists.flatten(), strict=True))
            lists = parts["values"]
        elif not values.is_list(lists):
            lists = pc.split_pattern_regex(
                pc.utf8_trim(self.texts(column), "[]() \n"), r"\s*,\s*|\s+"
            )
        lengths = pc.list_value_length(lists).cast(pa.int64())
        sizes = pc.coalesce(parts.get("size", lengths).cast(pa.int64()), lengths)
        return lists, as_numpy(sizes.fill_null(-1)), parts.get("indices")

    def _vectors(self, column: int, width: int) -> np.ndarray:
        lists, sizes, indices = self._lists(column)
        if (is_wrong := (sizes != width) & (sizes >= 0)).any():
            row = int(is_wrong.argmax())
            what = f"has {sizes[row]} values, where other rows have {width}"
            self.refuse(row, column, what, "Give every row the same number of values.")
        numbers, wrong = values.parse_numbers(lists.flatten())
        if len(wrong) == 0 and len(numbers) == len(self) * width:
            return numbers.reshape(len(self), width)
        lengths = as_numpy(pc.list_value_length(lists).fill_null(0))
        rows = np.arange(len(self)).repeat(lengths)
        places = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        if indices is not None and values.is_list(indices):
            places[as_numpy(indices.is_valid())[rows]] = as_numpy(indices.flatten())
        if len(wrong := np.union1d(wrong, np.flatnonzero((places < 0) | (places >= width)))):
            self.refuse(int(rows[wrong[0]]), column, "is not a list of numbers", "Correct it.")
        dense = np.where(sizes < 0, np.nan, 0.0)[:, None].repeat(width, axis=1)
        dense[rows, places] = numbers
        return dense

    def refuse(
        self, row: int, column: int, what: str, remedy: str, error: type[InputError] = InputError
    ) -> NoReturn:
        cell = str(self.columns[column][row].as_py())
        shown = repr(cell if len(cell) < 60 else f"{cell[:57]}...")
        raise error(
            f"{self.place(row)}: {shown} in {self.titles[column]} {what}.\n{remedy.strip()}"
        )
