"""Reduces a sample to the few numbers by which the checks compare it with others."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image

LABEL_NAMES = ("label", "labels", "target", "class", "cls", "y")
BOX_NAMES = ("boxes", "bboxes", "bbox")
_FIELDS, _DEPTH = 16, 8
_MOST_CLASSES = 1000  # A larger number beside a sample may well be a sample rate.
_TOKENS_IN_RUN, _BYTES_IN_RUN = 12, 32
_MOST_TOKENS = 1 << 16  # In a batch of rows. Anything larger is taken for a mask.
_WEIGHTS = np.array([xxhash.xxh3_64_intdigest(bytes([n])) for n in range(32)], np.uint64)
_KEPT_BELOW = np.uint64(1 << 60)  # One run in 16.


class SampleDigest(NamedTuple):
    fields: tuple[int, ...]
    """A hash of each part of the sample."""
    label: int | str | None
    """Its class."""
    target: str | int | None
    """Its target of any kind, in words if that is short, and else as a hash."""
    runs: bytes
    """Hashes of some short runs of its tokens or text. They survive being packed another way."""


def digest(sample: Any, *, with_contents: bool) -> SampleDigest:
    leaves = list(_leaves(sample)) if with_contents else []
    target, summary = _target(sample), None
    with contextlib.suppress(Exception):  # Such as a tensor that holds no plain numbers.
        summary = _summarise_target(target, is_named=isinstance(sample, Mapping))
    if isinstance(sample, Mapping):
        # With one class of object the labels are all alike, and the boxes are what varies.
        boxes = next((sample[name] for name in BOX_NAMES if name in sample), None)
        summary = summary if boxes is None else _hash(boxes)
    elif isinstance(sample, tuple | list) and len(sample) > 2:
        summary = None  # The second of several may be an attention mask, or a length.
    label = int(target) if isinstance(target, Integral) else None
    return SampleDigest(
        tuple(map(_hash, leaves)),
        target if isinstance(target, str) else label,
        summary,
        _runs(leaves),
    )


def _target(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        target = next((sample[name] for name in (*LABEL_NAMES, "mask") if name in sample), None)
    else:
        target = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    is_scalar = isinstance(target, torch.Tensor | np.ndarray | np.generic) and target.ndim == 0
    return target.item() if is_scalar else target  # type: ignore[union-attr]


def _summarise_target(target: Any, *, is_named: bool) -> str | int | None:
    if isinstance(target, Integral):  # A negative class says that there is none.
        is_class = int(target) >= 0 and (is_named or int(target) < _MOST_CLASSES)
        return str(target) if is_class else None
    if isinstance(target, Real | str):
        return None if target == "" else repr(target)[:200]
    if isinstance(target, Mapping):
        return _hash(list(_leaves(target))) if target else None
    if not isinstance(target, torch.Tensor | np.ndarray | list | tuple | Image.Image):
        return None
    if (values := np.asarray(target)).dtype.hasobject or not values.size:
        return None
    if (first := values.flat[0]) == values.flat[-1] and (values == first).all():
        # Ones may be an attention mask, or the only class of object.
        return None if first == 1 else f"filled with {first.item()!r}"
    return _hash(values)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    parts: Iterable[Any] = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, tuple | list | Mapping) and len(value) <= _FIELDS and depth < _DEPTH:
        for part in parts:
            yield from _leaves(part, depth + 1)
    else:
        yield value


def _hash(leaf: Any) -> int:
    return xxhash.xxh3_64_intdigest(_bytes(leaf))


def _bytes(leaf: Any) -> Any:
    with contextlib.suppress(Exception):
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return leaf.tobytes()
        if isinstance(leaf, list | tuple):
            return b"".join(bytes(_bytes(each)) for each in leaf)
        return pickle.dumps(leaf)
    return repr(leaf).encode()


def _runs(leaves: list[Any]) -> bytes:
    """Choose runs by their hash and not by their place, so that every packing keeps the same."""
    kept = []
    for leaf in leaves:
        run = _BYTES_IN_RUN if isinstance(leaf, str) else _TOKENS_IN_RUN
        if (values := _tokens(leaf)) is not None and len(values) >= run:
            hashes = np.convolve(values.astype(np.uint64), _WEIGHTS[:run], "valid")
            kept.append(hashes[hashes < _KEPT_BELOW])
    return np.unique(np.concatenate(kept)).tobytes() if kept else b""


def _tokens(leaf: Any) -> Any:
    """Return the whole numbers of a text, a row or a batch of rows, or None for anything else."""
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode(errors="replace"), np.uint8)
    is_row = isinstance(leaf, list) and bool(leaf) and type(leaf[0]) is int
    if is_row or (isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim in (1, 2)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            values = np.asarray(leaf)
            is_image = values.ndim == 2 and (values.itemsize == 1 or values.size >= _MOST_TOKENS)
            return values.ravel() if values.dtype.kind in "iu" and not is_image else None
    return None
