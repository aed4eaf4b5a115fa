import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The generated cases are the same in every run, and a slow machine fails none of them.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    *"support graphs nodes sandbox campaign loop_programs layer_cases modelled_gpu".split()
)


@pytest.fixture
def data():
    """The folder of public data sets."""
    path = os.environ.get("HPCTRAIN_TEST_DATA")
    if not path or not Path(path).is_dir():
        pytest.skip("HPCTRAIN_TEST_DATA does not name the folder of public data sets")
    return Path(path).resolve()


@pytest.fixture
def comm():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def shared(comm):
    """A temporary folder that is the same on all ranks."""
    path = Path(comm.bcast(tempfile.mkdtemp(prefix="hpctrain-test-") if comm.rank == 0 else None))
    yield path
    comm.barrier()
    if comm.rank == 0:
        shutil.rmtree(path)


@pytest.fixture(autouse=True)
def no_lasting_watch(request, monkeypatch):
    """The back end "mpi" starts a watch for the rest of the process, which the mpi tests share."""
    if request.node.get_closest_marker("mpi"):
        monkeypatch.setattr("hpctrain.guard.protocol.lasting_watch.start", lambda *_: None)


@pytest.fixture
def signal_handlers():
    """Put the handlers back. A preempted process ignores signals, as it is about to exit."""
    numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
    before = [signal.getsignal(number) for number in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that are written for another number of ranks."""
    if config.getoption("--with-mpi"):
        from mpi4py import MPI

        markers = {item: item.get_closest_marker("exactly_ranks") for item in items}
        size = MPI.COMM_WORLD.size
        items[:] = [item for item, marker in markers.items() if not marker or size in marker.args]


@pytest.fixture(autouse=True)
def gpu(request):
    """Yield the modelled GPU, if a test that is marked `gpu` runs on that."""
    if not request.node.get_closest_marker("gpu"):
        yield None
        return
    import torch

    if os.environ.get("TRITON_INTERPRET") == "1":
        from modelled_gpu import modelled_gpu

        with modelled_gpu() as model:
            yield model
    elif torch.cuda.is_available():
        yield None
    else:
        pytest.skip("there is no CUDA device; `make test-gpu` models one")


def pytest_runtest_logreport(report):
    """A test that fails on one rank must not leave the others waiting in the next."""
    mpi = sys.modules.get("mpi4py.MPI")
    if report.failed and mpi and mpi.COMM_WORLD.size > 1:
        text = f"\nFAILED on rank {mpi.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}\n"
        os.write(2, (text + report.capstderr).encode())
        from hpctrain.cluster.ending import abort

        abort(1)
