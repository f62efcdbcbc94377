"""Drives a search within a budget, and times its best settings again."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from feedrate.measure.loop import Span
from feedrate.records.timing import Settings, Trial
from feedrate.tuning.grid import Grid
from feedrate.tuning.trials import Trials

OnTrial = Callable[[Trial, float], None]
"""Told each trial, and the seconds that are probably left."""

_SAME_FAILURES = 8  # With no success, the settings are not the cause.


class Session:
    def __init__(
        self, trials: Trials, span: Span, *, budget: float = math.inf, on_trial: OnTrial
    ) -> None:
        self.taken: list[Trial] = []
        self._trials = trials
        self._span = span
        self._on_trial = on_trial
        self._started = time.monotonic()
        self._deadline = self._started + budget

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def search(self, grid: Grid, *, keep_trials: int = 0, give_up_on_hang: bool = False) -> None:
        """Work through a grid. `keep_trials` is how many trials to leave time for afterwards."""
        while (settings := grid.ask()) is not None:
            reserve = min(keep_trials * self._pace(), (self._deadline - self._started) / 3)
            if reserve < keep_trials * self._pace() / 4:
                reserve = 0  # Too little for anything to come of it.
            if self.taken and self.seconds_left - reserve * bool(self.best()) < self._pace():
                return
            trial = self._take(settings, grid.remaining - 1 + keep_trials, confirming=False)
            grid.tell(trial)
            hopeless = [each.reason for each in self.taken].count(trial.reason) >= _SAME_FAILURES
            if (hopeless or (give_up_on_hang and trial.status == "timeout")) and not self.best():
                return

    def confirm(self, candidates: Sequence[Settings], rounds: int) -> list[list[float]]:
        """Each candidate's fresh scores, taken in turns. One that fails is out, with none.

        The best of many noisy trials is too high, so a search's own figure proves nothing.
        """
        scores: list[list[float]] = [[] for _ in candidates]
        alive = list(range(len(candidates)))
        for done in range(rounds):
            if self.seconds_left < len(alive) * self._pace():
                break
            for turn, index in enumerate(alive[::-1] if done % 2 else alive[:]):
                to_come = (rounds - done) * len(alive) - turn - 1
                trial = self._take(candidates[index], to_come, confirming=True)
                if trial.samples_per_second is None:
                    alive.remove(index)
                    scores[index].clear()
                else:
                    scores[index].append(trial.samples_per_second)
        return scores

    def best(self, count: int = 1) -> list[Trial]:
        """The fastest trials of the search, the fastest first."""
        good = [trial for trial in self.taken if trial.status == "ok" and trial.stage == "search"]
        return sorted(good, key=lambda trial: -(trial.samples_per_second or 0))[:count]

    def _take(self, settings: Settings, to_come: int, *, confirming: bool) -> Trial:
        # A trial that has begun may pass the budget a little, and further if it is the only hope.
        limit = max(self.seconds_left, 0) + 2 * self._span.seconds + 3 if self.best() else math.inf
        trial = self._trials.run(settings, self._span, limit)
        self.taken.append(replace(trial, stage="confirm") if confirming else trial)
        self._on_trial(self.taken[-1], max(0.0, min(self.seconds_left, to_come * self._pace())))
        return trial

    def _pace(self) -> float:
        """How long a trial takes."""
        totals = [trial.timing.total_seconds for trial in self.taken if trial.timing]
        return statistics.median(totals) + 0.1 if totals else self._span.seconds
