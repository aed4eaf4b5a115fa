"""A model of a CUDA device, for machines that have none.

Tensors stay in the CPU's memory, and their storage is marked as being on the GPU. As on a real one,
such a tensor cannot be mixed with the host's or be read by NumPy. Gloo takes the place of NCCL, and
Triton's interpreter runs the kernels. The model says nothing about speed or about streams.
"""

import collections
import contextlib
import os
import types
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
# The host waits for these, since it needs a value or the size of the result.
WAITING = {"_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero"}
MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "__format__"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_gpu(tensor):
    return getattr(storage_of(tensor), "is_modelled", False)


def mark_new(results, inputs):
    known = [storage_of(tensor) for tensor in inputs]
    for storage in map(storage_of, tensors_in(results)):
        if not any(storage is other for other in known):
            storage.is_modelled = True
    return results


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, model, is_blocking):
        context.model = model
        model.count_transfer(tensor, is_on_gpu(tensor), is_blocking)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            copy = tensor.detach().clone()
        return copy if is_on_gpu(tensor) else mark_new(copy, [])

    @staticmethod
    def backward(context, gradient):
        return Transfer.apply(gradient, context.model, True), None, None


class Counting(TorchDispatchMode):
    """Counts the operations, and marks those results that torch's own C++ code makes."""

    def __init__(self, model):
        super().__init__()
        self._model = model

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, arguments, options or {})

    def _run(self, operation, arguments, options):
        results, model = operation(*arguments, **options), self._model
        inputs, name = tensors_in(arguments, options), operation.overloadpacket.__name__
        is_in_formula = any(map(is_on_gpu, inputs)) if inputs else model.is_in_backward
        if not (model.is_computing if model.calls else is_in_formula):
            return results
        if not (operation.is_view or "empty" in name or name in ("_local_scalar_dense", "set_")):
            model.operations[name] += 1
        if name in ("index_add", "index_add_") and inputs[0].is_floating_point():
            is_ordered = len(inputs[1].unique()) == len(inputs[1])
            assert is_ordered, "a GPU adds to a repeated index in no fixed order"
        is_masked = name == "index" and any(tensor.dtype == torch.bool for tensor in inputs[1:])
        is_unsized = name == "repeat_interleave" and not options.get("output_size")
        model.counts["waits"] += name in WAITING or is_masked or is_unsized
        return mark_new(results, inputs)


class ModelledGpu(TorchFunctionMode):
    """`counts` has the host's waits and the bytes that it reads, and `operations` the launches."""

    def __init__(self):
        super().__init__()
        self.counts, self.operations = collections.Counter(), collections.Counter()
        self.calls, self.is_computing, self.is_in_backward = 0, False, False

    def count_transfer(self, tensor, is_download, is_blocking=True):
        self.counts["waits"] += is_blocking
        with torch._C.DisableTorchFunction():
            self.counts["bytes read" if is_download else "bytes written"] += tensor.nbytes

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        inputs = tensors_in(arguments, options)
        if name == "__get__":
            facts = {"device": (HOST, GPU), "is_cuda": (False, True), "is_cpu": (True, False)}
            if answers := facts.get(function.__self__.__name__):
                return answers[is_on_gpu(inputs[0])]
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(name, *arguments, **options)
        if function in (Tensor.backward, torch.autograd.grad):
            return self._differentiate(name, *arguments, **options)
        on_gpu = [is_on_gpu(tensor) for tensor in inputs]
        is_computing = any(on_gpu) and self._check(name, inputs, on_gpu, arguments)
        options.pop("pin_memory", None)
        if options.get("device") is not None:
            is_computing, options["device"] = torch.device(options["device"]).type == "cuda", HOST
        self.calls, self.is_computing = self.calls + 1, is_computing
        try:
            results = function(*arguments, **options)
        finally:
            self.calls -= 1
        if is_computing and name in ("tensor", "new_tensor", "as_tensor"):
            self.count_transfer(results, is_download=False)
        return mark_new(results, inputs) if is_computing and name != "__get__" else results

    def _check(self, name, inputs, on_gpu, arguments):
        """Refuse what CUDA would refuse. Return whether the call computes on the GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist":
            self.count_transfer(inputs[0], is_download=True)
        on_host = [one for one, is_on in zip(inputs, on_gpu, strict=True) if not is_on and one.ndim]
        if not on_host or name in MAY_MIX:
            return True
        is_plain_assignment = name == "__setitem__" and not tensors_in(arguments[1])
        if name == "copy_" or is_plain_assignment:
            self.count_transfer(inputs[0 if name == "copy_" else -1], not on_gpu[0])
            return False
        has_host_index = name == "__getitem__" or (name == "__setitem__" and on_gpu[-1])
        if not (has_host_index and on_gpu[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        self.count_transfer(on_host[0], is_download=False)
        return True

    def _move(self, name, tensor, *arguments, copy=False, **options):
        if name != "to":
            arguments, options = [name], {}
        device, dtype, is_non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], Tensor):
            device = GPU if is_on_gpu(arguments[0]) else HOST
        if device is not None and (device.type == "cuda") != is_on_gpu(tensor):
            tensor = Transfer.apply(tensor, self, not is_non_blocking)
        with self:
            converted = tensor.type(dtype) if dtype else tensor
            return converted.clone() if copy else converted

    def _differentiate(self, name, outputs, inputs=None, **options):
        """Run the backward pass inside this mode, which torch would leave for the call."""
        outputs, is_grad = tuple(tensors_in(outputs)), name == "grad"
        with self, mock.patch.object(self, "is_in_backward", is_on_gpu(outputs[0])):
            given = tensors_in(options.get("grad_outputs"), options.get("gradient"))
            gradients = tuple(given or map(torch.ones_like, outputs))
            run = torch.autograd.Variable._execution_engine.run_backward
            leaves = tuple(tensors_in(inputs))
            return run(outputs, gradients, False, False, leaves, not is_grad, not is_grad)


@contextlib.contextmanager
def modelled_gpu():
    """Give this process one GPU of its own."""
    model, start = ModelledGpu(), dist.init_process_group
    stream = types.SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    properties = types.SimpleNamespace(uuid=os.getpid(), name="a modelled GPU")
    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "synchronize": lambda *_: None,
        "get_device_properties": lambda _: properties,
        "mem_get_info": lambda _: (1 << 36, 1 << 36),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
        "Stream": lambda _: stream,
        "current_stream": lambda *_: stream,
        "stream": lambda _: contextlib.nullcontext(),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(
            dist,
            is_nccl_available=lambda: True,
            init_process_group=lambda _, **options: start("gloo", **options),
        ),
        checked_interpreter(model),
        model,
        Counting(model),
    ):
        yield model
    if dist.is_initialized():  # A failed run leaves its group, since NCCL's teardown could hang.
        dist.destroy_process_group()


@contextlib.contextmanager
def checked_interpreter(model):
    """Count Triton's launches, and fail one that touches memory outside its GPU tensors."""
    from triton.runtime import interpreter

    executor, builder, extents = interpreter.GridExecutor, interpreter.InterpreterBuilder, []
    execute = executor.__call__

    def launch(self, *arguments, **options):
        tensors = tensors_in(arguments)
        assert all(map(is_on_gpu, tensors)), f"{self.fn.__name__} was given a tensor on the host"
        model.operations[self.fn.__name__] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            assert all(tensor.is_contiguous() for tensor in tensors)
            extents[:] = [(one.data_ptr(), one.data_ptr() + one.nbytes) for one in tensors]
            execute(self, *arguments, **options)

    def checked(access, mask_position):
        def method(self, pointers, *others):
            addresses = pointers.data[np.asarray(others[mask_position].data, bool)]
            is_inside = sum((low <= addresses) & (addresses < high) for low, high in extents)
            assert np.all(is_inside), "a kernel went outside its tensors"
            return access(self, pointers, *others)

        return method

    with (
        mock.patch.object(executor, "__call__", launch),
        mock.patch.multiple(
            builder,
            create_masked_load=checked(builder.create_masked_load, 0),
            create_masked_store=checked(builder.create_masked_store, 1),
        ),
    ):
        yield
