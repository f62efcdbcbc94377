"""Runs one trial: builds a loader at some settings, times it under guard, and scores it."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from feedrate.measure import cuda
from feedrate.measure.batches import count_samples
from feedrate.measure.device import DeviceTimer
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.steps import EmulatedStep, Step
from feedrate.measure.timing import Settings, Timing, Trial, timing_of
from feedrate.system.jobs.inline import run_inline
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.jobs.supervisor import can_fork, run_forked
from feedrate.system.machine import free_shm_bytes
from feedrate.system.ranks import ALONE, Ranks
from feedrate.units import format_bytes

# Any other failure ranks above these, since a cause says more than its effect on other ranks.
_SEVERITY: dict[str | None, int] = {"other-rank": 1, "budget": 2}


@dataclass(frozen=True)
class LoaderUnderTest:
    """A loader of any library, as far as a trial needs to know it. Only `build` is required."""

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
    gpu: torch.device | None = None
    """The GPU to which it moves its batches, if it names one."""


@dataclass(frozen=True)
class TrialRunner:
    """Whatever goes wrong in a trial comes back as a value, and leaves nothing behind."""

    loader: LoaderUnderTest
    limits: JobLimits
    make_step: Callable[[], Step | None] = lambda: None
    """Called where the trial runs, before its clock starts."""
    own_step: bool = False
    """Whether the step is the user's own, and so has to run in this process."""
    gpu: bool = False
    """Whether to move each batch to a GPU. The user's own step does that itself."""
    job_context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered for each guarded job."""
    local_ranks: int = 1
    ranks: Ranks = ALONE
    """The ranks that run the same trials at the same time."""

    @property
    def forks(self) -> bool:
        return can_fork() and not self.own_step

    def run(self, settings: Settings, spec: TimingSpec, max_seconds: float = math.inf) -> Trial:
        """Return the worst rank's trial, since training goes at its pace.

        A trial that is cut off at `max_seconds`, before it would count as hung, has the code
        "budget". It says nothing about its settings.
        """
        return max(self.ranks.gather(self._run_here(settings, spec, max_seconds)), key=_badness)

    def shm_refusal(self, settings: Settings) -> str:
        """Say why some settings must not be tried on this rank or another, if they must not."""
        needed, free = self.loader.shm_bytes(settings) * self.local_ranks, free_shm_bytes()
        refusal = ""
        if free is not None and needed > free:
            refusal = (
                f"not tried: its batches need {format_bytes(needed)} of /dev/shm, "
                f"which has {format_bytes(free)} free"
            )
        return max(self.ranks.gather(refusal))

    def guarded(self, job: Callable[[], object], max_seconds: float = math.inf) -> Outcome:
        """Run a job in a fork of this process where that is possible, and else in this process."""
        timeout = self.limits.timeout_seconds
        limits = replace(self.limits, timeout_seconds=min(timeout, max_seconds))
        with self.job_context():
            if self.forks:
                outcome = run_forked(job, limits)
            else:
                outcome = run_inline(job, limits, only_workers=self.own_step)
        is_cut_off = outcome.code == "time-limit" and max_seconds < timeout
        return replace(outcome, code="budget") if is_cut_off else outcome

    def worst_failure(self, outcome: Outcome) -> Outcome | None:
        """Given this rank's outcome, return the failure that best explains all ranks', if any."""
        failures = [each for each in self.ranks.gather(replace(outcome, value=None)) if each.code]
        return max(failures, key=lambda each: _SEVERITY.get(each.code, 3), default=None)

    def time(self, settings: Settings, spec: TimingSpec, *, forked: bool = False) -> Timing:
        """Time the loader in this process, with no guard."""
        step = self.make_step()
        if isinstance(step, EmulatedStep):
            step = EmulatedStep(step.seconds * self.loader.batch_scale(settings))
        return time_batches(
            lambda: self.loader.build(settings),
            spec,
            step=step,
            device=self.device_timer(),
            count=self.loader.count,
            forked=forked,
        )

    def device_timer(self) -> DeviceTimer | None:
        """Call this where the trial runs, since it may start CUDA."""
        if self.own_step:
            return DeviceTimer(moves=False)
        return DeviceTimer(moves=True, device=self.loader.gpu) if self.gpu else None

    def _run_here(self, settings: Settings, spec: TimingSpec, max_seconds: float) -> Trial:
        if reason := self.shm_refusal(settings):
            return Trial.failed(settings, "shm", reason)
        # Slow batches end the timing early, well before they would be taken for a hang.
        longest = min(spec.max_seconds, self.limits.timeout_seconds / 3, max_seconds / 2)
        queue, workers = self.loader.queue(settings), self.loader.workers(settings)
        spec, forked = replace(spec, queue=queue, workers=workers, max_seconds=longest), self.forks
        outcome = self.guarded(lambda: self.time(settings, spec, forked=forked), max_seconds)
        if outcome.code == "device-memory":
            cuda.free_cached_memory()  # What the step had taken would otherwise stay reserved.
        if (timing := timing_of(outcome)) is None:
            return Trial.failed(settings, outcome.code or "exception", outcome.reason)
        return Trial(settings, "ok", timing, samples_per_second=self.loader.score(timing, settings))


def _badness(trial: Trial) -> tuple[float, ...]:
    """Order trials so that any failure is worse than a timing."""
    if trial.code:
        return (_SEVERITY.get(trial.code, 3),)
    # Ranks that wait for a slow one do so inside their steps, and are then as slow as it is.
    return 0, trial.wait_share or 0, -(trial.samples_per_second or 0)
