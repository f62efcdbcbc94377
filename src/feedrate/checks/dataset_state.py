"""Finds the generators, handles and long containers that a dataset holds, each under its name."""

import contextlib
import io
import socket
import sqlite3
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from feedrate.loader.inspection import graph
from feedrate.loader.rng import is_generator, is_global, state_ref

_MOST_ITEMS, _SAMPLED = 50, 200
_HANDLES = {"File", "Dataset", "Group", "Environment", "Transaction", "Cursor"}


def walk(dataset: Any) -> Iterator[tuple[str, Any]]:
    return ((node.name, node.value) for node in graph.walk({"dataset": dataset}))


def generator_states(dataset: Any) -> dict[str, str]:
    own = ((n, each) for n, each in walk(dataset) if is_generator(each) and not is_global(each))
    return {name: repr(state_ref(each).get()) for name, each in own}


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
    """The bytes that a fork copies: the page with an object's header, not all of a large one."""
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
