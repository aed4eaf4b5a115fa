"""Files whose values have types: Parquet, Arrow (Feather), ORC and JSON."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from hpctrain.errors import InputError
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.array_tables import BATCH_CELLS
from hpctrain.tables.table import Table, Turns
from hpctrain.tables.values import Notation, is_list, is_spark_vector
from hpctrain.text import plain_name

JSON_BYTES = 1 << 30
_WIDER = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary(), pa.float16(): pa.float32()}
_BY_ID = ["id", "value"]
_MARKS = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff" * 4: "Arrow stream", b"ORC": "ORC"}


def open_typed(path: streams.AnyPath, start: bytes) -> Table | None:
    """Open a Parquet, Arrow or ORC file, given its first bytes. Return None for other files."""
    form = next((form for mark, form in _MARKS.items() if start.startswith(mark)), "")
    is_text = start.isascii() and start.decode().isprintable()  # A header may be "ORCID,name".
    is_typed = form and (not is_text or streams.suffix_of(path) == f".{form.lower()}")
    return ArrowTable(path, form) if is_typed else None


class ArrowTable(Table):
    """A file that Arrow reads in parts.

    pyarrow.dataset's scanner decodes a whole row group ahead, and refuses two columns of one name.
    """

    notation = Notation(has_nulls=True, has_types=True)
    batch_cells = BATCH_CELLS

    def __init__(self, path: streams.AnyPath, form: str) -> None:
        self.name, self._path, self.form = str(path), path, form
        with streams.opened(path) as file:
            reader = self._reader(file)
            schema = reader.schema_arrow if form == "Parquet" else reader.schema
            names = schema.names
        kept = [column for column, name in enumerate(names) if not name.startswith("__index_level")]
        self._kept = kept or list(range(len(names)))
        self.names, self.width = [names[column] for column in self._kept], len(self._kept)
        self.omits_index = self.width < len(names)
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        self._texts = set(texts if len(set(names)) == len(names) else ())
        try:
            index = (schema.pandas_metadata or {"index_columns": []})["index_columns"]
            self._ranges = _named_ranges(index, names)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} has damaged metadata.\nCopy it again.") from None
        if self._ranges:  # Each part of a divided table may have the metadata of the whole.
            rows = sum(count for count, _ in self._parts(lambda _: False))
            self._ranges = {name: ids for name, ids in self._ranges.items() if len(ids) == rows}
        self.names += self._ranges
        self.width, self.added, index = len(self.names), len(self._ranges), [*index, *self._ranges]
        self.index = [column for column, name in enumerate(self.names) if name in index]

    def expect_long_texts(self) -> None:
        """Read smaller batches if there are columns of text. Call it before any rows are read."""
        self.batch_cells = BATCH_CELLS // 8 if self._texts else BATCH_CELLS

    def _reader(self, file: Any, encoded: Collection[str] = ()) -> Any:
        if self.form == "Parquet":
            from pyarrow.parquet import ParquetFile

            return ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, read_dictionary=encoded)
        if self.form == "ORC":
            from pyarrow.orc import ORCFile

            return ORCFile(file)
        return pa.ipc.open_file(file) if self.form == "Arrow" else pa.ipc.open_stream(file)

    def _row_groups(self, reader: Any, mine: Turns) -> Iterator[tuple[int, Any]]:
        """Yield each batch's length and its rows, which are decoded only up to this rank's last."""
        turn = 0
        for group in range(reader.num_row_groups):
            facts = reader.metadata.row_group(group)
            cells = sum(facts.column(column).num_values for column in range(facts.num_columns))
            size = max(1, self.batch_cells * facts.num_rows // max(1, cells))
            wanted = [mine(turn + step) for step in range(-(-facts.num_rows // size))]
            batches = reader.iter_batches(size, [group], use_threads=False)
            for step, is_mine in enumerate(wanted):
                rows = next(batches) if any(wanted[step:]) else None
                yield min(size, facts.num_rows - step * size), rows if is_mine else None
            turn += len(wanted)

    def _slices(self, reader: Any, mine: Turns) -> Iterator[tuple[int, Any]]:
        if self.form == "ORC":
            reader = map(reader.read_stripe, range(reader.nstripes))
        elif self.form == "Arrow":
            reader = map(reader.get_batch, range(reader.num_record_batches))
        size = max(1, self.batch_cells // len(self._kept))
        slices = (part.slice(row, size) for part in reader for row in range(0, len(part), size))
        return ((len(rows), rows if mine(turn) else None) for turn, rows in enumerate(slices))

    def _parts(self, mine: Turns, encoded: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
        parts = self._row_groups if self.form == "Parquet" else self._slices
        with streams.opened(self._path) as file:
            yield from parts(self._reader(file, list(encoded)), mine)

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        first, names = 0, self.names or []
        encoded = self._texts.intersection(names[column] for column in self.categorical)
        for count, rows in self._parts(mine, encoded):
            with streams.explaining(self._path):
                cells = zip(names, rows.select(self._kept).columns, strict=False) if rows else ()
                columns = [array if name in encoded else _plain(array) for name, array in cells]
            ids = (pa.array(ids[first : first + count]) for ids in self._ranges.values())
            yield self._numbered([*columns, *ids], first) if columns else None
            first += count


def _named_ranges(index: list[Any], columns: list[str]) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers in the metadata, and not as a column."""
    named = (part for part in index if isinstance(part, dict) and part["name"])
    new = (part for part in named if part["name"] not in columns)
    return {str(part["name"]): range(part["start"], part["stop"], part["step"]) for part in new}


def _plain(array: pa.Array) -> pa.Array:
    """Return a column in a type that all of Arrow's functions accept."""
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if getattr(array.type, "extension_name", "") == "arrow.uuid":
        return pa.array([cell and str(cell) for cell in array.to_pylist()], pa.string())
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.cast(_WIDER[array.type]) if array.type in _WIDER else array


def _is_row(cell: Any) -> bool:
    return isinstance(cell, dict) and "values" not in cell and not any(map(str.isdigit, cell))


class JsonTable(Table):
    """A list of rows, a row on each line, or an object by id or by column. It is read whole."""

    form, notation = "JSON", Notation(has_nulls=True)

    def __init__(self, path: streams.AnyPath, encoding: str | None, expected: Collection[str]):
        self.name, self.names = str(path), None
        rows = list(self._documents(streams.whole_text(path, encoding, JSON_BYTES)))
        is_lines = streams.suffix_of(path) != ".json" or path.name.startswith("part-")  # Spark's
        is_single = len(rows) == 1 and not (is_lines and isinstance(rows[0], dict))
        content, wanted = rows[0] if is_single else rows, set(map(plain_name, expected))
        if isinstance(content, dict) and wanted.intersection(map(plain_name, content)):
            cells = [cell.values() if isinstance(cell, dict) else cell for cell in content.values()]
            if all(isinstance(cell, Collection) and not isinstance(cell, str) for cell in cells):
                by_row = itertools.zip_longest(*cells)
                rows = [dict(zip(content, row, strict=True)) for row in by_row]
            content = rows
        if isinstance(content, dict) and all(map(_is_row, content.values())):
            content = [{"id": key, **row} for key, row in content.items()]
        if isinstance(content, dict):
            self.names, columns = _BY_ID, [list(content), list(content.values())]
        elif not isinstance(content, list):
            raise InputError(f"{path} holds a single value.\nGive a list, or an object by id.")
        elif content and all(isinstance(row, dict) for row in content):
            self.names = list({key: None for row in content for key in row}) or [""]
            columns = [[row.get(name) for row in content] for name in self.names]
        elif all(isinstance(row, list) and len(row) == 2 for row in content):
            columns = [[row[side] for row in content] for side in (0, 1)]
        else:
            columns = [content]
        self._columns, self.width = list(map(self._array, columns)), len(columns)

    def _documents(self, text: str) -> Iterator[Any]:
        decoder, end, word = json.JSONDecoder(object_pairs_hook=self._object), 0, re.compile(r"\S")
        try:
            while start := word.search(text, end):
                document, end = decoder.raw_decode(text, start.start())
                yield document
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} is not JSON: {error}.\nCorrect it.") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{self.name} has the key {twice!r} twice.\nRemove one of them.")
        return content

    def _array(self, cells: list[Any]) -> pa.Array:
        try:
            array = pa.array(cells)
            inner = array.flatten() if is_list(array) else array
            if is_spark_vector(array) or not pa.types.is_nested(inner.type):
                return array
        except (pa.ArrowException, OverflowError, UnicodeError):
            if not any(isinstance(cell, list | dict) for cell in cells):
                texts = (str(cell).encode(errors="backslashreplace") for cell in cells)
                return pa.array(list(texts), pa.string(), mask=[cell is None for cell in cells])
        if self.names and self.names is not _BY_ID:  # Such a column is refused only if it is used.
            return pa.array([[ascii(cell)[:60]] for cell in cells])
        raise InputError(
            f"{self.name} has values of mixed or nested kinds.\n"
            'Give a list of rows (orient="records") with numbers, text, or flat lists of numbers.'
        )

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        for turn, first in enumerate(range(0, len(self._columns[0]), 1 << 12)):
            columns = [column.slice(first, 1 << 12) for column in self._columns]
            yield self._numbered(columns, first) if mine(turn) else None
