"""Looks at the stack of another thread, which goes on running.

A frame's attributes are safe to read only if nothing releases the GIL in the middle of the read:
the thread would leave the frame, and Python would go on to read freed memory. A finalizer may
release it, so the reads here let none run.
"""

import gc
import operator
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, compress
from types import FrameType
from typing import Any

_USES_ITS_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
_last_locals: dict[FrameType, dict[str, Any]] = {}


def frames_of(thread: int, inside: FrameType | None = None) -> list[FrameType]:
    """Return a thread's frames below `inside`, outermost first. Without a GIL there are none."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return []
    frames = []
    frame = _without_collecting(sys._current_frames).get(thread)
    while frame and frame is not inside:
        frames.append(frame)
        frame = _without_collecting(partial(getattr, frame, "f_back"))
    return frames[::-1] if frame is inside else []


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's locals, or none if that is unsafe. They live until `release_locals`."""
    if sys.version_info >= (3, 13):
        return frame.f_locals
    # A read overwrites the frame's earlier snapshot, which must not be a value's last owner.
    if not _USES_ITS_LOCALS.isdisjoint(frame.f_code.co_names):
        return {}
    values = _last_locals[frame] = dict(_without_collecting(partial(getattr, frame, "f_locals")))
    return values


def release_locals() -> None:
    """Drop the locals of frames that have returned, which the garbage collector then tracks."""
    for frame in filter(gc.is_tracked, _last_locals.copy()):
        _last_locals.pop(frame, None)


def _without_collecting(read: Callable[[], Any]) -> Any:
    """Python 3.11 may collect garbage at any allocation. `read` must be written in C."""
    if sys.version_info >= (3, 12):
        return read()
    # The steps run in one call into C, so no other thread, and no fork, finds the collector off.
    results: list[Any] = []
    restore = map(operator.call, compress([gc.enable], results))  # If the first result is true.
    try:
        results.extend(chain(map(operator.call, (gc.isenabled, gc.disable, read)), restore))
    finally:
        next(restore, None)  # Still to do if `read` raised.
    return results.pop(2)  # It may hold this very frame, which would make a cycle.
