"""The name, type and role of each column: inferred once, saved, and applied to other files."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.checkpoint.layout import newest_first
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.limits import BULK_SECONDS
from hpctrain.storage.files import write_json
from hpctrain.tables import differences, values
from hpctrain.tables.cells import Batch, CellError
from hpctrain.tables.files import Files
from hpctrain.tables.labels import Targets
from hpctrain.tables.settings import TableSettings
from hpctrain.tables.table import Header, Table, Turns, add_names, listed, match_names
from hpctrain.text import counted, say

S = TypeVar("S", bound="Schema")
T = TypeVar("T")

SCHEMA_FILE = "table-schema.json"
_LABELS = ("label", "target", "y", "class", "category")
_SINCE_VERSION_2 = "version added optional times clocks truths date_order kept known_ids".split()


class Survey(Header):
    """The columns of all training files, with the evidence for their types. Collective.

    It looks at the first batch of each file or, if it is `complete`, at all rows.
    """

    def __init__(self, guard: Guard, files: Files, version: int, complete: bool) -> None:
        self.table = first = files.first
        self.name, self.version, own = first.name, version, first.width - first.added
        self.optional: set[int] = set()
        self.forced: set[int] = set()  # The user has named these columns as categorical.
        if version == 1:  # Only the first file counted, and its types were not used.
            sample = dataclasses.replace(first.sample, notation=_untyped(first.notation))
            names = first.names and first.names[:own]
            self.names, self.width = names if names and any(names) else None, own
            self.evidence = list(map(sample.evidence, range(own)))
            self.index = [0] if names and own > 1 and names[0] in ("", "Unnamed: 0") else []
            return
        names, self.index = list(first.names or [""] * own), list(first.index)
        self.evidence, present = [Counter() for _ in names], []
        with guard.internals.busy("inferring the columns' types", BULK_SECONDS):
            headers = self._look(guard, files, complete)
        mine: list[Any] = [(*found, *header) for header, found in headers.items()]
        everyone = sorted(itertools.chain(*guard.allgather(mine)), key=lambda entry: entry[0])
        for file, found, theirs, index in everyone:
            places = add_names(names, own, theirs, index, str(files.paths[file]))
            self.evidence += [Counter() for _ in names[len(self.evidence) :]]
            for place, evidence in zip(places, found, strict=True):
                if place is not None:
                    self.evidence[place].update(evidence)
            present.append(set(places))
        self.names = names if any(names) else None
        self.width, self.added = len(names), len(names) - own
        self.optional = set(range(self.width)) - set.intersection(*present)

    def _look(self, guard: Guard, files: Files, complete: bool) -> dict[Any, tuple[int, Any]]:
        """Return, for each distinct header, its first file and the evidence of this rank's rows."""

        def read(table: Table, mine: Turns) -> Any:
            return table.turns(mine) if complete else [table.sample] if mine(0) else []

        found: dict[Any, tuple[int, Any]] = {}
        for (file, _), batch in files.my_batches(guard, read):
            table = files.table(file)
            header = tuple(table.names or [""] * table.width), tuple(table.index)
            first, totals = found.get(header, (file, [Counter() for _ in header[0]]))
            for column, total in enumerate(totals):
                total.update(batch.evidence(column) if complete else table.evidence[column])
            found[header] = min(first, file), totals
        return found


def _untyped(notation: values.Notation) -> values.Notation:
    return notation._replace(has_nulls=False, has_types=False)


@dataclass
class Layout:
    """The role and the type of each column. A column is given by its position in `names`."""

    names: list[str] | None
    width: int
    label: int
    id: int | None = None
    others: dict[str, int] = field(default_factory=dict)  # The keys are the flags that name them.
    numeric: list[int] = field(default_factory=list)  # These include times and vectors.
    widths: list[int] = field(default_factory=list)  # A numeric column's vector length, or 0.
    categorical: list[int] = field(default_factory=list)
    version: int = 2  # A run that was started with version 1 keeps that version's rules.
    added: int = 0  # The last `added` columns come from folder names or from later files.
    optional: list[int] = field(default_factory=list)  # Some training files lack these columns.
    times: list[list[int]] = field(default_factory=list)  # A column, and the second that is its 0.
    clocks: list[int] = field(default_factory=list)  # These times have no date.
    truths: list[int] = field(default_factory=list)  # These hold only true and false.
    date_order: str | None = None
    kept: list[list[Any]] = field(default_factory=list)  # A column, and a category such as "NA".

    @classmethod
    def of(cls, survey: Survey, settings: TableSettings, **others: str | None) -> Layout:
        name = settings.label
        label = survey.column(name, "--label") if name else survey.guess(_LABELS)
        if label is None:
            raise InputError(
                f"which column of {survey.name} has the labels? {survey.list_columns()}.\n"
                "Give --label a name, or a position from 0 (-1 is the last)."
            )
        layout = cls(survey.names, survey.width, label, version=survey.version, added=survey.added)
        given = ((flag, name) for flag, name in others.items() if name)
        layout.others = {flag: survey.column(name, f"--{flag}") for flag, name in given}
        survey.forced = forced = {
            survey.column(name, "--categorical") for name in settings.categorical
        }
        layout.id = survey.column(settings.id, "--id") if settings.id else survey.guess(["id"])
        taken, layout.optional = {label, *layout.others.values()}, sorted(survey.optional)
        if not settings.id and layout.id in forced | taken:
            layout.id = None
        unused = {layout.id, *taken, *(survey.column(name, "--ignore") for name in settings.ignore)}
        unused |= set(survey.index) - (forced if survey.version > 1 else set())
        for column, evidence in enumerate(survey.evidence if "text" not in layout.others else ()):
            kind = "text" if column in forced else values.kind_of(evidence, survey.version)
            if column not in unused:
                (layout.categorical if kind == "text" else layout.numeric).append(column)
                layout.widths += [] if kind == "text" else [values.vector_width(evidence)]
                layout.truths += [column] * (kind == "number" and values.are_truths(evidence))
            if column not in unused and kind == "time":  # float32 is too coarse to count from 1970.
                years = sorted(key for key in evidence if isinstance(key, int))
                layout.times.append([column, max(years, key=evidence.__getitem__, default=0)])
                layout.clocks += [column] * (evidence["clock"] == evidence["time"])
        dates = [survey.evidence[column] for column, _ in layout.times]
        layout.date_order = survey.table.notation.date_order or values.date_order_of(*dates)
        if not layout.features and "text" not in layout.others:
            raise InputError(f"{survey.table.describe()}, and no feature.\nCheck --delimiter.")
        return layout

    @property
    def features(self) -> list[int]:
        return self.numeric + self.categorical

    def name(self, column: int) -> str:
        return (self.names and self.names[column]) or f"column {column}"

    def numeric_names(self) -> list[str]:
        return [
            f"{self.name(column)}_{entry}" if width else self.name(column)
            for column, width in zip(self.numeric, self.widths, strict=True)
            for entry in range(width or 1)
        ]

    def describe(self) -> str:
        roles = {"labels": self.label, **self.others} | (
            {} if self.id is None else {"ids": self.id}
        )
        uses = [f"{role} in {self.name(column)}" for role, column in roles.items()]
        numbers = sum(width or 1 for width in self.widths)
        times = {column for column, _ in self.times}
        uses.append(f"{numbers:,} numeric and {len(self.categorical):,} categorical features")
        groups = {"numbers": set(self.numeric) - times, "times": times}
        groups["categories"] = set(self.categorical)
        groups["unused"] = set(range(self.width)).difference(roles.values(), self.features)
        names = {kind: list(map(self.name, sorted(group))) for kind, group in groups.items()}
        lines = [f"  {kind}: {listed(group, 12)}" for kind, group in names.items() if group]
        return "\n".join(["; ".join(uses), *lines])

    def places_in(self, table: Table, labelled: bool) -> list[int | None]:
        """Return where each column is in a table: by name or, without a header, by position."""
        names, theirs = self.names or [""] * self.width, table.names or [""] * table.width
        places = match_names(names, theirs, table.name)
        ours, width = self.width - self.added, table.width - table.added
        if not any(names[:ours]) or not any(theirs[:width]):
            if width == ours - 1 and not labelled and self.label < ours:
                places[:ours] = [*range(self.label), None, *range(self.label, width)]
            elif width == ours or (self.label < width < ours and self.label != ours - 1):
                places[:ours] = [*range(width), *[None] * (ours - width)]
            else:
                raise InputError(
                    f"{table.name} has {counted(width, 'column')}, but the training data has "
                    f"{ours}.\nGive the same columns, or a header that names them."
                )
        features = [column for column in self.features if column not in self.optional]
        needed = [self.label, *self.others.values()] if labelled else features
        if labelled and all(places[column] is None for column in self.features):
            needed += features
        needed += [self.others["text"]] if "text" in self.others else []
        if lacking := [self.name(column) for column in needed if places[column] is None]:
            raise InputError(
                f"{table.name} lacks {listed(list(map(repr, lacking)))}, which the training data "
                f"has: {table.list_columns()}.\nAdd it, with empty cells if it is not known."
            )
        return places

    def turns(self, table: Table, mine: Turns, labelled: bool = True) -> Iterator[Batch | None]:
        """Yield a table's batches with the training data's columns. Times become numbers."""
        if not len(table.sample):
            return
        places, notation = self.places_in(table, labelled), table.notation
        times = [place for column, _ in self.times if (place := places[column]) is not None]
        order = notation.date_order or values.date_order_of(*map(table.sample.evidence, times))
        notation = notation if self.version > 1 else _untyped(notation)
        notation = notation._replace(date_order=order or self.date_order)
        scalars = itertools.compress(self.numeric, [not width for width in self.widths])
        numeric = {place for column in scalars if (place := places[column]) is not None}
        table.numeric = numeric - set(times)
        table.categorical = {
            place for column in self.categorical if (place := places[column]) is not None
        }
        titles = ["" if place is None else table.titles[place] for place in places]
        notes = Counter(differences.of_columns(self.names or [], table, places))
        notes.update(("lacks", self.name(at)) for at in self.features if places[at] is None)
        remedy = "If the column holds categories, name it with --categorical." * labelled
        for column in () if labelled else self.features:
            if (place := places[column]) is not None and differences.is_empty(table.sample, place):
                what = f"the feature {self.name(column)!r} is empty in the first rows"
                notes["warning", what] = 1
        is_numbered = not labelled and (self.id is None or places[self.id] is None)
        for batch in table.turns(mine):
            if batch is not None:
                nothing = pa.nulls(len(batch), pa.string())
                columns = [nothing if place is None else batch.columns[place] for place in places]
                batch = Batch(columns, titles, batch.place, notation, batch.counts + notes, remedy)
                if batch.counts["gaps", ""] and is_numbered:
                    batch.counts["warning", "empty rows get no prediction and no row number"] = 1
                for column in self.truths:
                    differences.check_truths(batch, column)
                for column, origin in self.times:
                    seconds = batch.seconds(column)
                    differences.check_times(batch, column, seconds, origin, column in self.clocks)
                    columns[column] = pa.array(seconds - origin)
            yield batch

    def categories(self, batch: Batch, column: int, is_training: bool) -> pa.DictionaryArray:
        """Return a column of categories. Its dictionary has null for the missing cells."""
        if pa.types.is_dictionary((cells := batch.columns[column]).type):
            encoded = pc.dictionary_encode(cells.indices, null_encoding="encode")
            distinct = cells.dictionary.take(encoded.dictionary)
        else:
            encoded = pc.dictionary_encode(batch.verbatim(column), null_encoding="encode")
            distinct = encoded.dictionary
        kept = [] if is_training else [word for place, word in self.kept if place == column]
        words = dataclasses.replace(batch, columns=[distinct]).texts(0, kept)
        if is_training and batch.notation.has_nulls:
            found = words.filter(pc.is_in(words, pa.array(values.NO_TEXT))).to_pylist()
            self.kept += [[column, word] for word in found if [column, word] not in self.kept]
        words = values.canonical(words, batch.notation.decimal) if self.version > 1 else words
        return pa.DictionaryArray.from_arrays(encoded.indices, words)


@dataclass
class Schema:
    """What a model must remember of its training table. Each workload adds its own fields."""

    layout: Layout
    targets: Targets

    @classmethod
    def load(cls: type[S], saved: dict[str, Any]) -> S:
        layout = Layout(**{"version": 1, **saved["layout"]})
        return cls(**{**saved, "layout": layout, "targets": Targets(**saved["targets"])})

    def save(self) -> dict[str, Any]:
        """Return the schema as plain values that JSON can hold."""
        newer = () if self.layout.version > 1 else _SINCE_VERSION_2
        return dataclasses.asdict(
            self, dict_factory=lambda pairs: dict(pair for pair in pairs if pair[0] not in newer)
        )


def read_training_data(
    guard: Guard, files: Files, folder: Path, begin: Callable[[Survey], S], read: Callable[[S], T]
) -> tuple[S, T]:
    """Infer the schema with `begin`, and `read` this rank's training rows with it. Collective.

    The types are first taken from the start of each file. If any rank then finds a cell that does
    not fit, they are inferred from all rows, and the rows are read again.
    """
    is_resumed = guard.rank == 0 and bool(newest_first(folder / "checkpoints"))
    version = guard.broadcast(1 if is_resumed and not (folder / SCHEMA_FILE).exists() else 2)
    for complete in (False, True):
        survey, results = Survey(guard, files, version, complete), []
        schema = begin(survey)
        try:
            results.append(read(schema))
        except CellError:
            if complete:
                raise
        if guard.allreduce(bool(results), "min"):
            break
    layout = schema.layout
    kept = {tuple(pair) for theirs in guard.allgather(layout.kept) for pair in theirs}
    layout.kept = list(map(list, sorted(kept)))
    for column in layout.categorical if guard.rank == 0 else ():
        if column not in survey.forced and (
            why := values.doubt_about_text(survey.evidence[column])
        ):
            say(f"warning: {layout.name(column)!r} {why}: it is categorical.")
    if guard.rank == 0 and not is_resumed:
        write_json(folder / SCHEMA_FILE, dataclasses.asdict(layout))
    return schema, results[0]
