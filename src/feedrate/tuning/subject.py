"""What is being tuned, as far as a trial needs to know."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from feedrate.measure.batches import count_samples
from feedrate.records.timing import Settings, Timing


def queued_batches(settings: Settings) -> int:
    """How far a torch DataLoader with these settings works ahead."""
    return int(settings.get("num_workers", 0)) * int(settings.get("prefetch_factor") or 2)


@dataclass(frozen=True)
class Subject:
    build: Callable[[Settings], Iterable[Any]]
    queue: Callable[[Settings], int] = lambda _: 0
    """The batches that the loader works ahead, if that is known."""
    workers: Callable[[Settings], int] = lambda _: 0
    """The batches that it makes side by side, if that is known."""
    shm_bytes: Callable[[Settings], int] = lambda _: 0
    """What its batches need of /dev/shm when the queue is full."""
    batch_scale: Callable[[Settings], float] = lambda _: 1
    """The size of its batches, as a multiple of the size that an emulated step is for."""
    count: Callable[[Any], int] = count_samples
    score: Callable[[Timing, Settings], float] = lambda timing, _: timing.samples_per_second
