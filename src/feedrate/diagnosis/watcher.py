"""Times one loader from the consumer's side, and gathers what its workers find."""

import contextlib
import os
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from multiprocessing import util
from pathlib import Path
from typing import Any

import psutil
from torch.utils.data import DataLoader, DistributedSampler

from feedrate.diagnosis import observation
from feedrate.diagnosis.gpu_overlap import GpuOverlap, Wait, WaitKind
from feedrate.diagnosis.observation import FOLDER, ConsumerTotals, LoaderFacts, Observation
from feedrate.diagnosis.profiler import Profiler
from feedrate.loader import dataloader
from feedrate.loader.order import samplers
from feedrate.measure import cuda
from feedrate.measure.call_site import CallSite
from feedrate.measure.contents import sample_rate_of
from feedrate.measure.costs import wait_share
from feedrate.measure.frameworks import framework_of
from feedrate.measure.torch_loader import is_auto, is_stream
from feedrate.protocols.batch_source import BatchSource
from feedrate.system.machine import local_ranks
from feedrate.system.ranks import rank
from feedrate.system.scratch import scratch_folder
from feedrate.torch_internals import LoaderIterator, follow_fetcher, follow_fetchers, follow_sampler

_DENSE_SECONDS = 2.0
_SPANS, _RECENT_STEPS = 600, 100


class Watcher:
    def __init__(
        self, name: str, site: CallSite | None = None, *, every_batch: bool = False
    ) -> None:
        """`every_batch` profiles every batch, whatever that costs."""
        self.seen = Observation(LoaderFacts(name))
        self.seen.is_evaluation = bool(site and site.is_evaluation)
        self._callers = site.modules if site else frozenset()
        self._spans = self.seen.work.tracks["training"] = deque(maxlen=_SPANS)
        self._recent = deque[tuple[float, float]](maxlen=2 * _RECENT_STEPS)
        """The seconds of waiting, and of steps, that were added last."""
        self.overlap = GpuOverlap()
        self._every_batch, self._owner = every_batch, os.getpid()
        self._shared = None if every_batch else os.environ.get(FOLDER)
        keeping = contextlib.ExitStack()
        if self._shared and os.path.isdir(self._shared):
            self._folder = Path(tempfile.mkdtemp(dir=self._shared))
            util.Finalize(None, self.save, exitpriority=0)  # A child of multiprocessing runs these.
        else:
            self._folder = keeping.enter_context(scratch_folder())
        weakref.finalize(self, keeping.close)
        self.probe = Profiler(self._folder, *((1e9, 0.1) if every_batch else (_DENSE_SECONDS,)))
        self.save_at = 0.0
        self.first_batches = deque[tuple[float, float]](maxlen=2)
        """When the latest iterators gave their first batch, in wall and CPU time.

        Two in a row with no second batch show a loop around `next(iter(loader))`.
        """
        self._traffic_source: BatchSource | None = None
        self._epochs_told: list[int] | None = None

    def batches(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> "TimedIterator":
        self.seen.loader = describe(loader, self.seen.loader.name, self._callers)
        self.seen.began = self.seen.began or time.perf_counter()
        self.seen.rank, self._traffic_source = rank(), _traffic_source(loader)
        self.seen.local_ranks = local_ranks(os.environ)
        totals = self.seen.totals
        if (
            totals.waited_seconds + totals.step_seconds > 5 * _DENSE_SECONDS
            and not self._every_batch
        ):
            self.probe.dense_seconds = 0  # For the workers that are yet to start.
        self._absorb_ended_workers()
        return TimedIterator(self, loader, begin)

    def start_workers(self, loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
        """Make torch's iterator with our profiler in it, and hide our functions afterwards."""
        ours: dict[str, Any] = {}
        if loader.num_workers:
            ours["worker_init_fn"] = _ProfilingInit(self.probe, loader.worker_init_fn)
        # feedrate's own engine has faster paths for a collate function that it knows.
        if loader.batch_sampler is not None and not isinstance(loader, dataloader.DataLoader):
            rate = sample_rate_of(loader.dataset)
            ours["collate_fn"] = _NotingCollate(self.probe, loader.collate_fn, rate)
        own = {name: vars(loader).get(name) for name in ours}
        vars(loader).update(ours)
        try:
            iterator = start()
        finally:
            vars(loader).update(own)
        if not loader.num_workers:
            follow_fetcher(iterator, self.probe)
        return iterator

    def time_sampler(self, iterator: Any) -> Any:
        follow_sampler(iterator, _TimedKeys(self.seen.totals))
        return iterator

    def finish_epoch(self, loader: Any) -> None:
        layers = samplers.layers(getattr(loader, "batch_sampler", None))
        told = [
            each.epoch for each in layers if isinstance(each, DistributedSampler) and each.shuffle
        ]
        self.seen.stale_epoch |= bool(told) and told == self._epochs_told
        self._epochs_told = told

    def add_step(self, start: float, seconds: float) -> None:
        self.seen.totals.steps += 1
        self.seen.totals.step_seconds += seconds
        self._recent.append((0, seconds))
        self._spans.append(("step", start, seconds))

    def add_waits(self) -> None:
        """Count the waits whose cost is known. Time in which the GPU worked on is a step's."""
        totals = self.seen.totals
        for (kind, epoch, start, seconds), idle in self.overlap.settled():
            covered = seconds - idle  # Less than none, if the GPU went on to wait for the copy.
            totals.waited_seconds += idle
            totals.step_seconds += covered
            if kind != "wait":
                totals.epoch_change_seconds += idle
                totals.first_start_seconds += idle * (epoch == 1)
            self._recent.append((idle, covered))
            if covered > 0:
                self._spans.append(("step", start, covered))
            self._spans.append((kind, start + covered, idle))

    def figures(self) -> dict[str, float]:
        self.add_waits()
        totals, recent = self.seen.totals, list(self._recent)
        waited, stepped = sum(each[0] for each in recent), sum(each[1] for each in recent)
        return {
            "wait_share": totals.wait_share or 0.0,
            "recent_wait_share": wait_share(waited, max(stepped, 0)),
            "waited_seconds": totals.waited_seconds,
            "step_seconds": totals.step_seconds,
            "batches": totals.batches,
        }

    def observe(self) -> Observation:
        self._gather()
        return observation.with_workers(self.seen, self._folder)

    def save(self) -> None:
        """Write the observation for `feedrate run`, which reads it however the program ends."""
        self.save_at = time.perf_counter() + min(2, 0.05 * (1 + self.seen.totals.batches))
        if self._shared and os.getpid() == self._owner:
            self._gather()
            observation.save(self.seen, self._folder / "seen")

    def _gather(self) -> None:
        self.add_waits()
        self.probe.save()
        self.seen.traffic = None if self._traffic_source is None else self._traffic_source.traffic

    def _absorb_ended_workers(self) -> None:
        for path in self._folder.glob("*.work"):
            ended = not psutil.pid_exists(int(path.name.partition("-")[0]))
            if ended and (work := observation.load(path)):
                self.seen.work.add(work)
                path.unlink(missing_ok=True)
                self.save_at = 0


class TimedIterator(LoaderIterator):
    """Stands in for a loader's iterator. Lightning looks for that base class."""

    def __init__(self, watcher: Watcher, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._watcher, self._loader = watcher, loader
        self._left_at: float | None = None
        self._cpu, self._is_first, self._is_over = 0.0, True, False
        watcher.seen.totals.epochs += 1
        start = time.perf_counter()
        if len(watcher.first_batches) == 2:  # So the loop is around `next(iter(loader))`.
            self._left_at, self._cpu = watcher.first_batches.pop()
            self._end_step(start)
        asked = watcher.overlap.mark()
        self._inner = begin()
        self._wait("start", start, time.perf_counter(), asked)
        watcher.time_sampler(self._inner)

    def __next__(self) -> Any:
        watcher, start, cpu = self._watcher, time.perf_counter(), time.thread_time()
        totals, made = watcher.seen.totals, watcher.probe.batches_made_here()
        if self._left_at is not None:
            watcher.first_batches.clear()
            self._end_step(start)
        asked = watcher.overlap.mark()
        try:
            batch = next(self._inner)
        except StopIteration:
            if not self._is_over:
                self._is_over = True
                self._wait("end", start, time.perf_counter(), asked)
                watcher.finish_epoch(self._loader)
            raise
        end = time.perf_counter()
        totals.batches += 1
        self._wait("start" if self._is_first else "wait", start, end, asked)
        # "auto" may make some batches in workers and others here.
        if not self._is_first and watcher.probe.batches_made_here() == made:
            totals.receive_seconds += time.thread_time() - cpu
        if end >= watcher.save_at:
            watcher.seen.loader = _with_workers_now(watcher.seen.loader, self._loader)
            watcher.save()
        if self._is_first:
            watcher.first_batches.append((end, time.process_time()))
        self._is_first, self._cpu, self._left_at = False, time.process_time(), end
        return batch

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def _end_step(self, now: float) -> None:
        assert self._left_at is not None
        self._watcher.seen.totals.step_cpu_seconds += time.process_time() - self._cpu
        self._watcher.add_step(self._left_at, now - self._left_at)
        self._left_at = None

    def _wait(self, kind: WaitKind, start: float, end: float, asked: cuda.Event | None) -> None:
        watcher = self._watcher
        watcher.overlap.add(Wait(kind, watcher.seen.totals.epochs, start, end - start), asked)
        watcher.add_waits()


class _TimedKeys:
    def __init__(self, totals: ConsumerTotals) -> None:
        self._totals = totals

    def __call__(self, keys: Iterator[Any]) -> Any:
        start = time.perf_counter()
        try:
            return next(keys)
        finally:
            self._totals.sampler_seconds += time.perf_counter() - start


class _ProfilingInit:
    def __init__(self, probe: Profiler, init: Callable[[int], None] | None) -> None:
        self._probe, self._init = probe, init

    def __call__(self, number: int) -> None:
        follow_fetchers(self._probe)
        if self._init:
            self._init(number)


class _NotingCollate:
    def __init__(self, probe: Profiler, collate: Callable[[Any], Any], rate: int | None) -> None:
        self._probe, self._collate, self._rate = probe, collate, rate

    def __call__(self, samples: Any) -> Any:
        self._probe.note_samples(samples, self._rate)
        return self._collate(samples)


def _traffic_source(loader: Any) -> BatchSource | None:
    """Return the dataset's batch source if it counts traffic. No other dataset is kept alive."""
    source = BatchSource.of(getattr(loader, "dataset", None))
    return source if source.traffic else None


def describe(loader: Any, name: str, callers: Iterable[str]) -> LoaderFacts:
    if not isinstance(loader, DataLoader):
        return LoaderFacts(name, is_dataloader=False)
    batches, batching = None, loader.batch_sampler
    with contextlib.suppress(Exception):
        # Another sampler may draw random numbers to tell its length.
        batches = (
            len(loader) if not is_stream(loader) and samplers.avoids_global_rng(batching) else None
        )
    return LoaderFacts(
        name,
        workers=int(loader.num_workers),
        batch_size=getattr(batching, "batch_size", None),
        epoch_batches=batches,
        persistent=loader.persistent_workers,
        is_stream=is_stream(loader),
        is_ours=isinstance(loader, dataloader.DataLoader),
        is_auto=is_auto(loader),
        framework=framework_of(loader, callers),
    )


def _with_workers_now(facts: LoaderFacts, loader: Any) -> LoaderFacts:
    return replace(facts, workers=loader._runtime.stats.workers) if facts.is_auto else facts
