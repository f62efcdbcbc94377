"""A running hash of a stream's batches, which is the same in every process that gives them."""

import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from feedrate.loader.transport.serialization import bytes_of, is_plain

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_DEPTH = 12
_MARSHAL_VERSION = 2  # Later ones write an object differently if something else refers to it.


def extend_digest(digest: int, batch: Any) -> int:
    """The result fits a signed 64-bit integer, so that any checkpoint format can hold it."""
    hasher = xxhash.xxh3_64(seed=digest)
    _feed(hasher, batch, _MOST_DEPTH)
    return hasher.intdigest() >> 1


def _feed(hasher: xxhash.xxh3_64, value: Any, depth: int) -> None:
    """An object whose contents are out of reach, such as a tensor on a GPU, adds nothing."""
    if type(value) in _SCALARS:
        hasher.update(marshal.dumps(value, _MARSHAL_VERSION))
    elif isinstance(value, torch.Tensor):
        if is_plain(value):
            hasher.update(bytes_of(value))
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        hasher.update(bytes_of(value))
    elif isinstance(value, Image.Image):
        hasher.update(value.tobytes())
    elif type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value)):
        hasher.update(marshal.dumps(value, _MARSHAL_VERSION))
    elif depth:
        for part in _parts(value):
            _feed(hasher, part, depth - 1)


def _parts(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, list | tuple):
        return value
    held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    # A dictionary that was filled from a set has another order in each process.
    return [held[name] for name in sorted(held, key=str)]
