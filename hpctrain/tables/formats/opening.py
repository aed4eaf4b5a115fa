"""Opening a table of any format. The first bytes decide, and otherwise the file's ending."""

from __future__ import annotations

from collections.abc import Collection

from hpctrain.errors import InputError
from hpctrain.tables.formats import arrays, libsvm, named_arrays, streams, typed
from hpctrain.tables.formats.array_tables import ArrayTable, NamedArrayTable
from hpctrain.tables.formats.delimited import DelimitedTable
from hpctrain.tables.settings import ReadingSettings
from hpctrain.tables.table import Table, is_position

_NOT_TABLES = {
    b"PK\x03\x04": "a zip archive, or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"FEA1": "in version 1 of the Feather format",
    b"\x80": "a pickle, which is never loaded",
}


def open_table(
    path: streams.AnyPath, reading: ReadingSettings, columns: Collection[str | None] = ()
) -> Table:
    """Open a file. A row that holds one of the `columns` that the user named is a header."""
    start, suffix = streams.first_bytes(path), streams.suffix_of(path)
    encoding, table = reading.for_file("encoding", str(path)), typed.open_typed(path, start)
    expected = [column for column in columns if column and not is_position(column)]
    if start.startswith(arrays.NPY_MARK):
        table = ArrayTable(arrays.open_npy(path))
    elif start == named_arrays.HDF5_MARK or suffix == ".npz":
        named = named_arrays.open_arrays(path)
        matrix = arrays.saved_by_scipy(str(path), named)
        table = ArrayTable(matrix) if matrix else NamedArrayTable(str(path), named)
    elif what := next((text for mark, text in _NOT_TABLES.items() if start.startswith(mark)), None):
        raise InputError(f"{path} is {what}.\nSave the table as CSV or Parquet.")
    elif suffix in (".tar", ".tgz"):
        raise InputError(f"{path} is a tar archive.\nUnpack it first.")
    elif table is None and (suffix in (".json", ".jsonl", ".ndjson") or start.startswith(b'{"')):
        table = typed.JsonTable(path, encoding, expected)
    elif table is None and libsvm.is_libsvm(path, encoding):
        table = libsvm.LibSvm(path, encoding)
    table = table or DelimitedTable(path, reading, expected)
    table.notation = table.notation._replace(date_order=reading.for_file("date_order", str(path)))
    if table.names and table.width > 1 and table.names[0] in ("", "Unnamed: 0"):
        table.index = [0, *table.index]
    return table
