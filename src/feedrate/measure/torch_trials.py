"""Prepares a user's own DataLoader for trials, which must leave the original as it is."""

import multiprocessing
import os
import re
import signal
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from feedrate.measure.batches import count_samples
from feedrate.measure.isolation import isolate
from feedrate.measure.rate import whole_epoch_rate
from feedrate.measure.sample_counter import Count, sample_counter
from feedrate.measure.timing import Settings, Timing
from feedrate.measure.torch_loader import (
    batch_size_of,
    epoch_batches,
    own_settings,
    queued_batches,
    rebuild,
)
from feedrate.measure.trials import LoaderUnderTest
from feedrate.system.processes import end_processes, process_tree
from feedrate.system.spawning import start_method


def under_test(loader: DataLoader[Any], sample_bytes: float = 0) -> LoaderUnderTest:
    """Describe a DataLoader to a `TrialRunner`. Its score counts the start of each epoch."""
    own, own_size, caller = own_settings(loader), batch_size_of(loader) or 1, os.getpid()
    abandoned = list[object]()
    count: Count = count_samples  # Replaced by that of each loader that is built.

    def build(settings: Settings) -> Iterable[Any]:
        nonlocal count
        rebuilt = for_trial(loader, settings, caller)
        count = sample_counter(rebuilt)
        if rebuilt.persistent_workers:
            _start_workers(rebuilt)
        if os.getpid() != caller and start_method(rebuilt.multiprocessing_context) == "fork":
            return _Abandoning(rebuilt, abandoned)
        return rebuilt

    def batches(settings: Settings) -> int | None:
        size = {name: value for name, value in settings.items() if name == "batch_size"}
        return epoch_batches(rebuild(loader, size) if size else loader)

    def shm_bytes(settings: Settings) -> int:
        queue = queued_batches(own | settings)
        # Beside the queue, the consumer holds one batch while it receives the next.
        ahead = min(queue + 1, batches(settings) or 1 << 30) if queue else 0
        return int(ahead * sample_bytes * settings.get("batch_size", own_size))

    return LoaderUnderTest(
        build=build,
        queue=lambda settings: queued_batches(own | settings),
        workers=lambda settings: (own | settings)["num_workers"],
        shm_bytes=shm_bytes,
        batch_scale=lambda settings: settings.get("batch_size", own_size) / own_size,
        count=lambda batch: count(batch),
        score=lambda timing, settings: epoch_rate(timing, batches(settings)),
        gpu=_named_gpu(loader),
    )


def _named_gpu(loader: DataLoader[Any]) -> torch.device | None:
    named = re.fullmatch(r"(?:cuda:)?(\d+)", str(vars(loader).get("device")))
    return torch.device("cuda", int(named[1])) if named else None


def for_trial(loader: DataLoader[Any], settings: Settings, caller: int) -> DataLoader[Any]:
    """Rebuild a loader so that using it does not change the original in the process `caller`."""
    rebuilt = isolate(rebuild(loader, settings), caller)
    if "next_iter_state" in vars(rebuilt):  # StatefulDataLoader's, which fits one worker count.
        vars(rebuilt)["next_iter_state"] = None
    _reshuffle(rebuilt, spare=loader if os.getpid() == caller else None)
    return rebuilt


def _reshuffle(loader: DataLoader[Any], spare: DataLoader[Any] | None) -> None:
    """Make a trial draw other samples than the last one did, which are in the page cache now.

    A sampler or a generator that is still shared with `spare` is left alone.
    """

    def sources(of: DataLoader[Any]) -> list[Any]:
        samplers = [of.sampler, getattr(of.batch_sampler, "sampler", None)]
        return [*samplers, *(getattr(each, "generator", None) for each in samplers)]

    torch.default_generator.seed()
    shared = {id(source) for source in sources(spare)} if spare is not None else set()
    for source in (each for each in sources(loader) if id(each) not in shared):
        if isinstance(source, torch.Generator):
            source.seed()
        elif isinstance(source, DistributedSampler):
            source.set_epoch(int(torch.randint(2**30, ())))


def epoch_rate(timing: Timing, batches: int | None) -> float:
    """Samples over the total time of an epoch, with its start, which is DPT's score."""
    if timing.epoch_ends and timing.epoch_ends[0] < len(timing.arrivals):
        return whole_epoch_rate(timing.arrivals, timing.batch_sizes, timing.epoch_ends)
    if not batches:
        return timing.samples_per_second
    drawn = len(timing.batch_sizes)
    batch = sum(timing.batch_sizes) / drawn
    rest = max(batches - drawn, 0) * batch / timing.samples_per_second
    return max(batches, drawn) * batch / (timing.arrivals[-1] - timing.setup_seconds + rest)


def _start_workers(loader: DataLoader[Any]) -> None:
    """Run an epoch of one batch a worker. Persistent workers start once, not in every epoch."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader)[name] = short = _Shortened(getattr(loader, name), loader.num_workers)
    # A subclass's own `__iter__` may insist on a whole epoch, or keep the iterator for itself.
    kinds = (kind for kind in type(loader).__mro__ if kind.__name__ == "DataLoader")
    engine: Any = next(
        kind for kind in kinds if kind.__module__.startswith(("torch.", "feedrate."))
    )
    for _ in islice(engine.__iter__(loader), loader.num_workers + 1):  # A stream may be endless.
        pass
    short.length = None
    vars(loader)[name] = short.sampler


class _Shortened:
    def __init__(self, sampler: Any, length: int | None) -> None:
        self.sampler, self.length = sampler, length

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.length)

    def __len__(self) -> int:
        return len(self.sampler)


class _Abandoning:
    """Kills its workers when iteration stops. torch would wait for each to finish its queue.

    This is only for a fork that is about to end.
    """

    def __init__(self, loader: DataLoader[Any], kept: list[object]) -> None:
        self._loader, self._kept = loader, kept

    def __iter__(self) -> Iterator[Any]:
        inherited = multiprocessing.active_children()  # The caller's own, which a fork still lists.
        # The iterator must outlive this: shutting it down takes locks that the killed may hold.
        self._kept[:] = [batches := iter(self._loader)]
        try:
            for batch in batches:  # noqa: UP028  # `yield from` would close the iterator.
                yield batch
        except GeneratorExit:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            workers = set(multiprocessing.active_children()).difference(inherited)
            end_processes(
                each for worker in workers if worker.pid for each in process_tree(worker.pid)
            )
            raise
