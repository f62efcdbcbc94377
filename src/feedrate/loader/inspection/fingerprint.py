"""Tells whether an object has changed, at a cost that does not grow with the data in it."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from feedrate.loader.transport.serialization import is_plain
from feedrate.torch_internals import times_changed

_SAMPLED = 256  # Items of a list or an array.
_MOST_OBJECTS = 20_000
_HASHED_BYTES = 100_000_000


class Fingerprint:
    """Follows attributes and containers. Of a long list or a huge array, it takes a sample."""

    def __init__(self, *roots: object) -> None:
        self._facts: list[object] = []
        self._seen: dict[int, object] = {}  # Kept alive, so that no new object takes an old id.
        waiting, unhashed = deque(roots), _HASHED_BYTES
        while waiting and len(self._facts) < _MOST_OBJECTS:
            value = waiting.popleft()
            if value is None or type(value) in (bool, int, float, str, bytes):
                self._facts.append(value)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                self._facts.append(id(value))
                if type(value) is np.ndarray and _is_hashable(value, unhashed):
                    self._facts.append(
                        xxhash.xxh3_64_intdigest(value.reshape(-1).view(np.uint8).data)
                    )
                    unhashed -= value.nbytes
                else:
                    waiting.extend(_parts(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._facts == other._facts


def _is_hashable(array: Any, most_bytes: int) -> bool:
    return bool(array.flags.c_contiguous and array.flags.writeable) and (
        0 < array.nbytes <= most_bytes and not array.dtype.hasobject
    )


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return len(value), *value[:: len(value) // _SAMPLED + 1]
    if isinstance(value, dict):
        return len(value), *islice(value.values(), _SAMPLED)
    if isinstance(value, set | frozenset | deque):
        return (len(value),)
    if type(value) is np.ndarray:
        return (value.flat[:: value.size // _SAMPLED + 1].tobytes(),)
    if type(value) is torch.Tensor and is_plain(value) and value.is_contiguous():
        return times_changed(value), repr(value.view(-1)[:: value.numel() // _SAMPLED + 1].tolist())
    if isinstance(value, type | types.ModuleType):
        return ()
    attributes = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, functools.partial):
        attributes += [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        attributes.append(value.__self__)
    elif isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not bound yet.
                attributes.append(cell.cell_contents)
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        attributes += [getattr(value, name, None) for name in slots if name != "__weakref__"]
    return len(attributes), *attributes
