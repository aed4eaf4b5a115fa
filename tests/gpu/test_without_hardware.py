"""What stands in for a GPU: compiling ahead of time, and the modelled device."""

import contextlib
import re

import pytest
import torch
from support import PROGRAMS, ROOT, Job, python_on, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_on_the_model(gpu):
    if not gpu:
        pytest.skip("this machine has a GPU")


def test_every_kernel_compiles_for_nvidias_and_amds_gpus(tmp_path):
    program, launches = PROGRAMS / "compiling.py", tmp_path / "launches"
    run_python(0, program, "record", launches).succeeded()
    sources = "".join(map(type(ROOT).read_text, ROOT.glob("hpctrain/graph/ops/gpu/*.py")))
    kernels = set(re.findall(r"@kernel\ndef (\w+)", sources))
    environment = {"TRITON_INTERPRET": 0, "TRITON_CACHE_DIR": tmp_path / "cache"}
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                Job(python_on(0, program, "compile", launches, target), **environment)
            )
            for target in ("sm_80", "sm_90", "gfx90a")
        ]
        for job in jobs:
            assert set(job.end(400).succeeded().out.split()) == kernels != set()


def test_the_model_refuses_what_a_gpu_refuses():
    from hpctrain.graph.ops.gpu.triton_ops import TritonOps

    on_gpu, on_host, indptr = torch.ones(2, 1).cuda(), torch.ones(2, 1), torch.arange(3).cuda()
    with pytest.raises(RuntimeError, match="same device"):
        (on_gpu * 2)[:1] + on_host
    with pytest.raises(RuntimeError, match="same device"):
        on_host[indptr[:1]]
    with pytest.raises(TypeError, match="numpy"):
        on_gpu.sum(0).numpy()
    with pytest.raises(AssertionError, match="no fixed order"):
        on_gpu.clone().requires_grad_().index_select(0, indptr * 0).sum().backward()
    with pytest.raises(AssertionError, match="on the host"):
        TritonOps().segment_sums(on_gpu, indptr, indptr[:2], on_host[:, 0])
    with pytest.raises(Exception, match="outside its tensors"):
        TritonOps().segment_sums(on_gpu, indptr, indptr[:2] + 2**40, on_gpu[:, 0])
