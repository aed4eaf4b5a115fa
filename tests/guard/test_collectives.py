import functools
import gc
import time
import weakref

import numpy as np
import pytest
import torch

from hpctrain import Guard
from hpctrain.exchange import Route
from hpctrain.guard.protocol import transfers

pytestmark = pytest.mark.mpi


@pytest.fixture
def guard(comm):
    with Guard(comm) as guard:
        yield guard


def numbers(rank, *shape):
    return np.random.default_rng(rank).integers(-3, 4, shape)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float32", "float64", "bool"])
def test_allreduce_of_arrays_matches_numpy(guard, op, dtype):
    everyone = np.stack([numbers(rank, 4, 3).astype(dtype).T for rank in range(guard.size)])
    mine = numbers(guard.rank, 4, 3).astype(dtype).T
    result = guard.allreduce(mine, op)
    np.testing.assert_allclose(result, getattr(everyone, op)(axis=0), rtol=1e-3)
    np.testing.assert_array_equal(mine, everyone[guard.rank])
    assert result.dtype == dtype or op == "mean" or (dtype, op) == ("bool", "sum")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_tensors_keep_their_type_through_every_collective(guard, dtype):
    def of(rank):
        return torch.from_numpy(numbers(rank, 2, 3)).to(dtype)

    everyone, mine = [of(rank) for rank in range(guard.size)], of(guard.rank)
    last = guard.size - 1
    check = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    check(guard.allreduce(mine), sum(everyone))
    check(guard.allreduce(mine[0, 0], "max"), max(theirs[0, 0] for theirs in everyone))
    check(guard.broadcast(mine if guard.rank == last else None, root=last), everyone[last])
    check(guard.allgather(mine), everyone)
    check(
        guard.alltoall([mine[:to] for to in range(guard.size)]),
        [theirs[: guard.rank] for theirs in everyone],
    )


def test_half_precision_sums_round_once(guard):
    mine = torch.tensor([256.0 if guard.rank == 0 else 1.0], dtype=torch.bfloat16)
    assert guard.allreduce(mine) == torch.tensor(255.0 + guard.size).bfloat16()


def test_python_objects(guard):
    rank, size = guard.rank, guard.size
    assert guard.allreduce(2**70) == size * 2**70
    assert guard.allreduce(0 if rank == 0 else 0.5) == (size - 1) / 2
    assert guard.allreduce({"a": rank, "b": [1, 2]}, "max") == {"a": size - 1, "b": [1, 2]}
    assert guard.broadcast({"from": rank}) == {"from": 0}
    assert guard.broadcast(None) is None
    assert guard.allgather("x" * rank or None) == [None, *("x" * n for n in range(1, size))]
    assert guard.alltoall([(rank, to) for to in range(size)]) == [(n, rank) for n in range(size)]


@pytest.mark.parametrize("block", [63, 64, 65])
def test_payloads_larger_than_a_block_arrive_whole(guard, monkeypatch, block):
    monkeypatch.setattr(transfers, "BLOCK_BYTES", block)
    ranks, rank = range(guard.size), guard.rank
    equal = np.testing.assert_array_equal
    equal(guard.allreduce(numbers(rank, 33)), sum(numbers(theirs, 33) for theirs in ranks))
    equal(guard.broadcast(numbers(rank, 16)), numbers(0, 16))
    assert guard.broadcast("y" * 500) == "y" * 500
    for theirs, got in enumerate(guard.allgather(numbers(rank, 17 * rank, 2))):
        equal(got, numbers(theirs, 17 * theirs, 2))
    for theirs, got in enumerate(
        guard.alltoall([numbers(rank, 8 * to + 9 * rank) for to in ranks])
    ):
        equal(got, numbers(theirs, 8 * rank + 9 * theirs))


def test_channels_overlap_and_may_be_awaited_in_any_order(guard):
    first, second = guard.channel("first"), guard.channel("second")
    started = [
        first.allreduce(np.full(100_000, guard.rank + 1.0)),
        second.allgather(guard.rank),
        first.broadcast(np.arange(3) + guard.rank),
    ]
    assert guard.allreduce(1) == guard.size
    for pending in started[:: 1 if guard.rank % 2 else -1]:
        pending.wait()
    assert all(pending.ready() for pending in started)
    assert (started[0].wait() == sum(range(guard.size + 1))).all()
    assert started[1].wait() == list(range(guard.size))
    assert started[2].wait().tolist() == [0, 1, 2]


def test_channels_are_drained_before_a_save(comm):
    finished = []
    with Guard(comm, on_checkpoint=lambda _: finished.append(pending.done)) as guard:
        pending = guard.channel("late").allreduce(np.ones(1_000_000))
        guard.checkpoint()
        guard.step()
    assert finished == [True]


def test_a_route_returns_rows_in_the_order_asked(guard):
    ids = np.random.default_rng(guard.rank).integers(0, 1000, 50 * guard.rank)
    route = Route(guard, ids, ids % guard.size)
    assert (route.asked % guard.size == guard.rank).all()
    np.testing.assert_array_equal(route.reply(route.asked[:, None] * [1, 2]), ids[:, None] * [1, 2])
    np.testing.assert_array_equal(route.push(ids + 0.5), route.asked + 0.5)


@pytest.mark.parametrize("block", [1, 63, 64, 65, 1 << 26])
@pytest.mark.parametrize("is_lopsided", [False, True])
def test_an_exchange_of_any_size_keeps_every_count_small(guard, monkeypatch, block, is_lopsided):
    """In the lopsided case, only the rank that receives everything passes the limit."""
    monkeypatch.setattr(transfers, "BLOCK_BYTES", block)
    vector = transfers._vector

    def checked_vector(data, sizes):
        assert sizes.sum() <= transfers.largest_flat()
        return vector(data, sizes)

    monkeypatch.setattr(transfers, "_vector", checked_vector)
    ids = np.arange(32 if is_lopsided else 20 * guard.rank)
    route = Route(guard, ids, 0 * ids if is_lopsided else ids * guard.size // max(1, len(ids)))
    np.testing.assert_array_equal(route.push(-ids), -route.asked)
    assert route.reply(np.empty((len(route.asked), 0))).shape == (len(ids), 0)
    ends = np.append(0, (route.asked % 3).cumsum())
    lengths, values = route.reply_lists(ends, np.repeat(route.asked, route.asked % 3))
    assert (lengths.tolist(), values.tolist()) == (list(ids % 3), list(np.repeat(ids, ids % 3)))
    gathered = guard.internals.gather("x" * 200 * guard.rank)
    assert gathered == ["x" * 200 * rank for rank in range(guard.size) if guard.rank == 0]


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "min", "max"])
def test_python_numbers_combine_in_rank_order_and_do_not_overflow(guard, op):
    for of in (lambda rank: rank != 1, lambda rank: 2**62 + rank, lambda rank: 0.1 * 9e9**rank):
        # A list is combined from pickles, in rank order.
        result, (expected,) = (guard.allreduce(x, op) for x in (of(guard.rank), [of(guard.rank)]))
        assert (result, type(result)) == (expected, type(expected))


def test_a_bad_argument_is_refused_before_anything_is_sent(guard):
    with pytest.raises(ValueError, match="no op 'median'"):
        guard.allreduce(1, "median")
    with pytest.raises(ValueError, match="a value for each"):
        guard.alltoall([1] * (guard.size + 1))
    with pytest.raises(ValueError, match="root is 9"):
        guard.broadcast(1, root=9)
    assert guard.allreduce(1) == guard.size


def test_a_wait_does_not_keep_the_callers_variables_alive(guard, monkeypatch):
    monkeypatch.setattr("hpctrain.guard.torch_watch.local._SAMPLE_SECONDS", 0)

    def step():
        activations = torch.zeros(1)
        time.sleep(0.3 * (guard.rank == 1))  # The waiting ranks sample their own stacks.
        guard.barrier()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
