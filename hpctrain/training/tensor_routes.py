"""`exchange.Route` for tensors. On GPUs, only the numbers of rows cross the hosts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from hpctrain.exchange import Route
from hpctrain.guard import Guard
from hpctrain.numerics.indexing import run_starts
from hpctrain.training.device_routes import send_rows


class HostRoute:
    """Sends `ids` to the ranks in `owners`, through NumPy. `asked` has the ids that arrive.

    The constructor and the methods are collective. A reply is on the device of its rows.
    """

    def __init__(self, guard: Guard, ids: torch.Tensor, owners: np.ndarray) -> None:
        self._route = Route(guard, ids.cpu().numpy(), owners)
        self.asked = torch.from_numpy(self._route.asked).to(ids.device)

    def reply(self, rows: torch.Tensor) -> torch.Tensor:
        """Send back a row for each of `asked`. Return a row for each of `ids`, in order."""
        return torch.from_numpy(self._route.reply(rows.cpu().numpy())).to(rows.device)

    def reply_lists(
        self, indptr: torch.Tensor, columns: Sequence[torch.Tensor], own_indptr: torch.Tensor
    ) -> list[torch.Tensor]:
        """Send back `column[indptr[i]:indptr[i + 1]]` for each of `asked`, and for each column.

        `own_indptr` has the offsets of the lists that come back, in the order of `ids`.
        """
        ends, lengths = indptr.cpu().numpy(), own_indptr.diff().cpu().numpy()
        replies = (self._route.reply_lists(ends, one.cpu().numpy(), lengths)[1] for one in columns)
        return [torch.from_numpy(reply).to(indptr.device) for reply in replies]


class SortedRoute:
    """Sends the next `sent[r]` of `ids` to each rank r. Ids and rows stay on their device."""

    def __init__(self, guard: Guard, ids: torch.Tensor, sent: np.ndarray) -> None:
        self._guard, self.sent, ones = guard, sent, np.ones(guard.size, np.int64)
        self.received, _ = guard.internals.exchange_rows(sent, ones, ones)
        self.asked = send_rows(guard, ids, sent, self.received)

    def reply(self, rows: torch.Tensor) -> torch.Tensor:
        return send_rows(self._guard, rows, self.received, self.sent)


class DeviceRoute(SortedRoute):
    """The same as `HostRoute`, with ids and rows that stay on their device."""

    def __init__(self, guard: Guard, ids: torch.Tensor, owners: torch.Tensor) -> None:
        ordered, self._order = torch.sort(owners, stable=True)
        self._sent_bounds = run_starts(ordered, guard.size)
        sent = np.diff(self._sent_bounds.cpu().numpy())
        super().__init__(guard, ids.index_select(0, self._order), sent)

    def push(self, rows: torch.Tensor) -> torch.Tensor:
        """Send a row for each of `ids`. Return a row for each of `asked`."""
        return send_rows(self._guard, rows.index_select(0, self._order), self.sent, self.received)

    def reply(self, rows: torch.Tensor) -> torch.Tensor:
        return self.in_order(super().reply(rows))

    def in_order(self, rows: torch.Tensor) -> torch.Tensor:
        """Given a row for each id in the order in which they were sent, restore that of `ids`."""
        return torch.empty_like(rows).index_copy_(0, self._order, rows)

    def reply_lists(
        self, indptr: torch.Tensor, columns: Sequence[torch.Tensor], own_indptr: torch.Tensor
    ) -> list[torch.Tensor]:
        lengths, device = own_indptr.diff(), indptr.device
        arrived = torch.nn.functional.pad(lengths.index_select(0, self._order).cumsum(0), (1, 0))
        askers = torch.from_numpy(np.r_[0, self.received.cumsum()]).to(device, non_blocking=True)
        bounds = torch.stack([indptr[askers], arrived[self._sent_bounds]])
        sent, received = np.diff(bounds.cpu().numpy())
        starts = self.in_order(arrived[:-1])
        total = int(received.sum())
        places = (starts - own_indptr[:-1]).repeat_interleave(lengths, output_size=total)
        places += torch.arange(total, device=device)
        replies = (send_rows(self._guard, one[: sent.sum()], sent, received) for one in columns)
        return [reply.index_select(0, places) for reply in replies]
