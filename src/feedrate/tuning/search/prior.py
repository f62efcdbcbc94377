"""Predicts a torch DataLoader's speed and memory at any settings, from one short probe.

A probe cannot tell how far the cores or the storage will scale, and its own figures are noisy. So
`measure.throughput` is evaluated for each of many plausible machines, and trials then tell those
apart. Each machine has its own costs, softens the model's bounds in its own way, and has a queue
between the workers and the consumer that sometimes runs empty, as in tf.data's model.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.measure import throughput
from feedrate.measure.costs import Costs
from feedrate.measure.timing import Settings
from feedrate.tuning.search.profile import Profile

FloatArray = NDArray[Any]

_HANDOVER_SECONDS = 5e-4  # The part of receiving a batch that does not grow with its size.
_COPY_RATE, _PINNED_RATE = 6e9, 20e9  # Bytes a second, to a GPU.


@dataclass(frozen=True)
class Prior:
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

    def speeds(
        self, points: Sequence[Settings], machines: int, rng: np.random.Generator
    ) -> FloatArray:
        """Samples a second over a whole epoch: a row for each machine, a column for each point."""
        at = self._columns(points)
        unknown = _Unknowns(machines, rng)
        costs, period = self._steady_state(at, unknown)
        if self.epoch_batches:
            batches, start_up = np.ceil(self.epoch_batches / at.size), unknown.factor(0.3)
            start_up = start_up * ~at.persistent
            costs = replace(
                costs, launch=costs.launch * start_up, start_wait=costs.start_wait * start_up
            )
            workers = np.maximum(at.workers, 1)
            period = throughput.epoch_seconds(costs, workers, period, batches) / batches
        return np.asarray(self.profile.batch_size * at.size / period)

    def seconds_for(self, settings: Settings, batches: int, at_least: float) -> float:
        """How long it takes to start, and to draw some batches for at least some seconds."""
        at = self._columns([settings])
        costs, period = self._steady_state(at, _Unknowns(15, np.random.default_rng(0)))
        first = np.maximum(costs.load, at.workers * self.profile.computing_seconds / self.cpus)
        last_step = throughput.period_bounds(costs, 1, 1).consumer
        drawing = np.maximum(batches * period, first + at_least) + last_step
        start_up = throughput.start_seconds(costs, at.workers)
        return float(np.median(start_up + first * at.persistent + drawing))

    def queued_bytes(self, settings: Settings) -> int:
        """The bytes of a full queue, and of the batch that the consumer holds meanwhile."""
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

    def _steady_state(
        self, at: "_SettingColumns", unknown: "_Unknowns"
    ) -> tuple[Costs, FloatArray]:
        """Draw each machine's costs, and return them with its time between two steps."""
        profile, workers = self.profile, np.maximum(at.workers, 1)
        handover = min(profile.receive_seconds, _HANDOVER_SECONDS)
        sending = min(handover, profile.cpu_seconds / 2)

        # One batch in one worker.
        pace = unknown.factor(0.15)
        work = (sending + (profile.computing_seconds - sending) * at.size) * pace
        wait = profile.wait_seconds * at.size * unknown.factor(0.1 + 0.15 * min(self.variation, 2))
        unseen = unknown.scale(0.1, 30) * (
            unknown.between(0, 1) < 0.04
        )  # The probe met a warm cache.
        wait = wait + work * unseen
        cpu = np.where(at.threads == 1, work * unknown.between(1 - profile.helper_share, 1), work)
        busy = np.where(at.threads == 1, cpu, work * self._own_share)
        parallel = unknown.between(-0.3, 0.9)
        making = wait + busy * (1 - parallel + parallel / np.maximum(at.threads, 1))

        # One batch in the consumer.
        receive = (handover + (profile.receive_seconds - handover) * at.size) * pace
        receiving = (
            receive * (1 + unknown.scale(0.05, 1.5)) * (1 + workers * unknown.scale(1e-3, 0.03))
        )
        growth = 1 if self.emulated_step else unknown.between(0.2, 1)
        step_size = at.size**growth * (1 if self.emulated_step else unknown.factor(0.1))
        step = profile.step_seconds * step_size
        copying = self.gpu * profile.batch_bytes * at.size * unknown.factor(0.4)
        step = step + copying / np.where(at.pinned, _PINNED_RATE, _COPY_RATE)
        pinning = at.pinned * copying / _COPY_RATE

        # Without workers, nothing is sent or started, and a batch has every thread to itself.
        alone = wait + (busy - sending * pace * self._own_share) * unknown.between(0.45, 1.05)
        has_workers = at.workers > 0
        starting = np.maximum(
            profile.start_seconds, workers * profile.start_cpu_seconds / self.cpus
        )
        costs = Costs(
            load=np.where(has_workers, making, alone + pinning),
            cpu=cpu + pinning,
            receive=receive * has_workers,
            receive_wait=(receiving - receive) * has_workers,
            step=step,
            step_cpu=profile.step_cpu_seconds * step_size,
            launch=profile.launch_seconds * has_workers,
            start_wait=starting * has_workers,
        )

        # All workers together. Cores may be hyperthreads, and storage serves only so many at once.
        cores = self.cpus * unknown.between(0.55 if self.cpus > 2 else 0.8, 1.05)
        bounds = throughput.period_bounds(costs, workers, cores)
        in_order = self._ordering_stall(at) ** unknown.between(0.5, 1.2)
        by_workers = bounds.workers * in_order + receiving * (at.prefetch == 1) / workers
        by_storage = wait / np.maximum(unknown.scale(2, 1e6), 1)
        knee = unknown.between(4, 14)  # Real bounds blend into each other.
        supplying = (by_workers**knee + bounds.cpus**knee + by_storage**knee) ** (1 / knee)
        crowding = np.log(np.maximum(workers * cpu / making / self.cpus, 1))
        supplying = supplying * (1 + crowding * unknown.between(0, 0.15))
        depth = np.maximum(
            workers * at.prefetch / (self.variation**2 + 0.02) * unknown.factor(0.6), 1
        )
        consuming = step + receiving
        with_workers = consuming / (1 - _empty_share(consuming / supplying, depth))
        return costs, np.where(has_workers, with_workers, throughput.period_without_workers(costs))

    @property
    def _own_share(self) -> float:
        """Wall time over CPU time, if a worker's threads make that less than 1."""
        return min(1, self.profile.batch_seconds / self.profile.cpu_seconds)

    def _ordering_stall(self, at: "_SettingColumns") -> FloatArray:
        """How much ordered delivery slows the workers, if all go at the pace of the slowest queue.

        That is more than `throughput.ordered_period` would find. But the probe's few batches
        usually miss the slow tail, and the search does better with this cautious figure.
        """
        rng, slowest = np.random.default_rng(0), np.ones(len(at.workers))
        for depth in np.unique(at.prefetch):
            these = at.prefetch == depth
            means = rng.choice(self.profile.spread, (2000, min(int(depth), 32))).mean(1)
            slowest[these] = np.quantile(means, at.workers[these] / (at.workers[these] + 0.6))
        return np.where(at.ordered & (at.workers > 1), np.maximum(slowest, 1), 1)

    def _columns(self, points: Sequence[Settings]) -> "_SettingColumns":
        def column(name: str, default: float) -> FloatArray:
            values = (point.get(name, self.own.get(name)) for point in points)
            return np.array([default if value is None else value for value in values], float)

        return _SettingColumns(
            workers=column("num_workers", 0),
            prefetch=column("prefetch_factor", 2),
            size=column("batch_size", self.profile.batch_size) / self.profile.batch_size,
            threads=column("worker_threads", 0),
            pinned=column("pin_memory", False) > 0,
            persistent=column("persistent_workers", False) > 0,
            ordered=column("in_order", True) > 0,
        )


def _empty_share(ratio: FloatArray, depth: FloatArray) -> FloatArray:
    """How often a queue is empty, if it is filled `ratio` times as fast as it is drained."""
    log = np.log(ratio)
    log = np.where(np.abs(log) < 1e-9, 1e-9, log)
    return np.asarray(np.expm1(log) / np.expm1(np.minimum(log * (depth + 1), 200)))


@dataclass(frozen=True)
class _SettingColumns:
    workers: FloatArray
    prefetch: FloatArray
    size: FloatArray
    """The batch size, as a multiple of the loader's own."""
    threads: FloatArray
    """0 where they are left as they are."""
    pinned: FloatArray
    persistent: FloatArray
    ordered: FloatArray


@dataclass(frozen=True)
class _Unknowns:
    """Draws one value of an unknown for each machine."""

    machines: int
    rng: np.random.Generator

    def between(self, low: float, high: float) -> FloatArray:
        return self.rng.uniform(low, high, (self.machines, 1))

    def scale(self, low: float, high: float) -> FloatArray:
        """Draw log-uniformly."""
        return np.asarray(np.exp(self.between(np.log(low), np.log(high))))

    def factor(self, spread: float) -> FloatArray:
        """Draw a factor that is near 1, with heavy tails."""
        return np.asarray(
            np.exp(np.clip(spread * self.rng.standard_t(3, (self.machines, 1)), -3, 3))
        )
