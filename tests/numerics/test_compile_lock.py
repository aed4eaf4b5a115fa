"""One process of a node compiles a kernel, and all of them can load it at the same time."""

import time

import pytest

from hpctrain.numerics.compile_lock import compile_lock


@pytest.mark.mpi
def test_one_process_compiles_and_then_all_load_together(comm, shared):
    path = shared / "kernel"
    comm.barrier()
    with compile_lock(str(path), lambda: path.exists() or None) as found:
        if found is None:
            path.touch()
    assert comm.allreduce(found is None) == 1

    def load():
        arrived, deadline = comm.Ibarrier(), time.monotonic() + 20
        while not arrived.Test():
            assert time.monotonic() < deadline, "another process is still waiting for the lock"
        return "kernel"

    with compile_lock(str(path), load) as found:
        assert found == "kernel"
