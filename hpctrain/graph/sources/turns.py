"""The ranks take turns to read the chunks of a file, and all report the first fault in it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from typing import TypeVar

import numpy as np

from hpctrain.errors import InputError
from hpctrain.exchange.totals import running_total
from hpctrain.guard import Guard
from hpctrain.tables.files import is_turn_of
from hpctrain.tables.table import Turns

T = TypeVar("T")
U = TypeVar("U")
S = TypeVar("S", bound=Sized)

Chunks = list[tuple[int, T]]  # Each chunk of rows follows the number of its first row.


def raise_first(guard: Guard, place: int, error: InputError | None) -> None:
    """If any rank has an error, raise on all ranks the one with the lowest `place`. Collective."""
    if guard.allreduce(np.array(error is not None), "max"):
        _, first = min(filter(None, guard.allgather((place, str(error)) if error else None)))
        raise error if error and str(error) == first else InputError(first)


@contextlib.contextmanager
def failing_together(guard: Guard) -> Iterator[None]:
    """If the block raises an InputError, raise the lowest rank's on all ranks. Collective."""
    error = None
    try:
        yield
    except InputError as raised:
        error = raised
    raise_first(guard, guard.rank, error)


def in_rounds(guard: Guard, read: Callable[[Turns], Iterator[T | None]]) -> Iterator[T | None]:
    """Yield a chunk or None in each round, so that rank order is file order. Collective."""
    turns = read(functools.partial(is_turn_of, guard.rank, guard.size))
    while True:
        with failing_together(guard):
            chunks = list(itertools.islice(turns, guard.size))
        if not guard.allreduce(np.array(bool(chunks)), "max"):
            return
        yield next((chunk for chunk in chunks if chunk is not None), None)


def numbered_rounds(
    guard: Guard, read: Callable[[Turns], Iterator[S | None]]
) -> Iterator[tuple[int, S | None, int]]:
    """Yield each of `in_rounds`, between its first row and all ranks' rows so far. Collective."""
    done = 0
    for chunk in in_rounds(guard, read):
        before, count = running_total(guard, 0 if chunk is None else len(chunk))
        yield done + before, chunk, (done := done + count)


def read_chunks(guard: Guard, read: Callable[[Turns], Iterator[S | None]]) -> tuple[Chunks[S], int]:
    """Return this rank's chunks, and the number of rows on all ranks. Collective."""
    rounds = list(numbered_rounds(guard, read))
    chunks = [(first, chunk) for first, chunk, _ in rounds if chunk is not None]
    return chunks, rounds[-1][2] if rounds else 0


def convert_chunks(guard: Guard, chunks: Chunks[T], convert: Callable[[T], U]) -> Chunks[U]:
    """Convert each chunk. All ranks raise the InputError of the earliest one. Collective."""
    converted, first, error = [], 0, None
    try:
        for first, chunk in chunks:
            converted.append((first, convert(chunk)))
    except InputError as raised:
        error = raised
    raise_first(guard, first, error)
    return converted
