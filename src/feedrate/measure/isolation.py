"""Keeps trials from changing the caller's random state, sampler and dataset."""

import collections
import contextlib
import io
import itertools
import os
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from feedrate.measure import cuda
from feedrate.system.forking import unshare_file_positions

Thing = TypeVar("Thing")

_BIG = 1000  # A container with more items than this is data rather than state.
_MOST = 100_000  # Objects to copy. Past that many, further lists are data too.
_PLAIN_VALUES = (type(None), bool, int, float, str)
_CONTAINERS = (
    *(list, tuple, dict, set, frozenset, bytes, bytearray),
    *(collections.deque, collections.defaultdict, collections.OrderedDict, collections.Counter),
)
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_SHARED = (torch.Tensor, np.ndarray, torch.nn.Module, type, types.FunctionType, types.ModuleType)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=list(range(len(cuda.generators())))):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def isolate(thing: Thing, caller: int) -> Thing:
    """Return a version of `thing` whose use leaves no trace in the process `caller`."""
    if os.getpid() == caller:
        return private_copy(thing)
    unshare_file_positions()  # In all else, a fork is a copy already.
    return thing


def private_copy(thing: Thing) -> Thing:
    """Return a copy with generators and counters of its own, which shares the bulk of the data.

    What cannot be copied, such as a lock, an open file or a running generator, is shared too.
    """
    shared: list[Any] = []
    looked_at = itertools.count()

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if type(value) in _PLAIN_VALUES:
                return None
            exhausted = next(looked_at) > _MOST and type(value) is list
            if not (exhausted or _is_shared(value)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    buffer = io.BytesIO()
    try:
        Writer(buffer, pickle.HIGHEST_PROTOCOL).dump(thing)
        buffer.seek(0)
        copied: Thing = Reader(buffer).load()
    except Exception:  # Classes that pickle themselves raise whatever they like.
        return thing
    return copied


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS:
        return len(value) > _BIG
    if kind is np.ndarray:
        return bool(value.size > _BIG)
    if isinstance(value, _SHARED) or hasattr(kind, "__del__"):  # A copy would close the files.
        return True
    if isinstance(value, torch.Generator):
        return False
    # Only objects that are plain attributes, or random generators, are known to copy cheaply.
    is_generator = kind.__module__.startswith(("numpy", "random"))
    is_plain = (
        hasattr(value, "__dict__")
        and all(getattr(kind, hook) is getattr(object, hook) for hook in _PICKLING_HOOKS)
        and not kind.__module__.startswith(("multiprocessing", "threading", "_io", "builtins"))
    )
    return not (is_generator or is_plain or kind is types.MethodType)
