"""Reading a store into the memory that each host's ranks share."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

from hpctrain.exchange import Hosts
from hpctrain.graph.graph_types import EDGE_COLUMNS
from hpctrain.graph.partition import adjacency
from hpctrain.graph.sampling.cache import Sampling, choose_cached, fill_cache
from hpctrain.graph.sampling.features import DiskFeatures, read_features
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import StorageSettings
from hpctrain.graph.store import Store, damaged
from hpctrain.guard import Guard
from hpctrain.text import say
from hpctrain.training.devices import fits_on_all, gpu_sharers

# For each local node: its edge offset, key, label, split and degree, and an evaluation's row maps.
_BYTES_PER_NODE = 32


def load_shard(
    guard: Guard,
    store: Store,
    dtype: torch.dtype,
    storage: StorageSettings,
    device: torch.device,
    sampling: Sampling | None = None,
) -> Shard:
    """Read each host's nodes, and cache the remote feature rows that they use most. Collective.

    On a GPU, each rank counts as a host. Its edges are moved to `device`, and its features too if
    they fit.
    """
    hosts = Hosts(guard, share=(on_cpus := bool(guard.allreduce(device.type == "cpu", "min"))))
    if not on_cpus:
        gpu_sharers(guard, device)
    shares, position = store.shares(guard), hosts.starts[hosts.index]
    local_first, local_stop = shares[[position, position + len(hosts.members)]].tolist()
    first, stop = shares[position + hosts.local_rank :][:2].tolist()
    count, width, ids = local_stop - local_first, store.features, adjacency.id_type(store.nodes)
    own = slice(first - local_first, stop - local_first)
    # The cache is never larger than one host's share of the graph, whatever the number of hosts.
    cache_rows = int(storage.feature_cache * (store.nodes - count)) if width else 0
    cache_rows = min(cache_rows, -(-store.nodes // len(hosts)))
    stored = np.dtype(np.float16 if storage.half_features else f"f{dtype.itemsize}")
    row_bytes = width * stored.itemsize
    with guard.internals.busy("loading the store"):
        edge_count = sum(
            int(file["indptr"][rows.stop] - file["indptr"][rows.start])
            for file, rows, _ in store.pieces(first, stop)
        )
    own_edges, edge_count = hosts.place(edge_count)
    stay_in_store, folder = False, None
    if storage.features_on_disk and width:
        size = (count + cache_rows) * row_bytes
        stay_in_store, folder = _choose_disk(hosts, store, local_first, local_stop, size)
    rows_in_memory = 0 if folder else cache_rows + count * (not stay_in_store)
    layout = store.types.edge_data
    edge_bytes = sum(np.dtype(EDGE_COLUMNS[name]).itemsize * layout[name] for name in layout)
    hosts.require(
        rows_in_memory * row_bytes
        + edge_count * (ids.itemsize + edge_bytes)
        + count * _BYTES_PER_NODE,
        f"the store {store.path}",
        "Use more nodes, --half-features, --features-on-disk or a lower --feature-cache.",
    )

    indptr, keys = hosts.empty((count + 1,), np.int64), hosts.empty((count,), ids)
    indices = hosts.empty((edge_count,), ids)
    edge_data = {
        name: hosts.empty((edge_count, *[size] * (name == "features")), EDGE_COLUMNS[name])
        for name, size in layout.items()
    }
    with guard.internals.busy("loading the store"):
        _read_edge_data(
            store, first, stop, {name: column[own_edges] for name, column in edge_data.items()}
        )
        indptr[0] = 0
        _read_edges(store, first, indptr[1:][own], indices, own_edges.start)
        labels, split = _read_nodes(store, first, keys[own])
    guard.barrier()
    offsets, sources, ids_in_source = (
        torch.from_numpy(array).to(device) for array in (indptr, indices, keys)
    )
    unset = torch.empty(0)
    shard = Shard(
        hosts,
        shares,
        offsets,
        sources,
        ids_in_source,
        labels,
        split,
        dtype,
        unset,
        unset,
        edge_data,
    )

    cached = choose_cached(shard, cache_rows, sampling)
    resident = 0 if stay_in_store else count
    table = torch.from_numpy(hosts.empty((resident + len(cached), width), stored, folder))
    shard.cached, shard.features = shard.to_ids(cached), table
    with guard.internals.busy("loading the store"):
        if stay_in_store:
            shard.features = DiskFeatures(store, local_first, local_stop, table)
        elif width:
            read_features(store, first, stop, table[own])
    guard.barrier()
    fill_cache(shard, cached, table[resident:].numpy())
    if fits_on_all(guard, device, table.nbytes) and not (on_cpus or storage.features_on_disk):
        shard.features = table.to(device)
    return shard


def _choose_disk(
    hosts: Hosts, store: Store, first: int, stop: int, size: int
) -> tuple[bool, Path | None]:
    """Return whether features are read from the store's files, or else the folder for a copy.

    Collective. A network file system is too slow for short random reads, and they would slow down
    its other users. If the host has no disk for a copy either, the features stay in memory.
    """
    is_local = bool(hosts.gather(store.is_on_local_disk(first, stop)).all())
    folder = hosts.local_folder(None, size)
    is_in_memory = not (is_local or folder)
    if hosts.guard.allreduce(is_in_memory, "max") and hosts.guard.rank == 0:
        say(
            f"warning: {store.path} is not on a local disk, and the temporary folder is not one "
            "with room for the features, so --features-on-disk keeps them in memory.\n"
            "Pass --stage-dir with a folder on each node's own disk."
        )
    return is_local, None if is_local else folder


def _read_edges(
    store: Store, first: int, ends: np.ndarray, indices: np.ndarray, start: int
) -> None:
    """Read the in-edges of the nodes from `first` on into `indices[start:]`, and their `ends`."""
    for file, rows, target in store.pieces(first, first + len(ends)):
        name, offsets = file.filename.rpartition("/")[2], ends[target]
        file["indptr"].read_direct(offsets, slice(rows.start + 1, rows.stop + 1))
        low, high = int(file["indptr"][rows.start]), int(offsets[-1])
        # The kernels do not check bounds, and a checksum only shows that the file has not changed.
        is_in_range = 0 <= low <= offsets[0] and high <= len(file["indices"])
        if not is_in_range or (offsets[1:] < offsets[:-1]).any():
            raise damaged(store.path, f"the edge offsets of {name} are out of order")
        offsets += start - low
        neighbours, start = indices[start : start + high - low], start + high - low
        if len(neighbours):
            file["indices"].read_direct(neighbours, slice(low, high))
            for node in (neighbours.min(), neighbours.max()):
                if not 0 <= node < store.nodes:
                    problem = f"{name} names node {node}, out of the range 0 to {store.nodes - 1}"
                    raise damaged(store.path, problem)


def _read_edge_data(store: Store, first: int, stop: int, columns: dict[str, np.ndarray]) -> None:
    done = 0
    for file, rows, _ in store.pieces(first, stop) if columns else ():
        low, high = int(file["indptr"][rows.start]), int(file["indptr"][rows.stop])
        for name, column in columns.items() if low < high else ():
            file[f"edge_{name}"].read_direct(column[done : done + high - low], slice(low, high))
        done += high - low
    relations = columns.get("relations", np.zeros(1))
    if not 0 <= relations.min(initial=0) <= relations.max(initial=0) < len(store.types.relations):
        raise damaged(store.path, "an edge has an unknown relation")


def _read_nodes(store: Store, first: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read the keys of the nodes from `first` on into `keys`. Return their labels and splits."""
    count = len(keys)
    columns = {"split": np.empty(count, np.uint8), "source_ids": keys}
    if store.manifest["task"] in ("multilabel", "regression"):
        columns["labels"] = np.empty((count, len(store.label_names)), np.float32)
    else:
        columns["labels"] = np.full(count, -1, np.int32)
    for file, rows, target in store.pieces(first, first + count):
        for name in columns.keys() & file.keys():
            columns[name][target] = file[name][rows]
    return columns["labels"], columns["split"]
