"""The tuners that feedrate's own is compared with. They use its trials and its watchdog."""

import math
import time
from collections.abc import Sequence
from typing import Any

import optuna
from torch.utils.data import DataLoader

from feedrate.measure.loop import TimingSpec
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Settings, Trial
from feedrate.measure.torch_loader import worker_settings
from feedrate.measure.torch_trials import under_test
from feedrate.measure.trials import TrialRunner
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.machine import describe_machine
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.search.grid import dpt_space

optuna.logging.set_verbosity(optuna.logging.WARNING)


def trials_of(
    loader: DataLoader[Any], step: float | None = None, max_memory: int | None = None
) -> TrialRunner:
    emulated = EmulatedStep(step) if step else None
    return TrialRunner(under_test(loader, 0), JobLimits(600, max_memory), lambda: emulated)


def fastest(taken: Sequence[Trial]) -> Settings:
    return max(taken, key=lambda trial: trial.samples_per_second or 0).settings


def dpt(trials: TrialRunner) -> Sequence[Trial]:
    """Its whole grid, without the confirmation that `strategy="grid"` adds."""
    machine = describe_machine()
    space = dpt_space(machine.cpus, len(machine.gpus))
    return tune_on_grid(
        trials, space, {}, machine=machine, budget=math.inf, on_trial=lambda *_: None
    ).trials


def tpe(trials: TrialRunner, budget: float) -> Sequence[Trial]:
    """Optuna's TPE over the reference grid's range, with trials as short as feedrate's own."""
    deadline, seconds = time.monotonic() + budget, min(max(budget / 40, 0.3), 1)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    taken: list[Trial] = []
    while True:
        asked = study.ask()
        count = asked.suggest_int("workers + 1", 1, 33, log=True) - 1
        settings = worker_settings(count, 2 ** asked.suggest_int("log prefetch", 0, 3))
        # It may pass the budget until it has an answer to give.
        left = deadline - time.monotonic() if any(each.timing for each in taken) else math.inf
        span = TimingSpec(seconds, min_batches=2 * max(count, 1))
        if left <= 0 or not (trial := trials.run(settings, span, left)):
            return taken
        study.tell(asked, trial.samples_per_second or 0)
        taken.append(trial)
