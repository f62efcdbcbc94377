"""Looks at another thread's stack."""

import gc
import sys
from types import FrameType


def frame_of(thread: int) -> FrameType | None:
    """Python 3.11 may collect garbage while it holds its list of threads, and then deadlock."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames().get(thread)
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        gc.enable()
