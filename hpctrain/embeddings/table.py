"""One rank's rows of a table, and their optimizer state. Nothing here is collective."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hpctrain.checkpoint import Sharded
from hpctrain.checkpoint.state import Restored
from hpctrain.embeddings import kernels
from hpctrain.embeddings.device_rows import DeviceRows
from hpctrain.embeddings.index import Index
from hpctrain.errors import InputError
from hpctrain.numerics import keyed, torch_random

OPTIMIZERS = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq")}
_FIRST_ROOM = 1 << 10
_INDEX_BYTES = 48  # On a GPU, an id needs this much while the index is being sorted.
_OWNERS = keyed.key("owners")


@dataclass(frozen=True)
class Shape:
    dim: int
    rows: int | None  # It is None for a table that grows.
    optimizer: str
    min_count: int
    bound: float
    stream: np.uint64
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return self.dim * self.dtype.itemsize * (1 + len(OPTIMIZERS[self.optimizer]))


class Table(abc.ABC):
    """No rows are allocated until `settle`, so that a resumed run never holds its rows twice."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.steps, self.count = shape, 0, 0
        self.is_settled = False
        self.columns = self._new_columns(0)
        self._loaded = np.empty(0, np.int64)
        self._on_device: DeviceRows | None = None
        self._placed: tuple[torch.device, int] | None = None

    def _new_columns(self, room: int) -> dict[str, np.ndarray]:
        names = ("weight", *OPTIMIZERS[self.shape.optimizer])
        return {name: np.zeros((room, self.shape.dim), self.shape.dtype) for name in names}

    @staticmethod
    @abc.abstractmethod
    def owners(ids: np.ndarray, ranks: int) -> np.ndarray: ...

    @abc.abstractmethod
    def owners_on_gpu(self, ids: torch.Tensor, ranks: int) -> torch.Tensor: ...

    @abc.abstractmethod
    def settle(self, rank: int, ranks: int) -> None: ...

    @abc.abstractmethod
    def places(self, ids: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
        """Return the place of each distinct id's row, or -1. `counts` is given during training."""

    @abc.abstractmethod
    def places_on_gpu(self, ids: torch.Tensor, counts: torch.Tensor | None) -> torch.Tensor:
        """Do the same as `places`, after `move_to`."""

    @abc.abstractmethod
    def _ids(self) -> np.ndarray: ...

    @torch.inference_mode(False)  # Training could not change tensors that were made in that mode.
    def move_to(self, device: torch.device, fits: Callable[[int], bool]) -> bool:
        """Keep the rows on a GPU if their bytes fit there. Call it again after the table grows.

        Return True if they have not fitted, for the first time.
        """
        is_news = False
        if self._placed != (placed := (device, len(self.columns["weight"]))):
            size = placed[1] * (self.shape.row_bytes + (0 if self.shape.rows else _INDEX_BYTES))
            is_moving = self._placed is None or self._placed[0] != device
            if self._on_device and not is_moving and fits(size):
                self._on_device.enlarge(placed[1])
            else:
                is_news = is_moving or bool(self._on_device)
                self._leave_device()
                if device.type == "cuda" and fits(size):
                    self._on_device = DeviceRows(self.columns, device)
            self._placed = placed
        if self._on_device:
            self._on_device.add_new(self.columns, self.count)
        return is_news and device.type == "cuda" and not self._on_device

    def _leave_device(self) -> None:
        if self._on_device:
            self._on_device.write_back(self.columns)
        self._on_device = self._placed = None

    def rows(self, places: torch.Tensor) -> torch.Tensor:
        if self._on_device:
            return self._on_device.rows(places)
        out = np.empty((len(places), self.shape.dim), self.shape.dtype)
        kernels.gather(self.columns["weight"], places.cpu().numpy(), out)
        return torch.from_numpy(out)

    def update(self, places: torch.Tensor, gradients: torch.Tensor, lr: float) -> None:
        self.steps += 1
        kind = list(OPTIMIZERS).index(self.shape.optimizer)
        weights, *state = self.columns.values()
        if kind == kernels.ADAM:
            first, second = (1 - beta**self.steps for beta in kernels.BETAS)
            lr *= second**0.5 / first
        if self._on_device:
            self._on_device.update(places, gradients, lr)
        else:
            arrays = gradients.cpu().numpy(), weights, *[*state, weights, weights][:2]
            kernels.update(kind, float(lr), places.cpu().numpy(), *arrays)

    def state(self) -> dict[str, Any]:
        if self._on_device:
            self._on_device.write_back(self.columns)
        columns = {name: column[: self.count] for name, column in self.columns.items()}
        rows = Sharded(self._ids() if self.is_settled else self._loaded, columns, self.owners)
        return {"rows": rows, "steps": self.steps, "size": self.shape.rows}

    def load(self, state: dict[str, Any]) -> None:
        """Copy the saved rows. A resume gives the table its arrays, to save that memory."""
        rows = state["rows"]

        def form(columns: dict[str, np.ndarray], size: int | None) -> str:
            weight = columns["weight"]
            return f"{size or 'growing'} x {weight.shape[1]} {weight.dtype} ({', '.join(columns)})"

        saved, own = form(rows.values, state["size"]), form(self.columns, self.shape.rows)
        if saved != own:
            raise InputError(f"a table was saved as {saved}, but is now {own}.\nChange it back.")
        take: Any = np.ascontiguousarray if isinstance(rows, Restored) else np.array
        self.columns = {name: take(column) for name, column in rows.values.items()}
        self.steps, self.count, self._loaded = state["steps"], len(rows.ids), take(rows.ids)
        self.is_settled, self._on_device, self._placed = False, None, None


class FixedTable(Table):
    """Row i is at place i // ranks of its owner.

    Within each group of `ranks` consecutive rows, the owners are rotated by a hash. Ids with a
    constant stride are therefore spread evenly too.
    """

    @staticmethod
    def owners(ids: np.ndarray, ranks: int) -> np.ndarray:
        return (ids + FixedTable._rotations(ids // ranks, ranks)) % ranks

    def owners_on_gpu(self, ids: torch.Tensor, ranks: int) -> torch.Tensor:
        return (ids + torch_random.shift(torch_random.bits(ids // ranks, _OWNERS), 33)) % ranks

    @staticmethod
    def _rotations(places: np.ndarray, ranks: int) -> np.ndarray:
        return (keyed.bits(_OWNERS, places) >> np.uint64(33)).view(np.int64) % ranks

    def _ids(self) -> np.ndarray:
        assert self.shape.rows is not None
        places = np.arange(-(-self.shape.rows // self._ranks))
        ids = (
            places * self._ranks + (self._rank - self._rotations(places, self._ranks)) % self._ranks
        )
        return ids[: np.searchsorted(ids, self.shape.rows)]

    def settle(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        ids = self._ids()
        if not np.array_equal(ids, self._loaded):
            if self.count:
                raise RuntimeError("These rows are another rank's. Load them with hpctrain.run.")
            self.columns, self.count = self._new_columns(len(ids)), len(ids)
            kernels.initialise(ids, self.shape.stream, self.shape.bound, self.columns["weight"])
        self._loaded, self.is_settled = ids[:0].copy(), True

    def places(self, ids: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
        return ids // self._ranks

    def places_on_gpu(self, ids: torch.Tensor, counts: torch.Tensor | None) -> torch.Tensor:
        return ids // self._ranks


class GrowingTable(Table):
    """An id gets a row once training has seen it `min_count` times. Until then it gives zeros.

    `afford(rows)` returns how many rows there may be room for, at most `rows`.
    """

    afford: Callable[[int], int]

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self._seen, self._times = Index(0), np.empty(0, np.int64)
        self._busiest = 0

    def __getstate__(self) -> dict[str, Any]:
        """Leave the guard, which `afford` holds, out of a copy."""
        return {name: value for name, value in vars(self).items() if name != "afford"}

    @staticmethod
    def owners(ids: np.ndarray, ranks: int) -> np.ndarray:
        return (keyed.bits(_OWNERS, ids) >> np.uint64(1)).view(np.int64) % ranks

    def owners_on_gpu(self, ids: torch.Tensor, ranks: int) -> torch.Tensor:
        return torch_random.shift(torch_random.bits(ids, _OWNERS), 1) % ranks

    def _ids(self) -> np.ndarray:
        return self._index.ids[: self.count]

    def settle(self, rank: int, ranks: int) -> None:
        self._index = Index(self.count, self._loaded)
        self._loaded, self.is_settled = np.empty(0, np.int64), True

    def places(self, ids: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
        places = self._index.find(ids)
        if counts is None:
            return places
        new = np.flatnonzero(places < 0)
        if self.shape.min_count > 1:
            new = new[self._count(ids[new], counts[new]) >= self.shape.min_count]
        self._make_room(len(new))
        places[new] = self._index.add(ids[new])
        fresh = self.columns["weight"][self.count : self._index.count]
        kernels.initialise(ids[new], self.shape.stream, self.shape.bound, fresh)
        self.count = self._index.count
        return places

    def places_on_gpu(self, ids: torch.Tensor, counts: torch.Tensor | None) -> torch.Tensor:
        places = torch.full_like(ids, -1)
        if self._on_device:
            places = self._on_device.index_of(self._ids()).find(ids)
            if counts is None:
                return places
        if len(lacking := torch.nonzero(places < 0)[:, 0]):
            known, times = torch.stack([ids, ids if counts is None else counts])[:, lacking].cpu()
            found = self.places(known.numpy(), None if counts is None else times.numpy())
            places[lacking] = torch.from_numpy(found).to(ids.device, non_blocking=True)
        return places

    def _count(self, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if (needed := self._seen.count + len(ids)) > len(self._seen.ids):
            self.afford(self.count)
            waiting = self._waiting()
            self._remember(waiting.ids, waiting.values, 2 * needed)
        places = self._seen.add(ids)
        self._times[places] += counts
        return self._times[places]

    def _waiting(self) -> Sharded:
        times = self._times[: self._seen.count]
        rare = times < self.shape.min_count
        return Sharded(self._seen.ids[: len(times)][rare], times[rare], self.owners)

    def _remember(self, ids: np.ndarray, times: np.ndarray, room: int) -> None:
        self._seen, self._times = Index(room, ids), np.zeros(room, np.int64)
        self._times[: len(ids)] = times

    def _make_room(self, new: int) -> None:
        """Keep room for a few more steps, so that a job that runs out of memory can still save."""
        self._busiest = max(self._busiest, new)
        if (wanted := self.count + new + 2 * self._busiest) <= len(self._index.ids):
            return
        room = self.afford(max(wanted, _FIRST_ROOM, self.count * 3 // 2))
        room = max(room, self.count + new)
        if room > len(self._index.ids):
            self._index = Index(room, self._ids())
            for name, old in list(self.columns.items()):  # Unused pages take no memory.
                self.columns[name] = np.zeros((room, self.shape.dim), self.shape.dtype)
                self.columns[name][: self.count] = old[: self.count]

    def state(self) -> dict[str, Any]:
        return super().state() | {"waiting": self._waiting()}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._remember(state["waiting"].ids, state["waiting"].values, len(state["waiting"].ids))
