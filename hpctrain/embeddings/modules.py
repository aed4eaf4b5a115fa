"""The torch modules for sharded embedding tables."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from hpctrain.embeddings import kernels
from hpctrain.embeddings.index import DeviceIndex, Index
from hpctrain.embeddings.table import OPTIMIZERS, FixedTable, GrowingTable, Shape, Table
from hpctrain.errors import InputError
from hpctrain.numerics import keyed
from hpctrain.numerics.indexing import take


class Fetched(NamedTuple):
    asked: Index | DeviceIndex  # These are the ids that this rank asked for.
    places: torch.Tensor  # This is the place of each of them in `rows`, followed by -1.
    rows: torch.Tensor  # These are sorted by owner, as they arrived.

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the place of each id's row, or -1."""
        if isinstance(self.asked, DeviceIndex):
            return self.places[self.asked.find(ids.to(self.places.device))]
        return torch.from_numpy(self.places.numpy()[self.asked.find(ids.cpu().numpy())])


class _Rows(torch.autograd.Function):
    """`rows[places]`, with a faster gradient than torch's on a CPU."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        context.places, context.shape = places, rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        out = gradients[0].new_zeros(context.shape)
        kernels.add_rows(gradients[0].contiguous().numpy(), context.places.numpy(), out.numpy())
        return out, None


class ShardedEmbedding(torch.nn.Module):
    """A table of `dim` columns whose rows are spread over the ranks. Ids are any int64.

    The rows are not parameters. In each step, call `fetch_rows` before the forward pass and
    `update_rows` after the backward pass. Those calls are collective. Calling the module is not.
    If the module is moved to a GPU, on all ranks, its rows are kept there as long as they fit.

    Args:
        dim: The width of a row.
        rows: The number of rows. Id i then has row `i % rows`. By default the table grows.
        optimizer: "sgd", "adagrad" or "adam". The rank that owns a row applies it.
        lr: The learning rate. The attribute `lr` may be changed at any time, and a run saves it.
        min_count: In a table that grows, an id gets a row once training has seen it this many
            times. Until then its values are zeros.
        init_bound: A new row is uniform between `-init_bound` and `init_bound`.
        seed: A new row depends only on this and on its id, so give each table its own seed.
        dtype: `torch.float32` or `torch.float64`.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        dim: int,
        *,
        rows: int | None = None,
        optimizer: str = "adagrad",
        lr: float = 0.05,
        min_count: int = 1,
        init_bound: float = 0.05,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if optimizer not in OPTIMIZERS or dtype not in (torch.float32, torch.float64):
            raise InputError("A table takes sgd, adagrad or adam, and float32 or float64.")
        if min(dim, min_count, 1 if rows is None else rows) < 1 or (rows or 0) >= 2**62:
            raise InputError("A table's dim, rows and min_count must be 1 or more.")
        if rows and min_count > 1:
            raise InputError("A minimum count is for a table that grows.\nLeave out the rows.")
        kind = np.dtype(np.float64 if dtype == torch.float64 else np.float32)
        shape = Shape(dim, rows, optimizer, min_count, init_bound, keyed.key(seed, "rows"), kind)
        self.dim, self.lr = dim, float(lr)
        self._table: Table = FixedTable(shape) if rows else GrowingTable(shape)
        self._fetched: Fetched | None = None
        self._device = torch.device("cpu")
        self._receipt: Any = None  # `update_rows` needs this record of the last fetch.

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return a row for each id, on the ids' device."""
        rows, places = self._find(ids)
        found = take(rows, places) if rows.is_cuda else _Rows.apply(rows, places)
        return found.view(*ids.shape, self.dim)

    def _apply(self, fn: Any, recurse: bool = True) -> ShardedEmbedding:
        """Follow `to`, `cuda` and `cpu`. The rows move at the next fetch."""
        self._device = fn(torch.empty(0, device=self._device)).device
        return super()._apply(fn, recurse)

    def _find(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fetched = self._fetched
        places = fetched.find(self._row_ids(ids)) if fetched else torch.tensor([-1])
        if fetched is None or (len(places) and places.min() < 0):
            raise RuntimeError(
                "These ids have not been fetched. Before each forward pass, every rank calls "
                "hpctrain.sparse.fetch_rows(run, model, {table: ids})."
            )
        return fetched.rows.to(ids.device), places.to(ids.device)

    def _row_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the ids of the rows that a user's ids stand for, on the module's device."""
        if ids.is_floating_point():
            raise TypeError(f"A table's ids are integers, not {ids.dtype}.")
        flat, rows = ids.reshape(-1).to(self._device, torch.int64), self._table.shape.rows
        return flat % rows if rows else flat.contiguous()

    def get_extra_state(self) -> dict[str, Any]:
        return self._table.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._table.load(state)

    def extra_repr(self) -> str:
        shape = self._table.shape
        return f"{self.dim}, rows={shape.rows}, optimizer={shape.optimizer!r}, lr={self.lr}"


class ShardedEmbeddingBag(ShardedEmbedding):
    """A `ShardedEmbedding` that pools the rows of each bag, like torch's EmbeddingBag.

    Args:
        dim: The width of a row.
        mode: "mean", "sum" or "max".
        **options: The other arguments of `ShardedEmbedding`.
    """

    def __init__(self, dim: int, *, mode: str = "mean", **options: Any) -> None:
        super().__init__(dim, **options)
        if mode not in ("mean", "sum", "max"):
            raise InputError(f"A bag's mode is {mode!r}. Use mean, sum or max.")
        self.mode = mode

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return a row for each bag. The bags are the rows of `ids`, or start at `offsets`."""
        rows, places = self._find(ids)
        return functional.embedding_bag(
            places.view(ids.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
        )
