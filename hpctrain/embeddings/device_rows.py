"""A rank's rows of a table, and their optimizer state, on its GPU."""

from __future__ import annotations

import numpy as np
import torch

from hpctrain.embeddings.index import DeviceIndex
from hpctrain.embeddings.kernels import BETAS


class DeviceRows:
    """A copy of a table's `columns`, which takes their place until `write_back` is called.

    The table initialises new rows on the host. A place of -1 stands for a row that does not exist.
    It indexes a spare last row, whose values are ignored.
    """

    def __init__(self, columns: dict[str, np.ndarray], device: torch.device) -> None:
        self._device, self._count = device, 0
        self._index = DeviceIndex(torch.empty(0, dtype=torch.int64, device=device))
        self._columns = {
            name: torch.from_numpy(column).new_zeros(
                len(column) + 1, column.shape[1], device=device
            )
            for name, column in columns.items()
        }

    def enlarge(self, room: int) -> None:
        for name, old in self._columns.items():
            self._columns[name] = old.new_zeros(room + 1, old.shape[1])
            self._columns[name][: self._count] = old[: self._count]

    def add_new(self, columns: dict[str, np.ndarray], count: int) -> None:
        """Copy the rows that the table has gained since the last call."""
        for name, column in self._columns.items() if count > self._count else ():
            column[self._count : count].copy_(torch.from_numpy(columns[name][self._count : count]))
        self._count = count

    @torch.inference_mode(False)
    def index_of(self, ids: np.ndarray) -> DeviceIndex:
        """Return an index of the rows' `ids`, which begin with those of the last call."""
        if len(new := ids[len(self._index) :]):
            self._index.add(torch.from_numpy(new).to(self._device, non_blocking=True))
        return self._index

    def write_back(self, columns: dict[str, np.ndarray]) -> None:
        for name, column in self._columns.items():
            torch.from_numpy(columns[name][: self._count]).copy_(column[: self._count])

    def rows(self, places: torch.Tensor) -> torch.Tensor:
        self._columns["weight"][-1].zero_()
        return self._columns["weight"][places.to(self._device, non_blocking=True)]

    def update(self, places: torch.Tensor, gradients: torch.Tensor, rate: float) -> None:
        """Do the same as `kernels.update`."""
        rows, columns, change = places.to(self._device, non_blocking=True), self._columns, gradients
        if "sum" in columns:
            columns["sum"][rows] = sums = columns["sum"][rows].addcmul_(gradients, gradients)
            change = gradients / sums.sqrt().add_(1e-10)
        elif "exp_avg" in columns:
            means = columns["exp_avg"][rows].lerp_(gradients, 1 - BETAS[0])
            squares = columns["exp_avg_sq"][rows].lerp_(gradients.square(), 1 - BETAS[1])
            columns["exp_avg"][rows], columns["exp_avg_sq"][rows] = means, squares
            change = means / squares.sqrt().add_(1e-8)
        columns["weight"][rows] = columns["weight"][rows].sub_(change, alpha=rate)
