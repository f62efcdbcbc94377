"""Takes trials within a budget."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Protocol

from feedrate.measure.loop import Span
from feedrate.records.timing import Settings, Trial
from feedrate.tuning.search.space import key_of

OnTrial = Callable[[Trial, float], None]
"""Told each trial, and the seconds that are probably left."""

_SAME_FAILURES = 8  # With no success, the settings are not the cause.


class Runner(Protocol):
    def run(self, settings: Settings, span: Span, max_seconds: float) -> Trial | None:
        """None if the trial was cut off at `max_seconds`, and so says nothing."""


class Session:
    def __init__(
        self,
        runner: Runner,
        span: Callable[[Settings], Span],
        *,
        budget: float = math.inf,
        predict: Callable[[Settings], float] | None = None,
        on_trial: OnTrial,
    ) -> None:
        """`predict` gives the seconds that a trial will take."""
        self.taken: list[Trial] = []
        self.budget = budget
        self._runner, self._span, self._predict, self._on_trial = runner, span, predict, on_trial
        self._started = time.monotonic()
        self._took: dict[str, float] = {}

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return self.budget - self.seconds_spent

    @property
    def has_result(self) -> bool:
        return any(trial.status == "ok" for trial in self.taken)

    @property
    def hopeless(self) -> bool:
        reasons = [trial.reason for trial in self.taken[-_SAME_FAILURES:]]
        return not self.has_result and len(reasons) == _SAME_FAILURES and len(set(reasons)) == 1

    def seconds_for(self, settings: Settings) -> float:
        """How long a trial will probably take."""
        if known := self._took.get(key_of(settings)):
            return known
        if self._predict:
            return self._predict(settings)
        return statistics.median(self._took.values() or [self._span(settings).seconds])

    def affords(self, settings: Settings, *, keeping: float = 0) -> bool:
        """With neither a result nor a prediction to give, a first trial is always afforded."""
        if not self.taken and not self._predict:
            return True
        return self.seconds_for(settings) + keeping <= self.seconds_left

    def take(
        self, settings: Settings, stage: Literal["search", "confirm"], to_come: float
    ) -> Trial | None:
        """One trial, or None if the budget ended it. `to_come` is the likely number after it."""
        started = time.monotonic()
        limit = self.seconds_left if self.has_result or self._predict else math.inf
        if limit <= 0 or not (trial := self._runner.run(settings, self._span(settings), limit)):
            return None
        self.taken.append(trial := replace(trial, settings=settings, stage=stage))
        if trial.status == "ok":
            self._took[key_of(settings)] = time.monotonic() - started
        left = min(self.seconds_left, to_come * self.seconds_for(settings))
        self._on_trial(trial, max(left, 0))
        return trial
