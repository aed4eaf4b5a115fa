"""Reported values, which are queued without waiting and combined at a boundary."""

from __future__ import annotations

import array
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpctrain.cluster.mpi import MPI
from hpctrain.guard.protocol import header, transfers
from hpctrain.guard.protocol.pending import Transfer

Entry = tuple[str, str, float]  # This is a name, an op and a value.

OPS = ("mean", "sum", "min", "max")
_KEPT_SLOTS = 64  # A larger layout is dropped after use, since it would slow every later step.


@dataclass(frozen=True)
class Record:
    """Reported values, combined over the ranks. A record is the same on every rank.

    Attributes:
        step: The step during which the values were reported.
        metrics: The combined values, by name.
        evaluation: Whether the values are the result of an `evaluate` block.
    """

    step: int
    metrics: dict[str, float]
    evaluation: bool = False


class OpConflict(Exception):
    """Ranks reported a name with different ops. Every rank raises it, with the name."""


def as_number(value: Any, what: str) -> float:
    if type(value) is float or type(value) is int:
        return value
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        if (
            isinstance(error, RuntimeError)
            and getattr(value, "is_cuda", False)
            and value.numel() == 1
        ):
            raise  # A GPU reports the faults of earlier kernels when a value is read.
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"{what} is a {type(value).__name__}{shape}. "
            "Report a number, or an array or tensor of one element."
        ) from None


def checked_entries(metrics: Mapping[str, Any], op: str | Mapping[str, str]) -> list[Entry]:
    """Return the entries of one report, or raise if any of them is invalid."""
    entries = []
    for name, value in metrics.items():
        how = op if isinstance(op, str) else op.get(name, "mean")
        if not isinstance(name, str):
            raise TypeError(f"The names of reported values are strings, not {name!r}.")
        if how not in OPS:
            raise ValueError(f"report has no op {how!r}. Use one of: {', '.join(OPS)}.")
        entries.append((name, how, value if type(value) is float else as_number(value, repr(name))))
    return entries


class Reports:
    """The k-th value that each rank gives a name is combined with the others' k-th.

    The ranks keep a common layout of names, so a usual boundary costs one small allreduce. With
    `pooled`, all of a name's values are combined into one.
    """

    def __init__(self, pooled: bool = False) -> None:
        self.flags = 0  # These are sent in the next header.
        self._pooled = pooled
        self._queue: dict[str, tuple[str, list[tuple[float, float]]]] = {}
        # This gives each name's op, its first slot and its number of slots.
        self._layout: dict[str, tuple[str, int, int]] = {}
        self._slots = 0
        self._has_extremes = False

    def add(self, entries: list[Entry], weight: float) -> None:
        for name, how, _ in entries:  # All are checked before any is queued.
            if name in self._queue and self._queue[name][0] != how:
                raise ValueError(f"{name!r} was reported with op {self._queue[name][0]!r} before.")
        for name, how, number in entries:
            values = self._queue.setdefault(name, (how, []))[1]
            if weight == 0:  # The mean of an empty batch is NaN, and must be ignored.
                number = 0.0
            entry = (number * weight if how == "mean" else number, weight)
            if self._pooled and values:
                values[0] = _merge(how, values[0], entry)
            else:
                values.append(entry)
            known = self._layout.get(name)
            fits = known is not None and known[0] == how and len(values) <= known[2]
            self.flags |= header.REPORTS if fits else header.REPORTS | header.NEW_NAMES

    def op_of(self, name: str) -> str | None:
        return self._queue[name][0] if name in self._queue else None

    def combine(self, comm: MPI.Intracomm, new_names: bool) -> Transfer[list[dict[str, float]]]:
        """Empty the queue. Return the combined first values, second values, and so on."""
        if new_names:
            needs = {name: (op, len(values)) for name, (op, values) in self._queue.items()}
            self._lay_out((yield from transfers.allgather_objects(comm, transfers.pickled(needs))))
        layout, slots = self._layout, self._slots
        mine = array.array("d", bytes(16 * slots))  # Each slot has a value and a weight.
        highs = array.array("d", [-math.inf] * slots) if self._has_extremes else None
        for name, (op, values) in self._queue.items():
            for slot, (value, weight) in enumerate(values, layout[name][1]):
                if highs is not None and op in ("min", "max"):
                    if weight and not math.isnan(value):
                        highs[slot] = value if op == "max" else -value
                    value = value if math.isnan(value) else 0.0  # MPI's MAX may drop a NaN.
                mine[2 * slot], mine[2 * slot + 1] = value, weight
        self._queue, self.flags = {}, 0
        totals = mine[:]
        requests = [comm.Iallreduce(mine, totals)]
        if highs is not None:
            requests.append(comm.Iallreduce(MPI.IN_PLACE, highs, MPI.MAX))
        yield requests

        rows: dict[int, dict[str, float]] = {}
        for name, (op, first, count) in layout.items():
            for slot in range(first, first + count):
                value, weight = totals[2 * slot], totals[2 * slot + 1]
                if not weight:
                    continue
                if op == "mean":
                    value /= weight
                elif op != "sum" and highs is not None:
                    value += highs[slot] if op == "max" else -highs[slot]
                rows.setdefault(slot - first, {})[name] = value
        if slots > _KEPT_SLOTS:
            self._layout = {}
        return [rows[index] for index in sorted(rows)]

    def _lay_out(self, all_needs: list[dict[str, tuple[str, int]]]) -> None:
        wanted: dict[str, tuple[str, int]] = {}
        for needs in all_needs:
            for name, (op, count) in needs.items():
                known_op, known_count = wanted.get(name, (op, 0))
                if op != known_op:
                    raise OpConflict(name)
                wanted[name] = op, max(count, known_count)
        kept = {name: (op, count) for name, (op, _, count) in self._layout.items()} | wanted
        if sum(count for _, count in kept.values()) <= _KEPT_SLOTS:
            wanted = kept
        self._layout, self._slots = {}, 0
        for name, (op, count) in sorted(wanted.items()):
            self._layout[name] = op, self._slots, count
            self._slots += count
        self._has_extremes = any(op in ("min", "max") for op, _ in wanted.values())


def _merge(op: str, a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    if not a[1] or not b[1]:
        return a if a[1] else b
    if op in ("mean", "sum") or math.isnan(a[0]) or math.isnan(b[0]):
        return a[0] + b[0], a[1] + b[1]
    return (min if op == "min" else max)(a[0], b[0]), a[1] + b[1]
