"""A partitioned graph on disk: its names, its manifest, and reading any range of its nodes.

Nodes are renumbered so that each part is a range of ids. docs/formats.md has the layout.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Types
from hpctrain.guard import Guard, agreement
from hpctrain.guard.limits import BULK_SECONDS
from hpctrain.guard.placement import ranks_by_host, ranks_here
from hpctrain.storage import files, hdf5, visibility
from hpctrain.text import counted

KIND = "graph store"
FORMAT = (
    2  # A graph that has no types, and whose edges carry nothing, is still written as format 1.
)
NEGATIVES = "part-negatives.h5"
SPLITS = ("train", "val", "test")  # A node's split is 1, 2 or 3, or 0 for none.


def part_file(part: int) -> str:
    return f"part-{part:05d}.h5"


def feature_dataset(node_type: int, types: int) -> str:
    return "features" if types == 1 else f"features-{node_type}"


def incoming_folder(path: Path, checksum: str) -> Path:
    """Return where the parts of a store wait while they replace those of the store at `path`."""
    return path / f".incoming-{checksum}"


def is_store(path: Path) -> bool:
    """Return whether `path` is meant to be a store, even if it is damaged."""
    return visibility.exists(path / files.MANIFEST) or (path / part_file(0)).exists()


def damaged(path: Path, problem: str) -> InputError:
    return InputError(
        f"the store {path} is damaged: {problem}.\nCopy it again, or rerun `hpctrain partition`."
    )


class Store:
    """The description of a partitioned graph on disk. Opening it needs no MPI.

    Args:
        path: The folder that `hpctrain partition` or `write_store` wrote.

    Attributes:
        nodes: The number of nodes.
        features: The number of features of each node, or 0 if there are several node types.
        node_types: For each node type's name, its `nodes` and its `features`. It is empty if the
            graph has no types.
        edge_types: The source type, the name and the destination type of each relation.
        label_names: The names of the classes or targets, in the order of a model's outputs.

    Raises:
        InputError: The folder is not a store, or its manifest is damaged.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(path)
        if not is_store(path):
            raise InputError(f"{path} is not a store.\nMake one with `hpctrain partition`.")
        try:
            self.manifest = files.read_manifest(path, KIND, FORMAT)
        except files.Damaged as damage:
            raise damaged(path, str(damage)) from None
        self.parts: list[dict[str, Any]] = self.manifest["parts"]
        self.nodes: int = self.manifest["nodes"]
        self.features: int = self.manifest["features"]
        self.label_names: list[Any] = self.manifest["label_names"]  # Each output has a name.
        self.types = types = Types(self.manifest)
        self.node_types = {entry.name: entry for entry in types.node_types if types.is_typed}
        self.edge_types = [tuple(relation) for relation in types.relations if types.is_typed]
        self._staged: dict[int, Path] = {}
        incoming = incoming_folder(path, self.manifest["checksum"])
        self._incoming = incoming if incoming.exists() else None
        self.bounds = np.cumsum([0, *(part["nodes"] for part in self.parts)])

    @classmethod
    def open(cls, guard: Guard, path: Path, stage_dir: str | None = None) -> Store:
        """Return a store that is the same on all ranks and matches its checksums. Collective."""
        agreement.require_visible(guard, path)
        store = cls.as_on_rank_0(guard, path)
        with guard.internals.busy("verifying the store", BULK_SECONDS):
            if stage_dir:
                problems = guard.allgather(store._stage(guard, Path(stage_dir)))
                problem = next(filter(None, problems), None)
            else:
                # A file is checked by the rank that reads its start, and so finds it in its cache.
                readers = np.concatenate(ranks_by_host(guard))
                places = np.searchsorted(store.shares(guard)[1:-1], store.bounds[:-1], "right")
                mine = readers[places] == guard.rank
                names = map(part_file, np.flatnonzero(mine).tolist())
                problem = agreement.find_damage(guard, store._file, store.manifest["files"], names)
        if problem:
            raise damaged(path, problem)
        return store

    @classmethod
    def as_on_rank_0(cls, guard: Guard, path: Path) -> Store:
        """Return the store once every node sees the manifest that rank 0 sees. Collective."""
        store = cls(path) if guard.rank == 0 else None
        checksum = guard.broadcast(store and store.manifest["checksum"])

        def is_current() -> bool:
            return (files.read_json(path / files.MANIFEST) or {}).get("checksum") == checksum

        with guard.internals.busy(f"waiting for the file system to show {path}"):
            visibility.wait_for(path / files.MANIFEST, is_current)
        store = store or cls(path)
        remedy = "Give all nodes the same copy of the store."
        agreement.require_same(guard, {str(path): store.manifest["checksum"]}, remedy)
        return store

    def find_damage(self, parts: Iterable[int]) -> str | None:
        names = [*map(part_file, parts), *{NEGATIVES}.intersection(self.manifest["files"])]
        found = (
            files.find_damage(self._file(name), self.manifest["files"][name]) for name in names
        )
        return next(filter(None, found), None)

    def _file(self, name: str) -> Path:
        if self._incoming and (self._incoming / name).exists():
            return self._incoming / name
        return self.path / name

    def negatives_file(self, guard: Guard) -> Path | None:
        """Return the verified file of the negatives that came with a link split. Collective."""
        if NEGATIVES not in self.manifest["files"]:
            return None
        names = [NEGATIVES] * (guard.rank == 0)
        if problem := agreement.find_damage(guard, self._file, self.manifest["files"], names):
            raise damaged(self.path, problem)
        visibility.wait_for_size(self._file(NEGATIVES), self.manifest["files"][NEGATIVES]["bytes"])
        return self._file(NEGATIVES)

    def _visible(self, part: int) -> Path:
        """Return a part's file, once this node no longer remembers an older one of that name."""
        path = self._file(part_file(part))
        visibility.wait_for_size(path, self.manifest["files"][path.name]["bytes"])
        return path

    def _stage(self, guard: Guard, root: Path) -> str | None:
        """Copy the parts that this node needs to `root`. Its ranks take turns."""
        folder, shares = root / f"hpctrain-{self.manifest['checksum']}", self.shares(guard)
        here = ranks_here(guard)
        first = np.concatenate(ranks_by_host(guard)).tolist().index(here[0])
        files.make_folder(folder)
        for part in self._parts_of(shares[first], shares[first + len(here)]):
            name = part_file(part)
            self._staged[part], receipt = folder / name, self.manifest["files"][name]
            if guard.rank == here[part % len(here)] and files.find_damage(folder / name, receipt):
                if not visibility.exists(self._file(name)):
                    return f"{name} is missing"
                with files.writing(folder), tempfile.TemporaryDirectory(dir=folder) as draft:
                    copy = Path(shutil.copy(self._file(name), draft))
                    if problem := files.find_damage(copy, receipt):
                        return problem
                    copy.replace(folder / name)
        return None

    def user_ids(self, start: int = 0, stop: int | None = None) -> Any:
        """Return an Arrow array of the id in the source of each node from `start` up to `stop`."""
        import pyarrow as pa

        pieces = []
        for file, rows, _ in self.pieces(start, self.nodes if stop is None else stop):
            if "user_id_ends" in file:
                ends = file["user_id_ends"][rows.start : rows.stop + 1]
                buffers = ends - ends[0], file["user_id_text"][ends[0] : ends[-1]]
                pieces.append(
                    pa.LargeStringArray.from_buffers(len(ends) - 1, *map(pa.py_buffer, buffers))
                )
            else:
                pieces.append(pa.array(file.get("user_ids", file["source_ids"])[rows]))
        return pa.concat_arrays(pieces) if pieces else pa.array([], pa.int64())

    def shares(self, guard: Guard) -> np.ndarray:
        """Return the first id of each rank's nodes, and then the number of nodes.

        The ranks are in the order of `ranks_by_host`, so that a host's nodes are one range. No part
        is split between ranks, or else between hosts, if the number of parts allows that.
        """
        parts, ranks = len(self.parts), guard.size
        starts = np.cumsum([0, *map(len, ranks_by_host(guard))])
        if parts % ranks == 0:
            return self.bounds[:: parts // ranks]
        if (starts * parts % ranks).any():
            return np.arange(ranks + 1) * self.nodes // ranks
        host_bounds = self.bounds[starts * parts // ranks]
        return np.interp(np.arange(ranks + 1), starts, host_bounds).astype(np.int64)

    def is_on_local_disk(self, start: int, stop: int) -> bool:
        """Return whether the files that hold nodes `start` to `stop` are on a disk of this host."""
        parts = self._parts_of(start, stop)
        paths = (self._staged.get(part) or self._file(part_file(part)) for part in parts)
        return all(map(visibility.is_local, {path.resolve().parent for path in paths}))

    def pieces(self, start: int, stop: int) -> Iterator[tuple[h5py.File, slice, slice]]:
        """Yield the files that hold nodes `start` to `stop`, their rows, and where those belong."""
        for part in self._parts_of(start, stop):
            first = int(self.bounds[part])
            low, high = max(start, first), min(stop, int(self.bounds[part + 1]))
            with hdf5.open_file(self._staged.get(part) or self._visible(part)) as file:
                yield file, slice(low - first, high - first), slice(low - start, high - start)

    def _parts_of(self, start: int, stop: int) -> list[int]:
        overlaps = np.maximum(self.bounds[:-1], start) < np.minimum(self.bounds[1:], stop)
        return np.flatnonzero(overlaps).tolist()

    def describe(self) -> str:
        manifest, splits = self.manifest, self.manifest["splits"]
        cut = sum(part["cut_edges"] for part in self.parts) / max(1, manifest["edges"])
        count = len(self.label_names)
        labels = {
            "classes": f"{count:,} classes",
            "multilabel": f"{counted(count, 'label')} a node",
            "regression": f"{counted(count, 'target')} to regress",
        }.get(manifest["task"], "no labels")
        types, features = self.types, counted(manifest["features"], "feature")
        if types.is_typed:
            kinds = (
                counted(len(types.names), "node type"),
                counted(len(types.relations), "relation"),
            )
            features = ", ".join(kinds)
            labels += f" for {types.names[types.labelled]}" * bool(manifest["task"])
        if manifest["task"]:
            labels += f"; {splits['train']:,} train, {splits['val']:,} val, {splits['test']:,} test"
        carried = [name for name in types.edge_data if name != "relations"]
        edges = counted(manifest["edges"], "edge") + f" (with {', '.join(carried)})" * bool(carried)
        return (
            f"{counted(self.nodes, 'node')}, {edges}, {features}, {labels}; "
            f"{counted(len(self.parts), 'part')}, {cut:.1%} of edges cut"
        ) + (f"\n{types.describe()}" if types.is_typed else "")
