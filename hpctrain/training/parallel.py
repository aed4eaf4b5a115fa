"""A model wrapper that averages gradients while the backward pass is still running."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from hpctrain.checkpoint.lazy_modules import seed_lazy_modules, share_initialized
from hpctrain.checkpoint.state import broadcast_state
from hpctrain.guard import Guard
from hpctrain.training import device_routes, gradients


class DataParallel(torch.nn.Module):
    """Gives all ranks rank 0's weights, and offers `backward` in place of `loss.backward()`.

    Collective. Put `module` itself into a run's state, not the wrapper.

    Args:
        guard: An open guard or run.
        module: The model. It is available as the attribute `module`.
    """

    def __init__(self, guard: Guard, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self._guard = module, guard
        broadcast_state(guard, {"module": module})
        self._channel = guard.channel("gradients")
        self._weight = 0.0  # This is the weight of the micro-batches so far.
        seed_lazy_modules(guard, {"module": module})
        self._has_lazy = any(map(is_lazy, module.parameters()))
        self._found_sparse: set[torch.Tensor] = set()  # These have had a sparse gradient.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. Not collective."""
        return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor | None, weight: Any = 1, *, accumulate: bool = False
    ) -> float:
        """Leave in each `.grad` the gradient of the mean loss over all ranks' samples.

        Collective, unless `accumulate` is True.

        Args:
            loss: A mean over `weight` samples, or None on a rank without a batch.
            weight: The number of samples or tokens in the mean.
            accumulate: If True, this is a micro-batch. Its gradient is kept, and nothing is sent.

        Returns:
            The total weight of all ranks. With `accumulate`, this rank's weight so far.

        Raises:
            ValueError: The weight is negative or not finite.
        """
        weight = 0.0 if loss is None else gradients.own_weight(self._guard, weight)
        self._weight += weight
        if loss is not None and not weight and not self._guard.idle:
            loss = None  # The mean of no samples is NaN.
        if accumulate:
            if loss is not None:
                (loss * weight).backward()
            return self._weight

        guard, mine, self._weight = self._guard, self._weight, 0.0
        parameters = list(self.module.parameters())
        if self._has_lazy:
            share_initialized(guard, [*parameters, *self.module.buffers()])
            self._has_lazy = any(map(is_lazy, parameters))
        maybe_sparse = self._maybe_sparse()
        early = [
            parameter
            for parameter in reversed(gradients.trainable(parameters))
            if parameter not in maybe_sparse and not is_lazy(parameter)
        ]
        sender = _Sender(self, early, mine)
        sender.send_during(None if loss is None else loss * weight)
        total, dense, sparse, _ = gradients.agree_on_kinds(guard, parameters, mine)
        sender.finish(total, set(dense))
        scale = bool(mine) / (total or 1)
        # A sparse table that is tied to a dense layer has a dense gradient.
        late = [parameter for parameter in dense if parameter in maybe_sparse]
        for bucket in gradients.buckets(late):
            flat = self._channel.allreduce(gradients.flatten(bucket, scale)).wait()
            gradients.unflatten(flat, bucket)
        for parameter in sparse:
            gradients.average_sparse(guard, parameter, scale)
        self._found_sparse.update(sparse)
        return total

    def _maybe_sparse(self) -> set[torch.Tensor]:
        """Return the parameters that are sent only once the kind of their gradient is known."""
        found = set(self._found_sparse)
        for layer in self.module.modules():
            is_sparse = getattr(layer, "sparse", False) is True
            own = layer.parameters(recurse=False)
            found.update(tensor for tensor in own if is_sparse or tensor.layout != torch.strided)
        return found


class _Sender:
    """Starts each bucket's allreduce when its gradients are complete.

    All ranks send the buckets in the same order, whichever gradients they have.
    """

    def __init__(self, model: DataParallel, parameters: list[torch.Tensor], weight: float) -> None:
        self._channel, self._counts = model._channel, weight > 0
        self._buckets = gradients.buckets(parameters)
        self._missing = [len(bucket) for bucket in self._buckets]
        self._guard, self._route = model._guard, None
        if parameters and model._guard.size > 1:
            self._route = device_routes.route_for(model._guard, parameters[0].device)
        if self._route == "nccl":  # The hooks run in autograd's threads, so they send no headers.
            sizes = [sum(parameter.numel() for parameter in bucket) for bucket in self._buckets]
            call = f"backward({sum(sizes)} gradients in {len(sizes)} buckets) by nccl"
            device_routes.announce(model._guard, call)
        self._started: list[Callable[[], torch.Tensor]] = []  # Each waits for its bucket's sum.
        self._progress: Callable[[], object] = lambda: None

    def send_during(self, loss: torch.Tensor | None) -> None:
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, index))
            for index, bucket in enumerate(self._buckets)
            for parameter in bucket
        ]
        try:
            if loss is not None:
                loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        while len(self._started) < len(self._buckets):
            self._start_next()

    def _note(self, index: int, _: torch.Tensor) -> None:
        if index < len(self._started):
            raise RuntimeError(
                "A parameter got a second gradient after its first was sent, as happens under "
                "reentrant checkpointing. Pass use_reentrant=False, or use average_gradients."
            )
        self._missing[index] -= 1
        while len(self._started) < len(self._buckets) and self._missing[len(self._started)] <= 0:
            self._start_next()
        self._progress()  # MPI moves data only while it is being called.

    def _start_next(self) -> None:
        flat = gradients.flatten(self._buckets[len(self._started)], float(self._counts))
        is_on_route = flat.device == self._buckets[0][0].device
        if self._route == "nccl" and is_on_route:
            work = dist.all_reduce(flat, async_op=True)
            self._started.append(lambda: (work.wait(), flat)[1])
        elif self._route == "mpi" and is_on_route:  # It has no non-blocking sum of GPU memory.
            self._started.append(functools.partial(device_routes.add_up, self._guard, flat))
        else:
            pending = self._channel.allreduce(flat)
            self._started.append(pending.wait)
            self._progress = pending.ready

    def finish(self, total: float, dense: set[torch.Tensor]) -> None:
        """Store the mean gradients of the parameters in `dense`, and leave the others alone."""
        for bucket, wait in zip(self._buckets, self._started, strict=True):
            others = {parameter: parameter.grad for parameter in bucket if parameter not in dense}
            gradients.unflatten(wait().div_(total or 1), bucket)
            for parameter, gradient in others.items():
                parameter.grad = gradient
