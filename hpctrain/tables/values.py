"""Converting an Arrow array to numbers, times or text, and judging which of them it holds."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from datetime import datetime, timezone
from typing import Any, NamedTuple

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NO_TEXT = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N"})
NO_NUMBER = NO_TEXT | {"None", "none", "na", "NAN", "<NA>", "NaT", "-"}
DAY = 86_400  # This is its number of seconds.
UNCLEAR = "?"  # This is the order of dates that contradict each other.
TRUTHS = {"true": "1", "false": "0"}

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"\d{{4}}[-/.] ?{_DAY}[-/.] ?{_DAY}\.?|{_DAY}[-/.] ?{_DAY}[-/.] ?\d{{4}}\.?|"
    rf"{_DAY}[-/]{_DAY}[-/]\d\d|"
    rf"\d\d\.\d\d\.\d\d|([a-z]+,? )?(\d\d?[a-z.]*[- ]{_MONTH}|{_MONTH} \d\d?[a-z]*),?[- ]\d{{2,4}}"
    rf"|\d\d/?{_MONTH}/?\d{{4}}|\d{{4}}年{_DAY}月{_DAY}日"
)
_ZONES = {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "CDT": -5}
_ZONES |= {"MST": -7, "MDT": -6, "PST": -8, "PDT": -7}  # CST, IST and BST have several meanings.
_ZONE = rf"( ?(z|utc|gmt|{'|'.join(_ZONES)}|[-+]\d\d:?\d*))?"
CLOCK = rf"([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)?( ?[ap]m)?{_ZONE}"
TIME = (
    rf"({_DATE})((t|:|,? ){CLOCK})?|{CLOCK}|\d{{8}}t\d{{6}}{_ZONE}|"
    rf"[a-z]+ {_MONTH} +\d\d? {CLOCK} \d{{4}}"
)
_DOTTED_MONTH = r"(0?[1-9]|1[0-2])\.(19|20)\d\d"
_TIME_OR_MONTH = rf"{TIME}|(19|20)\d\d-(0[1-9]|1[0-2])|({_MONTH}[- ]|(0?[1-9]|1[0-2])/)(19|20)\d\d"
_EPOCH = datetime(1970, 1, 1)
_ENTRY = r"[-+]?[\d.]+(e[-+]?\d+)?"
_PATTERNS = {  # A cell has the first kind that fits. "$3" is meant as a number, and so is refused.
    "number": r"[-+($€£¥ ]*\d+([.,'\s\pZ]\d{3})*([.,]\d+)?[-)%$€£¥\pZ]*",
    "time": _TIME_OR_MONTH,
    "vector": rf"\[\s*{_ENTRY}\s*\]|\[?\s*{_ENTRY}([\s,]+{_ENTRY})+\s*\]?",
}
# Numbers and dates in a spelling that is not known still look like this.
_FIGURE = rf"\W*({_MONTH}\W)?\d+(\W+(\pL+\W+)?\d+)*( ?[a-z]{{1,2}})?\W*"
_OTHER_SPELLING = r"(?i)^(-?\d|true|false| )| $|[^ -~]"  # Other texts have one spelling only.
_DATE_ORDERS = {
    "dmy": r"((1[3-9]|[23]\d)[-/]\d\d?[-/]|\d\d?\. ?\d\d?\.).*",
    "mdy": r"\d\d?[-/](1[3-9]|[23]\d)[-/].*",
}

# Counts of a column's cells by what they look like. The counts of several batches can be added.
Evidence = Counter[Any]


class Notation(NamedTuple):
    """How a file writes its values."""

    decimal: str = "."  # It is empty if the file could mean either 1.234 or 1234 by "1.234".
    thousands: str = ""
    date_order: str | None = None  # This is "dmy", "mdy" or "ymd", for dates such as 01/02/2024.
    has_nulls: bool = False  # The format marks missing values, so the text "NA" is a value.
    has_types: bool = False  # The format declares the columns' types, so the text "7" is text.


PLAIN = Notation()


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def is_list(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_spark_vector(array: pa.Array) -> bool:
    return pa.types.is_struct(array.type) and {"type", "values"} <= {
        part.name for part in array.type
    }


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each whole text matches `pattern`, in any letter case."""
    return as_numpy(pc.match_substring_regex(texts, f"(?i)^(?:{pattern})$").fill_null(False))


def blank(texts: pa.Array, words: frozenset[str]) -> pa.Array:
    """Return `texts` with null in place of `words`."""
    return pc.if_else(pc.is_in(texts, pa.array(words, texts.type)), None, texts)


def as_text(array: pa.Array) -> pa.Array:
    """Return any column as text. A whole number becomes "7", even if its type is a float."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
        whole = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), 2.0**63))
        integers = pc.cast(pc.if_else(whole, array, 0), pa.int64(), safe=False)
        return pc.if_else(whole, integers.cast(pa.string()), array.cast(pa.string()))
    return array.cast(pa.string())


def canonical(texts: pa.Array, decimal: str = ".") -> pa.Array:
    """Give equal values one spelling: "7" for "7.0" and "7.0e+00", and "true" for "TRUE"."""
    if not pc.match_substring_regex(texts, _OTHER_SPELLING).true_count:
        return texts
    texts = pc.utf8_normalize(pc.utf8_trim_whitespace(texts), "NFC")
    texts = pc.replace_substring(texts, "\xa0", " ")
    texts = pc.if_else(matches(texts, "true|false"), pc.utf8_lower(texts), texts)
    if (is_float := matches(texts, r"-?\d(\.\d+)?e[-+]\d\d?")).any():  # numpy.savetxt writes these.
        floats = as_text(pc.if_else(is_float, texts, None).cast(pa.float64()))
        texts = pc.if_else(is_float, floats.cast(texts.type), texts)
    mark = re.escape(decimal or ".")
    return pc.replace_substring_regex(texts, rf"^(-?\d+)(?:\.0|{mark}0+)$", r"\1")


def parse_numbers(array: pa.Array, notation: Notation = PLAIN) -> tuple[Any, np.ndarray]:
    """Return float64 values, with NaN for missing cells, and the indices of the wrong cells."""
    if array.type == pa.float64():
        return as_numpy(array.fill_null(np.nan)), np.empty(0, np.int64)
    if is_text(array):  # A failing cast is slow, so the usual reason for it is removed first.
        array = pc.if_else(pc.equal(array, ""), None, array)
        array = array if notation.decimal == "." else _with_decimal_points(array, notation)
    try:
        with contextlib.suppress(pa.ArrowInvalid):
            return as_numpy(pc.cast(array, pa.float64(), safe=False)), np.empty(0, np.int64)
        array = blank(pc.utf8_trim_whitespace(array.cast(pa.string())), NO_NUMBER)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # It holds neither numbers nor text.
        return np.full(len(array), np.nan), np.flatnonzero(as_numpy(pc.is_valid(array)))
    with contextlib.suppress(pa.ArrowInvalid):
        return as_numpy(pc.cast(array, pa.float64())), np.empty(0, np.int64)
    array = _with_decimal_points(array, notation) if notation.decimal == "." else array
    array = pc.replace_substring_regex(array, r"\b[\x{a0}\x{202f}\x{2019}'](\d{3})", r"\1")
    for pattern, plain in ((r"^\+", ""), ("\u2212", "-"), ("^true$", "1"), ("^false$", "0")):
        array = pc.replace_substring_regex(array, f"(?i){pattern}", plain)
    fits = matches(array, r"-?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)")
    values = as_numpy(pc.cast(pc.if_else(fits, array, None), pa.float64()))
    return values, np.flatnonzero(~fits & as_numpy(pc.is_valid(array)))


def _with_decimal_points(texts: pa.Array, notation: Notation) -> pa.Array:
    if mark := notation.thousands:
        pattern = rf"[-+\x{{2212}}]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{notation.decimal}]\d*)?"
        texts = pc.if_else(matches(texts, pattern), pc.replace_substring(texts, mark, ""), texts)
    if notation.decimal != ".":  # Any point that is left is wrong, so the cell must not parse.
        texts = pc.replace_substring(texts, ".", "!")
    return pc.replace_substring(texts, ",", ".") if notation.decimal == "," else texts


def parse_times(array: pa.Array, date_order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return seconds since 1970, with NaN for missing cells, and the indices of the wrong cells."""
    kinds = [pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.time64("us"), pa.duration("us")]
    if not pa.types.is_temporal(array.type):
        array, kinds = _with_slashed_months(blank(as_text(array), NO_NUMBER)), kinds[:2]
    for kind in kinds[2:] if pa.types.is_time(array.type) else kinds:
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return as_numpy(array.cast(kind, safe=False).cast(pa.int64())) / 1e6, np.empty(0, int)
    encoded = pc.dictionary_encode(as_text(array), null_encoding="encode")
    distinct = [_parse_time(text, date_order) for text in encoded.dictionary.to_pylist()]
    seconds = np.array(distinct)[as_numpy(encoded.indices)]
    return seconds, np.flatnonzero(np.isnan(seconds) & as_numpy(pc.is_valid(array)))


def are_clocks(seconds: np.ndarray) -> np.ndarray:
    """Return which times have no date. A zone may move them by up to a day."""
    return abs(seconds) < 2 * DAY


def _with_slashed_months(texts: pa.Array) -> pa.Array:
    """Write 12.2023 as 12/2023 if all cells have that form, which numbers hardly do by chance."""
    if not matches(texts[:99], _DOTTED_MONTH).any():
        return texts
    is_months = matches(blank(texts, NO_NUMBER).drop_null(), _DOTTED_MONTH).all()
    return pc.replace_substring(texts, ".", "/") if is_months else texts


def _parse_time(text: str | None, date_order: str | None) -> float:
    if text is None or not re.fullmatch(_TIME_OR_MONTH, text, re.IGNORECASE):
        return np.nan
    text = re.sub(r"^(\d+)[-/.年] ?(\d+)[-/.月] ?(\d+)[.日]?", r"\1/\2/\3", text.upper())
    text = re.sub(r"(?<=/\d{4}):", " ", text)  # Web servers' logs have a colon after the date.
    parts = re.match(r"(\d\d?)/(\d\d?)/(\d+)", text)
    order = (date_order or "") if parts else ""
    with contextlib.suppress(ValueError, OverflowError):
        first = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"}
        time = dateutil.parser.parse(text, default=_EPOCH, tzinfos=_zone, **first)
        # dateutil swaps the day and the month if they do not fit the order.
        if not parts or ("d" in order and time.day == int(parts[1 + order.index("d")])):
            return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()
    return np.nan


def _zone(name: str, offset: int | None) -> int | None:
    return 3600 * _ZONES[name] if name in _ZONES else offset


def gather_evidence(array: pa.Array, notation: Notation) -> Evidence:
    """Count the cells of each kind, and note what else the column's type depends on."""
    is_vector = is_list(array) and not len(parse_numbers(array.flatten()[:1])[1])
    if is_vector or is_spark_vector(array):
        return Counter(dict.fromkeys(("cells", "vector"), len(array) - array.null_count))
    if pa.types.is_nested(array.type):
        return Counter(cells=len(array), distinct=1)
    is_untyped = is_text(array) and not notation.has_types
    if is_untyped and len(array) > 9 and (months := _with_slashed_months(array)) is not array:
        return gather_evidence(months, notation) + Counter({"dotted months": 1})
    if is_untyped and matches(array[:9], _ENTRY).any():  # Counting distinct floats would be slow.
        numbers, wrong = parse_numbers(array, notation)
        if not len(wrong) and (numbers > np.floor(numbers)).any():
            array = pa.array(numbers, from_pandas=True)
    if pa.types.is_floating(array.type):
        cells, few = len(array) - array.null_count, pc.count_distinct(array[:1000]).as_py()
        return Counter({"cells": cells, "number": cells, "distinct": few, "distinct number": few})
    distinct, counts = pc.value_counts(array.drop_null()).flatten()
    numbers, wrong = parse_numbers(distinct, notation)
    counts, texts = as_numpy(counts), pa.nulls(len(distinct), pa.string())
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        texts = as_text(distinct)
    is_unknown = np.isin(np.arange(len(distinct)), wrong)
    masks = {"cells": is_unknown | ~np.isnan(numbers), "unparsed": is_unknown.copy()}
    for kind, pattern in _PATTERNS.items():
        masks[kind] = is_unknown & matches(texts, pattern) if len(wrong) else is_unknown
        is_unknown = is_unknown & ~masks[kind]
    if pa.types.is_temporal(array.type):  # As text, a duration looks like a number.
        masks["time"], masks["number"] = masks["cells"], ~masks["cells"]
    masks["number"] = masks["number"] | ~np.isnan(numbers)
    masks |= {"truth": matches(texts, "true|false"), "long": matches(texts, r"-?\d{16,20}")}
    masks["figure"] = matches(texts, _FIGURE)
    found: Evidence = Counter({kind: int(counts[mask].sum()) for kind, mask in masks.items()})
    found.update({f"distinct {kind}": int(masks[kind].sum()) for kind in _PATTERNS})
    found.update(distinct=len(distinct), absent=int((~masks["cells"]).sum()))
    if notation.has_types and is_text(array):
        known = numbers[~np.isnan(numbers)]
        found.update(typed=len(distinct), fraction=int((known != np.floor(known)).sum()))
        found["equal"] = len(known) - len(np.unique(known))  # Examples are "1.1" and "1.10".
    if found["time"]:
        for order, pattern in _DATE_ORDERS.items():
            found[order] = int(matches(texts, pattern).sum())
        short = texts.filter(matches(texts, r"\d\d[-/.]\d\d[-/.][0-3]\d( .*)?")).to_pylist()
        if not found["mdy"] and len({t[6:8] for t in short}) > 2 * len({t[:2] for t in short}):
            found.update(dmy=1, mdy=1)  # Years vary less than days, so 23-12-18 may be 2023.
        seconds = parse_times(distinct, notation.date_order or date_order_of(found) or "dmy")[0]
        is_time, found["clock"] = ~np.isnan(seconds), int(counts[are_clocks(seconds)].sum())
        years = seconds[is_time].astype("datetime64[s]").astype("datetime64[Y]")
        starts = years.astype("datetime64[s]").astype(np.int64).repeat(counts[is_time])
        found.update(starts.tolist())  # An integer key is the first second of a year.
    return found


def date_order_of(*columns: Evidence) -> str | None:
    """Return the order of day and month that dates such as 31/01/2024 prove, or UNCLEAR."""
    shown = [order for order in _DATE_ORDERS if any(evidence[order] for evidence in columns)]
    return UNCLEAR if len(shown) > 1 else next(iter(shown), None)


def doubt_about_text(evidence: Evidence) -> str | None:
    """Say why a column of text may have been meant as numbers or times, if there is a reason."""
    if evidence["number"] > 4 * evidence["unparsed"] > 0:
        return "has words among its numbers"
    is_figures = evidence["figure"] > 0.8 * evidence["cells"] and evidence["distinct"] > 20
    return "has text that looks like numbers or dates" if is_figures else None


def are_truths(evidence: Evidence) -> bool:
    """Return whether a column holds only true and false."""
    return evidence["truth"] == evidence["cells"] > 0


def vector_width(evidence: Evidence) -> int:
    """Return the usual length of a column's vectors, or 0 if it holds single values."""
    widths = [key for key in evidence if isinstance(key, tuple) and kind_of(evidence) == "vector"]
    return max(sorted(widths), key=lambda key: evidence[key], default=("width", 0))[1]


def kind_of(evidence: Evidence, version: int = 2) -> str:
    """Return "number", "time", "vector" or "text". A few typos do not make a column text.

    Version 1 of the schema had no times, so 12.2023 was a number. It saw a typo only among many
    distinct numbers.
    """
    kind, cells = max(_PATTERNS, key=lambda kind: evidence[kind]), evidence["cells"]
    others = cells - evidence[kind]
    distinct_others = evidence["distinct"] - evidence["absent"] - evidence[f"distinct {kind}"]
    is_rare = version > 1 and (100 * others <= cells or (others <= 3 and 4 * others < cells))
    if kind == "number" and evidence["typed"] and (evidence["equal"] or not evidence["fraction"]):
        return "text"
    fits = not others or is_rare or 20 * distinct_others < evidence["distinct"]
    if kind == "time" and version == 1:
        return "number" if evidence["dotted months"] else "text"
    return kind if fits else "text"
