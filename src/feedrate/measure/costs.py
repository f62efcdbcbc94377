"""What batches cost: one batch's measurement, running totals, and the throughput model's input."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

Seconds = Any
"""A float. The tuner passes arrays, to predict many settings on many machines at once."""


@dataclass(frozen=True)
class Costs:
    """The time that an average batch takes at each point on its way to the step.

    The tuner's probe, the watcher and a running "auto" loader each measure these in their own way.
    All three hand them to `measure.throughput`.
    """

    load: Seconds
    """The wall time of making it, with a CPU to itself."""
    cpu: Seconds
    """The CPU time of making it, over all threads."""
    queued: Seconds = 0
    """What making it took beyond `load`, because no CPU was free."""
    send: Seconds = 0
    """A worker's CPU time for handing it over."""
    receive: Seconds = 0
    """The consumer's CPU time for taking it."""
    receive_wait: Seconds = 0
    """The time that the consumer waits for the worker during that handover."""
    sampler: Seconds = 0
    step: Seconds = 0
    step_cpu: Seconds = 0
    launch: Seconds = 0
    """The consumer's time for starting each worker, in every epoch."""
    start_wait: Seconds = 0
    """The rest of every epoch's wait for its workers."""
    relative_loads: tuple[float, ...] = ()
    """Each batch's time over the mean, if batches are dealt to workers in turn, as torch does."""

    @property
    def blocked(self) -> float:
        """The part of `load` that waits for storage, or for anything else but a CPU."""
        return float(max(self.load - self.cpu, 0))


FINE_WAIT_SHARE = 0.05
"""A share of waiting below this is no bottleneck."""


def wait_share(waited_seconds: float, step_seconds: float) -> float:
    """The share of a training loop's time that it waits for data, from 0 to 1."""
    return waited_seconds / (waited_seconds + step_seconds) if waited_seconds > 0 else 0.0


class BatchCost(NamedTuple):
    """The measurement of making one batch."""

    seconds: float
    cpu_seconds: float
    queued_seconds: float
    """Ready to compute, with no CPU free."""
    size_bytes: int
    is_cold: bool = False
    """Whether it paid for page faults or set-up that later batches are spared."""


class Stopwatch:
    """Measures a `BatchCost`. Only the thread that started it may read it.

    With `whole_process`, it is a worker process's own: it counts the CPU time of all threads, and
    keeps a file open until the process ends, which spares each batch two look-ups in /proc.
    """

    def __init__(self, *, whole_process: bool) -> None:
        self._cpu = time.process_time if whole_process else time.thread_time
        self._schedstat = _open_schedstat() if whole_process else None
        self._started = (0.0, 0.0, 0.0)

    def start(self) -> None:
        self._started = (time.perf_counter(), self._cpu(), self._queued_seconds())

    def read(self, size_bytes: int) -> BatchCost:
        wall, cpu, queued = self._started
        seconds, cpu_seconds = time.perf_counter() - wall, self._cpu() - cpu
        return BatchCost(seconds, cpu_seconds, self._queued_seconds() - queued, size_bytes)

    def _queued_seconds(self) -> float:
        return thread_queued_seconds(self._schedstat)


@dataclass(slots=True)
class CostTotals:
    """Sums over the steps and the loaded batches of some stretch of time."""

    steps: int = 0
    step_seconds: float = 0.0
    waited_seconds: float = 0.0
    longest_step: float = 0.0
    loads: int = 0
    load_seconds: float = 0.0
    load_squares: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    longest_load: float = 0.0
    largest_bytes: int = 0

    def add_step(self, seconds: float, waited: float) -> None:
        self.steps += 1
        self.step_seconds += seconds
        self.waited_seconds += waited
        if seconds > self.longest_step:
            self.longest_step = seconds

    def add_load(self, cost: BatchCost) -> None:
        seconds, cpu, queued, size, is_cold = cost
        self.loads += 1
        self.load_seconds += seconds
        self.load_squares += seconds * seconds
        self.cpu_seconds += cpu
        self.queued_seconds += queued
        self.longest_load = max(self.longest_load, seconds - cpu - queued if is_cold else seconds)
        if size > self.largest_bytes:
            self.largest_bytes = size

    def add(self, other: "CostTotals") -> None:
        self.steps += other.steps
        self.step_seconds += other.step_seconds
        self.waited_seconds += other.waited_seconds
        self.loads += other.loads
        self.load_seconds += other.load_seconds
        self.load_squares += other.load_squares
        self.cpu_seconds += other.cpu_seconds
        self.queued_seconds += other.queued_seconds
        self.longest_step = max(self.longest_step, other.longest_step)
        self.longest_load = max(self.longest_load, other.longest_load)
        self.largest_bytes = max(self.largest_bytes, other.largest_bytes)

    @classmethod
    def of(cls, newest_first: Iterable["CostTotals"], seconds: float, batches: int) -> "CostTotals":
        """Sum the latest totals, until they cover both that time and that many batches."""
        total = cls()
        for each in newest_first:
            total.add(each)
            if total.seconds >= seconds and min(total.loads, total.steps) >= batches:
                break
        return total

    @property
    def seconds(self) -> float:
        return self.step_seconds + self.waited_seconds

    @property
    def wait_share(self) -> float:
        return wait_share(self.waited_seconds, self.step_seconds)

    @property
    def step(self) -> float:
        """The mean step. One pause that outweighs all steps, as for validation, is left out."""
        if self.steps > 1 and self.longest_step > 0.75 * self.step_seconds:
            return max((self.step_seconds - self.longest_step) / (self.steps - 1), 1e-6)
        return max(self.step_seconds / max(self.steps, 1), 1e-6)

    @property
    def load(self) -> float:
        return max(self.load_seconds / max(self.loads, 1), 1e-6)

    @property
    def cpu(self) -> float:
        return max(self.cpu_seconds / max(self.loads, 1), 1e-6)

    @property
    def blocked(self) -> float:
        """The mean time that a batch waits for something other than a CPU."""
        return max(self.load - self.cpu - self.queued_seconds / max(self.loads, 1), 0.0)

    @property
    def spread(self) -> float:
        """The standard deviation of a batch's time, over its mean."""
        return math.sqrt(max(self.load_squares / max(self.loads, 1) / self.load**2 - 1, 0.0))


def thread_queued_seconds(schedstat: int | None = None) -> float:
    """How long the calling thread has waited for a free CPU.

    Only Linux reports this. Elsewhere, a crowded CPU looks like slow storage.
    """
    if (descriptor := schedstat or _open_schedstat()) is None:
        return 0.0
    try:
        return int(os.pread(descriptor, 100, 0).split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0
    finally:
        if descriptor != schedstat:
            os.close(descriptor)


def _open_schedstat() -> int | None:
    with contextlib.suppress(OSError):
        return os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    return None
