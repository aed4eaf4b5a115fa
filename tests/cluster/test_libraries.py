"""What is asked of each MPI library. Those that need a GPU or a fast network are stand-ins."""

import os
from pathlib import Path

import pytest
from support import IS_OPEN_MPI, run_python, write_programs

from hpctrain import Guard
from hpctrain.cluster import mpi, ucx
from hpctrain.workloads.job_summary import describe_job

CRAY_SWITCH = "MPICH_GPU_SUPPORT_ENABLED=1"


@pytest.mark.parametrize(
    ("library", "setting", "file", "pml", "query", "expected"),
    [
        ("Cray MPICH 8.1", CRAY_SWITCH, "libmpi_gtl_cuda.so.0", None, False, True),
        ("Cray MPICH 8.1", CRAY_SWITCH, "libmpi_gtl_hsa.so.0", None, True, False),
        ("Cray MPICH 8.1", "", "libmpi_gtl_cuda.so.0", None, True, False),
        ("Intel MPI 2021.19", "I_MPI_OFFLOAD=1", "", None, True, True),
        ("Intel MPI 2021.19", "I_MPI_OFFLOAD=1", "", None, False, False),
        ("Intel MPI 2021.19", "", "", None, True, False),
        ("Open MPI 4.1", "", "", "ob1", True, True),
        ("Open MPI 4.1", "OMPI_MCA_opal_cuda_support=false", "", "ob1", True, False),
        ("Open MPI 4.1", "", "libuct_ib.so.0", "ucx", True, False),
        ("Open MPI 4.1", "", "libuct_cuda.so.0", "ucx", True, True),
        ("MPICH 5.0", "", "", None, False, False),
    ],
)
def test_each_library_is_asked_its_own_way_whether_it_is_cuda_aware(
    monkeypatch, library, setting, file, pml, query, expected
):
    monkeypatch.setattr(mpi, "library", lambda: library)
    monkeypatch.setattr(mpi, "_mapped_files", lambda: [Path("/lib", file)])
    monkeypatch.setattr(mpi, "selected_pml", lambda: pml)
    monkeypatch.setattr(mpi, "_query_cuda_support", lambda: query)
    if setting:
        monkeypatch.setenv(*setting.split("="))
    assert mpi.is_cuda_aware() == expected


@pytest.mark.parametrize(
    ("pml", "threads", "setting", "warns"),
    [
        ("ob1", 0, "", True),
        ("ob1", 1, "", False),
        ("ucx", 0, "", False),
        ("ob1", 0, "MPI4PY_RC_THREAD_LEVEL=serialized", False),
        ("ob1", 0, "OMPI_MCA_pml=^ucx", False),
        ("ob1", 0, "OMPI_MCA_pml=ob1", False),
    ],
)
def test_a_ucx_that_was_dropped_for_lack_of_threads_is_noticed(
    monkeypatch, tmp_path, pml, threads, setting, warns
):
    ucx_info, ompi_info = f"echo '#define ENABLE_MT    {threads}'", "echo mca:pml:ucx:version:"
    write_programs(monkeypatch, tmp_path, ucx_info=ucx_info, ompi_info=ompi_info)
    monkeypatch.setattr(mpi, "selected_pml", lambda: pml)
    monkeypatch.delenv("OMPI_MCA_pml", raising=False)
    if setting:
        monkeypatch.setenv(*setting.split("="))
    assert ("--enable-mt" in (ucx.dropped_warning() or "")) == warns


@pytest.mark.mpi
def test_a_job_on_several_nodes_warns_once_of_a_dropped_ucx(comm, monkeypatch, capsys):
    monkeypatch.setattr(Guard, "hosts", ["a", "b"])
    monkeypatch.setattr(mpi, "shadowing_warning", lambda: None)
    monkeypatch.setattr(ucx, "dropped_warning", lambda: "warning: no UCX.")
    with Guard(comm) as guard:
        describe_job(guard, 1, "cpu")
    assert capsys.readouterr().err.count("no UCX") == (comm.rank == 0)


@pytest.mark.mpi
def test_open_mpi_is_asked_which_messaging_layer_it_chose():
    asked = os.environ.get("OMPI_MCA_pml")  # noqa: SIM112
    assert mpi.selected_pml() in ([asked] if asked else ["ob1", "ucx", "cm"]) or not IS_OPEN_MPI
    assert IS_OPEN_MPI or mpi.selected_pml() is None


def test_a_child_process_does_not_inherit_the_transports_of_a_job_on_one_node():
    script = """
import os
os.environ.pop("OMPI_MCA_btl", None)
from hpctrain.cluster import mpi
assert mpi.world().size == 1 and os.system('test -z "$OMPI_MCA_btl"') == 0
"""
    run_python(0, "-c", script).succeeded()
