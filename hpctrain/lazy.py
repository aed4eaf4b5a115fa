"""Importing modules late: public names that load on first use, and large libraries."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


def lazy_exports(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`, given the names to export from each module."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(importlib.import_module(f"hpctrain.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


@contextlib.contextmanager
def collector_paused(is_first_import: bool) -> Iterator[None]:
    """Keep the garbage collector from scanning a library's objects, during its import and after."""
    if not is_first_import or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
