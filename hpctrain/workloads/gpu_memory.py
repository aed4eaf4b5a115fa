"""Turning torch's error for a full GPU into one message with the flags to change."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator

from hpctrain.errors import InputError

# These are the settings that save a GPU's memory, and what to do with each.
_REMEDIES = {
    "global_batch_size": "lower --global-batch-size",
    "fan_out": "lower --fan-out",
    "batch_size_eval": "lower --batch-size-eval",
    "num_hidden": "lower --num-hidden",
    "hidden": "lower --hidden",
    "half_features": "pass --half-features",
    "features_on_disk": "pass --features-on-disk, which keeps the features off the GPU",
}


@contextlib.contextmanager
def explaining_full_gpu(settings: object) -> Iterator[None]:
    """Name the remedies that `settings` offer. Without a `device`, the error is left alone."""
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        is_full = torch and isinstance(error, torch.cuda.OutOfMemoryError)
        if not is_full or not hasattr(settings, "device"):
            raise
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        ways = [way for name, way in _REMEDIES.items() if hasattr(settings, name)]
        raise InputError(
            f"a GPU ran out of memory{f' when it needed {asked[1]} more' if asked else ''}.\n"
            f"Use more GPUs, or {', or '.join([*ways, 'pass --device cpu'])}."
        ) from None
