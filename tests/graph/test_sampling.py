import collections
import itertools

import numpy as np
import pytest
import torch
from graphs import alone, assert_same_records, on_hosts, random_graph, train
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hpctrain import Guard, InputError
from hpctrain.graph import write_store
from hpctrain.graph.ops.relabelling import Resident
from hpctrain.graph.ops.sampling import NumbaSampling, TorchSampling
from hpctrain.graph.sampling import cache, edge_keys
from hpctrain.graph.sampling.hidden import HiddenEdges
from hpctrain.graph.sampling.loading import load_shard
from hpctrain.graph.sampling.seeds import SeedBatches
from hpctrain.graph.settings import StorageSettings
from hpctrain.numerics import keyed
from hpctrain.training.data import global_batches

BOTH = [NumbaSampling(torch.int32), TorchSampling()]
IDS = st.lists(st.integers(0, 120), max_size=60)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def loaded(guard, graph, folder, feature_cache=0.1, sampling=None):
    store = write_store(guard, graph, folder / "store", part_method="random")
    storage, cpu = StorageSettings(feature_cache), torch.device("cpu")
    return load_shard(guard, store, torch.float32, storage, cpu, sampling)


@settings(max_examples=60)
@given(IDS, IDS, st.integers(0, 120), st.integers(0, 30), st.booleans())
def test_relabelled_ids_index_their_own_rows(ids, others, first, count, is_reversed):
    local = list(range(first, first + count))
    cached = sorted(set(others) - set(local))
    table = (local[::-1] if is_reversed else local) + cached
    row_of = ints([table.index(node) for node in local if is_reversed])
    resident = Resident(first, first + count, row_of, ints(cached), len(table))
    for ops in BOTH:
        missing, *rows = ops.relabel(ints(ids[:5]), ints(ids[5:]), resident)
        assert missing.tolist() == sorted(set(ids) - set(table))
        assert ints(table + missing.tolist())[torch.cat(rows)].tolist() == ids


def test_ids_too_large_to_pack_are_relabelled():
    ids = torch.tensor([2**62, 5, 2**62, 2**40])
    unique, *rows = NumbaSampling(torch.int64).relabel(ids[:1], ids[1:])
    assert unique.tolist() == [5, 2**40, 2**62] and torch.cat(rows).tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("fan_out", [1, 5, 150, -1])
def test_labor_takes_the_neighbours_with_the_lowest_numbers(fan_out):
    rng, stream = np.random.default_rng(0), keyed.key(1)
    lengths = np.r_[rng.integers(0, 40, 400), 3000]
    indptr, keys = np.r_[0, lengths.cumsum()], rng.integers(-500, 500, lengths.sum(), np.int32)
    rows, numbers = rng.permutation(len(lengths)), keyed.bits(stream, keys) >> np.uint64(33)
    expected = []
    for row in rows:
        order = np.argsort(numbers[indptr[row] : indptr[row + 1]], kind="stable")
        expected += sorted(indptr[row] + order[: None if fan_out < 0 else fan_out])
    lists = torch.from_numpy(indptr), ints(range(len(keys))), ints(rows), ints(keys)
    for ops in BOTH:
        assert ops.sample_labor(*lists, fan_out, stream)[1].tolist() == expected


@pytest.mark.mpi
def test_under_labor_every_subset_of_edges_is_equally_likely(comm, shared, monkeypatch):
    monkeypatch.setattr(edge_keys, "_CHUNK_EDGES", 2)
    edges = np.array([[1, 1, 1, 2, 3, 3], [0, 0, 0, 0, 0, 4]])  # One edge has three copies.
    with on_hosts(comm), Guard(comm) as guard:
        shard = loaded(guard, {"edge_index": edges, "x": np.eye(5), "y": np.arange(5)}, shared)
        keys = edge_keys.edge_keys(shard)[int(shard.indptr[shard.own.start]) :]
    offsets = shard.own_edges()[0]
    lists = {key: keys[offsets[n] : offsets[n + 1]] for n, key in enumerate(shard.own_keys)}
    lists = dict(comm.allreduce(list(lists.items())))
    assert lists[4].tolist() == [3] and lists[0][[0, 3, 4]].tolist() == [1, 2, 3]
    row = torch.tensor([0, 5]), ints(range(5)), ints([0]), lists[0]
    counts = collections.Counter(
        tuple(BOTH[0].sample_labor(*row, 2, keyed.key(step))[1].tolist()) for step in range(600)
    )
    assert set(counts) == set(itertools.combinations(range(5), 2))
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.mpi
def test_labor_gives_the_losses_of_one_process_and_cannot_change_on_a_resume(comm, shared):
    options = {"global_batch_size": 25, "max_steps": 5, "sampler": "labor"}
    alone(comm, shared / "alone", random_graph(), **options)
    train(comm, shared / "together", random_graph(), 3, kernels="torch", **options)
    assert_same_records(shared / "together", shared / "alone")
    with pytest.raises(InputError, match="sampler"):
        train(comm, shared / "together", random_graph(), 3, global_batch_size=25, max_steps=6)


@pytest.mark.mpi
@pytest.mark.soak
@pytest.mark.parametrize("options", [{"model": "gcn"}, {"task": "link"}], ids=str)
def test_ids_of_64_bits_give_the_same_losses(comm, shared, monkeypatch, options):
    options = {"global_batch_size": 100, "num_epochs": 1, **options}
    alone(comm, shared / "short", random_graph(), **options)
    monkeypatch.setattr("hpctrain.graph.partition.adjacency.SHORT_BITS", 8)
    shard = train(comm, shared / "long", random_graph(), method="random", **options)._shard
    assert shard.indices.dtype == torch.int64
    assert_same_records(shared / "long", shared / "short")


@pytest.mark.mpi
@pytest.mark.every_rank_count
def test_the_batches_are_those_of_a_shuffle_in_one_process(comm, shared):
    graph = random_graph()
    with on_hosts(comm), Guard(comm) as guard:
        shard = loaded(guard, graph, shared)
        batches = SeedBatches(shard, shard.split == 1, 50, seed=3).batches(epoch=2, start=1)
        expected = global_batches(120, 50, seed=3, epoch=2, start=1)
        for (seeds,), numbers in zip(batches, expected, strict=True):
            keys = shard.keys_of(seeds.nodes)
            assert np.array_equal(seeds.labels, graph["y"][keys])
            assert sorted(comm.allreduce(list(keys))) == sorted(
                np.sort(graph["train_idx"])[numbers]
            )


@pytest.mark.mpi
@pytest.mark.parametrize("sampling", [None, cache.Sampling((2, -1), 3)])
def test_the_cache_has_the_remote_rows_that_are_needed_most(comm, shared, monkeypatch, sampling):
    monkeypatch.setattr(cache, "_CHUNK_EDGES", 64)
    graph = random_graph(edges=900, train=0.02)
    sources, targets = graph["edge_index"]
    with on_hosts(comm), Guard(comm) as guard:
        shard = loaded(guard, graph, shared, 0.2, sampling)
        local, cached = shard.keys.numpy(), shard.keys_of(shard.cached.numpy())
        ids, sharers = shard.nodes_of(np.arange(300)), len(shard.hosts.members)
    assert len(cached) == int(0.2 * (300 - len(local))) and not np.isin(cached, local).any()
    assert np.array_equal(shard.features[len(local) :], graph["x"][cached])

    def spread(values):
        return np.bincount(sources, values[targets], 300)

    is_local = np.isin(np.arange(300), local)
    need = spread(is_local * 1.0)
    if sampling:
        draws = (is_local & np.isin(np.arange(300), graph["train_idx"])) * 0.5 / sharers
        draws = draws + spread(1 - np.exp(-draws))
        chances = 2 / np.maximum(np.bincount(targets, minlength=300), 2)
        need = draws + spread((1 - np.exp(-draws)) * chances)
    for turn in range(sharers):  # Each of the host's ranks chooses from every n-th node.
        candidates = np.flatnonzero(~is_local & (ids % sharers == turn))
        is_cached = np.isin(candidates, cached)
        left_out = need[candidates[~is_cached]].max(initial=0)
        assert (need[candidates[is_cached]] >= 0.999 * left_out).all()


@pytest.mark.mpi
def test_hidden_and_removed_edges_leave_the_other_edges_as_they_were(comm, shared, monkeypatch):
    monkeypatch.setattr("hpctrain.graph.sampling.shard._CHUNK", 50)
    with on_hosts(comm, "aab"), Guard(comm) as guard:
        shard = loaded(guard, random_graph(), shared)
        offsets, sources = (array.copy() for array in shard.own_edges())
        nodes = np.arange(shard.first, shard.first + shard.count)
        pairs = np.stack([sources, np.repeat(nodes, np.diff(offsets))], axis=1)
        is_kept = pairs.sum(axis=1) % 3 > 0
        shard.keep_edges(is_kept)
    expected = np.r_[0, is_kept.cumsum()][offsets].tolist(), sources[is_kept].tolist()
    assert tuple(array.tolist() for array in shard.own_edges()) == expected
    lists = shard.to_ids(nodes), torch.from_numpy(offsets), shard.to_ids(sources)
    *found, _ = HiddenEdges(shard, np.pad(pairs[~is_kept], ((0, 0), (0, 1)))).remove(*lists)
    assert tuple(tensor.tolist() for tensor in found) == expected
