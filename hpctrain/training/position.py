"""Where a program is in its epochs and loops, and finding that place again after a restart.

A resumed program runs from its first line. Its `epochs`, `steps` and `evaluate` blocks are
numbered as they come; those before the saved one are passed over, and on reaching it the data and
the generators are put where they were.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from hpctrain.checkpoint import generators
from hpctrain.checkpoint.state import PerRank, RandomState
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.guard import grouped
from hpctrain.text import counted
from hpctrain.training.agreement import refuse_changes

_GLOBALS = ("python", "numpy", "torch", "cuda")


class Dealt(abc.ABC):
    """Batches that depend on the seed alone, so that any number of ranks can go on from one."""

    _passes = 0

    def __iter__(self) -> Iterator[Any]:
        """Yield the next epoch's batches. A run calls `batches` itself, with its own epoch."""
        self._passes += 1
        return self.batches(self._passes - 1, 0)

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return all that decides the batches."""

    @abc.abstractmethod
    def batches(self, epoch: int, start: int) -> Iterator[Any]:
        """Yield this rank's share of an epoch's batches, from batch `start` on."""


@dataclass
class Point:
    """A place to go on from. It is the same on all ranks."""

    stage: int = 0  # goes up when an `epochs` loop starts and when it ends
    epoch: int = 0
    block: int = 0  # the loop or evaluation, counted from 1; 0 is the top of the epoch
    epochs: int | None = None  # how many were asked for
    item: int = 0
    ended: bool = False
    dealt: dict[str, Any] | None = None  # the settings of data that any rank count can continue
    habits: dict[str, Any] = field(default_factory=dict)  # see `Position._check_habit`
    used_up: bool = False  # no rank has an item left, though the loop has not seen that yet

    @property
    def place(self) -> tuple[int, int, int]:
        return self.stage, self.epoch, self.block


class Position:
    """`on_arrival` is called on every rank when the program reaches the saved point."""

    def __init__(
        self,
        guard: Guard,
        own_generators: Mapping[str, Any],
        on_arrival: Callable[[], None],
        restart_epoch: bool,
    ) -> None:
        self.point = Point()
        self.target: Point | None = None  # set until the saved point has been reached
        self.finished = False  # the saved run ended, and no more has been asked of it
        self.in_loop = False
        self.stage = 0
        self._guard, self._own = guard, own_generators
        self._on_arrival, self._restart_epoch = on_arrival, restart_epoch
        self._epoch = self._block = 0
        self._group = 1
        self._epochs: int | None = None
        self._moments = {"epoch": self._snapshot()}  # generator states, by when they were taken
        self._before_evaluation: dict[str, Any] = {}
        self._data: Any = None  # the last loop's iterable
        self._data_place, self._data_reused = self.point.place, False
        self._data_at_start: list[Any] = []
        self._saved_data: dict[str, Any] = {}
        self._saved_ranks = guard.size
        self._habits: dict[str, Any] = {}
        self._old_habits: dict[str, Any] = {}

    # Saving and loading

    def private_state(self) -> dict[str, Any]:
        """Return what each rank must keep besides the point. Collective."""
        moments = self._moments if self.target else {"now": self._snapshot()} | self._moments
        data = self._saved_data
        if self._data is not None and not self.target:
            stateful = hasattr(self._data, "state_dict") and hasattr(self._data, "load_state_dict")
            data = {
                "place": self._data_place,
                "reused": self._data_reused,
                "length": _length(self._data),
                "state": self._data.state_dict() if stateful else None,
                "seeds": [one.initial_seed() for one in _generators_of(self._data)],
                "loop": self._data_at_start,
                "now": [one.get_state() for one in _generators_of(self._data)],
            }
        return {
            "generators": {
                name: RandomState({when: states.get(name) for when, states in moments.items()})
                for name in (*_GLOBALS, *self._own)
            },
            "data": PerRank(data, "keep"),
        }

    def saved_point(self) -> dict[str, Any]:
        """Collective."""
        if not self.target:
            length = _length(self._data) if self.in_loop else None
            mine = length is not None and self.point.item * self._group >= length
            self.point.used_up = bool(self._guard.allreduce(mine, "min"))
        return dataclasses.asdict(self.point) | {"habits": self._habits}

    def seek(self, point: Mapping[str, Any], private: Any, ranks: int, finished: bool) -> None:
        """Start looking for a saved point, given the loaded `private_state`."""
        self.point = self.target = Point(**point)
        self.finished, self._saved_ranks = finished, ranks
        self._habits, self._old_habits = dict(self.target.habits), dict(self.target.habits)
        self._saved_data = private["data"].value
        self._moments = collections.defaultdict(dict)
        for name, entry in private["generators"].items():
            for when, state in entry.value.items():
                self._moments[when][name] = state
        if self.target.stage == 0:  # with no epochs, the start of the block stands for one
            self._rewind("epoch" if self.target.block else "now")
        self._pass()

    def share_done(self) -> float | None:
        """Return how far the program is through its epochs, or else through its loop."""
        point, length = self.point, _length(self._data)
        inside = min(1, point.item * self._group / length) if length else None
        return (point.epoch + (inside or 0)) / point.epochs if point.epochs else inside

    # The program's blocks

    def epochs(self, count: int) -> Iterator[int]:
        self._move_to(self.stage + 1, 0)
        stage, first, self._epochs = self.stage, 0, count
        if (target := self.target) and stage <= target.stage:
            if stage == target.stage and count > (target.epochs or 0):
                self.finished = False
            first = count if stage < target.stage or self.finished else target.epoch
        elif self.finished:
            first = count
        try:
            for epoch in range(first, count):
                self._begin_epoch(stage, epoch)
                yield epoch
            if not self.target:
                self._begin_epoch(stage, max(count, first))
                self._moments["now"] = self._moments["epoch"]  # where more epochs would start
        finally:
            self._move_to(stage + 1, 0)
            self._epochs = None

    def _begin_epoch(self, stage: int, epoch: int) -> None:
        self._move_to(stage, epoch)
        if self.target and self.target.place[:2] == (stage, epoch):
            self._rewind("epoch")
        self._pass()
        if not self.target:
            self.point = self._here()
            self._moments = {"epoch": self._snapshot()}

    def begin_evaluation(self) -> Point:
        """Return the point to save if the evaluation is cut short."""
        self._block += 1
        self._pass()
        self._before_evaluation = self._snapshot()
        return self._here()

    def cut_short(self, evaluation: Point) -> None:
        """Make the next save one of the moment at which the evaluation began."""
        if not self.target:
            self.point, self._moments["now"] = evaluation, self._before_evaluation

    def begin_loop(self, iterable: Iterable[Any], group: int | None) -> Iterator[Any] | None:
        """Return the items that are left of a loop, or None if it ran before the restart."""
        self._block += 1
        self._group = group or 1
        here, target = self._here(), self.target
        here.dealt = _dealt_settings(iterable, group)
        if target and here.place == target.place:
            return self._resume_loop(iterable, group, here, target)
        self._pass()
        if self.target:
            if here.place == self._saved_data.get("place"):
                self._restore_data(iterable, is_the_same=True)
            return None
        if isinstance(iterable, Dealt):
            self._check_habit(here.dealt or {})
        self._restore_data(iterable, is_the_same=False)
        self._enter_loop(here, iterable)
        return self._items(iterable, group, 0)

    def _restore_data(self, iterable: Any, is_the_same: bool) -> None:
        """Leave an iterable as the last loop before the restart left it, if it is that one."""
        saved, self._saved_data = self._saved_data, {}
        if [one.initial_seed() for one in _generators_of(iterable)] == saved.get("seeds"):
            _set_states(iterable, saved["now"])
        is_the_same |= saved.get("reused", False) and saved["place"][2] == self._block
        if is_the_same and saved["state"] is not None and self._saved_ranks == self._guard.size:
            iterable.load_state_dict(saved["state"])
        if is_the_same:
            self._data, self._data_place = iterable, saved["place"]

    def _check_habit(self, settings: dict[str, Any]) -> None:
        """Refuse other data after a restart, in a loop that has had the same in every epoch."""
        if self._epochs is not None:
            loop = f"{self.stage}/{self._block}"
            refuse_changes("the data", self._old_habits.pop(loop, None) or settings, settings)
            self._habits[loop] = settings if self._habits.get(loop, settings) == settings else None

    def arrive(self) -> None:
        """Go on from here, wherever the saved point was."""
        if self.target:
            self.target, self.finished = None, False
            self._on_arrival()
            self._rewind("now")
            self._moments.pop("now", None)

    def _pass(self) -> None:
        if self.target and not self.finished and self._here().place >= self.target.place:
            self.arrive()

    def _resume_loop(
        self, iterable: Iterable[Any], group: int | None, here: Point, target: Point
    ) -> Iterator[Any] | None:
        saved, resized = self._saved_data, self._saved_ranks != self._guard.size
        if target.dealt and here.dealt:
            refuse_changes("the data", target.dealt, here.dealt)
        if self.finished and self._epochs is None:  # range(N) with a larger N asks for more
            before = saved.get("length") or math.inf
            longer = isinstance(iterable, range) and len(iterable) > before
            if self._guard.allreduce(longer, "max"):
                self.finished = target.ended = False
        if self.finished:
            return None
        portable = self._is_portable(iterable, here, target)
        if target.ended or (resized and target.used_up and not portable):
            self._restore_data(iterable, is_the_same=True)
            self.arrive()
            return None

        here.item = target.item
        if resized and not portable and target.item:
            if not self._restart_epoch:
                raise InputError(
                    f"the checkpoint is {counted(target.item, 'step')} into a loop over data that "
                    f"the program itself divided among {self._saved_ranks} ranks, and cannot move "
                    f"to {self._guard.size}.\nResume on {self._saved_ranks}, or pass "
                    "restart_epoch=True to hpctrain.run to take that loop from its start."
                )
            here.item = 0
        own = saved if not resized and not portable else {}
        if own.get("length") not in (None, _length(iterable)) and not isinstance(iterable, range):
            refuse_changes("the data", {"length": own["length"]}, {"length": _length(iterable)})
        items = self._replay(iterable, group, here, own)
        loop_moment = self._moments.get("loop", {})
        self.arrive()
        _set_states(iterable, own.get("now", []))
        self._enter_loop(here, iterable)
        if here.item:
            self._moments["loop"], self._data_at_start = loop_moment, own.get("loop", [])
        self._saved_data = {}
        return items

    def _is_portable(self, iterable: Iterable[Any], here: Point, target: Point) -> bool:
        if isinstance(iterable, range):  # unless it is each rank's own
            return bool(target.dealt) and len(set(self._guard.allgather(iterable))) == 1
        return bool(here.dealt and target.dealt)

    def _replay(
        self, iterable: Any, group: int | None, here: Point, saved: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Return the loop's items from `here.item` on."""
        if saved.get("state") is not None:
            iterable.load_state_dict(saved["state"])
            # Some draw a seed on starting, which must happen before the generators are restored.
            return grouped(iter(iterable) if here.item else iterable, group)
        if isinstance(iterable, Dealt | range) or not here.item:
            return self._items(iterable, group, here.item)
        with self._guard.slow("replaying the data up to the checkpoint"):
            if getattr(iterable, "persistent_workers", False) and (self._epoch or self._block > 1):
                iter(iterable)  # only the pass that starts the workers draws a seed for them
            self._rewind("loop")
            _set_states(iterable, saved.get("loop", []))
            items = grouped(iterable, group)
            collections.deque(itertools.islice(items, here.item), maxlen=0)
        return items

    def _items(self, iterable: Iterable[Any], group: int | None, start: int) -> Iterator[Any]:
        start *= group or 1
        if isinstance(iterable, Dealt):
            order = self._epoch if self._epochs is not None else self._block - 1
            iterable = iterable.batches(order, start)
        elif isinstance(iterable, range):
            iterable = iterable[start:]
        return grouped(iterable, group)

    def _enter_loop(self, here: Point, iterable: Iterable[Any]) -> None:
        self._data_place, self._data_reused = here.place, iterable is self._data
        self.point, self.in_loop, self._data = here, True, iterable
        self._data_at_start = [one.get_state() for one in _generators_of(iterable)]
        self._moments = {"epoch": self._moments.get("epoch", {}), "loop": self._snapshot()}

    def _move_to(self, stage: int, epoch: int) -> None:
        self.stage, self._epoch, self._block, self.in_loop = stage, epoch, 0, False

    def _here(self) -> Point:
        return Point(self.stage, self._epoch, self._block, self._epochs)

    def _generators(self) -> dict[str, Any]:
        return generators.global_generators() | dict(self._own)

    def _snapshot(self) -> dict[str, Any]:
        return {name: generators.get_state(one) for name, one in self._generators().items()}

    def _rewind(self, when: str) -> None:
        for name, generator in self._generators().items():
            if (state := self._moments.get(when, {}).get(name)) is not None:
                generators.set_state(generator, state)


def _dealt_settings(iterable: Iterable[Any], group: int | None) -> dict[str, Any] | None:
    if isinstance(iterable, Dealt):
        return iterable.settings() | {"accumulate": group}
    return {"accumulate": group} if isinstance(iterable, range) else None


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader over a data set that has none
        return None


def _generators_of(iterable: object) -> list[Any]:
    """Return the torch generators with which a DataLoader shuffles."""
    sampler = getattr(getattr(iterable, "batch_sampler", None), "sampler", None)
    owners = (iterable, getattr(iterable, "sampler", None), sampler)
    found = [getattr(owner, "generator", None) for owner in owners]
    return list({id(one): one for one in found if hasattr(one, "initial_seed")}.values())


def _set_states(iterable: object, states: list[Any]) -> None:
    for generator, state in zip(_generators_of(iterable), states, strict=False):
        generator.set_state(state)
