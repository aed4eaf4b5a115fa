"""The guard: boundaries at which the ranks' reports, checkpoints and loops are aligned."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, TypeVar

from hpctrain.cluster.mpi import MPI, world
from hpctrain.errors import InputError
from hpctrain.guard import header, sharding, sites
from hpctrain.guard.activity import ACTIVITY
from hpctrain.guard.collectives import Collectives
from hpctrain.guard.errors import Diagnosis, GuardError, error_for
from hpctrain.guard.header import (
    ADVANCE,
    CHECKPOINT,
    HAS_ITEM,
    IN_LOOP,
    NEEDS_ITEM,
    NEW_NAMES,
    NO_SAVE,
    POOL,
    REPORTS,
    STAYING,
    STOP,
    UNSHARDED,
    WORKING,
)
from hpctrain.guard.limits import Limits, seconds
from hpctrain.guard.reports import OpConflict, Record, Reports, as_number
from hpctrain.guard.watch import Watch
from hpctrain.guard.wire import LEAVING, Wire
from hpctrain.text import counted, say

T = TypeVar("T")
G = TypeVar("G", bound="Guard")

# A boundary's signature. Loops take the numbers from 3 on, so a rank in the wrong loop stands out.
_STEP, _END_OF_EVALUATION = 1, 2
_NEEDS_TRANSFER = REPORTS | POOL | NEEDS_ITEM | UNSHARDED
_NOTHING: Any = object()


@dataclass(eq=False)
class _Loop:
    signature: int
    stopping: bool = False
    left_at: str = ""  # where a break or an exception left it


class Guard(Collectives):
    """A context manager under which the ranks of `comm` cannot hang in silence.

    Collective: every rank opens it. `comm` defaults to the whole job. A rank that holds the others
    up is named after `warn_after` seconds (60, or HPCTRAIN_WARN_AFTER) and the job ends after
    `timeout` (600, or HPCTRAIN_TIMEOUT). `on_report(record)` and `on_checkpoint(step)` are called
    on every rank, inside a boundary, and may use the guard's collectives.
    """

    def __init__(
        self,
        comm: MPI.Intracomm | None = None,
        *,
        policy: Literal["align", "strict"] = "align",
        warn_after: float | None = None,
        timeout: float | None = None,
        on_report: Callable[[Record], object] | None = None,
        on_checkpoint: Callable[[int], object] | None = None,
    ) -> None:
        if policy not in ("align", "strict"):
            raise InputError(f'policy is {policy!r}. Use "align" or "strict".')
        self._limits = Limits(seconds("warn_after", warn_after), seconds("timeout", timeout))
        self._comm = world() if comm is None else comm
        if self._comm == MPI.COMM_NULL or self._comm.Is_inter():
            raise InputError("A guard needs an intracommunicator that this rank belongs to.")
        self.rank, self.size = self._comm.rank, self._comm.size
        self.step_number = 0
        """How many steps have begun. Reports and checkpoints carry the number of their step."""
        self.idle = False
        """Whether the current item of `steps` counts for nothing, as this rank has run out."""
        self._strict = policy == "strict"
        self._on_report, self._on_checkpoint = on_report, on_checkpoint
        self._channels = {}
        self._resources = contextlib.ExitStack()  # closed with the guard
        self._reports = Reports()
        self._pool: Reports | None = None  # set inside `evaluate`
        self._scores: dict[str, float] = {}
        self._requests = 0  # flags that wait for a boundary
        self._tally: dict[str, list[str]] = {"report": [], "checkpoint": []}  # strict: the sites
        self._loops: list[_Loop] = []
        self._next_signature = 3
        self._abandoned: _Loop | None = None
        self._stop_next_loop = False
        self._lendable: Any = _NOTHING  # the item that a rank which never had one may borrow
        self._data_mark: str | None = None
        self._used = self._warned_of_sharding = False

    def __enter__(self: G) -> G:
        if self._used:
            raise RuntimeError("A guard can be opened once. Make a new one.")
        self._used = True
        try:
            self._open()
        except BaseException:
            self._resources.close()
            raise
        try:
            self._begin()
        except BaseException as error:
            self._close(error)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is not None and not self._ends_well(error):
            self._close(error)
            return
        try:
            if self._wire.failure is None:
                self._leave(error)
        except BaseException as late:
            self._close(None if self._ends_well(late) else late)
            raise
        self._close(None)

    @property
    def hosts(self) -> list[str]:
        """The host name of each rank."""
        return self._wire.watch.hosts

    # Calls that do not wait

    def report(
        self, metrics: Mapping[str, Any], weight: Any = 1, op: str | Mapping[str, str] = "mean"
    ) -> None:
        """Queue values. At the next boundary, each rank's k-th value of a name becomes one.

        `op` is "mean" (weighted), "sum", "min" or "max", or a dict of them by name. A value of
        weight 0 counts for nothing.
        """
        watch = self._wire.watch
        weight = weight if type(weight) is int else as_number(weight, "The weight")
        if not 0 <= weight < math.inf:
            raise ValueError(f"The weight of a report is {weight}. It must be 0 or more.")
        (self._pool or self._reports).add(metrics, 0 if self.idle else weight, op)
        ACTIVITY.ticks += 1
        if self._strict and not self._pool:
            self._tally["report"].append(sites.here())
        if not watch.threaded:
            watch.poll()

    def checkpoint(self) -> None:
        """Ask for a checkpoint. If any rank asked, all save once at the next boundary."""
        _ = self._wire
        self._requests |= CHECKPOINT
        if self._strict:
            self._tally["checkpoint"].append(sites.here())

    def stop(self) -> None:
        """Ask that the current `steps` loop, or else the next, end on every rank."""
        if self._loops:
            self._loops[-1].stopping = True
        else:
            self._stop_next_loop = True

    def slow(self, reason: str, timeout: float = 3600) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this rank is busy on purpose, for up to `timeout` seconds."""
        _ = self._wire
        return Watch.slow(str(reason), seconds("timeout", timeout), answers=False)

    def _busy(self, reason: str, timeout: float = 3600) -> contextlib.AbstractContextManager[None]:
        return Watch.slow(reason, timeout, answers=True)

    # Boundaries

    def step(self) -> None:
        """Begin a step. Collective: it aligns the reports and checkpoints asked for so far."""
        self._boundary("step()", _STEP, STAYING | (NO_SAVE if self._pool else ADVANCE))

    def steps(
        self,
        iterable: Iterable[T],
        *,
        idle: Literal["none", "repeat"] = "none",
        accumulate: int | None = None,
    ) -> Iterator[Any]:
        """Yield this rank's items, a step each, until every rank has run out. Collective.

        A rank that has run out gets None or, with `idle="repeat"`, an item seen before whose
        reports and gradients count for nothing. With `accumulate=n` a step is a list of up to n
        items, and the list is empty on a rank that has run out.
        """
        if idle not in ("none", "repeat"):
            raise ValueError(f'idle is {idle!r}. Use "none" or "repeat".')
        if accumulate is not None and (accumulate < 1 or idle == "repeat"):
            raise ValueError('accumulate must be 1 or more, and cannot go with idle="repeat".')
        return self._steps(iterable, idle == "repeat", accumulate)

    @contextlib.contextmanager
    def evaluate(self) -> Iterator[dict[str, float]]:
        """Pool each name's reports into one value. Collective: leaving the block waits.

        The dict is filled then, alike on every rank. Inside, `steps` neither counts nor saves.
        """
        if self._pool:
            raise RuntimeError("evaluate() blocks cannot be nested.")
        scores: dict[str, float] = {}
        outer = self.idle
        self._pool, self.idle = Reports(pooled=True), False
        try:
            yield scores
            self._boundary("the end of evaluate()", _END_OF_EVALUATION, STAYING | POOL | NO_SAVE)
            scores.update(self._scores)
        finally:
            self._pool, self.idle = None, outer

    def _steps(self, iterable: Iterable[Any], repeat: bool, group: int | None) -> Iterator[Any]:
        items = self._items(iterable, group)
        if items is None:
            return
        loop = _Loop(self._next_signature)
        self._next_signature += 1
        if not self._pool:
            loop.stopping, self._stop_next_loop = self._stop_next_loop, False
            if self.size > 1 and not self._warned_of_sharding:
                self._data_mark = sharding.mark_of(iterable)
                self._requests |= UNSHARDED if self._data_mark else 0
        inside = STAYING | IN_LOOP | (NO_SAVE if self._pool else 0)
        has_item = HAS_ITEM | (0 if self._pool else ADVANCE)
        spare, outer = _NOTHING, self.idle
        self._loops.append(loop)
        try:
            # Two headers a step: a save at the first one sees no item that was fetched but unused.
            while (
                not self._boundary("steps()", loop.signature, inside | STOP * loop.stopping) & STOP
            ):
                item = _NOTHING if items is None else next(items, _NOTHING)
                if item is _NOTHING:
                    items, mine = None, NEEDS_ITEM if repeat and spare is _NOTHING else 0
                else:
                    spare, mine = item if repeat else _NOTHING, has_item
                self._lendable = item
                flags = self._boundary("steps()", loop.signature, inside | NO_SAVE | mine)
                if not flags & HAS_ITEM:
                    break
                if mine & NEEDS_ITEM:
                    spare = self._lendable
                self._lendable, self.idle = _NOTHING, item is _NOTHING
                yield spare if repeat else ([] if group else None) if self.idle else item
        except GeneratorExit:
            loop.left_at = sites.here()
            self._abandoned = loop
            raise
        finally:
            self.idle = outer
            self._loops.remove(loop)

    def _boundary(self, call: str, signature: int | None, flags: int, site: str = "") -> int:
        """Align the ranks. All that follows depends on the combined flags alone, so that a rank
        which has left the block can take part in whatever boundary the others make.
        """
        wire = self._open_wire or self._wire
        flags |= WORKING | self._requests | self._reports.flags
        counts, left = None, 0
        if self._strict:
            call, counts = self._take_tally(call)
        if loop := self._abandoned:
            left = loop.signature if signature is None else 0
            if loop.left_at:
                call, site, loop.left_at = f"{call}, after leaving steps() early", loop.left_at, ""
        seen = wire.check(call, header.pack("boundary", signature, flags, left, counts), site)
        if seen.value and seen.value == seen.signature:
            wire.disagree(None, "loop")
        flags = seen.flags
        if flags & _NEEDS_TRANSFER:
            self._transfer(call, flags)
        self._after_boundary(flags)
        if flags & ADVANCE:
            self.step_number += 1
        return flags

    def _transfer(self, call: str, flags: int) -> None:
        if flags & REPORTS:
            for metrics in self._combine(call, self._reports, bool(flags & NEW_NAMES)):
                self._publish(Record(self.step_number, metrics))
        if flags & POOL:
            rows = self._combine(call, self._pool or Reports(), True)
            self._scores = rows[0] if rows else {}
            if rows:
                self._publish(Record(self.step_number, dict(rows[0]), evaluation=True))
        if flags & NEEDS_ITEM and flags & HAS_ITEM:
            lender = self.allgather(self._lendable is not _NOTHING).index(True)
            lent = self.broadcast([self._lendable] if self.rank == lender else None, lender)
            self._lendable = lent[0]
        if flags & UNSHARDED:
            self._requests &= ~UNSHARDED
            mark, self._data_mark = self._data_mark, None
            self._warned_of_sharding = len(set(self.allgather(mark))) == 1
            if self._warned_of_sharding and self.rank == 0:
                say(sharding.WARNING.format(site=sites.here()))

    def _combine(self, call: str, reports: Reports, new_names: bool) -> list[dict[str, float]]:
        wire = self._wire
        try:
            return wire.run(call, reports.combine(wire.payloads, new_names))
        except OpConflict as conflict:
            name = conflict.args[0]
        op = reports.op_of(name)
        wire.check(f"report({name!r}, op={op!r})" if op else call, header.pack("op"))
        wire.disagree(None, "op")

    def _take_tally(self, call: str) -> tuple[str, str]:
        tally, self._tally = self._tally, {"report": [], "checkpoint": []}
        parts = [
            counted(len(places), noun)
            + (f" ({', '.join(dict.fromkeys(places))})" if places else "")
            for noun, places in tally.items()
        ]
        return f"{call} after {' and '.join(parts)}", str([len(one) for one in tally.values()])

    def _leave(self, error: BaseException | None) -> None:
        """Take part in the others' boundaries until they have left too."""
        call, site = LEAVING, ""
        if error is not None:
            call, site = f"{LEAVING}, by sys.exit(0)", sites.raised_at(error)
        if self._loops:  # a generator that was dropped half-way but is still referred to
            self._abandoned = self._loops[-1]
        self._wire.drain()
        while self._boundary(call, None, 0, site) & STAYING:
            pass

    def _close(self, error: BaseException | None) -> None:
        wire = self._wire
        try:
            all_exit = wire.close(error)
        finally:
            self._open_wire = None
            self._channels.clear()
            with self._resources:
                self._end(wire.failure)
        if error is None or wire.failure is None or isinstance(error, GuardError):
            return
        if isinstance(error, SystemExit) and not all_exit:
            # It would wait in MPI_Finalize, where the others' abort can crash Open MPI's mpirun.
            raise error_for(wire.failure) from None
        with contextlib.suppress(AttributeError):
            error.hpctrain_diagnosis = wire.failure  # type: ignore[attr-defined]

    # What a Run extends

    def _open(self) -> None:
        self._open_wire = Wire(self._comm, self._limits, lambda: self.step_number, self._on_failure)

    def _begin(self) -> None:
        """Called once the guard is open."""

    def _end(self, failure: Diagnosis | None) -> None:
        """Called once it is closed."""

    def _on_failure(self, diagnosis: Diagnosis) -> None:
        """Called on the one rank that has put a diagnosis together, perhaps from a thread."""

    def _halt(self, error: InputError) -> None:
        """End the job because this rank cannot go on. A Run saves first."""
        raise error

    def _ends_well(self, error: BaseException) -> bool:
        return isinstance(error, SystemExit) and error.code in (0, None)

    def _items(self, iterable: Iterable[Any], group: int | None) -> Iterator[Any] | None:
        """Return the items of a loop, or None if all ranks are to skip it."""
        return grouped(iterable, group)

    def _publish(self, record: Record) -> None:
        if self._on_report:
            self._on_report(record)

    def _after_boundary(self, flags: int) -> None:
        if flags & CHECKPOINT and not flags & NO_SAVE:
            self._requests &= ~CHECKPOINT
            self._wire.drain()
            if self._on_checkpoint:
                self._on_checkpoint(self.step_number)


def grouped(iterable: Iterable[T], size: int | None) -> Iterator[Any]:
    """Yield the items in lists of `size`, or as they are if it is None."""
    items = iter(iterable)
    yield from items if size is None else iter(lambda: list(itertools.islice(items, size)), [])
