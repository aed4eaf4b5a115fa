"""compiling.py record|compile FILE [TARGET]: compile the Triton kernels without a GPU.

"record" runs in Triton's interpreter, and lists the launches of the start-up trial and of other
steps. "compile" then passes their arguments to Triton as a launch would, and prints each kernel.
"""

import importlib
import pickle
import sys
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from hpctrain.graph.ops.gpu import checking
from hpctrain.graph.ops.gpu.triton_ops import TritonOps
from hpctrain.graph.ops.interface import Block, Mean
from hpctrain.graph.ops.relabelling import Resident

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), "hsaco"),
}


def record(path):
    def recording(self, *arguments, **options):
        forms = (one.new_zeros(1) if torch.is_tensor(one) else one for one in arguments)
        launches.append((self.fn.__module__, self.fn.__name__, list(forms)))
        execute(self, *arguments, **options)

    launches, execute = [], interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = recording
    for types_ in ((torch.float32, torch.int32), (torch.float64, torch.int64)):
        assert checking._problem(torch.device("cpu"), *types_) is None
    ops, ids, halves = TritonOps(), torch.arange(2).int(), torch.ones(1, 100).half()
    ops.relabel(ids, ids, Resident(0, 2, ids, ids[:0], 2))
    ops.sample(torch.arange(3), ids, ids, ids, 1, checking.keyed.key(0))
    block = Block(ids, torch.arange(3), ids, ids)
    ops.layer((halves, halves), block, Mean(), torch.ones(200, 1), torch.ones(1), None)
    path.write_bytes(pickle.dumps(launches))


def compile_for(path, name):
    target, binary = TARGETS[name]
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    for module, kernel, arguments in pickle.loads(path.read_bytes()):
        function = getattr(importlib.import_module(module), kernel)
        assert function.warmup(*arguments, grid=(1,)).asm[binary].startswith(b"\x7fELF")
        print(kernel)


if __name__ == "__main__":
    {"record": record, "compile": compile_for}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
