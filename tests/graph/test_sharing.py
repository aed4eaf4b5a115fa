"""The ranks of a host share one copy of their part of the graph."""

import errno
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from graphs import on_hosts, random_graph, train, write_graph
from support import IS_OPEN_MPI, Job, call, losses, python_on, read_json, records, step_reached

from hpctrain import Guard, InputError
from hpctrain.cluster import resources, shared_memory
from hpctrain.errors import StorageError
from hpctrain.exchange import Hosts, hosts
from hpctrain.graph import Graph, write_store
from hpctrain.graph.sampling.features import DiskFeatures
from hpctrain.storage import visibility


def mapped_files(pid="self"):
    """Return the inodes of the shared memory that a process has mapped."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:hpctrain", maps))


def assert_rows_are_right(guard, graph, loaded):
    for batch in filter(None, guard.steps(loaded.loader("all", [2], 200))):
        assert np.array_equal(batch.x[: len(batch.rows)], graph["x"][batch.rows.numpy()])


@pytest.mark.mpi
@pytest.mark.every_rank_count
@pytest.mark.parametrize("names", ["a", "abaa"])
def test_a_host_holds_its_share_once_and_sends_no_row_to_itself(comm, shared, names):
    graph = random_graph()
    with on_hosts(comm, names), Guard(comm) as guard:
        loaded = Graph(guard, write_store(guard, graph, shared / "store", part_method="random"))
        shard, (rows,) = loaded._view.shard, loaded._view.features
        fetched, fetch = [], rows.fetch
        rows.fetch = lambda nodes: fetched.extend(nodes.tolist()) or fetch(nodes)
        assert_rows_are_right(guard, graph, loaded)
        here = [rank for rank, host in enumerate(guard.hosts) if host == guard.hosts[guard.rank]]
        if guard.rank == here[0]:
            shard.features[0, 0] = shard.indices[0] = 1000 + guard.rank
        guard.barrier()
    assert shard.features[0, 0] == shard.indices[0] == 1000 + here[0]
    counts = np.array(comm.allgather([shard.count, len(shard.own_edges()[1])]))
    nodes, edges = counts[here].sum(axis=0)
    assert counts.sum(axis=0).tolist() == [300, 2000] and len(shard.indices) == edges
    assert len(shard.keys) == nodes and len(shard.features) == nodes + (300 - nodes) // 10
    assert bool(fetched) == (nodes < 300)
    assert set(fetched).isdisjoint([*range(*shard.local_range), *shard.cached.tolist()])


@pytest.mark.mpi
@pytest.mark.every_rank_count
def test_the_metrics_do_not_depend_on_which_ranks_share_a_host(comm, shared):
    # Both layers narrow their rows, so inference projects them first.
    wide = np.random.default_rng(0).standard_normal((3001, 160), np.float32)
    graph = random_graph(3001, 20000) | {
        "x": wide,
        "val_idx": np.arange(150, 3001, 2),
        "test_idx": [0],
    }
    graph["train_idx"] = np.arange(1, 150)
    settings = {"dtype": "float32", "fan_out": (3, 3), "num_hidden": 64, "num_epochs": 9}
    for names in ("a", "abbb"):
        train(comm, shared / names, graph, 5, hosts=names, **settings)
    assert "val_loss" in records(shared / "a")[-1]["metrics"]
    assert records(shared / "a") == records(shared / "abbb")


@pytest.mark.mpi
def test_memory_is_counted_once_for_a_host(comm, monkeypatch):
    size = 32 << 20
    with Guard(comm) as guard:
        before = guard.allreduce(resources.memory_in_use())
        array = Hosts(guard).empty((size,), np.uint8)
        array[:] = 1
        assert guard.allreduce(resources.memory_in_use()) - before == pytest.approx(size, rel=0.2)

    monkeypatch.setattr(resources.MemoryBudget, "left", lambda _: 1000)
    with pytest.raises(InputError, match=r"second needs .* is available"), Guard(comm) as guard:
        Hosts(guard).require(1000 * comm.size, "the first", "Use more nodes.")
        Hosts(guard).require(1000 * comm.size + 1, "the second", "Use more nodes.")


@pytest.mark.mpi
@pytest.mark.exactly_ranks(2, 3)
@pytest.mark.parametrize("obstacle", ["ulimit -f", "Permission denied"])
def test_ranks_that_cannot_share_memory_warn_and_exchange_rows(comm, shared, monkeypatch, obstacle):
    def refuse(_):
        raise OSError(errno.EACCES, "Permission denied")

    graph, said, real = random_graph(), [], resource.getrlimit
    limits = {resource.RLIMIT_FSIZE: (1 << 20, 1 << 20)}
    monkeypatch.setattr(hosts, "say", said.append)
    if comm.rank == 1 and obstacle == "ulimit -f":
        monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind) or real(kind))
    elif comm.rank == 1:
        monkeypatch.setattr(shared_memory.Handle, "open", refuse)
    with Guard(comm) as guard:
        loaded = Graph(guard, write_store(guard, graph, shared / "store"))
        assert_rows_are_right(guard, graph, loaded)
    assert len(loaded._view.shard.hosts) == comm.size
    (warning,) = comm.allreduce(said)
    assert "rank 1 cannot share memory" in warning and obstacle in warning


@pytest.mark.mpi
@pytest.mark.exactly_ranks(2, 3)
def test_a_failed_allocation_on_one_rank_is_an_error_on_all(comm, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    if comm.rank == 1:
        monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(StorageError, match="of shared memory: Cannot alloc"), Guard(comm) as guard:
        Hosts(guard).empty((8 << 20,), np.uint8)


@pytest.mark.mpi
@pytest.mark.parametrize("has_disk", [True, False])
def test_features_on_a_network_file_system_are_not_mapped(comm, shared, monkeypatch, has_disk):
    def file_system(path):
        return "ext4" if has_disk and not path.is_relative_to(shared) else "nfs4"

    graph, said = random_graph(), []
    with on_hosts(comm), Guard(comm) as guard:
        store = write_store(guard, graph, shared / "store")
        monkeypatch.setattr(visibility, "_file_system", file_system)
        monkeypatch.setattr("hpctrain.graph.sampling.loading.say", said.append)
        loaded = Graph(guard, store, features_on_disk=True)
        assert_rows_are_right(guard, graph, loaded)
    assert not isinstance(loaded._view.shard.features, DiskFeatures)
    address, maps = loaded._view.shard.features.data_ptr(), Path("/proc/self/maps").read_text()
    spans = re.findall(r"(?m)^(\w+)-(\w+) .* /(?!memfd).* \(deleted\)$", maps)
    assert any(int(low, 16) <= address < int(high, 16) for low, high in spans) == has_disk
    assert str(shared) not in maps and len(comm.allreduce(said)) == (not has_disk)


def training(folder, name):
    """Return the words of a job whose graph has 20 MB of features."""
    if not (folder / "store").exists():
        write_graph(folder / "g.npz", x=np.random.default_rng(0).random((300, 16384), np.float32))
        call("partition", folder / "g.npz", "--out", folder / "store", "--num-parts", 3)
    flags = "--dtype float64 --num-hidden 2 --fan-out 2,2 --global-batch-size 10 --max-steps 60"
    flags += " --checkpoint-every 4 --device cpu"
    return ["train", "graph", folder / "store", *flags.split(), "--out", folder / name]


@pytest.mark.long
def test_a_job_needs_no_room_in_dev_shm_and_a_kill_leaves_no_shared_memory(tmp_path):
    alone = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    mount = "mount -t tmpfs -o size=12m none /dev/shm"
    if subprocess.run([*alone, *mount.split()]).returncode:
        pytest.skip("mounting is not allowed here")
    command = python_on(2, "-m", "hpctrain", *training(tmp_path, "run"), "--max-steps", 10**6)
    command += ["--num-epochs", 10**6]
    script = f'{mount} && exec "$@"'
    small = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    with Job([*alone, "sh", "-c", script, "sh", *command], **small) as job:
        job.wait_until(lambda: step_reached(tmp_path / "run") > 0)
        ranks = list(job.ranks().values())
        files = mapped_files(ranks[0].pid)
        assert files and files == mapped_files(ranks[1].pid)
        # The kernel frees a file that has no name when the last process that uses it has ended.
        descriptors = Path(f"/proc/{ranks[0].pid}/fd").iterdir()
        found = [path.stat() for path in descriptors if "memfd:hpctrain" in os.path.realpath(path)]
        assert max(status.st_size for status in found) > 20e6
        assert not any(status.st_nlink for status in found)
        family = psutil.Process(job.process.pid).children(recursive=True)
        for rank in ranks:
            rank.kill()
        job.end()
    assert not psutil.wait_procs(family, 10)[1]


@pytest.mark.soak
@pytest.mark.skipif(not IS_OPEN_MPI, reason="only Open MPI has ULFM")
def test_when_the_rank_that_made_the_shared_memory_dies_the_others_replace_it(tmp_path):
    call(*training(tmp_path, "whole"))
    launch = [sys.executable, "-m", "hpctrain", "launch", "-n", 3, "--elastic", "--"]
    with Job([*launch, *training(tmp_path, "broken")], tmp_path) as job:
        job.wait_until(lambda: step_reached(tmp_path / "broken") >= 6)
        ranks = job.ranks()
        before = mapped_files(ranks[1].pid)
        ranks[0].kill()
        job.wait_until(lambda: step_reached(tmp_path / "broken") >= 30)
        after = mapped_files(ranks[1].pid)
        job.end().succeeded()
    assert before and after and before.isdisjoint(after)
    assert read_json(tmp_path / "broken/result.json")["ranks"] == 2
    assert losses(tmp_path / "broken") == pytest.approx(losses(tmp_path / "whole"), rel=0, abs=1e-8)
