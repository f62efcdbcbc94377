"""Counts the samples in each batch of a DataLoader, from its keys.

A batch's shape says little: a collate function may put time first, join the samples, or return
a list of them.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
    get_worker_info,
)

from feedrate.measure.torch_loader import epoch_batches, is_stream

Count = Callable[[Any], int]
_INDEX_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


def sample_counter(loader: DataLoader[Any]) -> Count:
    """Return what must be called with each batch in turn. `loader` is changed, so pass a copy.

    A loader that batches in torch's usual way is left as it is, since feedrate's own engine has
    faster paths for the samplers and the collate function that it knows.
    """
    batching = loader.batch_sampler
    if is_stream(loader):
        if batching is None:
            return lambda _: 1
        if loader.collate_fn is default_collate:
            return _default_collated
        vars(loader)["collate_fn"] = collate = _CountingCollate(loader)
        return collate.count
    keys = loader.sampler if batching is None else batching
    if type(keys) is BatchSampler and isinstance(keys.sampler, Sized):
        return _EvenBatches(len(keys.sampler), keys.batch_size, epoch_batches(loader) or 1)
    if batching is None and type(keys) in _INDEX_SAMPLERS:
        return lambda _: 1
    recording = _RecordingSampler(keys, gives_batches=batching is not None)
    vars(loader)["sampler" if batching is None else "batch_sampler"] = recording
    return recording.count


def samples_in(keys: Any, *, is_batched: bool) -> int:
    """Without a batch sampler, a list or an array is a whole batch's indices as one key."""
    is_many = is_batched or isinstance(keys, list | range) or getattr(keys, "ndim", 0) > 0
    return len(keys) if is_many else 1


class _EvenBatches:
    def __init__(self, samples: int, size: int, batches: int) -> None:
        self._size, self._batches, self._drawn = size, batches, 0
        self._last = min(samples - (batches - 1) * size, size)

    def __call__(self, _: Any) -> int:
        self._drawn += 1
        return self._size if self._drawn % self._batches else self._last


class _RecordingSampler:
    """Notes each batch's size as its keys are drawn. Out of order, the sum is still right."""

    def __init__(self, keys: Any, *, gives_batches: bool) -> None:
        self.wrapped_sampler, self._gives_batches = keys, gives_batches
        self._sizes = deque[int]()

    def __iter__(self) -> Iterator[Any]:
        self._sizes.clear()  # Of an epoch that was left unfinished.
        return map(self._note, self.wrapped_sampler)

    def __len__(self) -> int:
        return len(self.wrapped_sampler)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped_sampler":
            raise AttributeError(name)
        return getattr(self.wrapped_sampler, name)

    def count(self, _: Any) -> int:
        return self._sizes.popleft() if self._sizes else 1

    def _note(self, keys: Any) -> Any:
        if self._gives_batches and not isinstance(keys, Sized):
            keys = list(keys)
        self._sizes.append(samples_in(keys, is_batched=self._gives_batches))
        return keys


class _CountingCollate:
    """A stream has no keys. Its batches are full but for each worker's last, which is noted here.

    The workers run ahead, so the shortfall may be charged to a slightly earlier batch.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.collate, self._size = loader.collate_fn, loader.batch_size or 1
        self._short = torch.zeros(int(loader.num_workers) or 1, dtype=torch.int64).share_memory_()
        self._charged = 0

    def __call__(self, samples: Any) -> Any:
        if len(samples) < self._size:
            worker = get_worker_info()
            slot = worker.id % len(self._short) if worker else 0
            self._short.numpy()[slot] += self._size - len(samples)
        return self.collate(samples)

    def count(self, _: Any) -> int:
        short = min(int(self._short.numpy().sum()) - self._charged, self._size - 1)
        self._charged += short
        return self._size - short


def _default_collated(batch: Any) -> int:
    """Each leaf of such a batch has a row for each sample: a tensor, or a sequence of strings."""
    while isinstance(batch, Mapping | list | tuple) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(first, str | bytes):
            break
        batch = first
    return max(len(batch), 1) if isinstance(batch, Sized) else 1
