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


def walk(dataset: Any, collate_fn: Any = None) -> Iterator[tuple[str, Any]]:
    roots = {"dataset": dataset} | ({"collate_fn": collate_fn} if collate_fn else {})
    return ((node.name, node.value) for node in graph.walk(roots))


def generator_states(dataset: Any, collate_fn: Any) -> dict[str, str]:
    own = (pair for pair in walk(dataset, collate_fn) if is_generator(pair[1]))
    return {name: repr(state_ref(each).get()) for name, each in own if not is_global(each)}


def plain_values(dataset: Any) -> dict[str, Any]:
    return {name: each for name, each in walk(dataset) if type(each) in (int, float, str, bool)}


def is_plain(value: Any) -> bool:
    return type(value) in graph.SCALARS or isinstance(value, np.ndarray)


def connections(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    """Return the handles that are wrong to inherit, however they are used. A file need not be."""
    held = (pair for pair in walk(dataset, collate_fn) if is_handle(pair[1]))
    return {name: each for name, each in held if not isinstance(each, io.IOBase)}


def resamples(stream: Any) -> bool:
    """Whether a stream says that it draws with replacement, as WebDataset's may."""
    return any(
        type(each).__name__.startswith("ResampledShard")
        or (each is True and name.endswith((".replacement", ".resampled")))
        for name, each in walk(stream)
    )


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
