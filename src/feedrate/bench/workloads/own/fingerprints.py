"""Reduces a sample or a batch of any structure to a hash for each of its fields."""

from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_MOST_FIELDS, _DEEPEST = 8, 8  # A longer list holds items of one kind, and counts as one field.
OPAQUE = "opaque"


class Field(NamedTuple):
    form: str
    """Its type and its number of dimensions, which no augmentation changes."""
    digest: int


Fingerprint = dict[str, Field]
"""By the path of each field, such as `[0]` or `['input_ids']`."""


def fingerprint(value: Any) -> Fingerprint:
    forms: dict[str, str] = {}
    hashes: dict[str, xxhash.xxh3_64] = {}
    for path, form, content in _leaves(value, "", 0):
        forms.setdefault(path, form)
        hashes.setdefault(path, xxhash.xxh3_64()).update(content)
    return {path: Field(forms[path], each.intdigest()) for path, each in hashes.items()}


def digest_of(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(fingerprint(value)).encode())


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, str, Any]]:
    if _is_dense(value):
        yield from _array(value, path)
    elif value is None or isinstance(value, Number | np.generic | str | bytes):
        yield path, type(value).__name__, repr(value).encode(errors="replace") + b","
    elif isinstance(value, list) and len(value) > _MOST_FIELDS and set(map(type, value)) == {int}:
        yield f"{path}[:]", "int", ",".join(map(str, value)).encode() + b","
    elif depth < _DEEPEST and (parts := _parts(value)) is not None:
        for name, part in parts:
            yield from _leaves(part, path + name, depth + 1)
    else:
        yield path, OPAQUE, type(value).__name__.encode()


def _is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ndarray) and not value.dtype.hasobject
    return hasattr(type(value), "__array_interface__")  # As a Pillow image has.


def _array(value: Any, path: str) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, torch.Tensor):
        form, shape = f"{value.dtype} in {value.ndim} dimensions", tuple(value.shape)
        flat = value.detach().cpu().as_subclass(torch.Tensor).reshape(-1)
        packed = (
            flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        )
        content = packed.view(torch.uint8).numpy().data if flat.numel() else b""
    else:
        array = np.asarray(value)
        form, shape = f"numpy.{array.dtype.type.__name__} in {array.ndim} dimensions", array.shape
        content = array.tobytes()
    yield path, form, repr(shape).encode()
    yield path, form, content


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """A tuple and a list are alike here, since pinning turns one into the other."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", value[key]) for key in sorted(value, key=repr)]
    if isinstance(value, torch.Tensor):
        return [("", value.to_dense())] if value.is_sparse else None
    if isinstance(value, np.ndarray):
        return [("", value.tolist())]
    if isinstance(value, list | tuple | range):
        is_long = len(value) > _MOST_FIELDS
        return [("[:]" if is_long else f"[{place}]", each) for place, each in enumerate(value)]
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    if not names or callable(value):
        return None
    return [(f".{name}", getattr(value, name, None)) for name in sorted(names)]
