"""Turns settings into a trial, whatever goes wrong with them."""

import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from feedrate.measure.inline import run_inline
from feedrate.measure.loop import Span, Step, time_batches
from feedrate.measure.machine import free_shm_bytes
from feedrate.measure.outcome import Guard, Outcome
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.supervisor import can_fork, run_forked
from feedrate.records.timing import Settings, Timing, Trial
from feedrate.tuning.subject import Subject
from feedrate.units import format_bytes


@dataclass(frozen=True)
class Trials:
    subject: Subject
    guard: Guard
    make_step: Callable[[], Step | None] = lambda: None
    """Called where the trial runs, before its clock starts."""
    own_step: bool = False
    """Whether the step is the user's own, and so has to run in this process."""
    gpu: bool = False
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered for each guarded job."""
    local_ranks: int = 1
    gather: Callable[[str], list[str]] = lambda refusal: [refusal]
    """Trades a refusal, or none, with the ranks that take the same trial."""

    @property
    def forks(self) -> bool:
        return can_fork() and not self.own_step

    def run(self, settings: Settings, span: Span, max_seconds: float = math.inf) -> Trial | None:
        """None if it was cut off at `max_seconds`, before it would have counted as hung."""
        if reason := self.shm_refusal(settings):
            return Trial.failed(settings, "shm", reason)
        # Slow batches end the timing early, well before they would be taken for a hang.
        patience = min(span.max_seconds, self.guard.timeout_seconds / 3, max_seconds / 2)
        queue, workers = self.subject.queue(settings), self.subject.workers(settings)
        span = replace(span, queue=queue, workers=workers, max_seconds=patience)
        forked = self.forks
        outcome = self.guarded(lambda: self.time(settings, span, forked=forked), max_seconds)
        if outcome.code == "budget":
            return None
        if outcome.code == "device-memory":
            _release_device_memory()
        if (timing := outcome.timing()) is None:
            return Trial.failed(settings, outcome.code or "exception", outcome.reason)
        return Trial(
            settings, "ok", timing, samples_per_second=self.subject.score(timing, settings)
        )

    def shm_refusal(self, settings: Settings) -> str:
        needed, free = self.subject.shm_bytes(settings) * self.local_ranks, free_shm_bytes()
        refusal = ""
        if free is not None and needed > free:
            refusal = (
                f"not tried: its batches need {format_bytes(needed)} of /dev/shm, "
                f"which has {format_bytes(free)} free"
            )
        return max(self.gather(refusal))

    def guarded(self, job: Callable[[], object], max_seconds: float = math.inf) -> Outcome:
        """Run a job in a fresh copy of this process where that is possible, and else in it."""
        guard = replace(self.guard, timeout_seconds=min(self.guard.timeout_seconds, max_seconds))
        with self.around():
            if self.forks:
                outcome = run_forked(job, guard)
            else:
                outcome = run_inline(job, guard, only_workers=self.own_step)
        is_cut_off = outcome.code == "time-limit" and max_seconds < self.guard.timeout_seconds
        return replace(outcome, code="budget") if is_cut_off else outcome

    def time(self, settings: Settings, span: Span, *, forked: bool = False) -> Timing:
        """One timing, here and now."""
        device, step = None, self.make_step()
        if isinstance(step, EmulatedStep):
            step = EmulatedStep(step.seconds * self.subject.batch_scale(settings))
        if self.gpu:
            from feedrate.measure.device import Device

            device = Device(pass_moved=not self.own_step)
        return time_batches(
            lambda: self.subject.build(settings),
            span,
            step=step,
            device=device,
            count=self.subject.count,
            forked=forked,
        )


def _release_device_memory() -> None:
    """What a step had taken before it ran out stays in torch's cache otherwise."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
