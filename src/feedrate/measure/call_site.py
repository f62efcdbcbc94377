"""Where a program iterates a loader: on which line of the user's, and whether to evaluate."""

import linecache
import os
import re
import sys
import traceback
from dataclasses import dataclass
from types import FrameType

from feedrate.errors import is_library

_LIBRARIES = frozenset(
    {"accelerate", "datasets", "lightly", "lightning", "pytorch_lightning", "timm", "torchdata"}
    | {"torchvision", "transformers", "trl", "webdataset"}
)
_EVALUATION = re.compile(r"val|valid(at\w+)?|eval(uat\w+)?|test(ing)?|predict\w*|sanity|infer\w*")
_TRAINING = re.compile(r"train(ing)?|fit")


@dataclass(frozen=True)
class CallSite:
    place: str
    """Such as " at train.py:23", or nothing if no code of the user's is on the stack."""
    is_evaluation: bool
    modules: frozenset[str]
    """Of all the callers."""

    @classmethod
    def here(cls) -> "CallSite":
        import torch

        # With this frame in it, the list would make a cycle that keeps the loader alive.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        # A wrapper's `__iter__` serves all the loaders of a program, so it tells none apart.
        own = (each for each in frames if each.f_code.co_name not in ("__iter__", "__next__"))
        line = next(filter(is_users, own), None)
        return cls(
            f" at {os.path.basename(line.f_code.co_filename)}:{line.f_lineno}" if line else "",
            not torch.is_grad_enabled() or _is_named_evaluation(frames, line),
            frozenset(map(module_of, frames)),
        )


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code.co_filename, module_of(frame))


def is_users_code(file: str, module: str) -> bool:
    """A library is not the user's code even if it is a clone that lies beside the script."""
    return not is_library(file) and module.partition(".")[0] not in _LIBRARIES


def _is_named_evaluation(frames: list[FrameType], line: FrameType | None) -> bool:
    """The innermost name that says either decides: a function's, or one on the user's line."""
    for frame in frames:
        names = [frame.f_code.co_name]
        if frame is line:
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            names.insert(0, text.partition("#")[0])
        for name in names:
            words = re.findall(r"[a-z]+", name.lower().replace("loader", " "))
            if any(map(_TRAINING.fullmatch, words)):
                return False
            if any(map(_EVALUATION.fullmatch, words)):
                return True
    return False
