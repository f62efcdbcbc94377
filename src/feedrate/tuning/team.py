"""Trials that all ranks take at the same time, so that they compete for the cores as in training.

The first rank leads: it runs the search, and announces each trial and then the result.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedrate.measure.inline import uninterrupted
from feedrate.measure.loop import EnoughSteps, Span, Step
from feedrate.records.timing import Settings, Trial
from feedrate.records.tuning import Tuning
from feedrate.tuning.ranks import Ranks
from feedrate.tuning.session import Runner


def search_together(ranks: Ranks, runner: Runner, search: Callable[[Runner], Tuning]) -> Tuning:
    team = _Team(ranks, runner)
    if ranks.rank == 0:
        return ranks.gather(search(team))[0]
    while True:
        order: Any = ranks.gather(None)[0]
        if isinstance(order, Tuning):
            return order
        team.take(*order)


@dataclass(frozen=True)
class _Team:
    ranks: Ranks
    runner: Runner

    def run(self, settings: Settings, span: Span, max_seconds: float) -> Trial | None:
        self.ranks.gather((settings, span, max_seconds))
        return self.take(settings, span, max_seconds)

    def take(self, settings: Settings, span: Span, max_seconds: float) -> Trial | None:
        """The worst rank's trial, since training goes at its pace."""
        trials = self.ranks.gather(self.runner.run(settings, span, max_seconds))
        finished = [trial for trial in trials if trial]
        if failed := [trial for trial in finished if trial.status != "ok"]:
            causes = [trial for trial in failed if trial.code != "other-rank"]
            if causes or len(finished) == len(trials):
                return (causes or failed)[0]
        if len(finished) < len(trials):
            return None
        return min(finished, key=lambda trial: trial.samples_per_second or 0)


class Lockstep:
    """Calls a user's step whole, and equally often on every rank, since it may wait for them.

    Before each step the ranks vote. One whose job has ended, for whatever reason, votes no.
    """

    def __init__(self, ranks: Ranks, step: Step) -> None:
        self._ranks, self._step = ranks, step
        self._agreed = False

    def __call__(self, batch: Any) -> None:
        with uninterrupted():
            self._agreed = self._agreed and all(self._ranks.gather(True))
            if not self._agreed:
                raise EnoughSteps("another rank has stopped", code="other-rank")
            self._step(batch)

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        self._agreed = True
        yield
        if self._agreed:
            self._ranks.gather(False)
