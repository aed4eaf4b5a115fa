"""Finding the positions of int64 ids in a list: by hashing on the host, by sorting on a GPU."""

from __future__ import annotations

import numpy as np
import torch

from hpctrain.numerics.compiled import lean_kernel, mix, prefetch

_AHEAD = 8
_RECENT_SHARE = 1 / 32


class Index:
    """`ids[:count]` are the distinct ids, in the order in which they were added."""

    def __init__(self, room: int, ids: np.ndarray | None = None) -> None:
        self.ids, self.count = np.empty(room, np.int64), 0
        self._slots = np.full(1 << (2 * room + 1).bit_length(), -1, np.int32)
        if ids is not None:
            self.add(ids)

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Return each id's place, appending the new ones. There must be room for all of `ids`."""
        if self.count + len(ids) > len(self.ids):
            raise RuntimeError("The index has no room.")
        places = np.empty(len(ids), np.int64)
        self.count = _probe(self._slots, self.ids, self.count, ids, True, places)
        return places

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return each id's place, or -1."""
        places = np.empty(len(ids), np.int64)
        _probe(self._slots, self.ids, self.count, ids, False, places)
        return places


class DeviceIndex:
    """Like `Index`, on the device of the distinct `ids`. Its length is their number.

    Sorting all ids again would take longer than a step, so recent ones are sorted apart.
    """

    def __init__(self, ids: torch.Tensor) -> None:
        self._ids = ids.sort()
        self._recent = ids[:0]
        self._sorted_recent = self._recent.sort()

    def __len__(self) -> int:
        return len(self._ids.values) + len(self._recent)

    def add(self, ids: torch.Tensor) -> None:
        """Append ids that are all new."""
        self._recent = torch.cat([self._recent, ids])
        if len(self._recent) > _RECENT_SHARE * len(self):
            values, positions = self._ids
            older = torch.empty_like(values).index_copy_(0, positions, values)
            self._ids, self._recent = torch.cat([older, self._recent]).sort(), ids[:0]
        self._sorted_recent = self._recent.sort()

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Return each id's place, or -1."""
        places, first = torch.full_like(ids, -1), 0
        for values, positions in (self._ids, self._sorted_recent):
            if len(values):
                nearest = torch.searchsorted(values, ids).clamp_(max=len(values) - 1)
                places = torch.where(values[nearest] == ids, positions[nearest] + first, places)
            first += len(values)
        return places


@lean_kernel
def _probe(
    slots: np.ndarray, known: np.ndarray, count: int, ids: np.ndarray, adds: bool, out: np.ndarray
) -> int:
    # Use the hash's high bits, since all ids of one rank may have the same low bits.
    mask, shift = len(slots) - 1, np.uint64(24)
    for position in range(len(ids)):
        prefetch(
            slots,
            np.int64(mix(np.uint64(ids[min(position + _AHEAD, len(ids) - 1)])) >> shift) & mask,
        )
        slot = np.int64(mix(np.uint64(ids[position])) >> shift) & mask
        while slots[slot] >= 0 and known[slots[slot]] != ids[position]:
            slot = (slot + 1) & mask
        if adds and slots[slot] < 0:
            slots[slot], known[count] = count, ids[position]
            count += 1
        out[position] = slots[slot]
    return count
