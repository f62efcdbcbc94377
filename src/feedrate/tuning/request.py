"""What a call of `tune` asked for, whatever kind of loader it was given."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from feedrate.measure.loop import Step
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.records.machine import Machine
from feedrate.records.timing import Settings
from feedrate.records.tuning import Tuning
from feedrate.report.progress import Progress
from feedrate.report.tuning import trial_line
from feedrate.tuning.auto import Field, tune_by_racing
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.ranks import Ranks
from feedrate.tuning.search.space import Space
from feedrate.tuning.session import Runner
from feedrate.tuning.subject import Subject
from feedrate.tuning.team import Lockstep, search_together
from feedrate.tuning.trials import Trials

_MARGIN_SECONDS = 0.3  # For ending the last trial, and storing the result.


@dataclass(frozen=True)
class Request:
    strategy: str
    machine: Machine
    ranks: Ranks
    step: Step | None
    guard: Guard
    budget: float
    started: float
    """On the monotonic clock."""
    progress: Progress

    @property
    def own_step(self) -> bool:
        """Whether the step is the user's own code."""
        return self.step is not None and not isinstance(self.step, EmulatedStep)

    @property
    def seconds_left(self) -> float:
        return self.started + self.budget - _MARGIN_SECONDS - time.monotonic()

    def trials(self, subject: Subject) -> Trials:
        trials = Trials(
            subject,
            self.guard,
            lambda: self.step,
            own_step=self.own_step,
            gpu=bool(self.machine.gpus),
            local_ranks=self.machine.local_ranks,
            gather=self.ranks.gather,
        )
        if self.step is None or not self.own_step:
            return trials
        lockstep = Lockstep(self.ranks, self.step)
        return replace(trials, make_step=lambda: lockstep, around=lockstep.job)

    def grid(self, subject: Subject, space: Space, baselines: Mapping[str, Settings]) -> Tuning:
        return self._search(subject, partial(tune_on_grid, space=space, baselines=baselines))

    def race(self, subject: Subject, field: Field) -> Tuning:
        timeout = self.guard.timeout_seconds
        return self._search(subject, partial(tune_by_racing, field=field, timeout=timeout))

    def _search(self, subject: Subject, strategy: Callable[..., Tuning]) -> Tuning:
        def search(runner: Runner) -> Tuning:
            tuning = strategy(
                runner,
                machine=self.machine,
                budget=self.seconds_left,
                on_trial=lambda trial, left: self.progress.update(trial_line(trial), left),
            )
            notices = (*self.ranks.notices, *tuning.notices)
            return replace(tuning, notices=notices, seconds=time.monotonic() - self.started)

        return search_together(self.ranks, self.trials(subject), search)
