"""The role of each column in a table of nodes, features or labels."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import has_column
from hpctrain.graph.sources.ids import ID_NAMES, LABEL_NAMES, whole_numbers
from hpctrain.graph.sources.node_tables import encoding
from hpctrain.graph.sources.node_tables.encoding import Encoding
from hpctrain.graph.sources.split_columns import (
    SPLIT_NAMES,
    mask_columns,
)
from hpctrain.guard import Guard
from hpctrain.tables import values
from hpctrain.tables.cells import Batch
from hpctrain.tables.files import is_turn_of
from hpctrain.tables.formats.array_tables import ArrayTable
from hpctrain.tables.table import (
    Table,
    Turns,
    account,
    is_position,
    listed,
    match_names,
    warnings_of,
)
from hpctrain.tables.values import as_numpy, doubt_about_text, is_list, kind_of, vector_width

_MOST_INDICES = 1 << 20
# A date becomes years since 2020, and a time of day or a duration becomes days.
_YEAR_2020, _YEAR = 1_577_836_800, 31_557_600


@dataclass
class Columns:
    """Finds the columns of ids, labels, splits and features in a table."""

    table: Table
    role: str  # This is "nodes", "features" or "labels".
    settings: SourceSettings
    trained: Mapping[str, Any] = field(default_factory=dict)  # The schema that a model expects.
    type_names: Sequence[
        str
    ] = ()  # In a typed graph, these names for the node type may head its ids.

    def __post_init__(self) -> None:
        self.encoding = Encoding(**self.trained.get("encoding", {}))

    @property
    def is_plain_array(self) -> bool:
        return isinstance(self.table, ArrayTable) and not self.table.names

    def _kind(self, column: int) -> str:
        """Numbers that are stored as text are numbers, unless --categorical names them."""
        return kind_of(Counter({**self.table.evidence[column], "typed": 0}))

    @functools.cached_property
    def id(self) -> int | None:
        table, given = self.table, self.settings.id
        if (self.is_plain_array or table.width == 1) and self.role != "nodes":
            return None
        is_known = given and (is_position(given) or table.guess([given]) is not None)
        if given and (is_known or (self.role == "nodes" and not self.type_names)):
            column = table.column(given, "--id")
            if self.role != "features" or table.names or self._could_be_ids(column):
                return column
        usual = [*self.trained.get("ids", ()), *ID_NAMES[:2], *self.type_names, *ID_NAMES[2:]]
        if (named := table.guess(usual)) is not None:
            return named
        if table.index and table.index[-1] > 0:  # pandas stores a named index in the last column.
            return table.index[-1]
        first = int(0 in table.index and table.width > 2 and self._is_counting(0))
        if self.role == "nodes":
            return first if self._could_be_ids(first) else 0
        if self.role == "labels" and table.width == 2 + first:
            return first if self._could_be_ids(first) or not table.names else None
        return 0 if self._could_be_ids(0) else None

    def _is_counting(self, column: int) -> bool:
        numbers, _ = whole_numbers(self.table.sample.ids(column))
        return np.array_equal(numbers, np.arange(len(numbers)))

    def _could_be_ids(self, column: int) -> bool:
        sample = self.table.sample
        if not len(sample) or self._kind(column) == "vector":
            return False
        if self._kind(column) == "number" and not whole_numbers(sample.ids(column))[1].all():
            return False
        return pc.count_distinct(sample.verbatim(column)).as_py() > 0.95 * len(sample)

    @functools.cached_property
    def masks(self) -> dict[str, int]:
        return mask_columns(self.table)

    @functools.cached_property
    def split(self) -> int | None:
        if self.settings.split and self.role == "nodes":
            return self.table.column(self.settings.split, "--split")
        return self.table.guess([self.settings.split] if self.settings.split else SPLIT_NAMES)

    @functools.cached_property
    def _spare(self) -> list[int]:
        """The columns that may hold labels or features."""
        taken = {self.id, self.split, *self.table.index, *self.masks.values()}
        taken.update(self.named(self.settings.ignore, "--ignore"))
        return [column for column in range(self.table.width) if column not in taken]

    def named(self, names: Sequence[str], flag: str) -> list[int]:
        """Return the columns of those of `names` that the table has."""
        return [self.table.column(name, flag) for name in names if has_column(self.table, name)]

    @functools.cached_property
    def labels(self) -> list[int]:
        table, settings, spare = self.table, self.settings, self._spare
        if self.trained.get("features") and table.names:  # Prediction needs no labels.
            return []
        holds_labels = self.role == (
            "labels" if settings.labels else "nodes" if settings.nodes else "features"
        )
        if self.type_names and self.role != "labels":
            # Few types have labels, and a column such as an item's category is a feature.
            if not holds_labels or settings.task == "link":
                return []
            usual = table.guess(name for name in LABEL_NAMES if name != "category")
            guessed = [] if usual is None or settings.label else [usual]
            return self.named(settings.label, "--label") or guessed
        if settings.label and holds_labels:
            return [table.column(name, "--label") for name in settings.label]
        if (named := table.guess([*settings.label, *LABEL_NAMES])) is not None:
            return [named]
        if self.role == "labels":
            if len(spare) == 1 or set(map(self._kind, spare)) == {"number"}:
                return spare
            raise InputError(
                f"which column of {table.name} has the labels? {table.list_columns()}.\n"
                "Name it with --label."
            )
        if holds_labels and settings.features and len(spare) == 1 and self.role == "nodes":
            return spare
        texts = [column for column in spare if self._kind(column) == "text"]
        is_clear = len(texts) == 1 and texts[0] in (spare[0], spare[-1])
        is_clear = is_clear and texts[0] not in self.named(settings.categorical, "--categorical")
        return texts if holds_labels and is_clear and not settings.train else []

    @functools.cached_property
    def features(self) -> list[int]:
        table, names = self.table, [name for name, _ in self.trained.get("features", ())]
        if self.is_plain_array:
            return self._spare
        if not (names and table.names):
            taken = {*self.labels, *self.named(self.settings.categorical, "--categorical")}
            taken.update(self._encoded_columns if self.trained else ())
            spare = (column for column in self._spare if column not in taken)
            return list(filter(self._is_feature, spare))
        places = match_names(names, table.names, table.name)
        if lacking := [name for name, place in zip(names, places, strict=True) if place is None]:
            raise InputError(
                f"{table.name} lacks {listed(list(map(repr, lacking)))}, which the model was "
                f"trained on: {table.list_columns()}.\nAdd the features."
            )
        return [place for place in places if place is not None]

    def _is_feature(self, column: int) -> bool:
        """Times count if every node has one, unless the model was trained without times."""
        evidence, kind = self.table.evidence[column], self._kind(column)
        takes_times = self.trained.get("times") != [] and evidence["cells"] == evidence["rows"]
        return kind in ("number", "vector") or (kind == "time" and takes_times)

    def infer_encoding(self, guard: Guard) -> None:
        """Find the categories and the gaps, unless a trained model has decided them. Collective."""
        table = self.table
        if self.trained or self.is_plain_array or self.index_width:
            return
        forced = self.named(self.settings.categorical, "--categorical")
        spare = [column for column in self._spare if column not in (*self.labels, *self.features)]
        categorical = {
            table.names[column] if table.names and table.names[column] else str(column): column
            for column in spare
            if column in forced or self._has_categories(column)
        }
        evidence = [table.evidence[column] for column in self.features]
        is_plain = all(map(values.is_text, table.sample.columns)) and not self.type_names
        if is_plain and not categorical and all(one["cells"] == one["rows"] for one in evidence):
            return
        turns = table.turns(functools.partial(is_turn_of, guard.rank, guard.size))
        with guard.internals.busy("finding the nodes' categories and gaps"):
            self.encoding = encoding.infer(
                guard, turns, self._numbers, self.widths, categorical, bool(self.type_names)
            )

    def _has_categories(self, column: int) -> bool:
        """Text that is different in most rows is a name or a comment."""
        evidence, cells = self.table.evidence[column], self.table.sample.columns[column]
        is_text = values.is_text(cells) or pa.types.is_dictionary(cells.type)
        is_repeated = 2 * evidence["distinct"] <= evidence["rows"] and evidence["cells"] > 0
        is_clear = self._kind(column) == "text" and not doubt_about_text(evidence)
        return is_text and is_repeated and is_clear

    @property
    def _encoded_columns(self) -> list[int]:
        return [self.table.column(name, "--categorical") for name, _ in self.encoding.categories]

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.encoding.categories)

    @functools.cached_property
    def times(self) -> list[int]:
        if self.trained.get("features") and self.table.names:
            return [self.features[place] for place in self.trained.get("times", ())]
        columns = () if self.is_plain_array else self.features
        return [column for column in columns if self._kind(column) == "time"]

    @functools.cached_property
    def date_order(self) -> str | None:
        shown = values.date_order_of(*(self.table.evidence[column] for column in self.times))
        return self.table.notation.date_order or shown or self.trained.get("date_order")

    @functools.cached_property
    def widths(self) -> list[int]:
        """The vector length of each feature column, or 0 for a column of single numbers."""
        return [vector_width(self.table.evidence[column]) for column in self.features]

    @functools.cached_property
    def index_width(self) -> int | None:
        """The number of features, if a row lists the indices of the features that are 1."""
        table, kind = self.table, self.settings.feature_lists
        if len(self.features) != 1 or kind == "dense" or not is_list(self._lists(table.sample)):
            return None
        if not pa.types.is_integer(self._lists(table.sample).type.value_type):
            return None
        lengths, low, high, repeats = set(), 0, 0, False
        for lists in map(self._lists, table.batches()):
            lengths |= set(pc.list_value_length(lists).fill_null(0).to_pylist())
            ones = as_numpy(lists.flatten().fill_null(-1))
            low, high = min(low, ones.min(initial=0)), max(high, ones.max(initial=0))
            pairs = np.stack([as_numpy(pc.list_parent_indices(lists)), ones])
            repeats = repeats or np.unique(pairs, axis=1).shape[1] < len(ones)
        if kind is None and len(lengths) == 1:
            if repeats or low < 0:
                return None
            raise InputError(
                f"the lists in {table.name} could be features, or the indices of features that are "
                "1.\nPass --feature-lists dense, or --feature-lists indices."
            )
        if low < 0 or high >= _MOST_INDICES:
            raise InputError(
                f"{table.name} lists the feature {low if low < 0 else high}.\n"
                f"Number the features from 0, below {_MOST_INDICES:,}."
            )
        # A graph to predict on need not use the last features of the training graph.
        return max(int(high) + 1, sum(width for _, width in self.trained.get("features", ())))

    def _lists(self, batch: Batch) -> pa.Array:
        return batch.columns[self.features[0]]

    def feature_rows(self, mine: Turns) -> Iterator[np.ndarray | None]:
        """Yield chunks of the features' rows, with None for those that are not `mine`."""
        table = self.table
        if isinstance(table, ArrayTable) and not table.names and len(self.features) == table.width:
            for rows in table.array.turns(mine):
                yield None if rows is None else rows.reshape(len(rows), -1)
        elif self.index_width:
            yield from self._ones(mine, self.index_width)
        else:
            yield from (
                None if batch is None else self._dense(batch) for batch in table.turns(mine)
            )

    def _numbers(self, batch: Batch) -> np.ndarray:
        notation, cells = batch.notation._replace(date_order=self.date_order), list(batch.columns)
        batch = dataclasses.replace(batch, columns=cells, notation=notation)
        for column in self.times:
            seconds = batch.seconds(column)
            is_clock = values.matches(batch.verbatim(column), values.CLOCK)
            in_days = is_clock | pa.types.is_duration(cells[column].type)
            years = (seconds - _YEAR_2020) / _YEAR
            cells[column] = pa.array(np.where(in_days, seconds / values.DAY, years))
        return batch.matrix(self.features, self.widths)

    def _dense(self, batch: Batch) -> np.ndarray:
        rows = self.encoding.apply(self._numbers(batch), batch, self._encoded_columns)
        if np.isnan(rows).any():
            row, entry = np.argwhere(np.isnan(rows))[0]
            column = np.repeat(self.features, np.maximum(self.widths, 1))[entry]
            raise InputError(
                f"{batch.place(row)}: a feature is missing in {batch.titles[column]}.\nFill it in."
            )
        if (is_huge := np.abs(rows) > np.finfo(np.float32).max).any():
            row, entry = np.argwhere(is_huge)[0].tolist()
            remedy = "Replace it with a number that float32 can hold."
            batch.refuse(row, self._at([entry])[0], "is too large", remedy)
        return rows

    def _ones(self, mine: Turns, width: int) -> Iterator[np.ndarray | None]:
        turn, step = 0, max(1, (1 << 22) // width)
        for lists in map(self._lists, self.table.batches()):
            for start in range(0, len(lists), step):
                rows, chunk = None, pa.concat_arrays([lists.slice(start, step)])
                if mine(turn):
                    rows = np.zeros((len(chunk), width), np.float32)
                    rows[as_numpy(pc.list_parent_indices(chunk)), as_numpy(chunk.flatten())] = 1
                turn += 1
                yield rows

    def warnings(self) -> list[str]:
        """Name the columns that were probably meant as features, but hold words or have gaps."""
        table, sample = self.table, dataclasses.replace(self.table.sample, counts=Counter())
        if self.times:
            self._numbers(sample)  # This counts the doubts about the first rows' times.
        found = warnings_of(table.name, sample.counts)
        for column in sorted(
            set(self._spare).difference(self.features, self.labels, self._encoded_columns)
        ):
            kind = self._kind(column)
            what = doubt_about_text(table.evidence[column]) if kind == "text" else None
            if what := "lacks some nodes' times" if kind == "time" and not self.trained else what:
                found.append(
                    f"warning: {table.name}: {table.titles[column]} {what}, so it is not a feature."
                )
        return found

    def _at(self, positions: Iterable[int]) -> list[int]:
        """Return the columns that have the numeric features at these positions."""
        return [
            int(np.repeat(self.features, np.maximum(self.widths, 1))[position])
            for position in positions
        ]

    def describe(self, gives_features: bool, gives_labels: bool) -> str:
        """Say what each column was used for. The table must have been read to its end."""
        table = self.table
        if self.is_plain_array and self.role == "features":
            return f"{table.describe()}; features"
        roles = {
            "ids": [self.id] if self.id is not None else [],
            "labels": self.labels if gives_labels else [],
            "splits": list(self.masks.values()) if self.split is None else [self.split],
            "features": self.features if gives_features else [],
            "times among them": self.times if gives_features else [],
            "gaps filled and marked in": self._at(gap[0] for gap in self.encoding.gaps),
            "standardised": self._at(entry[0] for entry in self.encoding.scaled),
            "categories": self._encoded_columns,
        }
        used = {column for columns in roles.values() for column in columns}
        roles["unused"] = [column for column in range(table.width) if column not in used]
        uses = [
            f"{role}: {listed([table.titles[column] for column in group], 8)}"
            for role, group in roles.items()
            if group
        ]
        uses += ["the lists are the indices of ones"] * bool(gives_features and self.index_width)
        return "; ".join([table.describe(), account(table.counts), *uses])
