"""Printing messages, and formatting ranks, sizes and tables for them."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TextIO

# A stream raises these if it is broken, closed or None.
STREAM_ERRORS = (OSError, ValueError, AttributeError)
# These get the text of each `say` and `show`, and the stream to which it was written.
LISTENERS: list[Callable[[str, TextIO], None]] = []
_MOST_SPANS = 16


def say(message: str) -> None:
    """Write a message to stderr in one piece, so that a launcher cannot interleave it."""
    with contextlib.suppress(*STREAM_ERRORS):
        sys.stdout.flush()
    with contextlib.suppress(*STREAM_ERRORS):
        sys.stderr.write(f"hpctrain: {message.rstrip()}\n")
        sys.stderr.flush()
    for listener in tuple(LISTENERS):
        listener(message, sys.stderr)


def plain_name(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def show(*lines: object) -> None:
    """Print lines and flush them. The program continues if the reader, such as `head`, has quit."""
    try:
        print(*lines, sep="\n", flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
    for listener in tuple(LISTENERS):
        listener("\n".join(map(str, lines)), sys.stdout)


def name_numbers(numbers: Iterable[int]) -> str:
    """Return the numbers as ranges, such as "0-2,4-63"."""
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return text such as "ranks 0-2,4". A long list is cut short, and its length is given."""
    distinct = set(ranks)
    spans = name_numbers(distinct).split(",")
    if len(spans) > _MOST_SPANS:
        return f"ranks {','.join(spans[:_MOST_SPANS])},... ({len(distinct):,} in all)"
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {','.join(spans)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return indented lines with the cells aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
