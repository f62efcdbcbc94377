"""The timings behind `diagnose`. Every rank takes each, and all go by the slowest one's."""

import itertools
import math
import os
import pickle
import statistics
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from feedrate.diagnosis.caching import time_cold_and_warm
from feedrate.diagnosis.observation import Observation
from feedrate.diagnosis.watcher import Watcher, name_of
from feedrate.diagnosis.watching import watched_by
from feedrate.errors import RunError
from feedrate.measure import pagecache
from feedrate.measure.loop import Span, Step, time_batches
from feedrate.measure.outcome import Outcome
from feedrate.measure.steps import EmulatedStep
from feedrate.records.codec import from_data
from feedrate.records.diagnosis import Caching
from feedrate.tuning.request import Request
from feedrate.tuning.stock.subject import as_subject, for_trial
from feedrate.tuning.subject import Subject

_OUT_OF_TIME = Outcome(code="budget", reason="it gave too few batches within the budget")


class Pace(NamedTuple):
    """Over a whole epoch, with its start."""

    batches_per_second: float
    batch_size: float
    step_seconds: float
    device_seconds: float
    """For moving a batch to the GPU."""

    @property
    def wait_share(self) -> float:
        return min(max(1 - self.step_seconds * self.batches_per_second, 0), 1)


@dataclass
class TimedStep:
    """A step of the user's own, with the work that it queues on a GPU."""

    step: Step
    seconds: list[float] = field(default_factory=list)

    def __call__(self, batch: Any) -> None:
        start = time.perf_counter()
        self.step(batch)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - start)


class Experiments:
    def __init__(self, request: Request) -> None:
        self._request = request

    def seconds_left(self) -> float:
        return min(self._request.ranks.gather(self._request.seconds_left))

    def pace(self, loader: DataLoader[Any], seconds: float, most: float) -> Pace | Outcome:
        """Or what went wrong. It goes on for up to `most` seconds if batches are slow."""
        return self._pace(as_subject(loader, 0), Span(seconds, max_seconds=most))

    def replay(self, loader: DataLoader[Any], seconds: float) -> Pace | Outcome:
        """With one batch again and again, as from a perfect loader."""
        subject = as_subject(loader, 0)

        def build(_: object) -> Any:
            batch = next(iter(subject.build({})))
            return itertools.repeat(batch)

        return self._pace(Subject(build), Span(seconds, min_batches=4, max_seconds=3 * seconds))

    def observe(self, loader: DataLoader[Any], seconds: float, most: float) -> Observation:
        trials, caller = self._request.trials(as_subject(loader, 0)), os.getpid()
        workers = loader.num_workers
        # Enough for every worker to be past its first batch.
        span = Span(seconds, min_batches=3 * workers + 3, max_seconds=most)

        def job() -> bytes:
            watcher = Watcher(name_of(loader), closely=True)
            watched = watched_by(for_trial(loader, {}, caller), watcher)
            time_batches(lambda: watched, span, step=trials.make_step())
            return b64encode(pickle.dumps(watcher.observe()))

        outcome = trials.guarded(lambda: job().decode(), max(self.seconds_left(), 1))
        for code, reason in self._request.ranks.gather((outcome.code, outcome.reason)):
            if code:
                remedy = " Raise the budget." if code in ("budget", "time-limit") else ""
                raise RunError(f"the loader could not be profiled: {reason.rstrip('.')}.{remedy}")
        seen: Observation = pickle.loads(b64decode(outcome.value))
        return seen

    def caching(self, loader: DataLoader[Any], seconds: float) -> Caching | None:
        trials = replace(self._request, step=None).trials(as_subject(loader, 0))
        if not (trials.forks and pagecache.CAN_EVICT):
            return None
        caller = os.getpid()
        job: Callable[[], object] = lambda: time_cold_and_warm(  # noqa: E731
            for_trial(loader, {}, caller), seconds
        )
        value = trials.guarded(job, 3 * seconds).value
        return from_data(value, Caching) if value else None

    def _pace(self, subject: Subject, span: Span) -> Pace | Outcome:
        step = self._request.step
        if isinstance(step, TimedStep):
            step.seconds.clear()
        trial = self._request.trials(subject).run({}, span, max(self.seconds_left(), 1))
        pace: Pace | Outcome = (
            Outcome(code=trial.code, reason=trial.reason) if trial else _OUT_OF_TIME
        )
        if trial and (timing := trial.timing):
            size, took = statistics.fmean(timing.batch_sizes), 0.0
            if isinstance(step, TimedStep):
                took = statistics.fmean(step.seconds[1:] or step.seconds)
            elif isinstance(step, EmulatedStep):
                took = step.seconds
            moving = timing.device.transfer_seconds / len(timing.arrivals) if timing.device else 0
            pace = Pace((trial.samples_per_second or 0) / size, size, took, moving)
        paces = self._request.ranks.gather(pace)
        # The ranks that wait for a slow one do so inside their steps.
        return max(
            paces, key=lambda p: (math.inf,) if isinstance(p, Outcome) else (p.wait_share, -p[0])
        )
