"""A user's own DataLoader as the subject of a tuning. Private names of torch stay in this file."""

import copy
import os
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from feedrate.errors import InputError
from feedrate.measure.batches import arrays_in, count_samples
from feedrate.measure.rate import whole_epoch_rate
from feedrate.records.timing import Settings, Timing
from feedrate.tuning.state import private_copy, reopen_files
from feedrate.tuning.subject import Subject, queued_batches

# Those that torch reads afresh for each epoch, and that leave samples and order as they are.
TUNABLE = ("num_workers", "prefetch_factor", "pin_memory")


def check_rebuildable(loader: DataLoader[Any]) -> None:
    for name, value in vars(loader).items():
        if name != "_iterator" and isinstance(value, DataLoader | _BaseDataLoaderIter):
            raise InputError(
                f"{type(loader).__name__} draws its batches from `{name}`, which new settings "
                "would not reach. Tune the plain DataLoader, or pass a function that builds this "
                'one: tune(build, space={"num_workers": [1, 2, 4]}).'
            )


def check_repeatable(loader: DataLoader[Any]) -> None:
    """For trials in the caller's own process, which would use up what can be read only once."""
    sources = {"the sampler": loader.sampler, "the batch sampler": loader.batch_sampler}
    if is_iterable_style(loader):
        sources |= {f"the data set's `{name}`": each for name, each in vars(loader.dataset).items()}
    for name, source in sources.items():
        if isinstance(source, Iterator):
            raise InputError(
                f"{name} can be read only once, and trials in this process would use it up. "
                "Make or open it in an `__iter__` method instead."
            )


def own_settings(loader: DataLoader[Any]) -> Settings:
    return workers(loader.num_workers, loader.prefetch_factor or 2)


def workers(count: int, prefetch_factor: int = 2) -> Settings:
    return {"num_workers": count, "prefetch_factor": prefetch_factor if count else None}


def is_iterable_style(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def rebuild(loader: DataLoader[Any], settings: Settings) -> DataLoader[Any]:
    """The same loader with other settings.

    It is a copy, not a new call of the constructor, so a subclass and its own arguments carry over.
    """
    rebuilt = copy.copy(loader)
    rebuilt._iterator = None
    for name, value in settings.items():
        setattr(rebuilt, name, value)
    if rebuilt.num_workers == 0:
        vars(rebuilt).update(prefetch_factor=None, timeout=0, persistent_workers=False)
        rebuilt.multiprocessing_context = None
    elif rebuilt.prefetch_factor is None:
        rebuilt.prefetch_factor = 2
    return rebuilt


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    if loader.batch_sampler is None:
        return loader.sampler.batch_size if isinstance(loader.sampler, BatchSampler) else 1
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def epoch_batches(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def as_subject(loader: DataLoader[Any], sample_bytes: float) -> Subject:
    batch_size, batches, own = batch_size_of(loader), epoch_batches(loader), own_settings(loader)
    count, caller = _Counter(loader, batches), os.getpid()

    def build(settings: Settings) -> DataLoader[Any]:
        count.restart()
        rebuilt = rebuild(loader, settings)
        if os.getpid() == caller:
            return private_copy(rebuilt)
        reopen_files(loader.dataset)  # In all else, a fork is a copy already.
        return rebuilt

    def queue(settings: Settings) -> int:
        return queued_batches(own | settings)

    def shm_bytes(settings: Settings) -> int:
        # Beside the queue, the consumer holds one batch while it receives the next.
        ahead = min(queue(settings) + 1, batches or 1 << 30) if queue(settings) else 0
        return round(ahead * sample_bytes * (batch_size or 1))

    return Subject(
        build=build,
        queue=queue,
        shm_bytes=shm_bytes,
        count=count,
        score=lambda timing: epoch_rate(timing, batches, restarts=not loader.persistent_workers),
    )


class _Counter:
    """Counts a batch's samples. A collate function may put time first, or join the samples."""

    def __init__(self, loader: DataLoader[Any], batches: int | None) -> None:
        self._size = batch_size_of(loader)
        self._batches = batches
        self._drawn = 0
        self._last: int | None = None  # Known where torch's own batching is all that there is.
        batching = loader.batch_sampler
        if batches and type(batching) is BatchSampler and isinstance(batching.sampler, Sized):
            rest = len(batching.sampler) - (batches - 1) * batching.batch_size
            self._last = min(rest, batching.batch_size)

    def restart(self) -> None:
        self._drawn = 0

    def __call__(self, batch: Any) -> int:
        self._drawn += 1
        if self._last and self._size and self._batches:
            return self._size if self._drawn % self._batches else self._last
        seen = count_samples(batch)
        if self._size is None or seen == self._size:
            return seen
        if seen > self._size or any(self._size in array.shape for array in arrays_in(batch)):
            return self._size
        return max(seen, 1)


def epoch_rate(timing: Timing, batches: int | None, *, restarts: bool) -> float:
    """Samples over the total time of an epoch, which is DPT's score."""
    if timing.epoch_ends and timing.epoch_ends[0] < len(timing.arrivals):
        return whole_epoch_rate(timing.arrivals, timing.batch_sizes, timing.epoch_ends)
    if not batches or not restarts:
        return timing.samples_per_second
    batch = sum(timing.batch_sizes) / len(timing.batch_sizes)
    rest = (batches - 1) * batch / timing.samples_per_second
    return batches * batch / (timing.first_batch_seconds + rest)
