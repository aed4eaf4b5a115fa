import math
import re
import threading
import types

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss

from hpctrain import Guard, InputError
from hpctrain.training import (
    DataParallel,
    all_finite,
    average_gradients,
    device_routes,
    gradients,
    loader,
)
from hpctrain.training.devices import fits_on, gpu_sharers

pytestmark = pytest.mark.mpi

SHARDS = [7, 3, 0, 12]


class Model(torch.nn.Module):
    """`rare` is used by some batches only, and `unused` by none."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.unused, self.rare, self.first, self.last = (
            torch.nn.Linear(3, 3).double() for _ in "1234"
        )
        self.table = torch.nn.Embedding(5, 3, sparse=True).double()

    def forward(self, x):
        h = self.first(x) + self.table((x[:, 0] * 5).long())
        return self.last(torch.tanh(self.rare(h) if len(x) == 2 else h))


def shard(rank):
    draw = torch.Generator().manual_seed(rank)
    return [
        torch.rand(2, 1 + (rank + index) % 4, 3, generator=draw).double()
        for index in range(SHARDS[rank])
    ]


def in_one_process(size, group=1):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(0, max(SHARDS[:size]), group):
        batches = [batch for rank in range(size) for batch in shard(rank)[index : index + group]]
        optimizer.zero_grad()
        mse_loss(
            torch.cat([model(x) for x, _ in batches]), torch.cat([y for _, y in batches])
        ).backward()
        optimizer.step()
    return model


def assert_equal_models(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)
    assert model.unused.weight.grad is None


@pytest.mark.parametrize("idle", ["none", "repeat"])
@pytest.mark.parametrize("bucket_bytes", [1, 25 << 20])
def test_shards_of_7_3_0_and_12_batches_train_as_one_process(comm, monkeypatch, idle, bucket_bytes):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket_bytes)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Guard(comm) as guard:
        for batch in guard.steps(iter(shard(comm.rank)), idle=idle):
            optimizer.zero_grad()
            if batch is not None:
                mse_loss(model(batch[0]), batch[1]).backward()
            average_gradients(guard, model, weight=0 if batch is None else len(batch[0]))
            optimizer.step()
    assert_equal_models(model, in_one_process(comm.size))


@pytest.mark.parametrize("group", [1, 3])
def test_the_wrapper_broadcasts_overlaps_and_accumulates(comm, monkeypatch, group):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 1)
    module, sent_early = Model(seed=comm.rank), []
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with Guard(comm) as guard:
        model = DataParallel(guard, module)
        module.first.weight.register_hook(
            lambda _: sent_early.append(guard.internals.transport._posted - posted)
        )
        for batches in guard.steps(shard(comm.rank), accumulate=group):
            optimizer.zero_grad()
            posted = guard.internals.transport._posted
            for x, y in batches[:-1]:
                model.backward(mse_loss(model(x), y), len(x), accumulate=True)
            x, y = batches[-1] if batches else (None, None)
            model.backward(mse_loss(model(x), y) if batches else None, len(x) if batches else 0)
            optimizer.step()
    assert_equal_models(module, in_one_process(comm.size, group))
    assert max(sent_early, default=2) >= 2  # The last layer was sent before the first was done.


def use_route(monkeypatch, route):
    monkeypatch.setenv("HPCTRAIN_GRADIENTS", route)
    monkeypatch.setattr(device_routes, "ROUTED_DEVICES", ("cpu",))


@pytest.mark.parametrize("route", ["nccl", "mpi", "host"])
def test_each_route_for_gpu_gradients_gives_the_same_sum_on_cpu_tensors(comm, monkeypatch, route):
    """On CPU tensors the route through torch.distributed uses Gloo."""
    use_route(monkeypatch, route)
    parameter = torch.zeros(3, requires_grad=True)
    parameter.grad = torch.full((3,), float(comm.rank))
    with Guard(comm) as guard:
        assert average_gradients(guard, [parameter], 2) == 2 * comm.size
    torch.testing.assert_close(parameter.grad, torch.full((3,), (comm.size - 1) / 2))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("route", ["nccl", "mpi"])
def test_data_parallel_takes_the_route_too(comm, monkeypatch, route):
    use_route(monkeypatch, route)
    module = torch.nn.Linear(2, 1)
    with Guard(comm) as guard:
        model = DataParallel(guard, module)
        if comm.size > 1:
            monkeypatch.setattr(model, "_channel", None)  # That would go through the host.
        model.backward(model(torch.full((1, 2), float(comm.rank))).sum())
    torch.testing.assert_close(module.weight.grad, torch.full((1, 2), (comm.size - 1) / 2))


@pytest.mark.exactly_ranks(2)
@pytest.mark.parametrize("fault", ["wrong result", "failed", "took more than"])
def test_all_ranks_leave_a_route_that_fails_its_trial_on_one(comm, monkeypatch, capfd, fault):
    def faulty(flat, letters):
        exchange(flat, letters)
        if comm.rank == 1 and fault == "failed":
            raise RuntimeError("invalid device ordinal")
        if comm.rank == 1 and fault == "wrong result":
            flat[-1] = -1
        elif comm.rank == 1:
            released.wait()

    exchange, released = torch.distributed.all_to_all_single, threading.Event()
    use_route(monkeypatch, "nccl")
    monkeypatch.setattr(torch.distributed, "all_to_all_single", faulty)
    monkeypatch.setattr(device_routes, "TRIAL_SECONDS", 2 if "took" in fault else 60)
    parameter = torch.zeros(3, requires_grad=True)
    parameter.grad = torch.full((3,), float(comm.rank))
    with Guard(comm) as guard:
        average_gradients(guard, [parameter], 2)
    released.set()
    assert parameter.grad.tolist() == [0.5] * 3
    said = comm.bcast(capfd.readouterr().err)
    assert "through the hosts' memory" in said and re.search(f"NCCL is not used: .*{fault}", said)


def test_ranks_share_a_gpu_if_its_uuid_is_the_same_whatever_its_number(comm, monkeypatch):
    for uuid, expected in ((comm.rank, 1), ("one", comm.size)):
        properties = types.SimpleNamespace(uuid=uuid)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, own=properties: own)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1200, 1200))
        with Guard(comm) as guard:
            device = torch.device("cuda", 0 if expected == 1 else comm.rank)
            assert gpu_sharers(guard, device) == expected
            assert [fits_on(guard, device, 600 // expected + n) for n in (0, 1)] == [True, False]


def test_the_nan_of_an_empty_batch_does_not_spread(comm):
    parameter = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    parameter.grad = torch.full_like(parameter, math.nan if comm.rank else 3)
    with Guard(comm) as guard:
        average_gradients(guard, [parameter], weight=0 if comm.rank else 5)
        assert parameter.grad.tolist() == [3, 3]
        assert average_gradients(guard, [parameter], weight=0) == 0
        assert parameter.grad is None


def test_all_ranks_learn_of_one_ranks_infinite_loss(comm):
    with Guard(comm) as guard:
        assert all_finite(guard, torch.ones(()) if comm.rank else None)
        assert not all_finite(
            guard, 1.0, torch.tensor(math.inf if comm.rank == comm.size - 1 else 0)
        )


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.every_rank_count
def test_the_loader_gives_each_sample_once_in_batches_that_ignore_the_rank_count(comm, size):
    def epochs_on(ranks):
        with Guard(ranks) as guard:
            batches = loader(guard, torch.arange(11), size, seed=3)
            return [
                [
                    sorted(torch.cat(guard.allgather(torch.arange(0) if b is None else b)).tolist())
                    for b in guard.steps(batches)
                ]
                for _ in range(2)
            ]

    from mpi4py import MPI

    before = torch.get_rng_state()
    first, second = epochs_on(comm)
    assert [first, second] == epochs_on(MPI.COMM_SELF)
    assert sorted(np.concatenate(first)) == list(range(11)) and first != second
    assert [len(batch) for batch in first] == [size] * (11 // size) + [1] * (11 % size)
    assert torch.get_rng_state().equal(before)


def test_the_loader_names_what_it_cannot_take(comm):
    with Guard(comm) as guard:
        with pytest.raises(InputError, match="no batch_size"):
            loader(guard, [1], 1, batch_size=2)
        with pytest.raises(InputError, match="a length"):
            loader(guard, iter([1]), 1)


def test_ddp_needs_no_master_address(comm):
    from hpctrain.training import init_process_group

    with Guard(comm) as guard:
        init_process_group(guard)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(comm.rank)])).backward()
        assert model.module.weight.grad.item() == pytest.approx((comm.size - 1) / 2)
        guard.barrier()
        del model
        torch.distributed.destroy_process_group()


class Tables(torch.nn.Module):
    """Only rank 0 uses `rare`, and only rank 0 uses `tied_rarely` as a dense layer too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unused, self.rare, self.tied, self.tied_rarely = (
            torch.nn.Embedding(6, 2, sparse=True, dtype=torch.float64) for _ in range(4)
        )
        self.only_padding = torch.nn.Embedding(6, 2, 0, sparse=True, dtype=torch.float64)
        self.decoder = torch.nn.Linear(2, 6, dtype=torch.float64)
        self.decoder.weight = self.tied.weight
        self.functional = torch.nn.Parameter(torch.rand(6, 2, dtype=torch.float64))
        self.links = torch.nn.Parameter(torch.rand(6, 6, dtype=torch.float64).triu().to_sparse())

    def forward(self, rank):
        ids = torch.arange(rank + 2) % 3 + rank
        hidden = self.tied(ids) + self.tied_rarely(ids) + self.only_padding(ids * 0)
        hidden = hidden + torch.nn.functional.embedding(ids, self.functional, sparse=True)
        if rank == 0:
            hidden = hidden * self.rare(ids) + (hidden @ self.tied_rarely.weight.T)[:, :2]
        return torch.sparse.mm(self.links, self.decoder(hidden).T).square().mean(), len(ids)


@pytest.mark.parametrize("wrapped", [False, True])
def test_sparse_tables_get_the_gradient_of_one_process_however_they_are_used(comm, wrapped):
    model, expected = Tables(), Tables()
    with Guard(comm) as guard:
        parallel = DataParallel(guard, model)
        for first_rank in (0, 1, 0):  # The ranks below `first_rank` have no batch.
            model.zero_grad(), expected.zero_grad()
            loss, count = model(comm.rank) if comm.rank >= first_rank else (None, 0)
            if wrapped:
                parallel.backward(loss, count)
            else:
                loss is None or loss.backward()
                average_gradients(guard, model, count)
            if shares := [expected(rank) for rank in range(first_rank, comm.size)]:
                total = sum(count for _, count in shares)
                sum(loss * count / total for loss, count in shares).backward()
            for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
                if theirs.grad is not None:
                    assert ours.grad.layout == theirs.grad.layout
                    torch.testing.assert_close(
                        ours.grad.to_dense(), theirs.grad.to_dense(), rtol=0, atol=1e-12
                    )
