"""The files of a split, the sharing of their reading among ranks, and the count of their rows."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from hpctrain.errors import InputError
from hpctrain.guard import Guard, agreement
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats import libsvm, streams
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.settings import ReadingSettings, TableSettings
from hpctrain.tables.table import Table, Turns, account, listed
from hpctrain.text import say, show

Reader = Callable[[Table, Turns], Iterable[Batch | None]]

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SIDE_FILES = (".weight", ".query", ".group", ".crc", ".md", ".names")


class Chunk(NamedTuple):
    file: int
    turn: int
    first: int  # This is the number of its first row, counted over all files.
    rows: int


class Files:
    """Several tables, read as one. A folder stands for its files, in the order of their names."""

    def __init__(self, paths: Sequence[str | Path], settings: ReadingSettings, *named: str | None):
        found = [pair for path in map(Path, paths) for pair in files_in(path)]
        self.paths, self._partitions = [path for path, _ in found], [keys for _, keys in found]
        self._settings, self._named, self._given = settings, named, set(map(Path, paths))
        self._open: dict[int, Table] = {}
        self._counts: dict[int, Counter[tuple[str, str]]] = {}

    def table(self, file: int) -> Table:
        if file not in self._open:
            self._open = {file: open_table(self.paths[file], self._settings, self._named)}
            if not isinstance(self._open[file], libsvm.LibSvm):
                self._open[file].add_columns(self._partitions[file])
        return self._open[file]

    @functools.cached_property
    def first(self) -> Table:
        """The first table that has rows."""
        tables = map(self.table, range(len(self.paths)))
        if (found := next((table for table in tables if len(table.sample)), None)) is None:
            raise InputError(f"there are no rows in {self.paths[0]}.\nCheck the file.")
        return found

    def my_batches(self, guard: Guard, read: Reader) -> Iterator[tuple[tuple[int, int], Batch]]:
        """Yield this rank's batches with their file and turn. Ranks may share a file."""
        sizes, self._counts = list(map(streams.stored_size, self.paths)), {}
        team_size = max(1, guard.size // len(sizes))
        loads = [0] * (guard.size // team_size)
        for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
            team = loads.index(min(loads))
            loads[team] += sizes[file] + 1
            if guard.rank // team_size == team:
                mine = functools.partial(is_turn_of, guard.rank % team_size, team_size)
                for turn, batch in enumerate(read(self.table(file), mine)):
                    yield from [((file, turn), batch)] if batch else ()
                    self._count(file, [batch])

    def in_order(self, guard: Guard, read: Reader) -> Iterator[Batch | None]:
        """Yield a batch or None in each round, so that rank order is row order. Collective."""
        mine = functools.partial(is_turn_of, guard.rank, guard.size)
        for file in range(len(self.paths)):
            turns = iter(read(self.table(file), mine))
            while batches := list(itertools.islice(turns, guard.size)):
                yield next(filter(None, batches), None)
                self._count(file, batches)
        report = self.report(guard)
        if guard.rank == 0:
            show(report)

    def _count(self, file: int, batches: Iterable[Batch | None]) -> None:
        for batch in batches:
            self._counts.setdefault(file, Counter()).update(() if batch is None else batch.counts)

    def report(self, guard: Guard) -> str:
        """Print the warnings about what has been read, and account for the rows. Collective."""
        by_file: dict[int, Counter[tuple[str, str]]] = {}
        for file, counts in itertools.chain(*map(dict.items, guard.allgather(self._counts))):
            by_file.setdefault(file, Counter()).update(counts)
        warnings: dict[str, list[Path]] = {}
        for file, counts in sorted(by_file.items()):
            for (topic, name), count in counts.items():
                if topic == "lacks":
                    text = f"the feature {name!r} is absent, so it is missing in every row"
                elif topic == "unknown" and count > counts["known", name]:
                    text = f"most categories of {name!r} are not in the training data"
                elif topic == "warning":
                    text = name
                else:
                    continue
                warnings.setdefault(text, []).append(self.paths[file])
        folders = {(path.parent, path.suffix) for path in self.paths if path not in self._given}
        for folder, ending in sorted(folders) if guard.rank == 0 else ():
            for path in folder.glob(f"_*{ending}") if ending else ():
                warnings.setdefault('it is not read, as its name starts with "_"', []).append(path)
        for text, paths in warnings.items() if guard.rank == 0 else ():
            say(f"warning: {listed(paths, 1)}: {text}.")
        total = sum(by_file.values(), Counter[tuple[str, str]]())
        notes = [note for topic, note in total if topic == "note"]
        unseen = [
            f"{name!r} ({share:.0%})"
            for (topic, name), count in total.most_common()
            if topic == "unknown"
            and (share := count / max(1, count + total["known", name])) >= 0.01
        ]
        notes += [f"categories that training has not seen: {listed(unseen, 5)}"] * bool(unseen)
        return f"{listed(self.paths, 1)}: {account(total)}" + f"; {listed(notes)}" * bool(notes)


def open_splits(
    guard: Guard, train: Sequence[Path], settings: TableSettings, *named: str | None
) -> dict[str, Files]:
    """Return the files of each split. `named` are more columns that the user gave. Collective."""
    given: dict[str, Sequence[Any]] = {"train": train, "val": settings.valid, "test": settings.test}
    for path in itertools.chain(*given.values()):
        agreement.require_visible(guard, Path(path))
    named = (settings.label, settings.id, *named)
    return {split: Files(paths, settings, *named) for split, paths in given.items() if paths}


def is_turn_of(rank: int, ranks: int, turn: int) -> bool:
    return turn % ranks == rank


def number_chunks(guard: Guard, counts: dict[tuple[int, int], int]) -> list[Chunk]:
    """Return all ranks' chunks in the order of the files. Collective."""
    everyone = sorted(pair for theirs in guard.allgather(counts) for pair in theirs.items())
    firsts = itertools.accumulate((count for _, count in everyone), initial=0)
    return [Chunk(*key, first, rows) for (key, rows), first in zip(everyone, firsts, strict=False)]


def files_in(root: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Return the files at or below `root`, each with the values of its KEY=VALUE folders."""

    def walk(path: Any, partition: dict[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
        for child in streams.children(path):
            key, equals, text = map(unquote, child.name.partition("="))
            is_json = re.fullmatch(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?", text)
            value = None if text == _HIVE_NULL else json.loads(text) if is_json else text
            if child.is_dir():
                yield from walk(child, partition | {key: value} if equals else partition)
            elif not child.name.endswith(_SIDE_FILES) and child.name.split(".")[0] != "README":
                yield Path(str(child)), partition

    if any(b'{"remove":' in log.read_bytes() for log in root.glob("_delta_log/*.json")):
        raise InputError(
            f"{root} is a Delta table that may still hold files of its earlier versions.\n"
            "Write its current version to a folder of plain Parquet files."
        )
    if not (found := list(walk(root, {})) if root.is_dir() else [(root, {})]):
        raise InputError(f"{root} holds no files.\nCheck the path.")
    return found
