"""The part of a graph that a host holds in memory, as one of its ranks sees it.

In this package a *node* is a node of the graph, and a *host* is a machine. A host's *local* nodes
are one range of ids, which all its ranks read directly. Each of the ranks *owns* a piece of that
range: it loads those nodes, and computes their outputs in an evaluation.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
import torch

from hpctrain.exchange import Hosts, Route
from hpctrain.graph.ops.sampling import SamplingOps
from hpctrain.graph.sampling.features import DiskFeatures
from hpctrain.guard import Guard
from hpctrain.training.device_routes import route_for
from hpctrain.training.tensor_routes import DeviceRoute, HostRoute

_CHUNK = 1 << 20


@dataclass
class Shard:
    """A host's nodes with their in-edges. The host's ranks share the tensors.

    Attributes:
        hosts: The groups of ranks that share memory.
        shares: The first node of each of `hosts.ranks`, followed by the number of nodes.
        indptr: The offsets of each local node's in-neighbours in `indices`.
        indices: The in-neighbours, as ids in the store.
        keys: Each local node's row number in the source. This keys the node's random draws.
        labels: The label of each own node.
        split: The split of each own node: 0 for none, 1 for train, 2 for val and 3 for test.
        dtype: The type in which the model computes.
        features: The feature rows of the local nodes, followed by those of `cached`.
        cached: The remote nodes whose features this host has copied, sorted.
        edge_data: The store's columns for the edges, each in the order of `indices`.
    """

    hosts: Hosts
    shares: np.ndarray
    indptr: torch.Tensor
    indices: torch.Tensor
    keys: torch.Tensor
    labels: np.ndarray
    split: np.ndarray
    dtype: torch.dtype
    features: torch.Tensor | DiskFeatures
    cached: torch.Tensor
    edge_data: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        hosts = self.hosts
        self.guard: Guard = hosts.guard
        self._host_bounds = self.shares[hosts.starts]
        self.nodes = int(self.shares[-1])
        """The number of nodes in the whole graph."""
        self.local_first, self.local_count = int(self._host_bounds[hosts.index]), len(self.keys)
        """The id of the host's first node, and the number of its nodes."""
        self.first = int(self.shares[hosts.starts[hosts.index] + hosts.local_rank])
        self.count = len(self.labels)
        """The id of this rank's first own node, and the number of its own nodes."""
        self.own = slice(self.first - self.local_first, self.first - self.local_first + self.count)
        """The positions of the own nodes among the local nodes."""

    @property
    def local_range(self) -> tuple[int, int]:
        """The id of the host's first node, and the id after its last."""
        return self.local_first, self.local_first + self.local_count

    @property
    def own_keys(self) -> np.ndarray:
        """The key of each own node."""
        return self.keys[self.own].cpu().numpy()

    def own_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the own nodes' in-edges, as offsets from 0 and a view of their sources."""
        offsets = self.indptr[self.own.start : self.own.stop + 1].cpu().numpy()
        return offsets - offsets[0], self.indices[offsets[0] : offsets[-1]].cpu().numpy()

    def own_edge_data(self, name: str) -> np.ndarray | None:
        """Return a column for `own_edges`, or None if the store lacks it."""
        if name not in self.edge_data:
            return None
        return self.edge_data[name][
            int(self.indptr[self.own.start]) : int(self.indptr[self.own.stop])
        ]

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        """Return the rank that owns each of `nodes`."""
        return self.hosts.ranks[np.searchsorted(self.shares[1:-1], nodes, "right")]

    def route(self, nodes: np.ndarray) -> Route:
        """Send node ids to the ranks that own them. Collective."""
        return Route(self.guard, nodes, self.owners(nodes))

    def route_to_hosts(self, nodes: np.ndarray) -> Route:
        """Send node ids to one rank of each of their hosts. Local ids stay here. Collective."""
        return Route(self.guard, nodes, self._peers_for(nodes))

    def ask_hosts(self, nodes: torch.Tensor, on_host: bool = False) -> HostRoute | DeviceRoute:
        """Like `route_to_hosts`, for tensors. With `on_host`, they go through host memory."""
        if on_host or route_for(self.guard, nodes.device) is None:
            return HostRoute(self.guard, nodes, self._peers_for(nodes.cpu().numpy()))
        bounds, peers = self._hosts_on_device
        return DeviceRoute(self.guard, nodes, peers[torch.bucketize(nodes, bounds, right=True)])

    def _peers_for(self, nodes: np.ndarray) -> np.ndarray:
        return self.hosts.peers[np.searchsorted(self._host_bounds[1:-1], nodes, "right")]

    @functools.cached_property
    def _hosts_on_device(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.to_ids(self._host_bounds[1:-1]), self.to_ids(self.hosts.peers)

    def find_remote(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the positions of those of `nodes` that are on other hosts."""
        first, stop = self.local_range
        if nodes.is_cpu:  # NumPy does this several times faster.
            ids = nodes.numpy()
            return torch.from_numpy(np.flatnonzero((ids < first) | (ids >= stop)))
        return torch.nonzero((nodes < first) | (nodes >= stop))[:, 0]

    def local_values(self, column: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
        """Return the entries of `nodes` in a column over the local nodes.

        A remote node gets an arbitrary value.
        """
        if self.local_count == self.nodes:
            return column.index_select(0, nodes)
        if self.local_count == 0:
            return column.new_zeros(len(nodes))
        return column.index_select(0, (nodes - self.local_first).clamp_(0, self.local_count - 1))

    def keys_of(self, nodes: np.ndarray) -> np.ndarray:
        """Return the keys of any nodes. Collective."""
        return self.look_up(self.keys, self.to_ids(nodes), on_host=True).cpu().numpy()

    def nodes_of(self, keys: np.ndarray) -> np.ndarray:
        """Return the ids of the nodes that have these keys. Collective."""
        directory = self._directory
        if len(self.hosts) == 1:
            return directory[keys]
        route = self.route_to_hosts(np.asarray(keys, directory.dtype))
        return route.reply(directory[route.asked - self.local_first])

    def degrees_of(self, nodes: torch.Tensor, ops: SamplingOps | None = None) -> torch.Tensor:
        """Return the in-degrees of any nodes. Collective.

        With `ops`, a remote node that occurs several times is looked up once.
        """
        return self.look_up(self.local_degrees, nodes, ops)

    def to_ids(self, values: np.ndarray) -> torch.Tensor:
        """Return a tensor that has the type and the device of the graph's ids."""
        ids = np.ascontiguousarray(values, f"i{self.indices.dtype.itemsize}")
        return torch.from_numpy(ids).to(self.indices.device, non_blocking=True)

    def keep_edges(self, mask: np.ndarray) -> None:
        """Remove the edges for which `mask`, over `own_edges`, is false. Collective."""
        hosts, device = self.hosts, self.indices.device
        indptr, indices = self.indptr.cpu().numpy(), self.indices.cpu().numpy()
        ends = indptr[self.own.start + 1 : self.own.stop + 1]
        columns = indices, *self.edge_data.values()
        start, kept, done = int(indptr[self.own.start]), 0, 0
        # This call also waits until no other rank reads the edges.
        target, total = hosts.place(int(np.count_nonzero(mask)))
        with self.guard.internals.busy("removing edges"):
            new_ends = np.full(len(ends), target.start)
            for low in range(0, len(mask), _CHUNK):
                chunk = mask[low : low + _CHUNK]
                for column in columns:
                    values = column[start + low :][: len(chunk)][chunk]
                    column[start + kept :][: len(values)] = values
                stop = int(np.searchsorted(ends, start + low + len(chunk), "right"))
                kept_before = np.concatenate([[0], chunk.cumsum()])
                new_ends[done:stop] += kept + kept_before[ends[done:stop] - start - low]
                kept, done = kept + int(kept_before[-1]), stop
            ends[:] = new_ends
        # A rank's edges move into the space of the ranks before it, so the ranks take turns.
        for turn in range(int(np.diff(hosts.starts).max())):
            if turn == hosts.local_rank and target.start < start:
                with self.guard.internals.busy("removing edges"):
                    for column, low in itertools.product(columns, range(0, kept, _CHUNK)):
                        column[target][low : low + _CHUNK] = column[start:][:kept][low:][:_CHUNK]
            self.guard.barrier()
        self.indptr = torch.from_numpy(indptr).to(device)
        self.indices = torch.from_numpy(indices[:total]).to(device)
        self.edge_data = {name: column[:total] for name, column in self.edge_data.items()}
        vars(self).pop("local_degrees", None)

    def look_up(
        self,
        column: torch.Tensor,
        ids: torch.Tensor,
        ops: SamplingOps | None = None,
        on_host: bool = False,
    ) -> torch.Tensor:
        """Return the entries of a column that is divided among the hosts as the nodes are.

        Collective. Use `on_host` for ids that came from the host, such as those of loading a graph.
        That does not start NCCL, whose process group a user's script may still want to start.
        """
        values = self.local_values(column, ids)
        if len(self.hosts) > 1:
            remote, places = self.find_remote(ids), None
            wanted = ids.index_select(0, remote)
            if ops:
                wanted, _, places = ops.relabel(wanted[:0], wanted)
            route = self.ask_hosts(wanted, on_host)
            found = route.reply(self.local_values(column, route.asked))
            values.index_copy_(
                0, remote, found if places is None else found.index_select(0, places)
            )
        return values

    @functools.cached_property
    def local_degrees(self) -> torch.Tensor:
        """The in-degree of each local node. Its first use is collective."""
        degrees = self.indptr[self.own.start : self.own.stop + 1].diff().to(self.indices.dtype)
        return self.to_ids(self.hosts.join(degrees.cpu().numpy()))

    @functools.cached_property
    def _directory(self) -> np.ndarray:
        """The id of the node with each key, for the keys in the range of the local ids."""
        keys = self.own_keys
        directory = self.hosts.empty((self.local_count,), keys.dtype)
        for start in range(0, int(np.diff(self.shares).max()), _CHUNK):
            route = self.route(chunk := keys[start : start + _CHUNK])
            nodes = route.push(np.arange(len(chunk), dtype=keys.dtype) + (self.first + start))
            directory[route.asked - self.local_first] = nodes
        self.guard.barrier()
        return directory
