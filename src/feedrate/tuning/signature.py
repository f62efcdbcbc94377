"""What kind of dataset a loader has: the size, the cost and the source of its samples.

A remembered tuning is reused for any dataset of the same kind.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from torch.utils.data import DataLoader, Dataset

from feedrate.measure.batches import count_bytes
from feedrate.measure.device import time_step
from feedrate.measure.torch_loader import batch_size_of, is_stream

_SAMPLES = 12
_SECONDS = 0.15  # For one pass. A remembered result should come back at once.


@dataclass(frozen=True)
class DatasetSignature:
    sample_bytes: float = 0
    sample_seconds: float = 0
    collate_seconds: float = 0
    step_seconds: float = 0

    def resembles(self, other: "DatasetSignature") -> bool:
        return (
            _close(self.sample_bytes, other.sample_bytes, ratio=1.3, slack=64)
            and _close(self.sample_seconds, other.sample_seconds, ratio=1.6, slack=50e-6)
            and _close(self.collate_seconds, other.collate_seconds, ratio=2, slack=5e-3)
            and _close(self.step_seconds, other.step_seconds, ratio=1.6, slack=1e-3)
        )


def probe_signature(loader: Any, step: Callable[[Any], object] | None) -> DatasetSignature:
    """Time a few samples twice. The quicker time counts, so that a cold cache changes nothing."""
    keys = _keys(loader)
    first = _load(loader, keys)
    second = _load(loader, keys[: len(first)]) or first
    batched = loader.batch_sampler is not None
    size = batch_size_of(loader) or len(first)

    def collate(loaded: list[_Timed]) -> _Timed:
        samples = [each.value for each in loaded]
        return _timed(partial(loader.collate_fn, samples if batched else samples[0]))

    batches = [collate(first), collate(second)]
    batch_bytes = count_bytes(batches[0].value)
    return DatasetSignature(
        sample_bytes=batch_bytes / (len(first) if batched else size),
        sample_seconds=statistics.fmean(
            min(a.seconds, b.seconds) for a, b in zip(first, second, strict=False)
        ),
        collate_seconds=min(each.seconds for each in batches),
        step_seconds=time_step(step, collate((first * size)[:size]).value)[0]
        if step is not None
        else 0,
    )


def describe_source(dataset: Any, depth: int = 0) -> list[str]:
    """The classes that a dataset is made of, and the disks or hosts that its attributes name."""
    found = {f"{type(dataset).__module__}.{type(dataset).__qualname__}"}
    for value in getattr(dataset, "__dict__", {}).values():
        for item in _first_items(value):
            if isinstance(item, str | os.PathLike):
                found.update(_origin(os.fsdecode(item)))
            elif depth < 4 and type(item).__module__ != "builtins" and _is_dataset(item):
                found.update(describe_source(item, depth + 1))
    return sorted(found)


@dataclass(frozen=True)
class _Timed:
    value: Any
    seconds: float


def _keys(loader: DataLoader[Any]) -> list[Any]:
    if is_stream(loader):
        return [None] * _SAMPLES
    drawn = next(iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))
    keys = [drawn] if loader.batch_sampler is None else list(drawn)
    if isinstance(keys[0], int) and isinstance(loader.dataset, Sized):
        # The same samples at every call, whatever the shuffle.
        count = len(loader.dataset)
        return np.random.default_rng(0).choice(count, min(count, _SAMPLES), replace=False).tolist()  # type: ignore[no-any-return]
    return keys[:_SAMPLES]


def _load(loader: DataLoader[Any], keys: list[Any]) -> list[_Timed]:
    dataset: Any = loader.dataset
    if is_stream(loader):
        stream = iter(dataset)
    elif getattr(dataset, "__getitems__", None) and not _has_getitem(dataset):
        stream = (dataset.__getitems__([key])[0] for key in keys)
    else:
        stream = (dataset[key] for key in keys)
    loaded: list[_Timed] = []
    while len(loaded) < len(keys) and sum(each.seconds for each in loaded[1:]) < _SECONDS:
        one = _timed(lambda: list(islice(stream, 1)))
        if not one.value:
            break
        loaded.append(_Timed(one.value[0], one.seconds))
    return loaded


def _has_getitem(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


def _timed(call: Callable[[], Any]) -> _Timed:
    started = time.perf_counter()
    return _Timed(call(), time.perf_counter() - started)


def _first_items(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, list | tuple) and depth < 2:
        for item in value[:2]:
            yield from _first_items(item, depth + 1)
    elif not isinstance(value, Mapping):
        yield value


def _is_dataset(item: Any) -> bool:
    return (
        hasattr(type(item), "__getitem__")
        and hasattr(item, "__dict__")
        and not hasattr(item, "shape")
    )


def _origin(text: str) -> list[str]:
    """A host without its credentials, or a mount point."""
    try:
        if "://" in text:
            return [f"{urlsplit(text).scheme}://{urlsplit(text).hostname}"]
    except ValueError:
        return []
    if not os.path.exists(text):
        return []
    path = os.path.realpath(text)
    while not os.path.ismount(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return [path]


def _close(a: float, b: float, *, ratio: float, slack: float) -> bool:
    return max(a, b) <= min(a, b) * ratio + slack
