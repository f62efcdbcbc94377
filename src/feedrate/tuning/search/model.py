"""Predicts a torch DataLoader's speed and memory at any settings, from one short probe.

Workers make batches as fast as their number, the cores and the storage allow, which is Plumber's
accounting. The consumer takes them as fast as receiving and the step allow. Between the two is a
queue that sometimes runs empty, as in tf.data's model.

A probe cannot tell how far the cores or the storage will scale. So the model does not give one
answer, but one for each of many plausible machines, and trials then tell those apart.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.records.timing import Settings
from feedrate.records.tuning import Profile

Array = NDArray[Any]

_HANDOVER_SECONDS = 5e-4  # The part of receiving a batch that does not grow with its size.
_COPY_RATE, _PINNED_RATE = 6e9, 20e9  # Bytes a second, to a GPU.


@dataclass(frozen=True)
class Model:
    profile: Profile
    own: Settings
    """The loader's own value of each setting that a point leaves out."""
    cpus: int
    epoch_batches: int | None = None
    emulated_step: bool = False
    gpu: bool = False

    @cached_property
    def variation(self) -> float:
        """The standard deviation of a batch's time, over its mean."""
        return statistics.pstdev(self.profile.spread)

    @property
    def top_speed(self) -> float:
        """What no loader can pass, in samples a second."""
        step = self.profile.step_seconds
        return self.profile.batch_size / step if self.emulated_step and step else np.inf

    def speeds(self, points: Sequence[Settings], machines: int, rng: np.random.Generator) -> Array:
        """Samples a second over a whole epoch: a row for each machine, a column for each point."""
        at = self._columns(points)
        doubt = _Doubt(machines, rng)
        flow = self._flow(at, doubt)
        rate = flow.rate
        if self.epoch_batches:
            batches = np.ceil(self.epoch_batches / at.size)
            rounds = np.ceil(batches / np.maximum(at.workers, 1))
            filled = np.maximum(rounds * flow.making, flow.making + batches * flow.consuming)
            start_up = self._start_up(at) * ~at.persistent * doubt.factor(0.3)
            rate = batches / (start_up + np.maximum(batches / rate, filled))
        return np.asarray(rate * self.profile.batch_size * at.size)

    def seconds_for(self, settings: Settings, batches: int, at_least: float) -> float:
        """How long it takes to start, and to draw some batches for at least some seconds."""
        at = self._columns([settings])
        flow = self._flow(at, _Doubt(15, np.random.default_rng(0)))
        first = np.maximum(flow.making, at.workers * self.profile.cpu_seconds / self.cpus)
        drawing = np.maximum(batches / flow.rate, first + at_least) + flow.consuming
        return float(np.median(self._start_up(at) + first * at.persistent + drawing))

    def queued_bytes(self, settings: Settings) -> int:
        """Of a full queue, and the batch that the consumer holds while it receives the next."""
        at = self._columns([settings])
        return int(self.queued_batches(settings) * self.profile.largest_batch_bytes * at.size[0])

    def queued_batches(self, settings: Settings) -> int:
        at = self._columns([settings])
        queue = int(at.workers[0] * at.prefetch[0])
        return min(queue + 1, self.epoch_batches or queue + 1) if queue else 0

    def memory_bytes(self, settings: Settings) -> int:
        """What the workers and their queue add to the process that starts them."""
        at, profile = self._columns([settings]), self.profile
        worker = profile.worker_bytes + max(at.size[0] - 1, 0) * profile.largest_batch_bytes
        return int(at.workers[0] * worker + self.queued_bytes(settings) * (1 + at.pinned[0]))

    def _flow(self, at: "_Columns", doubt: "_Doubt") -> "_Flow":
        profile, workers = self.profile, np.maximum(at.workers, 1)
        handover = min(profile.receive_seconds, _HANDOVER_SECONDS)
        sending = min(handover, profile.cpu_seconds / 2)

        # One batch in one worker.
        pace = doubt.factor(0.15)
        work = (sending + (profile.cpu_seconds - sending) * at.size) * pace
        wait = profile.wait_seconds * at.size * doubt.factor(0.1 + 0.15 * min(self.variation, 2))
        unseen = doubt.scale(0.1, 30) * (doubt.between(0, 1) < 0.04)  # The probe met a warm cache.
        wait = wait + work * unseen
        cpu = np.where(at.threads == 1, work * doubt.between(1 - profile.helper_share, 1), work)
        busy = np.where(at.threads == 1, cpu, work * self._own_share)
        parallel = doubt.between(-0.3, 0.9)
        making = wait + busy * (1 - parallel + parallel / np.maximum(at.threads, 1))

        # One batch in the consumer.
        receive = (handover + (profile.receive_seconds - handover) * at.size) * pace
        receiving = receive * (1 + doubt.scale(0.05, 1.5)) * (1 + workers * doubt.scale(1e-3, 0.03))
        growth = 1 if self.emulated_step else doubt.between(0.2, 1)
        step_size = at.size**growth * (1 if self.emulated_step else doubt.factor(0.1))
        step = profile.step_seconds * step_size
        copying = self.gpu * profile.batch_bytes * at.size * doubt.factor(0.4)
        step = step + copying / np.where(at.pinned, _PINNED_RATE, _COPY_RATE)
        pinning = at.pinned * copying / _COPY_RATE

        # All workers together. Cores may be hyperthreads, and storage serves only so many at once.
        cores = self.cpus * doubt.between(0.55 if self.cpus > 2 else 0.8, 1.05)
        all_cpu = cpu + receive + pinning + profile.step_cpu_seconds * step_size
        in_step = self._slowest_worker(at) ** doubt.between(0.5, 1.2)
        making_all = (making * in_step + receiving * (at.prefetch == 1)) / workers
        knee = doubt.between(4, 14)
        limits = (making_all, all_cpu / cores, wait / np.maximum(doubt.scale(2, 1e6), 1))
        supplying = np.sum([limit**knee for limit in np.broadcast_arrays(*limits)], 0) ** (1 / knee)
        crowding = np.log(np.maximum(workers * cpu / making / self.cpus, 1))
        supplying = supplying * (1 + crowding * doubt.between(0, 0.15))

        consuming = step + receiving
        depth = workers * at.prefetch / (self.variation**2 + 0.02) * doubt.factor(0.6)
        queued = (1 - _empty_share(consuming / supplying, np.maximum(depth, 1))) / consuming

        # Without workers nothing is sent, and nothing overlaps.
        alone = wait + (busy - sending * pace * self._own_share) * doubt.between(0.45, 1.05)
        none = at.workers == 0
        return _Flow(
            rate=np.where(none, 1 / (alone + step + pinning), queued),
            making=np.where(none, alone, making),
            consuming=np.where(none, step, consuming),
        )

    @property
    def _own_share(self) -> float:
        """Below 1 if a worker's threads use more CPU time than passes."""
        return min(1, self.profile.batch_seconds / self.profile.cpu_seconds)

    def _slowest_worker(self, at: "_Columns") -> Array:
        """In order, all go at the pace of the worker whose queued batches happen to be slowest."""
        rng, slowest = np.random.default_rng(0), np.ones(len(at.workers))
        for depth in np.unique(at.prefetch):
            these = at.prefetch == depth
            means = rng.choice(self.profile.spread, (2000, min(int(depth), 32))).mean(1)
            slowest[these] = np.quantile(means, at.workers[these] / (at.workers[these] + 0.6))
        return np.where(at.ordered & (at.workers > 1), np.maximum(slowest, 1), 1)

    def _start_up(self, at: "_Columns") -> Array:
        profile = self.profile
        starting = np.maximum(
            profile.start_seconds, at.workers * profile.start_cpu_seconds / self.cpus
        )
        return np.where(at.workers > 0, at.workers * profile.launch_seconds + starting, 0)

    def _columns(self, points: Sequence[Settings]) -> "_Columns":
        def column(name: str, default: float) -> Array:
            values = (point.get(name, self.own.get(name)) for point in points)
            return np.array([default if value is None else value for value in values], float)

        return _Columns(
            workers=column("num_workers", 0),
            prefetch=column("prefetch_factor", 2),
            size=column("batch_size", self.profile.batch_size) / self.profile.batch_size,
            threads=column("worker_threads", 0),
            pinned=column("pin_memory", False) > 0,
            persistent=column("persistent_workers", False) > 0,
            ordered=column("in_order", True) > 0,
        )


def _empty_share(ratio: Array, depth: Array) -> Array:
    """How often a queue is empty, if it is filled `ratio` times as fast as it is drained."""
    log = np.log(ratio)
    log = np.where(np.abs(log) < 1e-9, 1e-9, log)
    return np.asarray(np.expm1(log) / np.expm1(np.minimum(log * (depth + 1), 200)))


@dataclass(frozen=True)
class _Columns:
    workers: Array
    prefetch: Array
    size: Array
    """Of a batch, as a multiple of the loader's own."""
    threads: Array
    """0 where they are left as they are."""
    pinned: Array
    persistent: Array
    ordered: Array


@dataclass(frozen=True)
class _Flow:
    rate: Array
    """Batches a second, once all is running."""
    making: Array
    """Seconds for one batch."""
    consuming: Array


@dataclass(frozen=True)
class _Doubt:
    """Draws one value of an unknown for each machine."""

    machines: int
    rng: np.random.Generator

    def between(self, low: float, high: float) -> Array:
        return self.rng.uniform(low, high, (self.machines, 1))

    def scale(self, low: float, high: float) -> Array:
        """Every order of magnitude in between is as likely."""
        return np.asarray(np.exp(self.between(np.log(low), np.log(high))))

    def factor(self, spread: float) -> Array:
        """Near 1, and now and then far from it."""
        return np.asarray(
            np.exp(np.clip(spread * self.rng.standard_t(3, (self.machines, 1)), -3, 3))
        )
