"""Tells whether an object has changed, at a cost that does not grow with the data in it."""

import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch

from feedrate.loader.wire import is_plain

_SAMPLED = 256  # Items of a list or an array.
_MOST_OBJECTS = 20_000


class Fingerprint:
    """Follows attributes and containers. Of a long list or an array, it looks at an even sample."""

    def __init__(self, *roots: object) -> None:
        self._facts: list[object] = []
        self._seen: dict[int, object] = {}  # Kept alive, so that no new object takes an old id.
        waiting = deque(roots)
        while waiting and len(self._facts) < _MOST_OBJECTS:
            value = waiting.popleft()
            if value is None or type(value) in (bool, int, float, str, bytes):
                self._facts.append(value)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                self._facts.append(id(value))
                waiting.extend(_parts(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._facts == other._facts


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
        return (repr(value.view(-1)[:: value.numel() // _SAMPLED + 1].tolist()),)
    if isinstance(value, type | types.ModuleType):
        return ()
    attributes = getattr(value, "__dict__", {})
    return len(attributes), *attributes.values()
