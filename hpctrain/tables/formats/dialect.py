"""Working out from its first lines how a table of text was saved.

CleverCSV's sniffer finds no titles or decimal mark, and no delimiter beside URLs or vectors.
DuckDB's takes titles for the header, and skips the rows above a wide comment in silence.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.tables.formats.records import COMMENT, MOST_COLUMNS, Record, Syntax
from hpctrain.tables.settings import DELIMITERS
from hpctrain.tables.values import NO_NUMBER, PLAIN, TIME, Notation, matches
from hpctrain.text import plain_name

COMMENT_MARKS = ("#", "%", "//")
_MOST_TITLES = 20

_DIGITS = r"[-+\u2212]?(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"(?i){_DIGITS}|[-+]?inf(?:inity)?|true|false|{TIME}")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}|\[?\s*{_DIGITS}(?:,?\s+{_DIGITS})*\s*\]?")
_USUAL_NAMES = frozenset(
    "id node nodeid name label labels class category target y text sentence split src dst source "
    "destination from to srcid dstid sourceid targetid node1 node2 id1 id2 head tail "
    "user item userid itemid".split()
)


@dataclass
class Dialect:
    delimiter: str  # A space stands for any run of spaces and tabs.
    quotes: bool
    width: int
    first_line: int  # The data starts on this line, counted from 0.
    comments: str | None  # This is the value of --comments.
    top_lines: int = 0  # This many titles, comments and skipped lines stand above the data.
    header: list[str] | None = None  # These are the header's cells, just as the file has them.
    names: list[str] | None = None
    numeric: Sequence[int] = ()  # These columns hold numbers, times or vectors.
    notation: Notation = PLAIN
    ragged: bool = False
    is_trimmed: bool = False  # Each line ends in a delimiter, with nothing after it.
    warnings: list[str] = field(default_factory=list)

    @property
    def expects_comments(self) -> bool:
        return self.comments == "yes" or (self.comments is None and 0 in self.numeric)

    @property
    def syntax(self) -> Syntax:
        return Syntax(self.delimiter, self.quotes, self.expects_comments)

    def reason_to_set_aside(self, cells: list[str]) -> str | None:
        """Return why a row is not data. A row that fits the table is data even after a "#"."""
        if not cells or (cells == self.header and len(cells) > 1):
            return "repeated header" if cells else "empty row"
        if self.width > len(cells) == 1 and re.fullmatch(r"```\w*|\(\d+ rows?[ \w]*\)", cells[0]):
            return "code fence" if cells[0].startswith("`") else "row count"
        if self.comments == "no" or not cells[0].startswith(COMMENT_MARKS):
            return None
        is_prose = bool(re.match(COMMENT, f"{cells[0]}\n"))
        fits = len(cells) == self.width or (self.ragged and len(cells) > 1 and not is_prose)
        has_numbers = self.delimiter != " " and any(map(_NUMBER.fullmatch, cells[1:]))
        is_comment = not fits or (self.expects_comments and is_prose and not has_numbers)
        return "comment line" if is_comment or self.comments == "yes" else None

    def describe(self) -> str:
        marks = {mark: name for name, mark in DELIMITERS.items()}
        notes = [
            f"{marks.get(self.delimiter, repr(self.delimiter))}-separated" * (self.width > 1),
            "a header" if self.names else "no header",
            "decimal commas" * (self.notation.decimal == ","),
            "short rows filled with empty cells" * self.ragged,
            "an empty last column left out" * self.is_trimmed,
        ]
        return ", ".join(filter(None, notes))


def is_numeric(cell: str) -> bool:
    """Return whether a cell fits a column of numbers, times or vectors. Only its start counts."""
    start = cell if len(cell) < 400 else cell[:400].rstrip("eE")
    return cell in NO_NUMBER or bool(_NUMBERS.fullmatch(start.rstrip("+-, ")))


class _Trial(NamedTuple):
    """The result of splitting the sample with one delimiter."""

    delimiter: str
    rows: list[Record]
    width: int
    lead: int  # This many rows come before the first row of that width.
    odd: int  # This many later rows have another width.
    numeric: float  # This share of the cells holds numbers.


def sniff(
    name: str, lines: list[str], given: Callable[[str], Any], expected: Collection[str]
) -> Dialect:
    """`given(name)` returns a reading setting. `expected` are column names that the user gave."""
    top = skip = given("skip_rows") or 0
    quotes, pattern = given("quotes") != "no", COMMENT if given("comments") != "no" else "$"
    while top < len(lines) and re.match(rf"\s*$|{pattern}|sep=.\W*$", lines[top]):
        top += 1
    trial = _choose_delimiter("".join(lines[top:]), given("delimiter"), quotes, given("ragged"))
    wanted = set(map(plain_name, expected))
    if not given("delimiter") and _names_one_column(trial, wanted):
        trial = _choose_delimiter("".join(lines[top:]), DELIMITERS["ctrl-a"], quotes, None)
    dialect = Dialect(trial.delimiter, quotes, trial.width, top, given("comments"))
    rows = [Record(line + top, cells) for line, cells in trial.rows]
    if given("comments") == "yes":
        rows = [row for row in rows if not row.cells[0].startswith(COMMENT_MARKS)]
    if not rows:
        return dialect
    if trial.width > MOST_COLUMNS:
        raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns.\nSave it as .npy.")

    is_ragged = trial.delimiter == "\t" and trial.width > 3
    is_ragged = is_ragged and sum(1 < len(row.cells) < trial.width for row in rows) > 1
    dialect.ragged = given("ragged") == "yes" if given("ragged") else is_ragged
    first = rows[0].cells
    is_named = lines[rows[0].line].startswith('"') or wanted.intersection(map(plain_name, first))
    if is_named and len(first) == trial.width - 1 > 1 and not any(map(is_numeric, first)):
        _complete_header(rows, dialect)
    titles = 0 if given("skip_rows") is not None else _count_titles(name, rows, dialect)
    start = titles + _find_header(name, rows[titles:], dialect, given("header"), wanted)
    if dialect.names is None and given("header") != "no":
        comment = next(filter(str.strip, reversed(lines[skip:top])), "").lstrip("#%/ ")
        syntax = Syntax(dialect.delimiter)
        cells = syntax.records(syntax.tidy(comment.encode()))[0].cells
        if len(cells) == dialect.width and set(map(plain_name, cells)) & (wanted | _USUAL_NAMES):
            dialect.names = cells  # numpy.savetxt writes the header as a comment.
    is_padded = titles and len(rows[titles - 1].cells) == dialect.width
    if is_padded and dialect.names is None and 0 not in dialect.numeric:
        _ask(
            name,
            rows[titles - 1],
            "could be a title or data",
            f"--skip-rows {rows[titles].line}, or 0",
        )
    dialect.first_line = rows[start].line if start < len(rows) else len(lines)
    while any(dialect.names or ()) and not lines[dialect.first_line - 1].strip(
        f"{trial.delimiter} \n"
    ):
        dialect.first_line -= 1  # An empty row below the header is counted like any other.
    above = [line for line in lines[: dialect.first_line] if line.strip(f"{trial.delimiter} \n")]
    dialect.top_lines = len(above) - bool(dialect.names)
    body = [row.cells for row in rows[start:]]
    while body and dialect.width > 1 and not (dialect.names and dialect.names[-1]):
        if any(any(cells[dialect.width - 1 :]) for cells in body):
            break
        dialect.width, dialect.is_trimmed = dialect.width - 1, True
        dialect.names = dialect.names and dialect.names[:-1]
    dialect.notation = _find_notation(dialect, body, given("decimal"))
    return dialect


def _names_one_column(trial: _Trial, wanted: set[str]) -> bool:
    """Return whether a column's name stands alone above cells such as `5,25` or `New York`."""
    names = [plain_name("".join(row.cells)) for row in trial.rows[:1]]
    below = {plain_name(cell) for row in trial.rows[1:_MOST_TITLES] for cell in row.cells}
    is_short = trial.width > 1 and len(trial.rows[0].cells) < trial.width
    return is_short and names[0] in wanted - {""} and not wanted & below


def _complete_header(rows: list[Record], dialect: Dialect) -> None:
    """The header has one cell too few. Either rows end in a delimiter, or R has named them."""
    (line, header), body = rows[0], [row.cells for row in rows if len(row.cells) == dialect.width]
    place = f"line {line + 1} has {len(header)} names for {dialect.width} columns"
    if any(cells[-1] for cells in body):
        header.insert(0, "")
        dialect.warnings.append(f"{place}, so the first column is taken for R's row names")
        return
    is_numbered = all(cells[0] == str(number) for number, cells in enumerate(body, 1))
    if is_numbered and not plain_name(header[0]).endswith("id"):
        dialect.warnings.append(f"{place}, so the empty last column is left out")
    header.append("")


def _choose_delimiter(text: str, delimiter: str | None, quotes: bool, ragged: str | None) -> _Trial:
    best, uneven, block, spaced = None, None, text.encode(), text.replace("\t", "\t ")
    for mark in () if delimiter else DELIMITERS.values():
        if mark not in spaced or (mark == " " and best):
            continue
        trial = _try(block, Syntax(mark, quotes), ragged)
        body = len(trial.rows) - trial.lead
        is_even = trial.odd <= body // 5 + 1 or (mark == "\t" and trial.width > 3)
        if mark != " " and trial.width > 3 and trial.numeric > 0.2:
            uneven = uneven or trial  # Its rows are refused with their lines, unless --ragged yes.
        if trial.width < 2 or not is_even or trial.lead > min(_MOST_TITLES, 3 * body):
            continue
        if mark == " " and not trial.numeric and (trial.odd or trial.lead > 1):
            continue  # This is a single column of phrases.
        is_better = best is None or (
            (trial.numeric > 0 == best.numeric and trial.odd <= best.odd)
            or (trial.lead + trial.odd < best.lead + best.odd and trial.numeric >= best.numeric)
        )
        best = trial if is_better else best
    return best or uneven or _try(block, Syntax(delimiter or ",", quotes), ragged)


def _try(block: bytes, syntax: Syntax, ragged: str | None) -> _Trial:
    # The sample may end inside quotes. A real fault is reported when it is read.
    whole, delimiter = syntax.whole_rows(block), syntax.delimiter
    rows = [row for row in syntax.records(syntax.tidy(whole)) if row.cells]
    if len(rows) < 2 and whole != block:
        return _try(block, Syntax(delimiter), ragged)
    data = [row for row in rows if not row.cells[0].startswith(COMMENT_MARKS)] or rows
    counts = Counter(len(row.cells) for row in data)
    width = max(counts, key=lambda length: (counts[length], length), default=1)
    if ragged == "yes" or (delimiter == "\t" and width > 3):
        width = max(length for length, count in counts.items() if count > 1 or length == width)
    lead = next((number for number, row in enumerate(data) if len(row.cells) == width), 0)
    odd = sum(len(row.cells) != width for row in data[lead:])
    sample = [cell for row in data[lead:][-50:] for cell in row.cells[:200]]
    numeric = sum(bool(_NUMBERS.fullmatch(cell[:400])) for cell in sample) / max(1, len(sample))
    return _Trial(delimiter, rows, width, lead, odd, numeric)


def _count_titles(name: str, rows: list[Record], dialect: Dialect) -> int:
    """Count the rows at the top that are too narrow or too wide to belong to the table."""
    width = dialect.width
    for number, (line, cells) in enumerate(rows[: _MOST_TITLES + 1]):
        filled = [cell for cell in cells if cell]
        is_apart = number + 1 < len(rows) and rows[number + 1].line > line + 1 and cells[1:] == [""]
        is_padded = (width > 2 or is_apart) and filled == cells[:1] and not is_numeric(cells[0])
        fits = len(cells) == width or (dialect.ragged and width / 2 < len(cells) < width)
        if fits and not is_padded:
            break
        below = rows[number + 1].cells if number + 1 < len(rows) else []
        is_header = len(cells) == width - 1 > 1 and not any(map(is_numeric, cells))
        if is_header and dialect.delimiter != " " and any(map(is_numeric, below)):
            _complete_header(rows[number:], dialect)
            break
        if all(map(is_numeric, filled)):
            raise InputError(
                f"{name}, line {line + 1} has {len(cells)} cells, but most rows have {width}.\n"
                f"Correct the line, or skip it with --skip-rows {line + 1}."
            )
    return number


def _find_header(
    name: str, rows: list[Record], dialect: Dialect, header: str | None, wanted: set[str]
) -> int:
    """Set the columns' names if a row gives them, and return the index of the first data row."""
    width, usual = dialect.width, _USUAL_NAMES
    later = [row.cells for row in rows[min(_MOST_TITLES, len(rows) // 2) :][:500]]
    later = [cells for cells in later if cells != rows[0].cells] or later  # Headers may repeat.
    later = [cells for cells in later if not cells[0].startswith(COMMENT_MARKS)] or later
    columns = [list(filter(None, cells)) for cells in itertools.zip_longest(*later)][:width][:2000]
    shares = (sum(map(is_numeric, cells)) / max(1, len(cells)) for cells in columns)
    dialect.numeric = numeric = [column for column, share in enumerate(shares) if share >= 0.9]

    def numeric_cells(cells: list[str]) -> list[str]:
        return [cells[column] for column in numeric if column < len(cells) and cells[column]]

    def is_wordy(cells: list[str]) -> bool:
        """Return whether most cells in the numeric columns hold words. A typo is not enough."""
        is_units = width > 1 and cells is not rows[0].cells and {*cells, ""} == {"-", ""}
        return is_units or 2 * sum(map(is_numeric, found := numeric_cells(cells))) < len(found)

    def is_usual(cells: list[str]) -> bool:
        names = set(map(plain_name, cells))
        return len(names & usual) >= min(2, width) or bool(names & wanted)

    def is_data(cells: list[str]) -> bool:
        """Return whether a row has a mistyped number, or a category that occurs below."""
        is_typo = any(re.match(r"[^a-zA-Z]*\d|#", cell) for cell in numeric_cells(cells))
        pairs = zip(cells, columns, strict=False)
        recurs = any(cell in below and not is_numeric(cell) for cell, below in pairs)
        is_wide = any(cells[width:])
        return (is_typo or recurs or is_wide) and not (
            is_usual(cells) or dialect.reason_to_set_aside(cells)
        )

    if header == "no":
        return 0
    start = next((index for index, row in enumerate(rows) if not is_wordy(row.cells)), len(rows))
    if not start:
        full = next((index for index, row in enumerate(rows[:_MOST_TITLES]) if all(row.cells)), 0)
        if full and is_usual(rows[full].cells):  # A spreadsheet has padded the titles above it.
            start = full + 1
        elif header != "yes" and not _is_header(name, rows, numeric, is_usual(rows[0].cells)):
            return 0
    elif start > _MOST_TITLES:
        _ask(name, rows[0])
    start = next((index for index in range(1, start) if is_data(rows[index].cells)), max(start, 1))
    # Of several rows of text, such as a title, names and units, take the likeliest names.
    above = [row.cells for row in rows[:start] if len(row.cells) == width] or [rows[0].cells]
    dialect.header = cells = max(
        reversed(above),
        key=lambda cells: (len(set(map(plain_name, cells)) & (wanted | usual)), all(cells)),
    )
    below = itertools.dropwhile(lambda row: row.cells is not cells, rows[:start])
    for line, units in itertools.islice(below, 1, None):
        if not dialect.reason_to_set_aside(units):
            dialect.warnings.append(f"line {line + 1} has words for numbers, so it is set aside")
    dialect.names = [cells[0].lstrip("#% "), *cells[1:], *[""] * width][:width]
    return start


def _is_header(name: str, rows: list[Record], numeric: list[int], is_usual: bool) -> bool:
    """Judge a first row in which no word stands above a column of numbers."""
    first = rows[0].cells
    body = [row.cells for row in rows[1:] if row.cells != first or not is_usual]
    tail = first[first.index("0") :] if "0" in first else []
    if len(tail) > max(2, len(first) - 3) and tail == list(map(str, range(len(tail)))):
        if len(tail) < 5 and all(cell.isdigit() for row in body for cell in row[-len(tail) :]):
            _ask(name, rows[0])
        return True  # pandas numbers the columns that have no names.
    if first[0] == "" and first[1:] in (["0"], ["0", "1"]) and body and body[0][0] == "0":
        return True
    seen = {cell for row in body for cell in row}
    if is_usual and not seen.intersection(filter(None, first)):
        return True
    years = [int(cell) for cell in first if re.fullmatch(r"(19|20)\d\d", cell)]
    if len(years) > 2 and {abs(b - a) for a, b in itertools.pairwise(years)} == {1}:
        _ask(name, rows[0])
    if any(first[column] for column in numeric if column < len(first)) or seen.intersection(first):
        return False
    if any(len(cell) > 40 or _NUMBER.fullmatch(cell) for cell in first):
        return False
    shapes = {re.sub(r"\d+", "0", cell) for cell in seen}  # "p17" has the shape of "p3".
    if all(re.sub(r"\d+", "0", cell) in shapes for cell in first):
        return False
    _ask(name, rows[0])


def _ask(
    name: str, row: Record, doubt: str = "could be a header or data", flag: str = ""
) -> NoReturn:
    shown = ", ".join(repr(cell[:30]) for cell in row.cells[:4])
    flag = flag or f"--header {name.rpartition('/')[2]}=yes, or =no"
    place = f"{name}, line {row.line + 1}"
    raise InputError(f"{place} ({shown}) {doubt}.\nPass {flag}.")


def _find_notation(dialect: Dialect, body: Sequence[list[str]], given: str | None) -> Notation:
    """Find the decimal mark. A number such as 1.234 or 1,234 proves nothing by itself."""
    cells = pa.array([cell for row in body for cell in row], pa.string())
    sign, groups, end = r"[-+\x{2212}]?", r"[1-9]\d{0,2}", r"\d+(e[-+]?\d+)?"
    commas = matches(cells, rf"{sign}(\d*|\d{{1,3}}([.\pZ]\d{{3}})+),{end}")
    points = matches(cells, rf"{sign}[\d,]*\.{end}")
    proves_comma = (commas & ~matches(cells, rf"{sign}{groups}(,\d{{3}})+")).sum()
    proves_point = (points & ~matches(cells, rf"{sign}{groups}(\.\d{{3}})+")).sum()
    if given == "comma" or (proves_comma >= max(1, proves_point) and not given):
        return Notation(",", "." if given or not proves_point else "")
    if given or proves_point:
        return Notation(".", "," if given or not proves_comma else "")
    if not points.any():
        return Notation("," if dialect.delimiter == ";" and not commas.any() else ".")
    # Where semicolons separate the cells, or 782 stands beside 2.413, the point may group digits.
    is_mixed = points.sum() >= 10 and any(
        any(re.fullmatch(r"[1-9]\d\d", cell) for cell in column)
        and any("." in cell for cell in column)
        for column in zip(*body, strict=False)
    )
    if dialect.delimiter == ";" or is_mixed or commas.any():
        return Notation("")
    if dialect.delimiter != "," and points.sum() >= 10:
        dialect.warnings.append("points, as in 1.234, are taken for decimal marks (--decimal)")
    return Notation(".")
