"""Profiles a DataLoader: what a batch and a worker cost.

The loader runs for a moment with real workers. Only its collate function is wrapped, and that reads
the worker's clocks after each batch. So any dataset, sampler and start method can be probed.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from feedrate.measure.batches import arrays_in
from feedrate.measure.contents import Contents, contents_of, sample_rate_of
from feedrate.measure.costs import thread_queued_seconds
from feedrate.measure.device import time_step
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.sample_counter import sample_counter
from feedrate.measure.session import Session
from feedrate.measure.steps import EmulatedStep, Step
from feedrate.measure.timing import Settings
from feedrate.measure.torch_loader import can_resize, is_stream, worker_settings
from feedrate.measure.torch_trials import for_trial, under_test
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.plain_data import from_data
from feedrate.tuning.search.profile import Profile
from feedrate.tuning.signature import DatasetSignature

_SLOW_BATCH_SECONDS = 0.25
_MOST_WORKERS = 8
_SECONDS = 0.4
_SENDING_SECONDS = 2e-3  # At most what torch's own threads in a worker take for a batch.
_INSPECTED_BATCHES = 32
_SPREAD = 128  # Batches' times to keep.


def profile_loader(
    loader: DataLoader[Any], signature: DatasetSignature, session: Session, free_bytes: int
) -> Profile | Outcome:
    """Return the profile of the slowest rank, or the outcome of a probe that failed."""
    signature = session.ranks.broadcast(signature)
    first, size, stepless = worker_settings(1), loader.batch_size or 1, replace(session, step=None)
    profile: Profile | Outcome | None = None
    if can_resize(loader) and size * signature.sample_seconds > _SLOW_BATCH_SECONDS:
        # Smaller batches give the same profile sooner, but the user's step may need whole ones.
        enough = _SLOW_BATCH_SECONDS / 3 / signature.sample_seconds
        first |= {"batch_size": min(size, max(2 ** math.floor(math.log2(enough)), 2))}
        profile = _probe_on_all_ranks(
            loader, first, signature, stepless if session.own_step else session
        )
        if isinstance(profile, Profile) and session.own_step:
            profile = replace(profile, step_seconds=signature.step_seconds)
    # If smaller batches failed, the collate function may need the full size.
    if profile is None or (isinstance(profile, Outcome) and profile.code in ("exception", "crash")):
        profile = _probe_on_all_ranks(loader, first := worker_settings(1), signature, session)
    if isinstance(profile, Outcome) or is_stream(loader):
        return profile

    # Waits have long tails, which one worker may not have met. More meet them at no cost in time.
    each = profile.worker_bytes + 5 * profile.largest_batch_bytes
    count = min(_MOST_WORKERS, free_bytes // (2 * each + 1))
    waits = profile.wait_seconds > 2 * profile.computing_seconds
    if waits and count > 2 and profile.start_cpu_seconds < 0.2:
        wider = _probe_on_all_ranks(loader, first | worker_settings(count, 4), signature, stepless)
        if isinstance(wider, Profile):
            seconds = wider.wait_seconds + profile.computing_seconds
            return replace(profile, batch_seconds=seconds, spread=wider.spread)
    return profile


def _probe_on_all_ranks(
    loader: DataLoader[Any], settings: Settings, signature: DatasetSignature, session: Session
) -> Profile | Outcome:
    runner, caller = session.runner(under_test(loader, signature.sample_bytes)), os.getpid()
    plain = {"pin_memory": False, "persistent_workers": False, "in_order": True}

    def job() -> Profile:
        rebuilt = for_trial(loader, settings | plain, caller)
        scale = 1 / runner.loader.batch_scale(settings)
        return _probe(rebuilt, sample_counter(rebuilt), runner.make_step(), scale)

    if refusal := runner.shm_refusal(settings):
        return Outcome(code="shm", reason=refusal)
    outcome = runner.guarded(job, max(session.seconds_left, 1))
    if failure := runner.worst_failure(outcome):
        return failure
    profiles = session.ranks.gather(from_data(outcome.value, Profile))
    return replace(
        max(profiles, key=lambda each: each.batch_seconds),
        worker_bytes=max(each.worker_bytes for each in profiles),
        largest_batch_bytes=max(each.largest_batch_bytes for each in profiles),
    )


class _Clocks(NamedTuple):
    wall: float
    cpu: float
    own_cpu: float
    """Of the thread that loads, without its helpers."""
    queued: float
    """How long that thread has waited for a free CPU."""

    @classmethod
    def read(cls) -> "_Clocks":
        return cls(
            time.monotonic(), time.process_time(), time.thread_time(), thread_queued_seconds()
        )


@dataclass
class _Stamped:
    batch: Any
    worker: int
    finished: _Clocks
    resumed: _Clocks
    """After the stamping itself."""
    memory_bytes: int
    contents: Contents


@dataclass
class _Stamping:
    collate: Callable[[Any], Any]
    is_batched: bool
    sample_rate: int | None
    batches: int = 0

    def __call__(self, samples: Any) -> _Stamped:
        batch, finished = self.collate(samples), _Clocks.read()
        self.batches += 1
        due = self.batches.bit_count() == 1  # At powers of two, since it takes milliseconds.
        memory = psutil.Process().memory_full_info().uss if due else 0
        each = samples if self.is_batched and isinstance(samples, list) else [samples]
        is_early = self.batches <= _INSPECTED_BATCHES
        contents = contents_of(batch, len(each), each, self.sample_rate) if is_early else Contents()
        return _Stamped(batch, os.getpid(), finished, _Clocks.read(), memory, contents)


@dataclass
class _StampLog:
    count: Callable[[Any], int]
    stamps: list[_Stamped] = field(default_factory=list)
    received: list[_Clocks] = field(default_factory=list)
    resumed: list[_Clocks] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    tensors: int = 0
    example: Any = None

    def __call__(self, stamped: _Stamped) -> int:
        self.received.append(_Clocks.read())
        batch, stamped.batch = stamped.batch, None
        arrays = list(arrays_in(batch))
        self.stamps.append(stamped)
        self.sizes.append(sum(getattr(array, "nbytes", 0) for array in arrays))
        self.tensors = max(self.tensors, sum(isinstance(each, torch.Tensor) for each in arrays))
        if self.example is None:
            self.example = batch
        samples = self.count(batch)
        self.resumed.append(_Clocks.read())
        return samples


def _probe(
    loader: DataLoader[Any], count: Callable[[Any], int], step: Step | None, scale: float
) -> Profile:
    """Profile a loader that has workers, and use it up. A real batch is `scale` times its own."""
    loader.collate_fn = _Stamping(
        loader.collate_fn, loader.batch_sampler is not None, sample_rate_of(loader.dataset)
    )
    workers, log, before = loader.num_workers, _StampLog(count), _Clocks.read()
    spec = TimingSpec(_SECONDS, min_batches=workers + 1, max_epochs=1)
    # A subclass's own `__iter__` would look into the batches, and find stamps.
    timing = time_batches(lambda: DataLoader.__iter__(loader), spec, count=log)

    walls, cpus, own_cpus, queues = zip(
        *_costs(log, workers * (loader.prefetch_factor or 2)), strict=True
    )
    wall, cpu = max(statistics.fmean(walls), 1e-6), max(statistics.fmean(cpus), 1e-6)
    receiving = [b.cpu - a.cpu for a, b in zip(log.resumed, log.received[1:], strict=False)]
    receive = max(statistics.median(receiving or [0]), 1e-4)
    shuffling = _time_first_draw(loader)  # Paid once, however many workers there are.
    launch = max(log.received[0].cpu - before.cpu - receive - shuffling, 0) / workers
    # A large batch averages its samples, so it varies less than the small ones that were timed.
    draws = np.random.default_rng(0).choice(walls, (_SPREAD, min(round(scale), 256))).mean(1)
    spread = np.array(walls) if scale == 1 and len(walls) <= _SPREAD else draws
    step_seconds, step_cpu_seconds = _time_step(step, log.example)
    contents = sum((stamp.contents for stamp in log.stamps), Contents())
    return Profile(
        batch_size=statistics.median_high(timing.batch_sizes) * scale,
        batch_seconds=wall * scale,
        cpu_seconds=cpu * scale,
        spread=tuple(np.round(np.maximum(spread / spread.mean(), 1e-3), 3).tolist()),
        helper_share=max(0, 1 - (statistics.fmean(own_cpus) + _SENDING_SECONDS) / cpu),
        receive_seconds=receive + max(receive - 1e-3, 0) * (scale - 1),
        batch_bytes=round(statistics.fmean(log.sizes) * scale),
        largest_batch_bytes=round(max(log.sizes) * scale),
        batch_tensors=log.tensors,
        worker_bytes=round(max(s.memory_bytes for s in log.stamps) + max(log.sizes) * (scale - 1)),
        launch_seconds=launch,
        start_seconds=max(log.stamps[0].finished.wall - before.wall - wall - launch - shuffling, 0),
        start_cpu_seconds=max(log.stamps[0].finished.cpu - cpu, 0),
        step_seconds=step_seconds,
        step_cpu_seconds=step_cpu_seconds,
        queued_seconds=min(statistics.fmean(queues), max(wall - cpu, 0)) * scale,
        # Smaller batches than the user's have less padding.
        contents=(contents if scale == 1 else replace(contents, values=0, padded_values=0)) or None,
    )


def _costs(log: _StampLog, queue: int) -> Sequence[_Clocks]:
    """What each batch took. A worker's first includes its start, and is left out if it can be."""
    costs, latest = [], dict[int, _Clocks]()
    for number, stamp in enumerate(log.stamps):
        if begun := latest.get(stamp.worker):
            # A worker that has nothing to do is not waiting for data.
            asked = log.received[number - queue].wall if number >= queue else 0
            wall, cpu, own_cpu, queued = stamp.finished
            own_cpu -= begun.own_cpu
            wall = max(wall - max(begun.wall, asked), own_cpu)
            costs.append(_Clocks(wall, cpu - begun.cpu, own_cpu, queued - begun.queued))
        latest[stamp.worker] = stamp.resumed
    first = log.stamps[0].finished
    return costs or [first._replace(wall=first.cpu, queued=0)]


def _time_first_draw(loader: DataLoader[Any]) -> float:
    begun = time.process_time()
    next(iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler), None)
    return time.process_time() - begun


def _time_step(step: Step | None, batch: Any) -> tuple[float, float]:
    if step is None or isinstance(step, EmulatedStep):
        return (step.seconds if step else 0), 0
    return time_step(step, batch)
