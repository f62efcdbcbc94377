"""Turns settings into a trial, whatever goes wrong with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from feedrate.measure.inline import run_inline
from feedrate.measure.loop import Span, Step, time_batches
from feedrate.measure.machine import free_shm_bytes
from feedrate.measure.outcome import Guard, Outcome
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

    @property
    def forks(self) -> bool:
        return can_fork() and not self.own_step

    def run(self, settings: Settings, span: Span, max_seconds: float = float("inf")) -> Trial:
        needed, free = self.subject.shm_bytes(settings), free_shm_bytes()
        if free is not None and needed > free:
            reason = (
                f"not tried: its batches need {format_bytes(needed)} of /dev/shm, "
                f"which has {format_bytes(free)} free"
            )
            return Trial(settings, "memory", reason=reason)
        # Slow batches end the timing early, well before they would be taken for a hang.
        patience = min(span.max_seconds, self.guard.timeout_seconds / 3, max_seconds / 3)
        span = replace(span, queue=self.subject.queue(settings), max_seconds=patience)
        outcome = self.guarded(lambda: self.time(settings, span), max_seconds)
        timing = outcome.timing()
        score = self.subject.score(timing) if timing else None
        return Trial(settings, outcome.status, timing, outcome.reason, score)

    def guarded(self, job: Callable[[], object], max_seconds: float = float("inf")) -> Outcome:
        """Run a job in a fresh copy of this process where that is possible, and else in it."""
        guard = replace(self.guard, timeout_seconds=min(self.guard.timeout_seconds, max_seconds))
        if self.forks:
            return run_forked(job, guard)
        return run_inline(job, guard, only_workers=self.own_step)

    def time(self, settings: Settings, span: Span) -> Timing:
        """One timing, here and now."""
        device = None
        if self.gpu:
            from feedrate.measure.device import Device

            device = Device(pass_moved=not self.own_step)
        return time_batches(
            lambda: self.subject.build(settings),
            span,
            step=self.make_step(),
            device=device,
            count=self.subject.count,
        )
