"""Edges given as triples of a head, a relation and a tail, in tables or in N-Triples."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import requested_names
from hpctrain.graph.sources.table_source import TableSource
from hpctrain.tables.cells import Batch
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.delimited import DelimitedTable
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.table import Table, Turns
from hpctrain.tables.values import as_numpy, matches
from hpctrain.text import plain_name

TRIPLES = Relation("entity", "", "entity")

_HEADS = "head subject subj src source from h s e1 src_id head_id source_id".split()
RELATIONS = "relation rel predicate pred edge_type etype type r p relation_id relationship".split()
_TAILS = "tail object obj dst target to t o e2 dst_id tail_id target_id destination".split()
_FEWEST_ROWS_TO_DOUBT = 20

_NODE = r"<[^<>\s]*>|_:\S*[^\s.]"
_LITERAL = r'"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^<[^<>\s]*>)?'
_STATEMENT = (
    rf"^\s*(?P<head>{_NODE})\s*(?P<relation><[^<>\s]*>)\s*(?P<tail>{_NODE}|{_LITERAL})"
    r"\s*\.\s*(?:#.*)?$"
)


class TripleTables(TableSource):
    def __init__(self, paths: Sequence[AnyPath], settings: SourceSettings) -> None:
        super().__init__(str(paths[0]), paths, {}, settings)

    def _edge_tables(self) -> Iterator[Table]:
        return (open_triples(path, self.settings) for path in self._edge_paths)

    def _end_columns(self, table: Table) -> list[int]:
        return triple_columns(table, self.settings)[::2]

    def _relation_column(self, table: Table) -> int | None:
        return triple_columns(table, self.settings)[1]


def open_triples(path: AnyPath, settings: SourceSettings) -> Table:
    """Names look like a header, so the first row is one only if it has a header's usual words."""
    if streams.suffix_of(path) == ".nt" or _starts_with_statement(path):
        return NTriples(path, settings.for_file("encoding", str(path)))
    if settings.for_file("header", str(path)):
        return open_table(path, settings)

    def with_header(answer: str) -> Table:
        return open_table(path, dataclasses.replace(settings, header=(("", answer),)))

    named = [settings.src, settings.dst, *requested_names(settings)]
    words = [*_HEADS, *RELATIONS, *_TAILS, *filter(None, named)]
    table = open_table(path, settings, ["relation", "predicate", *named])
    if not isinstance(table, DelimitedTable):
        return table
    if table.names and sum(table.guess([word]) is not None for word in set(words)) > 1:
        return table
    rows = (table := with_header("no")).sample
    if table.width < 3 or not len(rows):
        return table
    first = [plain_name(str(cells[0].as_py())) for cells in rows.columns]
    if len(set(first).intersection(map(plain_name, words))) > 1:
        return with_header("yes")
    every = pa.concat_arrays([rows.verbatim(column)[1:] for column in range(3)])
    is_alone = not any(
        pc.index(every, rows.verbatim(column)[0]).as_py() >= 0 for column in range(3)
    )
    if is_alone and len(rows) > _FEWEST_ROWS_TO_DOUBT:
        raise InputError(
            f"{rows.place(0)} could be a header or a triple: no other row has any of its names.\n"
            f"Pass --header {path.name}=yes or --header {path.name}=no."
        )
    return table


def triple_columns(table: Table, settings: SourceSettings) -> list[int]:
    """Return the columns of the heads, the relations and the tails."""
    first = int(0 in table.index)
    if table.width < first + 3:
        raise InputError(
            f"{table.name} is not a list of triples: {table.list_columns()}.\n"
            "Give a head, a relation and a tail on each row, or pass the right --delimiter."
        )
    found = [
        table.column(settings.src, "--src") if settings.src else table.guess(_HEADS),
        table.guess(RELATIONS),
        table.column(settings.dst, "--dst") if settings.dst else table.guess(_TAILS),
    ]
    spare = [column for column in range(first, table.width) if column not in found]
    return [spare.pop(0) if column is None else column for column in found]


def _starts_with_statement(path: AnyPath) -> bool:
    with streams.opened(path) as file:
        return bool(re.match(rb"(<[^<>\s]+>|_:\S+)\s+<[^<>\s]+>\s.*\.\s*\n", file.read(1 << 12)))


class NTriples(Table):
    """An IRI loses its angle brackets. A literal is a node too, and keeps its quotes."""

    width, form = 3, "N-Triples"

    def __init__(self, path: AnyPath, encoding: str | None) -> None:
        self.name, self._path, self._encoding = str(path), path, encoding
        self.names = ["subject", "predicate", "object"]

    def _turns(self, mine: Turns) -> Iterator[Batch | None]:
        first = 1
        for turn, block in enumerate(streams.text_blocks(self._path, self._encoding)):
            yield self._parse(block, first) if mine(turn) else None
            first += streams.count_lines(block)

    def _parse(self, block: bytes, first: int) -> Batch:
        lines = pa.array(block.decode().split("\n")[:-1], pa.string())
        is_empty, is_comment = matches(lines, r"\s*"), matches(lines, r"\s*#.*")
        rows = np.flatnonzero(~(is_empty | is_comment))
        place = functools.partial(self._place, rows + first)
        statements = pc.extract_regex(lines.take(rows), _STATEMENT)
        if statements.null_count:
            raise InputError(
                f"{place(int(as_numpy(statements.is_null()).argmax()))} is not a triple.\n"
                "Write it as: <subject> <predicate> <object> . Convert Turtle to N-Triples first."
            )
        counts = Counter({("set aside", "empty row"): int(is_empty.sum())})
        counts["set aside", "comment line"] = int(is_comment.sum())
        return Batch(list(map(_names, statements.flatten())), self.titles, place, counts=counts)

    def _place(self, lines: np.ndarray, row: int) -> str:
        return f"{self.name}, line {lines[row]}"


def _names(terms: pa.Array) -> pa.Array:
    terms = pc.replace_substring_regex(terms, r"^<(.*)>$", r"\1")
    if not pc.match_substring_regex(terms, r"\\[uU]").true_count:
        return terms

    def letter(escape: re.Match[str]) -> str:
        code = int(escape[0][2:] or "D800", 16)
        return chr(code) if code < 0xD800 or 0xDFFF < code <= 0x10FFFF else escape[0]

    escapes = re.compile(r"\\\\|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}")
    return pa.array([escapes.sub(letter, term) for term in terms.to_pylist()], pa.string())
