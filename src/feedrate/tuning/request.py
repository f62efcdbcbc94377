"""What a call of `tune` asked for, whatever kind of loader it was given."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from feedrate.measure.loop import Step
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.records.machine import Machine
from feedrate.records.timing import Settings
from feedrate.records.tuning import Tuning
from feedrate.report.progress import Progress
from feedrate.report.tuning import trial_line
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.grid import Space
from feedrate.tuning.subject import Subject
from feedrate.tuning.trials import Trials


@dataclass(frozen=True)
class Request:
    machine: Machine
    step: Step | None
    guard: Guard
    deadline: float
    """On the monotonic clock."""
    progress: bool

    @property
    def own_step(self) -> Step | None:
        """The step, if it is the user's own code."""
        return None if isinstance(self.step, EmulatedStep) else self.step

    def trials(self, subject: Subject) -> Trials:
        own_step, gpu = self.own_step is not None, bool(self.machine.gpus)
        return Trials(subject, self.guard, lambda: self.step, own_step, gpu)

    def search(self, subject: Subject, space: Space, baselines: Mapping[str, Settings]) -> Tuning:
        with Progress(enabled=self.progress) as progress:
            return tune_on_grid(
                self.trials(subject),
                space,
                baselines,
                machine=self.machine,
                budget=self.deadline - time.monotonic(),
                on_trial=lambda trial, left: progress.update(trial_line(trial), left),
            )
