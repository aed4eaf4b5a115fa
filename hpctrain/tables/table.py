"""What every kind of table offers: its columns by name or position, and its rows in batches."""

from __future__ import annotations

import abc
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.limits import BULK_SECONDS
from hpctrain.tables.cells import Batch
from hpctrain.tables.values import Evidence, Notation, kind_of
from hpctrain.text import counted, plain_name

T = TypeVar("T")
Turns = Callable[[int], bool]  # It says whether this rank reads the batch with a given number.


def is_position(column: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", column))


def listed(names: Sequence[Any], most: int = 30) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def chained(readers: Iterable[Callable[[Turns], Iterable[T]]], mine: Turns) -> Iterator[T]:
    """Yield the turns of several readers, numbered as one sequence."""
    done = 0
    for read in readers:
        for item in read(functools.partial(lambda first, turn: mine(first + turn), done)):
            yield item
            done += 1


def match_names(wanted: Sequence[str], found: Sequence[str], where: str) -> list[int | None]:
    """Return the position in `found` of each wanted name. An exact match beats a loose one.

    No column is used twice, and columns that have the same name are matched in order.
    """
    places: dict[int, int] = {}
    for spell in (str, str.casefold, plain_name):
        groups: dict[str, tuple[list[int], list[int]]] = {}
        for side, (names, done) in enumerate(((wanted, places), (found, set(places.values())))):
            for column in (column for column in range(len(names)) if column not in done):
                groups.setdefault(spell(names[column]), ([], []))[side].append(column)
        for name, (ours, theirs) in groups.items():
            if name and ours and theirs and spell is str and len(ours) != len(theirs):
                raise InputError(
                    f"{where} has {counted(len(theirs), 'column')} named {name!r}, but the "
                    f"training data has {len(ours)}.\nGive each column a name of its own."
                )
            if len(ours) == len(theirs) and (spell is str or (name and len(ours) == 1)):
                places.update(zip(ours, theirs, strict=True))
    return [places.get(column) for column in range(len(wanted))]


def add_names(
    names: list[str], own: int, theirs: Sequence[str], index: Collection[int], where: str
) -> list[int | None]:
    """Return the position in `names` of each of a file's columns, and append the new names.

    Without a header, the first `own` columns are matched by position. An `index` is not appended.
    """
    places = match_names(theirs, names, where)
    if not any(theirs[:own]) or not any(names[:own]):
        places[:own] = range(min(own, len(theirs)))
    for column, name in enumerate(theirs):
        if places[column] is None and name and column not in index:
            places[column] = len(names)
            names.append(name)
    return places


def account(counts: Mapping[tuple[str, str], int]) -> str:
    """Say how many rows were read, used and set aside, given the sum of their batches' counts."""
    used = counts.get(("rows", "used"), 0)
    aside = {
        key[1]: count for key, count in sorted(counts.items()) if key[0] == "set aside" and count
    }
    reasons = ", ".join(counted(count, reason) for reason, count in aside.items())
    text = f"{counted(used + sum(aside.values()), 'row')} read, {used:,} used"
    return f"{text}, {sum(aside.values()):,} set aside" + f" ({reasons})" * bool(aside)


def warnings_of(name: str, counts: Iterable[tuple[str, str]]) -> list[str]:
    """Return the warnings among the counts of a table's batches."""
    return [f"warning: {name}: {text}." for topic, text in counts if topic == "warning"]


class Header:
    """The columns of a table. The last `added` ones are not in the file, but in folder names."""

    name: str
    width: int
    names: list[str] | None
    added = 0
    index: Sequence[int] = ()  # These columns hold a pandas index or R's row names.
    omits_index = False  # The file has a pandas index without a name, which is not a column.

    def column(self, wanted: str, flag: str) -> int:
        """Find the column that a user named, or numbered from 0 (-1 is the file's last)."""
        if is_position(wanted) and self.added - self.width <= int(wanted) < self.width:
            return int(wanted) + (self.width - self.added) * (int(wanted) < 0)
        for spell in (str, str.casefold, plain_name):
            names = enumerate(self.names or [])
            found = [column for column, name in names if name and spell(name) == spell(wanted)]
            if len(found) > 1:
                raise InputError(
                    f"{self.name} has {len(found)} columns named {wanted!r}.\n"
                    f"Give {flag} a position: {' or '.join(map(str, found))}."
                )
            if found:
                return found[0]
        raise InputError(
            f"{self.name} has no column {wanted!r}: {self.list_columns()}.\n"
            f"Give {flag} a name, or a position from 0 (-1 is the last)."
        )

    def guess(self, usual: Iterable[str]) -> int | None:
        """Return the column that has the earliest of the `usual` names, if any has one."""
        spelled = [(spell, list(map(spell, self.names or []))) for spell in (str, plain_name)]
        pairs = ((spell(name), names) for name in usual for spell, names in spelled)
        return next((names.index(name) for name, names in pairs if name in names), None)

    def list_columns(self) -> str:
        if self.names is None:
            return f"it has {counted(self.width, 'column')} and no header"
        return f"it has {listed(self.names)}"


class Table(Header, abc.ABC):
    form: str  # This tells the user how the file was understood.
    notation = Notation()
    numeric: Collection[int] = ()  # A reader may return these columns as floats, to save time.
    categorical: Collection[int] = ()  # It may return these columns dictionary-encoded.
    _partition: Sequence[Any] = ()

    @abc.abstractmethod
    def _turns(self, mine: Turns) -> Iterator[Batch | None]: ...

    def turns(self, mine: Turns) -> Iterator[Batch | None]:
        """Yield the batches, with None for those that are not `mine`. A batch may be empty."""
        for batch in self._turns(mine):
            if batch is not None:
                constants = [pa.repeat(value, len(batch)) for value in self._partition]
                batch.columns = [*batch.columns, *constants]
                batch.counts["rows", "used"] = len(batch)
            yield batch

    def batches(self) -> Iterator[Batch]:
        """Yield all batches that have rows. At the end, `counts` is the sum of their counts."""
        counts: Counter[tuple[str, str]] = Counter()
        for batch in self.turns(lambda _: True):
            counts.update(batch.counts if batch is not None else ())
            yield from [batch] if batch else ()
        self.counts = counts

    def add_columns(self, constants: Mapping[str, Any]) -> None:
        """Add columns that have one value in all rows, unless the file has them itself."""
        own = self.names or [""] * self.width
        if new := {name: value for name, value in constants.items() if name not in own}:
            self.names = [*own, *new]
            self.width, self._partition = len(self.names), list(new.values())
            self.added += len(new)

    @functools.cached_property
    def sample(self) -> Batch:
        """The first rows."""
        nothing = Batch([pa.array([], pa.string())] * self.width, self.titles, lambda _: self.name)
        return next(self.batches(), nothing)

    @functools.cached_property
    def evidence(self) -> list[Evidence]:
        """What each column holds in the first rows or, after `survey`, in all rows."""
        return self._evidence([self.sample])

    def survey(self, guard: Guard) -> None:
        """Gather the evidence of all rows. Collective."""
        self.numeric = {column for column in range(self.width) if self.kind(column) == "number"}
        with guard.internals.busy("inferring the columns' types", BULK_SECONDS):
            mine = self._evidence(self.turns(lambda turn: turn % guard.size == guard.rank))
        by_column = zip(*guard.allgather(mine), strict=True)
        self.evidence, self.numeric = [sum(found, Counter()) for found in by_column], ()

    def _evidence(self, batches: Iterable[Batch | None]) -> list[Evidence]:
        totals: list[Evidence] = [Counter() for _ in range(self.width)]
        for batch in filter(None, batches):
            for column, total in enumerate(totals):
                total.update(batch.evidence(column), rows=len(batch))
        return totals

    def kind(self, column: int) -> str:
        return kind_of(self.evidence[column])

    @functools.cached_property
    def titles(self) -> list[str]:
        names = enumerate(self.names or [""] * self.width)
        return [f"column {name!r}" if name else f"column {column}" for column, name in names]

    def describe(self) -> str:
        return f"{self.name}: {counted(self.width, 'column')}, {self.form}"

    def _numbered(self, columns: list[pa.Array], first: int) -> Batch:
        return Batch(
            columns, self.titles, lambda row: f"{self.name}, row {first + row}", self.notation
        )
