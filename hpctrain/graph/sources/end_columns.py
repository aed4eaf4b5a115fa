"""Finding the columns of a table of edges that hold the sources and the destinations."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.ids import ID_NAMES
from hpctrain.tables.table import Table
from hpctrain.text import plain_name

_ENDS = (
    ("src", "source", "from", "src_id", "source_id", "node_1", "id_1", "head"),
    ("dst", "target", "to", "dst_id", "node_2", "id_2", "tail"),
)
_USERS_AND_ITEMS = ("user customer client visitor", "item product movie book article sku")


def end_columns(
    table: Table, settings: SourceSettings, trained: Sequence[str], taken: Collection[int] = ()
) -> list[int]:
    """Return the source and destination columns. `trained` has their names in a training graph.

    The columns that are `taken` hold what the edges carry.
    """
    first = int(0 in table.index)
    if table.width < first + 2 + len(taken):
        raise InputError(
            f"{table.name} is not a list of edges: {table.list_columns()}.\n"
            "Give a source and a destination on each row, or pass the right --delimiter."
        )
    if None in (table.guess([name]) for name in trained):
        trained = ()
    src, dst = (
        table.column(given, flag) if given else table.guess([*trained[side:][:1], *_ENDS[side]])
        for side, (given, flag) in enumerate([(settings.src, "--src"), (settings.dst, "--dst")])
    )
    if table.names and table.width > first + 2 + len(taken) and None in (src, dst):
        first += table.guess(("id", "edge_id", "index")) == first
    spare = [column for column in range(first, table.width) if column not in (src, dst, *taken)]
    return [spare.pop(0) if column is None else column for column in (src, dst)]


def spellings(node_type: str) -> list[str]:
    """Return the names that a column of one node type's ids may have."""
    return [stem + end for stem in (node_type, node_type.removesuffix("s")) for end in ("", "_id")]


def column_of_type(table: Table, node_type: str, other_type: str) -> int | None:
    """Find the ids of a type by its name or, for users and items, by another word for those."""
    groups = (group.split() for group in _USERS_AND_ITEMS)
    own, other = (name.lower().removesuffix("s") for name in (node_type, other_type))
    words = next((group for group in groups if own in group and other not in group), [])
    return table.guess(name for word in (node_type, *words) for name in spellings(word))


def require_own_type(
    where: str, header: str, node_type: str, types: Iterable[str], ends: Mapping[str, Sequence[str]]
) -> None:
    """Refuse a column of ids that is named for another type. Its numbers might fit by chance.

    `ends` has the names of each relation's columns. Names such as "src" say nothing about a type.
    """
    titles = [(name, spelling) for name in types for spelling in spellings(name)]
    usual = set(map(plain_name, (*_ENDS[0], *_ENDS[1], *ID_NAMES)))
    for relation, columns in ends.items():
        pairs = zip((relation.split(":")[0], relation.split(":")[-1]), columns, strict=True)
        titles += [(name, column) for name, column in pairs if plain_name(column) not in usual]
    named = [name for name, title in titles if plain_name(title) == plain_name(header)]
    if named and node_type not in named:
        raise InputError(
            f"{where} has its ids in the column {header!r}, but they should be of the type "
            f"{node_type}, not {named[0]}.\nCheck the file. If they are, pass --id {header}."
        )


def user_and_item(table: Table) -> list[str]:
    """Return the names of a column of users and one of items, unless others name the ends."""
    columns = [
        table.guess(name + suffix for name in names.split() for suffix in ("", "_id"))
        for names in _USERS_AND_ITEMS
    ]
    if None in columns or not table.names or None not in map(table.guess, _ENDS):
        return []
    return [table.names[column] for column in columns if column is not None]


def is_guessed(table: Table, settings: SourceSettings, names: Sequence[str], taken: int) -> bool:
    """Return whether the ends were chosen among more than two columns by their positions alone."""
    named = zip((settings.src, settings.dst), _ENDS, strict=True)
    is_named = bool(names) or all(given or table.guess(usual) is not None for given, usual in named)
    return not is_named and table.width - (0 in table.index) - taken > 2
