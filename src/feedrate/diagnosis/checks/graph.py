"""Finds what a data set holds, each thing under the name that its owner would write."""

import contextlib
import io
import random
import socket
import sqlite3
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from feedrate.errors import is_library
from feedrate.loader.order.rng import state_ref

_MOST_OBJECTS, _MOST_DEPTH, _MOST_ITEMS = 5000, 8, 50
_SAMPLED = 200
_LEAVES = (str, bytes, int, float, type, types.ModuleType, np.ndarray, torch.Tensor, random.Random)
_HANDLES = {"File", "Dataset", "Group", "Environment", "Transaction", "Cursor"}


def walk(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Attributes, short containers, closures, and the globals that the user's own code names."""
    waiting: deque[tuple[str, Any, int]] = deque([("dataset", dataset, 0)])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value, depth = waiting.popleft()
        if id(value) in seen and not isinstance(value, int | float | str):
            continue
        seen[id(value)] = value
        yield name, value
        if depth < _MOST_DEPTH and not isinstance(value, _LEAVES) and not is_handle(value):
            waiting += [(inner, each, depth + 1) for inner, each in _parts(name, value)]


def generator_states(dataset: Any) -> dict[str, str]:
    return {name: repr(cell.get()) for name, each in walk(dataset) if (cell := state_ref(each))}


def plain_values(dataset: Any) -> dict[str, Any]:
    return {name: each for name, each in walk(dataset) if type(each) in (int, float, str, bool)}


def handles(dataset: Any) -> dict[str, Any]:
    return {name: each for name, each in walk(dataset) if is_handle(each)}


def is_handle(value: Any) -> bool:
    """Whether it is open, and has a position or a connection that a fork would share."""
    kind = type(value)
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return value.fileno() > 2 and value.readable()
        return False
    if isinstance(value, socket.socket):
        return value.fileno() >= 0
    library = kind.__module__.partition(".")[0]
    if library == "h5py":
        return kind.__name__ in _HANDLES and bool(value)
    # LMDB's types name no module.
    lmdb = sys.modules.get("lmdb")
    if lmdb and kind is getattr(lmdb, kind.__name__, None) and kind.__name__ in _HANDLES:
        return _is_open(value.stat if hasattr(value, "stat") else value.key)
    return isinstance(value, sqlite3.Connection) and _is_open(lambda: value.in_transaction)


def object_bytes(value: Any) -> int:
    """About what the items of a long container take as Python objects."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        count, some = value.size, list(value.flat[:: value.size // _SAMPLED + 1])
    elif isinstance(value, list | tuple):
        count, some = len(value), list(value[:: len(value) // _SAMPLED + 1])
    elif isinstance(value, dict):
        count, some = len(value), list(islice(value.values(), _SAMPLED))
    else:
        return 0
    distinct = {id(each): each for each in some}.values()
    if count <= _SAMPLED or len(distinct) < len(some) / 2:  # The same few objects, again and again.
        return 0
    return count * sum(map(_size, distinct)) // len(some)


def _size(value: Any, depth: int = 0) -> int:
    """A fork copies the page with an object's header, and not all of a large one."""
    inner = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, list | tuple | dict) and depth < 3
    items = sum(_size(each, depth + 1) for each in islice(inner, _MOST_ITEMS)) if nested else 0
    return min(sys.getsizeof(value), 4096) + items


def _is_open(ask: Any) -> bool:
    try:
        ask()
    except Exception as error:
        return "closed" not in str(error)
    return True


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        yield from ((f"{name}[{n}]", each) for n, each in enumerate(value[:_MOST_ITEMS]))
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", each) for key, each in islice(value.items(), _MOST_ITEMS))
    elif isinstance(value, types.MethodType):
        yield name, value.__self__
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value)
    else:
        yield from ((f"{name}.{key}", each) for key, each in getattr(value, "__dict__", {}).items())
        for kind in type(value).__mro__:
            for key, each in vars(kind).items():
                if isinstance(each, types.FunctionType) and key != "__init__":
                    yield from _named_by(each)
                elif state_ref(each):
                    yield f"{kind.__name__}.{key}", each


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if not is_library(code.co_filename):
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not bound yet.
                yield name, cell.cell_contents
