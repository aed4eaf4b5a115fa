"""Whole runs on a GPU against the same runs on a CPU."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import assert_same_records, random_graph
from support import call, copy_at_first_checkpoint, records, train_with, write_table
from torch.utils._pytree import tree_leaves
from typed_graphs import academic_graph

from hpctrain import Guard
from hpctrain.errors import InputError
from hpctrain.graph import Graph, Store, write_store
from hpctrain.graph.ops.gpu import checking
from hpctrain.graph.workload import GraphWorkload
from hpctrain.jobs.doctor import gpus
from hpctrain.sparse import ShardedEmbedding, fetch_rows, update_rows
from hpctrain.training import device_routes

pytestmark = [pytest.mark.gpu, pytest.mark.mpi]

SMALL = "--dtype float64 --fan-out 3,2 --num-hidden 4 --num-heads 2 --global-batch-size 9"
GRAPHS = {
    "plain": lambda: (random_graph(60, 300), {}),
    "featureless": lambda: ({k: v for k, v in random_graph(60, 300).items() if k != "x"}, {}),
    "weighted": lambda: (
        random_graph(60, 300) | {"weight": np.arange(300) % 7 + 1.0},
        {"edge_weight": "weight"},
    ),
    "typed": lambda: (
        academic_graph(),
        {"undirected": True, "edge_weight": "weight", "edge_features": ["attr"]},
    ),
}


@pytest.fixture(autouse=True)
def in_shared_folder(shared, monkeypatch, gpu, request):
    monkeypatch.chdir(shared)
    if gpu and "trial" not in request.node.name:  # It takes the interpreter seconds.
        monkeypatch.setattr(checking, "_problem", lambda *_: None)


def stored(comm, name):
    graph, options = GRAPHS[name]()
    with Guard(comm) as guard:
        write_store(guard, graph, "store", num_parts=4, part_method="random", **options)


def train(comm, folder, flags, device="cuda"):
    return train_with(comm, folder, "graph", "store", *f"{SMALL} {flags} --device {device}".split())


def keep_apart(monkeypatch):
    monkeypatch.setattr("hpctrain.graph.sampling.replica._fits", lambda *_: False)


@pytest.mark.parametrize("placement", ["replicated", "sharded", "on the host"])
@pytest.mark.parametrize(
    ("graph", "flags"),
    [
        ("plain", "--model sage --half-features"),
        ("plain", "--model gcn --sampler labor"),
        ("plain", "--model gat --feature-cache 0 --global-batch-size 1 --fan-out 2"),
        ("plain", "--model gat --kernels torch"),
        ("featureless", "--task link --decoder mlp --embedding-dim 4"),
        ("weighted", "--model gcn --fan-out=-1,2"),
        ("typed", "--model rgcn --num-bases 2 --embedding-dim 3"),
        ("typed", "--model rgat --task link --target writes --embedding-dim 4 --kernels torch"),
    ],
)
def test_a_gpu_gives_the_losses_of_a_cpu(comm, shared, monkeypatch, graph, flags, placement):
    if placement == "sharded" and comm.size == 1:
        pytest.skip("one rank has the whole graph")
    stored(comm, graph)
    flags += " --max-steps 3"
    train(comm, shared / "cpu", f"{flags} --kernels numba", "cpu")
    if placement == "on the host":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    elif placement == "sharded":
        keep_apart(monkeypatch)
    workload = train(comm, shared / "gpu", flags)
    assert workload._assembly.is_replicated == (placement == "replicated" and comm.size > 1)
    assert workload._ops.name == ("torch" if "--kernels" in flags else "triton")
    assert_same_records(shared / "gpu", shared / "cpu")


@pytest.mark.exactly_ranks(2, 3)
@pytest.mark.parametrize("route", ["mpi", "mpi, too large", "host"])
def test_the_other_routes_give_the_same_losses(comm, shared, monkeypatch, gpu, route):
    if route != "host" and not (gpu or device_routes.mpi.is_cuda_aware()):
        pytest.skip("this MPI library is not CUDA-aware")
    stored(comm, "typed")
    train(comm, shared / "cpu", "--max-steps 3", "cpu")
    keep_apart(monkeypatch)
    monkeypatch.setattr(device_routes.mpi, "is_cuda_aware", lambda: True)
    monkeypatch.setattr(device_routes, "LARGEST_MPI_BYTES", 300 if "large" in route else 1 << 30)
    monkeypatch.setenv("HPCTRAIN_GRADIENTS", route.split(",")[0])
    train(comm, shared / "gpu", "--max-steps 3 --kernels torch")
    assert_same_records(shared / "gpu", shared / "cpu")


@pytest.mark.parametrize(
    ("graph", "flags"),
    [("featureless", ""), ("typed", "--task link --model rgat --kernels torch --max-steps 3")],
)
def test_a_run_resumes_exactly_on_a_gpu_and_also_on_a_cpu(comm, shared, capfd, graph, flags):
    stored(comm, graph)
    flags += " --embedding-dim 4 --num-epochs 1 --keep 9"
    train(comm, shared / "unbroken", f"{flags} --checkpoint-every 1")
    copy_at_first_checkpoint(comm, shared / "unbroken", "resumed", "moved")
    train(comm, shared / "resumed", flags)
    assert "by rounding" not in capfd.readouterr().err
    train(comm, shared / "moved", flags, "cpu")
    assert "was computed on cuda with" in comm.bcast(capfd.readouterr().err)
    assert records(shared / "resumed") == records(shared / "unbroken")
    assert_same_records(shared / "moved", shared / "unbroken")


@pytest.mark.parametrize(
    ("graph", "flags", "asked"),
    [("plain", "", "--what probabilities"), ("typed", "--task link --target writes", "--top-k 3")],
)
def test_a_gpu_predicts_what_a_cpu_predicts(comm, shared, graph, flags, asked):
    stored(comm, graph)
    train(comm, shared / "run", f"{flags} --max-steps 1 --embedding-dim 4" * bool(flags), "cpu")
    for device in ("cpu", "cuda"):
        call("predict", "run", *asked.split(), "--device", device, "--out", f"{device}.csv")
    comm.barrier()
    pd.testing.assert_frame_equal(pd.read_csv("cuda.csv"), pd.read_csv("cpu.csv"))


@pytest.mark.parametrize("options", [{}, {"task": "link", "target": "writes"}], ids=str)
def test_own_layers_get_the_batches_of_a_cpu_without_the_host(comm, gpu, options):
    def first_batch(device, fan_out):
        with Guard(comm) as guard:
            graph = Graph(guard, Store("store"), device=device, **options)
            assert not torch.distributed.is_initialized()  # The script may start it for DDP.
            batches = graph.loader("train", fan_out, 12).batches(0, 0)
            next(batches)  # This proves the route.
            before = gpu and gpu.counts["bytes read"]
            batch = next(batches)
            read = gpu and gpu.counts["bytes read"] - before
        parts = [batch.x, batch.input_rows, batch.y, batch.edge_label_index, batch.edge_label]
        parts += [vars(hop)[name] for hop in batch.hops for name in ("edge_index", "edge_attr")]
        tensors = [leaf for leaf in tree_leaves(parts) if leaf is not None]
        assert {tensor.device.type for tensor in tensors} == {device}
        return [tensor.tolist() for tensor in tensors], read

    stored(comm, "typed")
    batch, read = first_batch("cuda", [3, 3])
    assert batch == first_batch("cpu", [3, 3])[0]
    assert read == first_batch("cuda", [1, 1])[1]


@pytest.mark.parametrize("options", [{"rows": 500}, {"min_count": 2}], ids=str)
def test_ids_that_have_rows_stay_on_the_gpu(comm, gpu, options):
    def trained(device):
        table, results, read = ShardedEmbedding(2, **options).to(device), [], []
        with Guard(comm) as guard:
            with torch.inference_mode():  # A script may validate before it trains.
                fetch_rows(guard, table, {table: torch.arange(3).to(device)})
            for count in (300, 300, 301, 302, 3, 300):  # The index sorts recent ids apart.
                ids = (torch.arange(count).repeat(2) * -7 - comm.rank).to(device)
                before = gpu and gpu.counts["bytes read"]
                fetch_rows(guard, table, {table: ids})
                (rows := table(ids)).square().sum().backward()
                update_rows(guard, table)
                read.append(gpu and gpu.counts["bytes read"] - before)
                results.append(rows.detach().cpu())
            fetch_rows(guard, table, {table: ids[:1]})
            with pytest.raises(RuntimeError, match="have not been fetched"):
                table(ids)
        return results, read

    results, read = trained("cuda")
    torch.testing.assert_close(results, trained("cpu")[0])
    assert read[-1] == read[-2]


def test_a_table_grows_on_the_gpu_until_it_warns_that_it_has_left(comm, gpu, monkeypatch, capfd):
    def grow(first):
        ids = torch.arange(first, first + 1000).cuda()
        fetch_rows(guard, table, {table: ids})
        table(ids).sum().backward()
        update_rows(guard, table)

    table = ShardedEmbedding(64).cuda()
    with Guard(comm) as guard:
        for first in range(0, 6000, 1000):
            grow(first)
        assert not gpu or gpu.counts["bytes read"] < 64 * 6000  # A row has 512 bytes.
        assert "kept on the host" not in capfd.readouterr().err
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
        for first in range(6000, 20000, 1000):
            grow(first)
    assert comm.bcast(capfd.readouterr().err).count("kept on the host") == 1


@pytest.mark.parametrize(
    "flags",
    ["--embedding-optimizer adam --min-count 2", "--rows 99", "--embedding-optimizer sgd"],
)
def test_a_sharded_table_on_a_gpu_trains_and_resumes_as_on_a_cpu(comm, shared, monkeypatch, flags):
    monkeypatch.setattr("hpctrain.embeddings.table._FIRST_ROOM", 1)
    rng = np.random.default_rng(0)
    users = [f"u{user}" for user in rng.integers(0, 150, 200)]
    write_table(comm, shared / "t.csv", user=users, price=rng.random(200), label=[0, 1] * 100)
    words = f"t.csv {flags} --dtype float64 --global-batch-size 16 --num-epochs 1 --keep 99".split()
    train_with(comm, shared / "cpu", "sparse", *words, "--device=cpu")
    workload = train_with(comm, shared / "gpu", "sparse", *words, "--checkpoint-every=5")
    copy_at_first_checkpoint(comm, shared / "gpu", "resumed")
    train_with(comm, shared / "resumed", "sparse", *words)
    assert workload.model.table._table._on_device
    assert_same_records(shared / "gpu", shared / "cpu")
    assert records(shared / "resumed") == records(shared / "gpu")


@pytest.mark.parametrize("fault", [None, "differs", "raised"])
def test_all_ranks_leave_triton_if_its_trial_fails_on_one(comm, shared, monkeypatch, capfd, fault):
    from hpctrain.graph.ops.gpu.triton_ops import TritonOps

    def faulty(ops, *arguments):
        indptr, drawn = sample(ops, *arguments)
        return indptr, drawn.flip(0) if fault == "differs" else drawn[len(drawn)]

    sample = TritonOps.sample
    if fault and comm.rank == comm.size - 1:
        monkeypatch.setattr(TritonOps, "sample", faulty)
    stored(comm, "plain")
    workload = train(comm, shared / "run", "--max-steps 1")
    said = comm.bcast(capfd.readouterr().err)
    assert isinstance(workload._ops, TritonOps) == (fault is None)
    assert ("the Triton kernels are not used" in said) == bool(fault) and (fault or "") in said


@pytest.mark.exactly_ranks(2)
def test_a_transfer_that_blocks_a_gpu_ends_the_job_with_a_remedy(comm, monkeypatch):
    released = threading.Event()
    monkeypatch.setenv("HPCTRAIN_GRADIENTS", "nccl")
    monkeypatch.setattr(device_routes, "TRIAL_SECONDS", 1)
    monkeypatch.setattr(device_routes, "_trial", lambda *_: "a trial transfer was late")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: comm.rank or released.wait())
    with pytest.raises(InputError, match="HPCTRAIN_GRADIENTS=host"), Guard(comm) as guard:
        device_routes.route_for(guard, torch.device("cuda", 0))
    released.set()


def test_doctor_runs_the_trials_and_gives_the_bandwidth(comm, monkeypatch):
    monkeypatch.setattr(gpus, "_LARGE_BYTES", 1 << 12)
    with Guard(comm) as guard:
        checks = {check.name: check for check in gpus.check_gpus(guard)}
    assert checks["GPU kernels"].status == "ok"
    assert comm.size == 1 or "/s from each GPU" in checks["GPU bandwidth"].finding


def test_a_full_gpu_gives_one_message_with_the_flags_to_change(comm, shared, monkeypatch):
    def step(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0")

    stored(comm, "plain")
    monkeypatch.setattr(GraphWorkload, "step", step)
    with pytest.raises(InputError, match=r"(?s)2.50 GiB more.*--global-batch-size.*--fan-out"):
        train(comm, shared / "run", "")


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
@pytest.mark.parametrize(
    ("graph", "flags"), [("plain", ""), ("plain", "--task link"), ("typed", "--model rgcn")]
)
def test_a_step_stays_on_the_device(comm, shared, monkeypatch, capfd, gpu, graph, flags, placement):
    if not gpu or (placement == "sharded" and comm.size == 1):
        pytest.skip("only the modelled GPU counts, and one rank has the whole graph")

    def counted(workload, run, batch):
        gpu.counts.clear(), gpu.operations.clear()
        step(workload, run, batch)
        steps.append({**gpu.counts, "operations": gpu.operations.total()})

    step, steps = GraphWorkload.step, []
    monkeypatch.setattr(GraphWorkload, "step", counted)
    if placement == "sharded":
        keep_apart(monkeypatch)
    stored(comm, graph)
    small = "--dtype float32 --global-batch-size 6 --max-steps 2 --num-hidden 2"
    for name, fan_out in (("narrow", "1,1,1"), ("wide", "4,4,4")):
        train(comm, shared / name, f"{flags} {small} --fan-out {fan_out}")
    narrow, wide = steps[1::2]
    with capfd.disabled():  # This goes into the report.
        print(f"\nrank {comm.rank} of {comm.size}, {graph} {flags}, {placement}: {wide}")
    # The host reads only numbers of rows and the step's links, and so no list of the graph's.
    assert all(wide[name] == narrow[name] for name in ("bytes read", "bytes written"))
    assert wide["bytes read"] < (400 if graph == "plain" else 1000)
    assert flags or (wide["operations"] <= 100 and wide["waits"] <= 4)
