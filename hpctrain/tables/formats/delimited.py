"""CSV and similar text. Arrow parses a block, unless it has irregular lines such as comments."""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.dialect import COMMENT_MARKS, is_numeric, sniff
from hpctrain.tables.formats.records import Record
from hpctrain.tables.settings import ReadingSettings
from hpctrain.tables.table import Table, Turns
from hpctrain.tables.values import NO_NUMBER, is_text, matches, parse_numbers
from hpctrain.text import counted

_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 18, 60  # The sample has at least as many of both.
_TOTALS = r"(grand |sub-?)?(totals?|summe|sum|gesamt\w*):?"
_COLONS = re.compile(rb"\d+::[^:\1\n]+::[^\1\n]+\n")
_QUOTE_REMEDY = "Pass --quotes no if quotes are ordinary characters here"


class DelimitedTable(Table):
    def __init__(self, path: streams.AnyPath, reading: ReadingSettings, expected: Collection[str]):
        self.name, self._path = str(path), path
        self._given = given = functools.partial(reading.for_file, file=self.name)
        lines, size, least = [], 0, _SAMPLE_LINES + (given("skip_rows") or 0)
        for line in itertools.chain.from_iterable(map(io.BytesIO, self._blocks())):
            lines.append(line.decode())
            size += len(line)
            if (size > _SAMPLE_BYTES and len(lines) > least) or size > streams.LINE_BYTES:
                break
        self._dialect = dialect = sniff(self.name, lines, given, expected)
        self.width, self.names, self.notation = dialect.width, dialect.names, dialect.notation
        self.form = dialect.describe()

    def _blocks(self) -> Iterator[bytes]:
        mark, has_colons = self._given("delimiter"), None  # MovieLens separates cells with "::".
        for block in streams.text_blocks(self._path, self._given("encoding")):
            if has_colons is None:
                is_named = mark == "\1" and b"\1" not in block
                has_colons = is_named if mark else bool(_COLONS.match(block))
            block = block.replace(b"::", b"\1") if has_colons else block
            if self._given("quotes") == "backslash":
                block = b"\\".join(part.replace(b'\\"', b'""') for part in block.split(b"\\\\"))
            yield block

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        dialect, line, rest = self._dialect, 0, b""
        for turn, block in enumerate(self._blocks()):
            if line < dialect.first_line:
                *skipped, block = block.split(b"\n", dialect.first_line - line)
                line += len(skipped)
            block = dialect.syntax.whole_rows(text := rest + block)
            rest = text[len(block) :]
            count = streams.count_lines(block)
            batch = self._parse(block, range(line, line + count)) if mine(turn) else None
            if batch is not None and turn == 0:
                batch.counts["set aside", "top line"] = dialect.top_lines
                batch.counts.update(("warning", text) for text in dialect.warnings)
            yield batch
            line += count
            if len(rest) > streams.LINE_BYTES:
                break
        if rest:
            raise InputError(
                f"{self.name}, line {line + 1}: a quoted cell does not end where it should.\n"
                f"{_QUOTE_REMEDY}, or --quotes backslash if a backslash escapes them."
            )

    def _parse(self, block: bytes, lines: Sequence[int]) -> Batch:
        dialect, counts, columns = self._dialect, Counter[tuple[str, str]](), None
        block = dialect.syntax.tidy(block)
        if self.numeric and self.notation.decimal:
            columns = self._parse_regular(block, self.numeric)
        columns = columns or self._parse_regular(block, ())
        if not columns or len(columns[0]) != len(lines):
            rows = list(self._irregular_rows(block, lines[0], counts)) if lines else []
            by_column = list(zip(*(row.cells for row in rows), strict=True)) or [()] * dialect.width
            columns = [pa.array(cells, pa.string()) for cells in by_column]
            lines = [row.line for row in rows]

        def place(row: int) -> str:
            return f"{self.name}, line {lines[row] + 1}"

        batch = Batch(columns, self.titles, place, self.notation, counts)
        is_last = len(block) < streams.BLOCK_BYTES
        if len(batch) > 3 and dialect.numeric and (row := self._total(batch, is_last)) is not None:
            raise InputError(
                f"{place(row)} looks like a row of totals.\n"
                "Remove it or, if it is data, rename it or move it up."
            )
        if is_last and len(batch) > 9 and 0 in dialect.numeric and is_text(columns[0]):
            words = ~matches(columns[0], r"[^a-z]*\d.*|true|false|")
            if words[-1] and words.sum() == 1 and columns[0][-1].as_py() not in NO_NUMBER:
                counts["warning", f"line {lines[-1] + 1} is used, but looks like a footer"] = 1
        return batch

    def _total(self, batch: Batch, is_last: bool) -> int | None:
        """Find a row of totals by its first word or, at the end of the file, by its sums."""
        first, numeric = batch.columns[0], self._dialect.numeric
        if is_text(first) and (0 in numeric or matches(first[-1:], _TOTALS)[0]):
            rows = np.flatnonzero(matches(first, _TOTALS))
            if len(rows) == 1 or (len(rows) and 0 in numeric):
                return int(rows[0])
        is_nameless, sums = first[-1].as_py() in ("", None), 0
        for column in numeric[:50] if is_last else ():
            numbers = parse_numbers(batch.columns[column], self.notation)[0]
            last, others = numbers[-1], np.nan_to_num(numbers[:-1], posinf=0, neginf=0)
            if last > 5 * others.max() > 0:  # Earlier blocks would add to the sum.
                sums += np.isclose(last, others.sum()) or (is_nameless and last > others.sum())
        return len(batch) - 1 if sums else None

    def _parse_regular(self, block: bytes, numeric: Collection[int]) -> list[pa.Array] | None:
        """Return the columns, or None if a row is not plain data."""
        dialect, mark = self._dialect, self._dialect.delimiter
        types = [
            pa.float64() if column in numeric else pa.string() for column in range(dialect.width)
        ]
        try:
            columns = dialect.syntax.parse(
                block,
                types,
                null_values=list(NO_NUMBER),
                decimal_point=self.notation.decimal or ".",
            )
        except pa.ArrowInvalid:
            return None
        if not block.isascii() or any(space in block for space in b" \t\v\f" if space != ord(mark)):
            columns = [
                pc.utf8_trim_whitespace(cells) if is_text(cells) else cells for cells in columns
            ]
        blanks = (pc.equal(cells, "") if is_text(cells) else cells.is_null() for cells in columns)
        is_odd = next(blanks)  # Look for an empty row.
        while is_odd.true_count and (more := next(blanks, None)) is not None:
            is_odd = pc.and_(is_odd, more)
        starts = [f"{re.escape(name)}$" for name in (dialect.header or [])[:1] if name]
        starts += COMMENT_MARKS if dialect.expects_comments else ()
        if starts and is_text(columns[0]):
            is_odd = pc.or_(is_odd, pc.match_substring_regex(columns[0], f"^({'|'.join(starts)})"))
        return None if is_odd.true_count else columns

    def _irregular_rows(
        self, block: bytes, first: int, counts: Counter[tuple[str, str]]
    ) -> Iterator[Record]:
        dialect, lines = self._dialect, io.StringIO(block.decode(), newline="\n").readlines()
        found = [*dialect.syntax.records(block), Record(len(lines), [])]
        for (start, cells), (stop, _) in itertools.pairwise(found):
            if reason := dialect.reason_to_set_aside(cells):
                counts["set aside", reason] += 1
                continue
            if stop > start + 1 and not self._given("quotes") and self._are_rows(lines[start:stop]):
                raise InputError(
                    f"{self.name}, lines {first + start + 1} to {first + stop} look like rows, but "
                    f"quotes join them into one.\n{_QUOTE_REMEDY}, or else --quotes yes."
                )
            counts["gaps", ""] = counts["set aside", "empty row"]  # They stand above a row of data.
            missing = dialect.width - len(cells)
            if (missing > 0 and not dialect.ragged) or any(cells[dialect.width :]):
                remedy = "Quote the cells that hold the delimiter, or pass the right --delimiter."
                remedy = "Complete the row, or remove it." if missing > 0 else remedy
                raise InputError(
                    f"{self.name}, line {first + start + 1} has {counted(len(cells), 'cell')}, but "
                    f"the table has {counted(dialect.width, 'column')}.\n{remedy} "
                    "If rows omit their empty last cells, pass --ragged yes."
                )
            yield Record(first + start, cells[: dialect.width] + [""] * missing)

    def _are_rows(self, lines: list[str]) -> bool:
        """Return whether the lines of a quoted cell would each be a row, if quotes were text."""
        dialect = self._dialect
        mark = None if dialect.delimiter == " " else dialect.delimiter
        rows = [list(map(str.strip, line.split(mark))) for line in lines if line.strip()]
        if len(rows) < 2 or any(len(cells) != dialect.width for cells in rows):
            return False
        numbers = [[cells[column] for column in dialect.numeric] for cells in rows]
        is_tsv_of_text = dialect.delimiter == "\t" and not dialect.numeric
        return is_tsv_of_text or all(any(row) and all(map(is_numeric, row)) for row in numbers)
