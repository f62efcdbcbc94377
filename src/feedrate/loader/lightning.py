"""Reads from the call stack what Lightning does not tell a loader.

The loader itself needs this, whereas `integrations/` builds on the loader.
"""

import sys
import traceback
from itertools import islice
from types import FrameType

_PACKAGES = ("lightning.", "pytorch_lightning.")


def is_the_caller() -> bool:
    """Return whether Lightning has called the function that calls this one."""
    return _module(sys._getframe(2)).startswith(_PACKAGES)


def first_epoch() -> int:
    """Return the epoch at which the fit that is being set up begins, or 0 outside Lightning.

    From a checkpoint at an epoch's end, Lightning loads no loader's state.
    """
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 16):
        module = _module(frame)
        fits = module.startswith(_PACKAGES) and module.endswith(".fit_loop")
        if fits and frame.f_code.co_name == "setup_data":
            return int(frame.f_locals["self"].epoch_progress.current.processed)
    return 0


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
