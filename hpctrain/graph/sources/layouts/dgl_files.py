"""Reading DGL's binary files of tensors and of graphs, without DGL. Arrays are mapped, not read."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctrain.errors import InputError
from hpctrain.tables.formats import streams

_ARRAY, _TENSORS, _GRAPHS = 0xDD5E40F096B4A13F, 0xDD5A9FBE3FA2443F, 0xDD2E4FF046B4A13F
_GRAPH, _META, _RELATION = 0xDD589FBE35224ABF, 0xDD3C5FFE20046ABF, 0xDD2E60F0F6B4A127
_COO, _CSR = 0xDD61FFD305DFF127, 0xDD6CD31205DFF127
_HEADER_BYTES, _IS_MASK, _BFLOAT = 4096, 1 << 32, 4
_KINDS = {0: "i", 1: "u", 2: "f", _BFLOAT: "u"}

Named = dict[str, np.ndarray]


class PartGraph(NamedTuple):
    """A graph of one type of node and of edge. The edges are in the order of their ids."""

    src: np.ndarray
    dst: np.ndarray
    node_data: Named
    edge_data: Named


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self.position = path, 0
        with streams.explaining(path):
            is_empty = path.stat().st_size == 0
            self._bytes = np.empty(0, np.uint8) if is_empty else np.memmap(path, np.uint8, "r")

    def refuse(self, problem: str) -> InputError:
        return InputError(
            f"{self._path} is not as DGL writes it: {problem}.\n"
            "Copy it again, or partition the graph again with DGL 1.0 or later."
        )

    def take(self, size: int) -> np.ndarray:
        if not 0 <= size <= len(self._bytes) - self.position:
            raise self.refuse("it ends early")
        self.position += size
        return np.asarray(self._bytes[self.position - size : self.position])

    def fields(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")).data)

    def number(self) -> int:
        return self.fields("Q")[0]

    def expect(self, value: int, what: str) -> None:
        if self.number() != value:
            raise self.refuse(f"{what} is not what it should be, at byte {self.position - 8:,}")

    def array(self) -> np.ndarray:
        self.expect(_ARRAY, "the start of an array")
        *_, dimensions, kind, bits, _ = self.fields("QiiiBBH")
        if kind not in _KINDS or bits not in (8, 16, 32, 64) or not 0 <= dimensions <= 8:
            raise self.refuse("an array has an unknown type")
        *shape, size = self.fields(f"{dimensions + 1}q")
        if min(shape, default=0) < 0 or size != math.prod(shape) * bits // 8:
            raise self.refuse("an array's size does not fit its shape")
        values = self.take(size).view(f"<{_KINDS[kind]}{bits // 8}").reshape(shape)
        return (values.astype(np.uint32) << 16).view(np.float32) if kind == _BFLOAT else values

    def named(self) -> Named:
        return {
            self.take(self.number()).tobytes().decode(errors="replace"): self.array()
            for _ in range(self.number())
        }

    def matrix(self, mark: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the column of each entry, in the order of the edges' ids."""
        self.expect(mark, "the start of a matrix")
        self.fields("qq")
        rows, columns, ids = self.array(), self.array(), self.array()
        self.take(2 if mark == _COO else 1)
        if mark == _CSR:
            lengths = np.diff(rows)
            if lengths.min(initial=0) < 0 or lengths.sum() != len(columns):
                raise self.refuse("a matrix's offsets do not fit its entries")
            rows = np.repeat(np.arange(len(lengths)), lengths)
        if len(rows) != len(columns) or len(ids) not in (0, len(rows)):
            raise self.refuse("a matrix's arrays differ in length")
        order = np.argsort(ids) if len(ids) else slice(None)
        return rows[order], columns[order]

    def meta(self) -> None:
        self.expect(_META, "the graph of the types")
        self.matrix(_CSR)

    def relation(self) -> tuple[np.ndarray, np.ndarray]:
        self.expect(_RELATION, "the start of a relation")
        saved, _ = self.fields("qq")
        forms = saved if saved & _IS_MASK else {1: 1, 2: 2, 3: 4}.get(saved, 0)
        found = []
        for bit in (bit for bit in (1, 2, 4) if forms & bit):
            self.meta()
            rows, columns = self.matrix(_COO if bit == 1 else _CSR)
            found.append((columns, rows) if bit == 4 else (rows, columns))
        if not found:
            raise self.refuse("a relation has no edges in a known form")
        return found[0]


def read_tensors(path: Path) -> Named:
    reader = _Reader(path)
    reader.expect(_TENSORS, "its first word")
    reader.number()
    return reader.named()


def read_graph(path: Path) -> PartGraph:
    reader = _Reader(path)
    reader.expect(_GRAPHS, "its first word")
    reader.expect(2, "its version")
    reader.position = _HEADER_BYTES
    reader.number()
    reader.named()  # These are the graphs' labels.
    reader.expect(_GRAPH, "the start of the graph")
    reader.meta()
    reader.expect(1, "its number of relations")
    src, dst = reader.relation()
    reader.take(8 * reader.number())
    reader.expect(1, "its number of node types")
    node_data = reader.named()
    reader.expect(1, "its number of edge types")
    return PartGraph(src, dst, node_data, reader.named())
