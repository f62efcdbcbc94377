"""A user's own DataLoader as the subject of a tuning. Private names of torch stay in this file."""

import contextlib
import copy
from collections.abc import Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from feedrate.errors import InputError
from feedrate.measure.batches import arrays_in, count_samples
from feedrate.measure.rate import whole_epoch_rate
from feedrate.records.timing import Settings, Timing
from feedrate.tuning.state import private_copy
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


def as_subject(loader: DataLoader[Any], sample_bytes: float) -> Subject:
    batch_size, own = batch_size_of(loader), own_settings(loader)
    batches = None
    with contextlib.suppress(TypeError, NotImplementedError):
        batches = len(loader) if isinstance(loader, Sized) else None

    def count(batch: Any) -> int:
        seen = count_samples(batch)
        if batch_size is None or seen == batch_size:
            return seen
        # A collate function may put time first, or join the samples, so trust the batch size.
        if seen > batch_size or any(batch_size in array.shape for array in arrays_in(batch)):
            return batch_size
        return max(seen, 1)

    def queue(settings: Settings) -> int:
        return queued_batches(own | settings)

    def shm_bytes(settings: Settings) -> int:
        # Beside the queue, the consumer holds one batch while it receives the next.
        ahead = min(queue(settings) + 1, batches or 1 << 30) if queue(settings) else 0
        return round(ahead * sample_bytes * (batch_size or 1))

    return Subject(
        build=lambda settings: private_copy(rebuild(loader, settings)),
        queue=queue,
        shm_bytes=shm_bytes,
        count=count,
        score=lambda timing: epoch_rate(timing, batches, restarts=not loader.persistent_workers),
    )


def epoch_rate(timing: Timing, batches: int | None, *, restarts: bool) -> float:
    """Samples over the total time of an epoch, which is DPT's score."""
    if timing.epoch_ends and timing.epoch_ends[0] < len(timing.arrivals):
        return whole_epoch_rate(timing.arrivals, timing.batch_sizes, timing.epoch_ends)
    if not batches or not restarts:
        return timing.samples_per_second
    batch = sum(timing.batch_sizes) / len(timing.batch_sizes)
    rest = (batches - 1) * batch / timing.samples_per_second
    return batches * batch / (timing.first_batch_seconds + rest)
