"""Finding the user's own line in a stack. A site is such a line, written as `file:line`."""

import enum
import functools
import gc
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

_GUARD = f"{Path(__file__).parents[1]}{os.sep}"
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_ENTRY_POINT = os.path.join(_PACKAGE, "cli", "main.py")
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_INNERMOST_FRAMES = 12
_USER_FRAMES = 3

Frames = Iterable[tuple[FrameType, int]]  # The innermost frame comes first.


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # This may be the user's own package, if it is installed.
    HPCTRAIN = enum.auto()
    PLUMBING = enum.auto()  # Lines of Python, torch and the guard tell the user nothing.


NOT_OURS = (Owner.USER, Owner.LIBRARY)


@functools.lru_cache(maxsize=1024)
def owner_of(path: str) -> Owner:
    if path.startswith(_PACKAGE):
        return Owner.PLUMBING if path.startswith(_GUARD) else Owner.HPCTRAIN
    if any(folder in path for folder in _INSTALLED):
        return Owner.PLUMBING if f"-packages{os.sep}torch{os.sep}" in path else Owner.LIBRARY
    is_installed_command = os.path.dirname(path) == sysconfig.get_path("scripts")
    if path.startswith(_STDLIB) or is_installed_command:
        return Owner.PLUMBING
    # Generated code has a name such as <string>, and Cython adds its own files to tracebacks.
    return Owner.LIBRARY if path.startswith("<") or path.endswith((".pyx", ".pxi")) else Owner.USER


def here() -> str:
    """Return the site of the user's code that led to this call."""
    return site_of(traceback.walk_stack(sys._getframe(1)))


def raised_at(error: BaseException) -> str:
    return site_of(reversed(list(traceback.walk_tb(error.__traceback__))), with_library=True)


def site_of(frames: Frames, with_library: bool = False) -> str:
    """Return the innermost line of the user's files, or else of a library or of hpctrain.

    With `with_library`, also name the line of a library that the user's line has called.
    """
    return site_among(((frame.f_code.co_filename, line) for frame, line in frames), with_library)


def site_among(lines: Iterable[tuple[str, int]], with_library: bool = False) -> str:
    """Like `site_of`, for frames that are given as a path and a line number."""
    in_library = in_hpctrain = ""
    for path, line in lines:
        if path == _ENTRY_POINT:  # For a built-in workload, hpctrain's own line says the most.
            return in_hpctrain or in_library
        owner = owner_of(path)
        if owner is Owner.USER:
            site = f"{shorten(path)}:{line}"
            return f"{site} (in {in_library})" if with_library and in_library else site
        if owner is Owner.LIBRARY:
            in_library = in_library or f"{path.rpartition(f'-packages{os.sep}')[2]}:{line}"
        elif owner is Owner.HPCTRAIN:
            in_hpctrain = in_hpctrain or f"hpctrain/{path.removeprefix(_PACKAGE)}:{line}"
    return in_library or in_hpctrain


def frame_of(thread: int | None) -> FrameType | None:
    """Return a thread's innermost frame. For this thread, return that of the caller's caller.

    A function that held its own frame would be in a reference cycle. All its callers' variables,
    such as a step's tensors, would then stay in memory until the next garbage collection.
    """
    if thread == threading.get_ident():
        return sys._getframe(2)
    return without_collecting(sys._current_frames).get(thread)


def handled_by(thread: int) -> str:
    """Return the traceback of the exception for which a thread runs `finally` or `except` code.

    The guard's own exceptions do not count, and neither does a successful exit.
    """
    found: Any = without_collecting(sys._current_exceptions).get(thread)
    error = found[1] if isinstance(found, tuple) else found  # It is a tuple before Python 3.12.
    while type(error).__module__.startswith("hpctrain.guard."):
        error = error.__context__
    is_exit = isinstance(error, SystemExit) and not error.code
    if error is None or is_exit or isinstance(error, GeneratorExit | StopIteration):
        return ""
    return "".join(traceback.format_exception(error)).rstrip()


def without_collecting(function: Callable[..., dict[Any, Any]], *args: Any) -> dict[Any, Any]:
    """Call a function that never releases the GIL, with the garbage collector paused.

    Python 3.11 can deadlock if it collects garbage while it lists the threads (gh-106883).
    """
    if not gc.isenabled():
        return function(*args)
    gc.disable()
    try:
        return function(*args)
    finally:
        gc.enable()


def of_thread(thread: int) -> tuple[str, str]:
    """Return the site and the formatted stack of a thread."""
    frame = frame_of(thread)
    if frame is None:
        return "", ""
    frames = list(traceback.walk_stack(frame))
    return site_of(frames, with_library=True), _format_stack(frames)


def _format_stack(frames: list[tuple[FrameType, int]]) -> str:
    """Format the innermost frames, and the user's innermost frames however far out they are."""
    owners = [owner_of(frame.f_code.co_filename) for frame, _ in frames]
    wanted = Owner.USER if Owner.USER in owners else Owner.LIBRARY
    users = [depth for depth, owner in enumerate(owners) if owner is wanted][:_USER_FRAMES]
    shown = sorted({*users, *range(min(len(frames), _INNERMOST_FRAMES))}, reverse=True)
    lines = []
    for outer, depth in zip([shown[0] + 1, *shown], shown, strict=False):
        if skipped := outer - depth - 1:
            lines.append(f"  ... {skipped} more frames\n")
        lines += traceback.StackSummary.extract(iter([frames[depth]])).format()
    return "".join(lines)


def shorten(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:  # The working directory has been removed.
        return path
