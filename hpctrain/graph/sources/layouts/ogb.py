"""OGB's folders: node and link data sets, with or without types, in CSV or in binary form."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources import edge_columns
from hpctrain.graph.sources.array_source import ArraySource
from hpctrain.graph.sources.layouts import ogb_links
from hpctrain.graph.sources.layouts.ogb_links import HeldOut
from hpctrain.graph.sources.source import Source
from hpctrain.graph.sources.typed.arrays import node_arrays, relation_in
from hpctrain.graph.sources.typed.source import EdgeList
from hpctrain.graph.sources.typed.tables import typed_source
from hpctrain.graph.sources.typed.triples import TRIPLES
from hpctrain.graph.store import SPLITS
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.array_tables import Matrix
from hpctrain.tables.formats.arrays import Sliced
from hpctrain.tables.formats.named_arrays import NamedArrays, open_arrays
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.formats.streams import AnyPath
from hpctrain.tables.table import Table
from hpctrain.text import plain_name

# OGB's package adds these graphs' reverse edges, and nothing in their folders says so.
_UNDIRECTED = {"products": 2_449_029, "proteins": 132_534}
_STEMS = {"train": "train", "val": "valid", "test": "test"}


def open_ogb(folder: AnyPath, settings: SourceSettings) -> Source:
    reader = _Folder(folder, settings)
    source = reader.typed() if reader.is_typed else reader.untyped()
    source.files += reader.files
    split = f", with the split {reader.split.name}" if reader.split else ""
    source.notes.insert(0, f"an OGB data set{split}")
    return source


class _Folder:
    def __init__(self, folder: AnyPath, settings: SourceSettings) -> None:
        self._folder, self._name, self._raw = folder, str(folder), folder / "raw"
        self.files: list[AnyPath] = []
        self.is_typed = bool(
            self._find(self._raw, "triplet-type-list") or self._find(self._raw, "edge_index_dict")
        )
        splits = streams.children(folder / "split") if (folder / "split").is_dir() else []
        self.split = next((path for path in splits if settings.split in (None, path.name)), None)
        if settings.split and not self.split:
            names = ", ".join(path.name for path in splits) or "none"
            raise InputError(f"{folder} has no split {settings.split!r}.\nIt has: {names}.")
        self._settings = settings
        self._held_out = ogb_links.read_splits(lambda stem: self._find(self.split, stem))

    def _find(self, parent: AnyPath | None, stem: str) -> AnyPath | None:
        inside = streams.children(parent) if parent and parent.is_dir() else []
        found = [path for path in inside if path.name.split(".")[0] == stem]
        self.files += [path for path in found[:1] if path.is_file()]
        return found[0] if found else None

    def _require(self, parent: AnyPath, stem: str) -> AnyPath:
        if (path := self._find(parent, stem)) is None:
            raise InputError(f"{parent} lacks {stem}, which OGB writes.\nUnpack it again.")
        return path

    def _table(self, path: AnyPath, header: str = "no") -> Table:
        settings = self._settings
        return open_table(
            path, dataclasses.replace(settings, header=(("", header), *settings.header))
        )

    def _edge_arrays(self, parent: AnyPath) -> NamedArrays:
        """Return the files beside the edges that the flags name, such as edge_weight."""
        names = edge_columns.requested_names(self._settings)
        wanted = {plain_name(stem + name) for name in names for stem in ("", "edge")}
        stems = (path.name.split(".")[0] for path in streams.children(parent))
        return {
            stem: Matrix([self._table(self._require(parent, stem))])
            for stem in stems
            if plain_name(stem) in wanted and not self._find(parent, "data")
        }

    def _node_splits(self, parent: AnyPath | None) -> NamedArrays:
        paths = (
            {} if self._held_out else {stem: self._find(parent, stem) for stem in _STEMS.values()}
        )
        return {f"{stem}_idx": Matrix([self._table(path)]) for stem, path in paths.items() if path}

    def _one_count(self, sizes: np.ndarray) -> int:
        if sizes.size != 1:
            raise InputError(
                f"{self._name} holds {sizes.size:,} graphs.\n"
                "Give a data set with a single graph (ogbn-* or ogbl-*)."
            )
        return int(sizes.item())

    def untyped(self) -> Source:
        raw, settings, edges = self._raw, self._settings, []
        named: NamedArrays = {}
        if data := self._find(raw, "data"):
            named = open_arrays(data)
            sizes = named["num_nodes_list"].read() if "num_nodes_list" in named else np.zeros(1)
        elif (listed := self._find(raw, "num-node-list")) and (edge := self._find(raw, "edge")):
            sizes, edges = Matrix([self._table(listed)]).read(), [self._table(edge)]
        else:
            raise InputError(
                f"{raw} has neither data.npz nor edge and num-node-list.\nUnpack it again."
            )
        count = self._one_count(sizes)
        for stem, key in (("node-feat", "x"), ("node-label", "y")):
            if path := self._find(raw, stem):
                is_npz = streams.suffix_of(path) == ".npz"
                named |= open_arrays(path) if is_npz else {key: Matrix([self._table(path)], count)}
        named |= self._node_splits(self.split)
        carried = self._edge_arrays(raw)
        if edges and (path := self._find(raw, "edge_reltype")):
            carried["edge_reltype"] = Matrix([self._table(path)])
        if "edge_reltype" in named | carried:
            carried |= {key: named.pop(key) for key in list(named) if key.startswith("edge")}
            reader = ArraySource(self._name, carried, settings, edges, relations="edge_reltype")
            nodes = node_arrays(self._name, TRIPLES.src, named, settings, count)
            return self._with_links(
                {TRIPLES.src: nodes}, {TRIPLES.src: count}, {TRIPLES: reader}, {}
            )
        source = ArraySource(self._name, named | carried, settings, edges, count)
        for split, held_out in self._held_out.items():
            source.add_split(SPLITS.index(split) + 1, self._reader(held_out, slice(None)))
            ends = np.array([[0, count]])
            relations = np.zeros(held_out.edges.shape[1], np.int64)
            source.negatives[split] = ogb_links.as_keys(held_out, relations, ends, ends)
        self._note_links(source)
        self._add_reverses(source, count)
        return source

    def _add_reverses(self, source: Source, count: int) -> None:
        if any("shared" in held_out.negatives for held_out in self._held_out.values()):
            source.undirected = True
            source.notes.append(
                "adding each edge's reverse, as OGB does for the data sets with shared negatives"
            )
        for name, nodes in _UNDIRECTED.items():
            if nodes == count or name in self._folder.name:
                source.undirected = True
                note = f"adding each edge's reverse, as OGB does for ogbn-{name}"
                source.notes.append(
                    f"{note}, which has this number of nodes"
                    if nodes == count
                    else f"warning: {note}, because the folder's name contains {name!r}.\n"
                    "If this is another graph and its edges are directed, rename the folder."
                )

    def typed(self) -> Source:
        is_binary = bool(self._find(self._raw, "edge_index_dict"))
        counts, nodes, readers = self._binary_parts() if is_binary else self._text_parts()
        types: dict[str, Source] = {}
        for name, count in counts.items():
            arrays = nodes.get(name, {}) | self._node_splits(self._find(self.split, name))
            types[name] = node_arrays(self._name, name, arrays, self._settings, count)
        numbers: dict[int, Relation] = {}
        for relation, reader in readers.items() if self._held_out else ():
            numbers |= dict.fromkeys(reader.first_values("edge_reltype"), relation)
        return self._with_links(types, counts, readers, numbers)

    def _text_parts(
        self,
    ) -> tuple[dict[str, int], dict[str, NamedArrays], dict[Relation, ArraySource]]:
        raw, readers = self._raw, {}
        table = self._table(self._require(raw, "num-node-dict"), "yes")
        columns = zip(table.names or [], Matrix([table]).read().T, strict=False)
        counts = {name: self._one_count(sizes) for name, sizes in columns}
        nodes: dict[str, NamedArrays] = {name: {} for name in counts}
        for name, count in counts.items():
            for stem, key in (("node-feat", "x"), ("node-label", "y")):
                if path := self._find(self._find(self._find(raw, stem), name), stem):
                    nodes[name][key] = Matrix([self._table(path)], count)
        for batch in self._table(self._require(raw, "triplet-type-list")).batches():
            for row, names in enumerate(
                zip(*(cells.to_pylist() for cells in batch.columns), strict=True)
            ):
                if len(names) != 3 or not set(names[::2]) <= set(counts):
                    raise InputError(
                        f"{batch.place(row)} is not a relation between the node types "
                        f"{', '.join(counts)}.\nUnpack the data set again."
                    )
                parent = raw / "relations" / "___".join(names)
                edges, arrays = (
                    self._table(self._require(parent, "edge")),
                    self._edge_arrays(parent),
                )
                if self._held_out:
                    path = self._require(parent, "edge_reltype")
                    arrays["edge_reltype"] = Matrix([self._table(path)])
                readers[Relation(*names)] = ArraySource(edges.name, arrays, self._settings, [edges])
        return counts, nodes, readers

    def _binary_parts(
        self,
    ) -> tuple[dict[str, int], dict[str, NamedArrays], dict[Relation, ArraySource]]:
        sizes = open_arrays(self._require(self._raw, "num_nodes_dict"))
        counts = {name: self._one_count(array.read()) for name, array in sizes.items()}
        groups: dict[str, NamedArrays] = {}
        for path in streams.children(self._raw):
            stem = path.name.split(".")[0]
            if streams.suffix_of(path) == ".npz" and stem.startswith(("node", "edge")):
                for owner, array in open_arrays(self._require(self._raw, stem)).items():
                    groups.setdefault(owner, {})[stem.removesuffix("_dict")] = array
        readers = {
            relation: ArraySource(f"{self._name}, {relation}", arrays, self._settings)
            for owner, arrays in groups.items()
            if (relation := relation_in(owner))
        }
        return counts, groups, readers

    def _reader(self, held_out: HeldOut, rows: np.ndarray | slice) -> ArraySource:
        arrays: NamedArrays = {"edge_index": Sliced(held_out.name, held_out.edges[:, rows])}
        if held_out.relations is None or self.is_typed:
            return ArraySource(held_out.name, arrays, SourceSettings())
        arrays["relation"] = Sliced(held_out.name, held_out.relations)
        return ArraySource(held_out.name, arrays, SourceSettings(), relations="relation")

    def _with_links(
        self,
        types: dict[str, Source],
        counts: Mapping[str, int],
        readers: Mapping[Relation, ArraySource],
        numbers: Mapping[int, Relation],
    ) -> Source:
        """Return a typed source. `numbers` has the relation for each of OGB's numbers."""
        lists, relations = [EdgeList(*pair) for pair in readers.items()], {}
        for split, held_out in self._held_out.items():
            given = np.empty(0) if held_out.relations is None else held_out.relations
            distinct, inverse = np.unique(given, return_inverse=True)
            if not len(distinct) or (self.is_typed and not set(distinct.tolist()) <= set(numbers)):
                raise InputError(
                    f"{held_out.name} does not give a relation of the graph for each edge.\n"
                    "Download the data set again."
                )
            code = SPLITS.index(split) + 1
            if self.is_typed:
                own = [numbers[number] for number in distinct.tolist()]
                lists += [
                    EdgeList(relation, self._reader(held_out, inverse == place), code)
                    for place, relation in enumerate(own)
                ]
            else:
                own = [TRIPLES._replace(name=str(number)) for number in distinct.tolist()]
                lists.append(EdgeList(TRIPLES, self._reader(held_out, slice(None)), code))
            relations[split] = own, inverse
        source = typed_source(self._name, self._settings, types, lists)
        names = sorted(counts)
        ranges = {
            name: (sum(map(counts.__getitem__, names[:n])), counts[name])
            for n, name in enumerate(names)
        }
        for split, (own, inverse) in relations.items():
            heads, tails = (np.array([ranges[one[end]] for one in own])[inverse] for end in (0, 2))
            source.negatives[split] = ogb_links.as_keys(
                self._held_out[split], inverse, heads, tails
            )
            source.negative_relations[split] = own
            source.schema["triples"] = True
        self._note_links(source)
        return source

    def _note_links(self, source: Source) -> None:
        if self._held_out:
            # A pair may be a training edge in one year and a test edge in another.
            source.schema["keeps_splits"] = True
            if self._settings.link_splits():
                raise InputError(
                    f"{self._name} has its own split of the edges.\n"
                    "Leave out --train, --valid and --test."
                )
