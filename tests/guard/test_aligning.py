import math
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from hpctrain import Guard
from hpctrain.cluster.mpi import MPI

pytestmark = pytest.mark.mpi

LENGTHS = [3, 3, 5, 0]


def recording(comm, **options):
    records, saves = [], []
    guard = Guard(
        comm,
        on_report=lambda record: records.append((record.step, record.metrics)),
        on_checkpoint=saves.append,
        **options,
    )
    return guard, records, saves


@pytest.mark.every_rank_count
def test_uneven_iterators_finish_and_each_report_lands_on_its_step(comm):
    guard, records, _ = recording(comm)
    with guard:
        seen = []
        for item in guard.steps(10 * comm.rank + index for index in range(LENGTHS[comm.rank])):
            seen.append(item)
            if item is not None:
                guard.report({"x": item}, weight=comm.rank + 1)
    lengths = LENGTHS[: comm.size]
    assert seen.count(None) == max(lengths) - lengths[comm.rank]
    expected = []
    for index in range(max(lengths)):
        ranks = [rank for rank, length in enumerate(lengths) if index < length]
        mean = np.average(
            [10 * rank + index for rank in ranks], weights=[rank + 1 for rank in ranks]
        )
        expected.append((index + 1, {"x": pytest.approx(mean)}))
    assert records == expected


def test_the_kth_values_of_a_name_are_combined(comm):
    guard, records, _ = recording(comm)
    with guard:
        for value in range(comm.rank + 1):
            guard.report({"count": 1}, op="sum")
            guard.report(
                {"low": comm.rank + value, "high": -comm.rank}, op={"low": "min", "high": "max"}
            )
    assert records == [
        (0, {"count": comm.size - k, "low": 2 * k, "high": -k}) for k in range(comm.size)
    ]


def test_values_may_be_any_kind_of_single_number(comm):
    guard, records, _ = recording(comm)
    values = [2, np.float32(2), np.array([2]), torch.tensor([[2.0]], requires_grad=True).bfloat16()]
    with guard:
        guard.report(
            {str(index): value for index, value in enumerate(values)}, weight=torch.tensor(3)
        )
        for wrong in ("2", torch.ones(2), None):
            with pytest.raises(TypeError, match="'bad' is a"):
                guard.report({"never": 1, "bad": wrong})
    assert records == [(0, dict.fromkeys("0123", 2))]


def test_no_weight_hides_a_nan_and_no_op_hides_a_real_one(comm):
    guard, records, _ = recording(comm)
    is_last = comm.rank == comm.size - 1
    with guard:
        guard.report({"empty": 1 if is_last else math.nan}, weight=int(is_last))
        guard.report({"worst": math.nan if is_last else 1}, op="max")
    assert records[0][1]["empty"] == 1
    assert math.isnan(records[0][1]["worst"])


def test_all_ranks_save_a_step_once_whoever_asked(comm):
    guard, _, saves = recording(comm)
    with guard:
        for item in guard.steps(range(1, 7)):
            if item == 2 and comm.rank == 0:
                guard.checkpoint()
            if item == 4:
                for _ in range(comm.rank + 1):
                    guard.checkpoint()
        if comm.rank == comm.size - 1:
            guard.checkpoint()
    assert saves == [2, 4, 6]


def test_a_rank_that_leaves_early_takes_part_in_the_others_boundaries(comm):
    guard, records, saves = recording(comm)
    with guard:
        if comm.rank == comm.size - 1:
            for value in range(3):
                guard.step()
                guard.report({"x": value})
            guard.checkpoint()
            with guard.evaluate() as scores:
                guard.report({"y": 7})
            assert scores == {"y": 7}
    assert records == [(1, {"x": 0}), (2, {"x": 1}), (3, {"x": 2}), (3, {"y": 7})]
    assert saves == [3]


@pytest.mark.every_rank_count
def test_evaluate_pools_uneven_shards_and_neither_steps_nor_saves(comm):
    guard, _, saves = recording(comm)
    values = np.arange(23.0) ** 2
    with guard:
        guard.step()
        guard.checkpoint()
        with guard.evaluate() as scores:
            shard = np.array_split(values, max(1, comm.size - 1))[comm.rank : comm.rank + 1]
            for batch in guard.steps(
                b for part in shard for b in np.array_split(part, 2 + comm.rank)
            ):
                if batch is not None:
                    guard.report({"mean": batch.mean()}, weight=len(batch))
                    guard.report(
                        {"max": batch.max(), "n": len(batch)}, op={"max": "max", "n": "sum"}
                    )
        assert (guard.step_number, saves) == (1, [])
    assert scores == {"mean": pytest.approx(values.mean()), "max": 484, "n": 23}
    assert len({str(part) for part in comm.allgather(scores)}) == 1
    assert saves == [1]


def test_stop_on_one_rank_ends_the_loop_everywhere_and_wastes_no_item(comm):
    items = iter(range(100))
    with Guard(comm) as guard:
        for item in guard.steps(items):
            if item == 4 and comm.rank == comm.size - 1:
                guard.stop()
        assert list(guard.steps(range(2))) == [0, 1]
    assert next(items) == 5


def test_a_break_on_all_ranks_is_fine(comm):
    with Guard(comm) as guard:
        for _ in guard.steps(range(9)):
            break
        if comm.rank == 0:
            guard.step()
    assert guard.step_number == 2


def test_a_repeated_item_counts_for_nothing(comm):
    guard, records, _ = recording(comm)
    with guard:
        for item in guard.steps([comm.rank] * LENGTHS[comm.rank], idle="repeat"):
            assert item is not None
            guard.barrier()  # This stands for a model with collectives of its own.
            guard.report({"items": 1}, op="sum")
    assert sum(metrics["items"] for _, metrics in records) == sum(LENGTHS[: comm.size])


def test_accumulate_makes_a_step_of_several_items(comm):
    with Guard(comm) as guard:
        groups = list(guard.steps(range(5 if comm.rank == 0 else 1), accumulate=2))
    assert groups == ([[0, 1], [2, 3], [4]] if comm.rank == 0 else [[0], [], []])


def test_exit_0_on_all_ranks_is_an_ordinary_end(comm):
    guard, records, _ = recording(comm)
    with pytest.raises(SystemExit) as raised, guard:
        guard.report({"x": 1})
        sys.exit(0)
    assert (raised.value.code, records) == (0, [(0, {"x": 1})])


def test_strict_accepts_equal_counts(comm):
    guard, records, saves = recording(comm, policy="strict")
    with guard:
        for item in guard.steps(range(2)):
            guard.report({"x": item})
            guard.checkpoint()
    assert (len(records), saves) == (2, [1, 2])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_loader_that_gives_every_rank_all_the_data_is_warned_of_once(comm, capsys, sharded):
    data = TensorDataset(torch.arange(6.0) + 6 * comm.rank * sharded)
    with Guard(comm) as guard:
        for _ in range(2):
            list(guard.steps(DataLoader(data, batch_size=2)))
    warnings = comm.allreduce(capsys.readouterr().err.count("every rank all the data"))
    assert warnings == (0 if sharded else 1)


@pytest.mark.mpi(min_size=3)
def test_guards_on_sub_communicators_work_side_by_side(comm):
    half = comm.Split(comm.rank % 2)
    with Guard(comm) as whole, Guard(half) as mine:
        for _ in mine.steps(range(3 + 4 * (comm.rank % 2))):
            assert mine.allreduce(comm.rank) == sum(range(comm.rank % 2, comm.size, 2))
        assert whole.allreduce(mine.step_number, "max") == 7
    half.Free()


def test_a_guard_leaves_the_users_messages_alone(comm):
    request = comm.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    with Guard(comm) as guard, guard.slow("to send some messages"):
        guard.alltoall([np.ones(5)] * comm.size)
    assert not any(comm.allgather(request.Test()))
    comm.send("mine", (comm.rank + 1) % comm.size)
    assert request.wait() == "mine"
    comm.barrier()


@pytest.mark.every_rank_count
def test_a_boundary_sends_64_bytes_in_one_call_on_any_rank_count(comm):
    class Spy:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            def call(*arguments):
                sent.append((name, len(arguments[1])))
                return getattr(self.inner, name)(*arguments)

            return call

    sent = []
    with Guard(comm) as guard:
        transport = guard.internals.transport
        transport._headers, transport.payloads = Spy(transport._headers), Spy(transport.payloads)
        guard.step()
        transport._headers, transport.payloads = transport._headers.inner, transport.payloads.inner
    assert sent == [("Iallreduce", 64)]
