import copy

import numpy as np
import pytest
import torch
from support import first_ranks

import hpctrain
from hpctrain import Guard, InputError
from hpctrain.cluster import resources
from hpctrain.embeddings import memory
from hpctrain.numerics import keyed
from hpctrain.sparse import ShardedEmbedding, ShardedEmbeddingBag, fetch_rows, update_rows
from hpctrain.training import average_gradients

BATCHES = (7, 3, 0, 12)
BIG = -(2**62) - 1  # It spreads the ids 0 to 39 over all of int64.
TORCH = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}


class Model(torch.nn.Module):
    def __init__(self, optimizer="adagrad", min_count=1):
        super().__init__()
        options = {"optimizer": optimizer, "lr": 0.1, "dtype": torch.float64}
        self.fixed = ShardedEmbedding(3, rows=40, seed=1, **options)
        self.grown = ShardedEmbeddingBag(3, seed=2, min_count=min_count, **options)
        self.head = torch.nn.Parameter(torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64))

    def ids(self, batch):
        return {} if batch is None else {self.fixed: batch[:, 0], self.grown: batch[:, 1:] * BIG}

    def loss(self, batch):
        return loss_of(self.fixed(batch[:, 0]), self.grown(batch[:, 1:] * BIG), self.head, batch)


def loss_of(single, pooled, head, batch):
    return (((single + pooled) @ head - batch[:, 0] % 3) ** 2).mean()


def shard(rank):
    draw = torch.Generator().manual_seed(rank)
    return [torch.randint(40, (2 + rank, 4), generator=draw) for _ in range(BATCHES[rank])]


def step(guard, model, optimizer, batch):
    optimizer.zero_grad()
    fetch_rows(guard, model, model.ids(batch))
    count = 0 if batch is None else len(batch)
    if count:
        (loss := model.loss(batch)).backward()
        guard.report({"loss": loss}, weight=count)
    update_rows(guard, model, count)
    average_gradients(guard, model, count)
    optimizer.step()


@pytest.mark.mpi
@pytest.mark.parametrize("kind", TORCH)
@pytest.mark.every_rank_count
def test_rows_state_and_losses_match_torchs_sparse_embedding_on_uneven_shards(comm, shared, kind):
    start, everything = Model(), torch.arange(40)
    with Guard(comm) as guard:
        fetch_rows(guard, start, {start.fixed: everything, start.grown: everything * BIG})
    rows = start.fixed(everything), start.grown(everything[:, None] * BIG)
    plain = [
        torch.nn.Embedding.from_pretrained(table.detach(), False, sparse=True) for table in rows
    ]
    sparse, dense = (
        TORCH[kind]([table.weight for table in plain], 0.1),
        torch.optim.SGD([start.head], 0.1),
    )
    shards, expected = [shard(rank) for rank in range(comm.size)], []
    for index in range(max(map(len, shards))):
        batch = torch.cat([batches[index] for batches in shards if index < len(batches)])
        sparse.zero_grad(), dense.zero_grad()
        loss = loss_of(plain[0](batch[:, 0]), plain[1](batch[:, 1:]).mean(1), start.head, batch)
        loss.backward()
        sparse.step(), dense.step()
        expected.append(loss.item())

    model, found = Model(kind), []
    with hpctrain.run(shared, {"model": model}, comm=comm, on_report=found.append) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in run.steps(shard(comm.rank)):
            step(run, model, optimizer, batch)
    assert [record.metrics["loss"] for record in found] == pytest.approx(expected, rel=0, abs=1e-8)
    saved = hpctrain.load_checkpoint(shared)["model"]
    for name, table, scale in zip(("fixed", "grown"), plain, (1, BIG), strict=True):
        ours = saved[f"{name}._extra_state"]["rows"]
        ids = [(everything * scale).tolist().index(row_id) for row_id in ours.ids]
        theirs = {"weight": table.weight.detach(), **sparse.state[table.weight]}
        assert len(ids) > 20 and len(ours.values) == 1 + list(TORCH).index(kind)
        for column, values in ours.values.items():
            np.testing.assert_allclose(values, theirs[column][ids], rtol=0, atol=1e-8)


@pytest.mark.mpi
def test_tables_reshard_with_their_optimizer_state_and_their_counts(comm, shared):
    def train(comm, name, steps):
        model, batches = Model("adam", min_count=3), shard(3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with hpctrain.run(shared / name, {"model": model}, comm=comm, max_steps=steps) as run:
            for index in run.steps(range(12)):
                step(run, model, optimizer, batches[index][run.rank :: run.size])

    train(comm, "whole", 12)
    for ranks, steps in ((comm.size, 3), (1, 6), (max(1, comm.size - 1), 9), (comm.size, 12)):
        with first_ranks(comm, ranks) as part:
            part and train(part, "moved", steps)
    whole, moved = (hpctrain.load_checkpoint(shared / name)["model"] for name in ("whole", "moved"))
    for name in ("fixed._extra_state", "grown._extra_state"):
        torch.testing.assert_close(
            vars(moved[name]["rows"]), vars(whole[name]["rows"]), rtol=0, atol=1e-8
        )
    ids, times = np.unique(torch.cat(shard(3))[:, 1:] * BIG, return_counts=True)
    assert list(moved["grown._extra_state"]["rows"].ids) == list(ids[times >= 3]) != list(ids)


@pytest.mark.mpi
def test_all_tables_travel_in_one_exchange_and_each_row_once(comm, monkeypatch):
    model, batch = Model(), torch.zeros(500, 4, dtype=torch.int64)
    with Guard(comm) as guard:
        sent, exchange = [], guard.internals.exchange_rows
        monkeypatch.setattr(
            guard.internals,
            "exchange_rows",
            lambda rows, *counts: sent.append(rows.nbytes) or exchange(rows, *counts),
        )
        step(guard, model, torch.optim.SGD(model.parameters(), 0.1), batch)
    assert len(sent) == 3 * (comm.size > 1) and sum(sent) < 200 * comm.size


@pytest.mark.mpi
def test_an_evaluation_adds_no_row_and_ids_must_be_fetched(comm):
    table, ids = ShardedEmbedding(2), torch.tensor([5, 6])
    with Guard(comm) as guard:
        with torch.no_grad():
            fetch_rows(guard, table, {table: ids})
        assert not table(ids).any() and guard.allreduce(table._table.count) == 0
        with pytest.raises(RuntimeError, match="have not been fetched"):
            table(ids + 1)


@pytest.mark.mpi
def test_a_table_that_cannot_fit_is_refused_with_what_would(comm):
    table = ShardedEmbedding(128, rows=10**10)
    message = (
        r"need [\d.]+ TiB on each .* is available .*\nIt would fit with [\d,]+ ranks .* memory a"
    )
    with pytest.raises(InputError, match=message), Guard(comm) as guard:
        fetch_rows(guard, table, {})


@pytest.mark.mpi
def test_a_table_that_outgrows_its_memory_saves_and_stops(comm, shared, monkeypatch):
    def train():
        table = tables[0] = ShardedEmbedding(64)
        with hpctrain.run(shared, {"table": table}, comm=comm) as run:
            for index in run.steps(range(60)):
                ids = torch.arange(100) + 100 * (index * run.size + run.rank)
                fetch_rows(run, table, {table: ids})
                table(ids).sum().backward()
                update_rows(run, table)

    def left(_):
        return memory.BUFFER_BYTES + 2_000_000 - 512 * tables[0]._table.count

    tables = [None]
    with monkeypatch.context() as scarce, pytest.raises(InputError) as stopped:
        scarce.setattr(resources.MemoryBudget, "left", left)
        train()
    assert stopped.match(r"(?s)outgrown its memory.*It would fit with.*saved at step [123]\d")
    assert len(hpctrain.load_checkpoint(shared)["table"]["_extra_state"]["rows"].ids) > 1000
    train()
    assert comm.allreduce(tables[0]._table.count) == 6000 * comm.size


@pytest.mark.parametrize("rows", [None, 10**9])
def test_ids_in_strides_spread_evenly(rows):
    owners = ShardedEmbedding(1, rows=rows)._table.owners(np.arange(0, 64 * 8000, 64), 8)
    assert np.bincount(owners, minlength=8).min() > 900


@pytest.mark.parametrize("count", [1, 2, 17, 4096, 5000])
def test_the_order_of_an_epoch_is_a_permutation_that_mixes(count):
    order = keyed.shuffled(keyed.key(count), count, np.arange(count))
    assert sorted(order) == list(range(count))
    assert count < 99 or abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.05


@pytest.mark.mpi
@pytest.mark.parametrize("rows", [40, None])
def test_a_copy_of_a_table_does_not_change_with_it(comm, rows):
    def looked_up(table):
        fetch_rows(guard, table, {table: ids})
        return table(ids)

    def train(table):
        looked_up(table).sum().backward()
        update_rows(guard, table)

    ids, (table, loaded) = torch.arange(9), (ShardedEmbedding(2, rows=rows) for _ in range(2))
    with Guard(comm) as guard:
        train(table)
        before, twin = looked_up(table).detach(), copy.deepcopy(table)
        snapshot = copy.deepcopy(table.state_dict())
        loaded.load_state_dict(table.state_dict())
        for _ in range(2):
            train(table)
            assert not torch.equal(looked_up(table), before)
            table.load_state_dict(snapshot)
        for one in (table, loaded, twin):
            assert torch.equal(looked_up(one), before)
