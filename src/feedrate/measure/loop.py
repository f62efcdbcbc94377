"""The one timing loop. Everything that feedrate says about speed comes through here."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import psutil

from feedrate.errors import RunError
from feedrate.measure.batches import count_samples
from feedrate.measure.rate import sustained_rate
from feedrate.measure.steps import EnoughSteps, Step
from feedrate.measure.timing import Timing
from feedrate.system.processes import process_tree
from feedrate.system.usage import ResourceUsage, memory_bytes

if TYPE_CHECKING:
    from feedrate.measure.device import DeviceTimer


@dataclass(frozen=True)
class TimingSpec:
    """How long to time a loader, from its first batch on. Epochs repeat until that is over."""

    seconds: float
    queue: int = 0
    """The batches that the loader works ahead."""
    workers: int = 0
    """How many batches it makes side by side."""
    min_batches: int | None = None
    """By default three queues, or eight batches if that is more."""
    min_epochs: int = 0
    max_seconds: float = math.inf
    """When to settle for fewer batches, if they are slow."""
    max_epochs: float = math.inf
    max_batches: int = 100_000
    """Enough for any rate, and it bounds the size of a record."""
    agree: Callable[[bool], bool] = bool
    """Called after each batch with whether this rank has had enough. It returns whether to stop."""

    @property
    def enough_batches(self) -> int:
        return self.min_batches or max(3 * self.queue, 8)


@dataclass
class _Log:
    others: list[psutil.Process]
    arrivals: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    counters: list[ResourceUsage] = field(default_factory=list)
    """Read at the first batch and after the last."""
    memory_bytes: int = 0

    def close(self) -> None:
        self.counters.append(ResourceUsage.read())
        self.memory_bytes = memory_bytes([*self.others, *process_tree(os.getpid())])


def time_batches(
    build: Callable[[], Iterable[Any]],
    spec: TimingSpec,
    *,
    step: Step | None = None,
    device: "DeviceTimer | None" = None,
    count: Callable[[Any], int] = count_samples,
    forked: bool = False,
) -> Timing:
    """Build a loader, draw batches from it, and hand each to `step`, on `device` if given.

    Memory is read once, at the end. The watchdog that guards the call follows it from outside, and
    `timing_of` takes the higher figure. A `forked` process shares pages with its parent, whose
    memory therefore counts too.
    """
    before = ResourceUsage.read()
    started = time.perf_counter()
    loader = repeatable(build)
    built = time.perf_counter()
    log = _Log([psutil.Process(os.getppid())] if forked else [])
    _draw(log, loader, spec, device.consumer(step) if device else step, count)
    del loader
    before_steps: list[float] = []  # Moving the batch, and waiting for the other ranks.
    if device:  # The host's clock would show only how soon each step was queued.
        timed = device.finish()
        log.arrivals[: len(timed)] = [each.arrived for each in timed]
        log.arrivals = list(accumulate(log.arrivals, max))  # A last batch may have had no step.
        log.steps = [each.ended - each.arrived for each in timed]
        before_steps = [each.ready - each.arrived for each in timed]
    finished = time.perf_counter()

    first, last = log.counters
    arrivals = tuple(round(at - started, 7) for at in log.arrivals)
    step_ends = [at + took for at, took in zip(log.arrivals, log.steps, strict=False)]
    stepping = step_ends[-1] - step_ends[0] if step_ends else 0
    busy = sum(log.steps[1:]) - sum(before_steps[1:])
    has_steps = step is not None and len(log.steps) > 1
    return Timing(
        samples_per_second=sustained_rate(
            arrivals, log.sizes, log.epoch_ends, spec.queue, spec.workers
        ),
        setup_seconds=built - started,
        first_batch_seconds=log.arrivals[0] - built,
        total_seconds=finished - started,
        arrivals=arrivals,
        batch_sizes=tuple(log.sizes),
        epoch_ends=tuple(log.epoch_ends),
        utilisation=busy / stepping if has_steps else None,
        cpu_seconds=max(0.0, last.cpu_seconds - before.cpu_seconds),
        cpu_seconds_per_sample=max(0.0, last.cpu_seconds - first.cpu_seconds)
        / max(1, sum(log.sizes[1:])),
        disk_read_bytes=last.disk_read_since(before),
        later_disk_read_bytes=last.disk_read_since(first),
        other_load=last.other_load_since(before),
        peak_memory_bytes=log.memory_bytes,
        device=device.use(timed) if device else None,
        step_seconds=busy / (len(log.steps) - 1) if has_steps else None,
    )


def repeatable(build: Callable[[], Iterable[Any]]) -> Iterable[Any]:
    """Build a loader that can be iterated again. A generator is built anew for each epoch."""
    loader = build()
    if loader is None:
        raise RunError("building the loader gave None. Is a `return` missing?")
    return _Rebuilt(build, loader) if isinstance(loader, Iterator) else loader


@dataclass
class _Rebuilt:
    build: Callable[[], Iterable[Any]]
    unused: Iterable[Any] | None

    def __iter__(self) -> Iterator[Any]:
        loader, self.unused = self.unused, None
        return iter(self.build() if loader is None else loader)


def _draw(
    log: _Log,
    loader: Iterable[Any],
    spec: TimingSpec,
    step: Step | None,
    count: Callable[[Any], int],
) -> None:
    arrivals, sizes, steps, clock = log.arrivals, log.sizes, log.steps, time.perf_counter
    enough_batches = spec.enough_batches
    enough_at = give_up_at = math.inf
    while len(log.epoch_ends) < spec.max_epochs:
        drawn, enough_epochs = len(arrivals), len(log.epoch_ends) >= spec.min_epochs
        for batch in loader:
            now = clock()
            arrivals.append(now)
            sizes.append(count(batch))
            if step is not None:
                try:
                    step(batch)
                except EnoughSteps:
                    if not log.counters:
                        raise
                    return log.close()
                steps.append(clock() - now)
            if not log.counters:
                log.counters.append(ResourceUsage.read())
                enough_at, give_up_at = clock() + spec.seconds, clock() + spec.max_seconds
            elif spec.agree(
                (now >= enough_at and len(arrivals) >= enough_batches and enough_epochs)
                or (now >= give_up_at and len(arrivals) >= 3)
                or len(arrivals) >= spec.max_batches
            ):
                return log.close()  # Inside the loop, while the workers are still there.
        if len(arrivals) == drawn:
            break
        log.epoch_ends.append(len(arrivals))
    if not arrivals:
        raise RunError("the loader gave no batch. Is it empty, or shorter than one with drop_last?")
    return log.close()
