"""Compiling kernels with numba, once on each node, into a cache outside the installed package."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import xxhash
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from hpctrain.guard import Guard
from hpctrain.numerics import keyed
from hpctrain.numerics.compile_lock import compile_lock

# Numba notices a change to a kernel's own file, but not to what it takes from these.
_SHARED_FILES = "compiled.py", "gathering.py", "keyed.py", "simd.py", "vectors.py"
_BLAS = "scipy.linalg.cython_blas"


@functools.cache
def cache_folder() -> Path | None:
    """Return a private, writable cache folder for this CPU model, or None if there is none."""
    shared = b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_FILES)
    name = f"{binding.get_host_cpu_name()}-{xxhash.xxh32_hexdigest(shared)}"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    choices = (
        os.environ.get("NUMBA_CACHE_DIR"),
        os.path.join(home, "hpctrain"),
        os.path.join(tempfile.gettempdir(), f"hpctrain-{os.getuid()}"),
    )
    for root in map(Path, filter(None, choices)):
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            # The cache holds executable code, so only use a folder that this user owns.
            if root.stat().st_uid == os.getuid():
                (root / name).mkdir(exist_ok=True)
                tempfile.TemporaryFile(dir=root / name).close()
                return root / name
        except OSError:
            continue
    return None


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function on first use. It runs without the GIL and without bounds checks."""
    folder, previous = cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)  # Numba reads this when it makes a function's cache.
    try:
        options |= {"error_model": "numpy", "no_cfunc_wrapper": True}
        compiled = numba.njit(function, nogil=True, **options)
        if folder and not numba.config.DISABLE_JIT:
            _cache_under_lock(compiled, f"{folder} {function.__module__} {function.__name__}")
    finally:
        numba.config.CACHE_DIR = previous
    return compiled


def _cache_under_lock(compiled: Any, name: str) -> None:
    load_or_compile, cache = compiled.compile, _QuickCache(compiled.py_func, name)

    def locked(signature: Any) -> Any:
        with global_compiler_lock, cache.lock:
            rtsys.initialize(compiled.targetctx)
            return load_or_compile(signature)

    compiled.compile, compiled._cache = locked, cache


class _QuickCache(FunctionCache):
    """Loads a kernel without first importing numba's whole compiler, which takes half a second.

    A look into the cache takes the kernel's `compile_lock`, and closing `lock` releases it.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function)
        self._lock_name, self.lock = name, contextlib.ExitStack()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        load = functools.partial(self._load_overload, sig, target_context)
        with _without_scipys_blas():
            if (found := self.lock.enter_context(compile_lock(self._lock_name, load))) is None:
                target_context.refresh()
        return found


@contextlib.contextmanager
def _without_scipys_blas() -> Iterator[None]:
    """As it starts, numba imports all of scipy.linalg, only to choose a loop for `np.convolve`."""
    if "scipy.linalg" in sys.modules:
        yield
        return
    sys.modules[_BLAS] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[_BLAS]


def lean_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that allocates no arrays. Its views then need no atomic reference counts."""
    return kernel(function, _nrt=False)


def compile_once(guard: Guard, warm_up: Callable[[], object]) -> None:
    """Call `warm_up` on one rank of each node first, so that the others find the kernels cached.

    Collective.
    """
    is_first = guard.hosts.index(guard.hosts[guard.rank]) == guard.rank
    for my_turn in (is_first, not is_first):
        if my_turn:
            with guard.slow("compiling kernels"):
                warm_up()
        guard.barrier()


inlined = numba.njit(inline="always")
# For a function that only kernels call, and that allocates nothing. `inlined` is slower to compile.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
mix = inlined(keyed.mix)


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of an element. `index` is a flat index, and may be out of range."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # The flags mean: for reading, keep in all cache levels, data and not instructions.
        builder.call(function, [address, word(0), word(3), word(1)])

    return numba.void(array, index), generate
