"""The flags that settle what a text file leaves ambiguous."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpctrain.settings import COUNT_OR_ZERO, choice, setting

DELIMITERS = {
    "tab": "\t",
    "semicolon": ";",
    "pipe": "|",
    "comma": ",",
    "ctrl-a": "\1",
    "space": " ",
}


def _by_file(parse: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse_pair(text: str) -> tuple[str, Any]:
        found = re.fullmatch(r"(?s)(?:(.+)=)?(.+)", text)
        return (found[1] or "", parse(found[2])) if found else ("", parse(text))

    return parse_pair


def _delimiter(text: str) -> str:
    text = (DELIMITERS | {r"\t": "\t", "::": "\1"}).get(text, text)
    if len(text.encode()) != 1 or text in '"\r\n':
        raise ValueError(f"needs one character, or one of {', '.join(DELIMITERS)}, not {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise ValueError(f"needs an encoding such as cp1252 or gb18030, not {text!r}") from None
    return codecs.lookup(text).name


def _reading(parse: Callable[[str], Any], text: str, form: str) -> Any:
    return setting(
        (), _by_file(parse), text, may_change_on_resume=True, many=True, metavar=f"[FILE=]{form}"
    )


_YES_OR_NO = choice("yes", "no")
ByFile = tuple[tuple[str, Any], ...]


@dataclass
class ReadingSettings:
    """Each is detected from the file by default. FILE=VALUE applies to a single file."""

    header: ByFile = _reading(_YES_OR_NO, "whether the first row names the columns", "yes|no")
    delimiter: ByFile = _reading(_delimiter, "the character that separates the cells", "X")
    decimal: ByFile = _reading(choice("point", "comma"), "the decimal mark", "point|comma")
    skip_rows: ByFile = _reading(COUNT_OR_ZERO, "the number of lines to skip at the top", "N")
    encoding: ByFile = _reading(_encoding, "the encoding of text that is not Unicode", "NAME")
    quotes: ByFile = _reading(
        choice("yes", "no", "backslash"),
        'whether " quotes a cell, and whether a backslash escapes it there',
        "yes|no|backslash",
    )
    ragged: ByFile = _reading(_YES_OR_NO, "whether rows omit their empty last cells", "yes|no")
    comments: ByFile = _reading(_YES_OR_NO, "whether #, % or // starts a comment line", "yes|no")
    date_order: ByFile = _reading(
        choice("dmy", "mdy", "ymd"), "how to read 01/02/24", "dmy|mdy|ymd"
    )

    def for_file(self, name: str, file: str) -> Any:
        """Return the most specific value that the setting `name` has for a file, or None."""
        fitting = [
            (len(ending), value)
            for ending, value in getattr(self, name)
            if not ending or f"/{file}".endswith(f"/{ending.lstrip('./')}")
        ]
        return max(reversed(fitting), key=lambda pair: pair[0])[1] if fitting else None


def _text(text: str, metavar: str = "COLUMN", many: bool = False) -> Any:
    return setting(
        () if many else None, str, text, may_change_on_resume=True, many=many, metavar=metavar
    )


@dataclass
class TableSettings(ReadingSettings):
    """Most may change on a resume, because a resume compares a digest of the rows."""

    label: str | None = _text("the column of labels")
    valid: tuple[str, ...] = _text("validation data", "FILE", many=True)
    test: tuple[str, ...] = _text("test data", "FILE", many=True)
    id: str | None = _text('the column to copy to the predictions (the column "id")')
    ignore: tuple[str, ...] = _text("a column to leave out of the features", many=True)
    categorical: tuple[str, ...] = _text("a column whose numbers are categories", many=True)
    task: str | None = setting(None, ("classes", "regression"), "what the labels are (inferred)")
    strip_label: str | None = _text("characters to remove from both ends of labels", "CHARS")
