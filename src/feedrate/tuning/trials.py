"""The trials of a search: kept within its budget, run on all ranks, and confirmed in turns."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from feedrate.errors import RunError
from feedrate.measure.experiment import Experiment
from feedrate.measure.loop import TimingSpec
from feedrate.measure.session import Session
from feedrate.measure.stats import SMALLEST_DIFFERENCE, SpeedRatio
from feedrate.measure.timing import Settings, Trial, format_settings
from feedrate.measure.trials import LoaderUnderTest, TrialRunner
from feedrate.notices import Notice
from feedrate.tuning.result import OWN_SETTINGS, Comparison, Tuning
from feedrate.tuning.search.space import key_of
from feedrate.tuning.view import trial_line

OnTrial = Callable[[Trial, float], None]
"""Called with each trial, and the seconds that are probably left."""

_SAME_FAILURES = 8  # After so many and no success, the settings are not the cause.


class RunsTrials(Protocol):
    """`measure.trials.TrialRunner`, or a simulated machine."""

    def run(self, settings: Settings, spec: TimingSpec, max_seconds: float) -> Trial: ...


def run_search(
    session: Session, loader: LoaderUnderTest, strategy: Callable[..., Tuning]
) -> Tuning:
    """Run `tune_by_racing` or `tune_on_grid`, and return its result on every rank.

    All ranks take each trial at the same time, so that they compete for the CPUs as in training.
    The first rank searches, and announces each trial and then the result.
    """
    ranks, runner = session.ranks, session.runner(loader)
    if ranks.rank:
        nothing: Any = None
        while not isinstance(order := ranks.broadcast(nothing), Tuning):
            runner.run(*order)
        return order
    tuning = strategy(
        _AnnouncingRunner(runner),
        machine=session.machine,
        budget=session.seconds_left,
        on_trial=lambda trial, left: session.progress.update(trial_line(trial), left),
    )
    notices = (*ranks.notices, *tuning.notices)
    return ranks.broadcast(replace(tuning, notices=notices, seconds=session.seconds_spent))


@dataclass(frozen=True)
class _AnnouncingRunner:
    runner: TrialRunner

    def run(self, settings: Settings, spec: TimingSpec, max_seconds: float) -> Trial:
        self.runner.ranks.broadcast((settings, spec, max_seconds))
        return self.runner.run(settings, spec, max_seconds)


class BudgetedTrials:
    """Takes trials, keeps them, and knows whether there is time for another."""

    def __init__(
        self,
        runner: RunsTrials,
        spec: Callable[[Settings], TimingSpec],
        *,
        budget: float = math.inf,
        predict: Callable[[Settings], float] | None = None,
        on_trial: OnTrial,
    ) -> None:
        """`predict` gives the seconds that a trial will take."""
        self.taken: list[Trial] = []
        self.budget = budget
        self._runner, self._spec, self._predict, self._on_trial = runner, spec, predict, on_trial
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
        """Whether every trial fails in the same way, whatever its settings."""
        reasons = [trial.reason for trial in self.taken[-_SAME_FAILURES:]]
        return not self.has_result and len(reasons) == _SAME_FAILURES and len(set(reasons)) == 1

    def seconds_for(self, settings: Settings) -> float:
        """How long a trial will probably take."""
        if known := self._took.get(key_of(settings)):
            return known
        if self._predict:
            return self._predict(settings)
        return statistics.median(self._took.values() or [self._spec(settings).seconds])

    def affords(self, settings: Settings, *, keeping: float = 0) -> bool:
        """Whether a trial fits and leaves `keeping` seconds. A blind first trial always does."""
        if not self.taken and not self._predict:
            return True
        return self.seconds_for(settings) + keeping <= self.seconds_left

    def take(
        self, settings: Settings, stage: Literal["search", "confirm"], to_come: float
    ) -> Trial | None:
        """Run a trial. None if the budget ended it. `to_come` is the likely number after it."""
        started = time.monotonic()
        limit = self.seconds_left if self.has_result or self._predict else math.inf
        if limit <= 0:
            return None
        trial = self._runner.run(settings, self._spec(settings), limit)
        if trial.code == "budget":
            return None
        self.taken.append(trial := replace(trial, settings=settings, stage=stage))
        if trial.status == "ok":
            self._took[key_of(settings)] = time.monotonic() - started
        left = min(self.seconds_left, to_come * self.seconds_for(settings))
        self._on_trial(trial, max(left, 0))
        return trial


class Confirmation:
    """Times a search's winner again, in turns with its rivals.

    The best of many noisy trials is biased upwards, so a search's own figure proves nothing.
    """

    def __init__(
        self, trials: BudgetedTrials, winner: Settings | None, rivals: Iterable[Settings]
    ) -> None:
        """The rivals come in the order in which they matter."""
        self.winner = winner
        self.failures: list[Trial] = []
        self._trials = trials
        self._settings = {key_of(each): each for each in (winner, *rivals) if each is not None}
        self._experiment = Experiment(dict.fromkeys(self._settings, ()))

    @property
    def timed(self) -> list[Settings]:
        return [each for each in self._settings.values() if self.rounds_of(each)]

    def run(
        self,
        rounds: int,
        is_settled: Callable[[Settings], bool] = lambda _: False,
        *,
        deciding_rounds: int = 2,
    ) -> None:
        """Go on until each rival has failed, is settled, or no longer fits the budget.

        Lesser rivals get only the time that the winner and the first rival can spare from
        `deciding_rounds` rounds of their own.
        """
        experiment, trials = self._experiment, self._trials
        for number, turns in experiment.rounds(rounds):
            for place, key in enumerate(turns):
                leader, settings = experiment.running[0], self._settings[key]
                kept = self._seconds_to_keep(number, turns, place, deciding_rounds)
                to_come = len(experiment.running) * min(rounds - number + 0.5, 2)
                is_affordable = trials.affords(settings, keeping=kept)
                trial = trials.take(settings, "confirm", to_come) if is_affordable else None
                if trial and trial.samples_per_second:
                    experiment.record(key, trial.samples_per_second)
                elif trial:
                    self.failures.append(trial)
                    experiment.disqualify(key)
                elif key == leader and number > 1:
                    return
                else:
                    experiment.retire(key)
            for key in experiment.running[1:]:
                if is_settled(self._settings[key]):
                    experiment.retire(key)
            if len(experiment.running) < 2:
                return

    def _seconds_to_keep(
        self, number: int, turns: list[str], place: int, deciding_rounds: int
    ) -> float:
        """Return the time for the later trials that this one must leave room for."""
        running, pair = self._experiment.running, list(self._settings)[:2]
        if number == 1 and place > 1:  # A lesser rival joins only if all get a second round.
            last_round = {key: 2 for key in turns[: place + 1] if key in running}
        else:
            last_round = {running[0]: number} if running[0] in turns[place + 1 :] else {}
        if turns[place] not in pair and running[:2] == pair:
            last_round |= {key: max(last_round.get(key, 0), deciding_rounds) for key in pair}
        return sum(
            self._trials.seconds_for(self._settings[key])
            for key, last in last_round.items()
            for _ in range(len(self._experiment.speeds(key)) + (key == turns[place]), last)
        )

    def rounds_of(self, settings: Settings) -> int:
        return len(self._experiment.speeds(key_of(settings)))

    def speed(self, settings: Settings) -> float:
        return self._experiment.median(key_of(settings)) or 0

    def ratio(self, first: Settings, second: Settings) -> SpeedRatio | None:
        return self._experiment.ratio(key_of(first), key_of(second))

    def comparisons(self, chosen: Settings, baselines: Mapping[str, Settings]) -> list[Comparison]:
        return [
            Comparison(
                name,
                each,
                self.speed(each),
                gain.value,
                (gain.low, gain.high),
                tie=not gain.differs,
                rounds=min(self.rounds_of(chosen), self.rounds_of(each)),
            )
            for name, each in baselines.items()
            if (gain := self.ratio(chosen, each))
        ]

    def justifies(self, settings: Settings, own: Settings) -> bool:
        """Whether `settings` have proved better than the user's own."""
        compared = self.comparisons(settings, {OWN_SETTINGS: own})
        return any(each.justifies(settings) for each in compared)

    def is_open(self, own: Settings) -> bool:
        """Whether the winner looks better than the user's own settings, and has not proved it."""
        winner = self.winner
        if winner is None or winner == own or self.justifies(winner, own):
            return False
        if not (gain := self.ratio(winner, own)):
            return False
        saves = winner.get("num_workers", 0) < own.get("num_workers", 0)
        return gain.value >= (1 - SMALLEST_DIFFERENCE / 2 if saves else 1 + SMALLEST_DIFFERENCE)

    def doubts(self, own: Settings) -> list[Notice]:
        """Name a winner that may be better than the user's own settings, which stay."""
        if self.winner is None or self.winner == own:
            return []
        name = format_settings(self.winner)
        remedy = "Your settings stay. Raise the budget to find out."
        if not (gain := self.ratio(self.winner, own)):
            message = f"{name} looked best, but no time was left to compare it with your settings."
            return [Notice("unconfirmed", message, remedy)]
        message = (
            f"{name} may be better, but was within the noise: {gain.value:.2f}x as fast "
            f"({gain.low:.2f} to {gain.high:.2f})."
        )
        return [Notice("undecided", message, remedy)] * self.is_open(own)


def unreliable_notice(trial: Trial) -> Notice:
    message = f"{format_settings(trial.settings)} led, but went wrong when timed again"
    return Notice("unreliable", f"{message}: {trial.reason}")


def shm_notices(taken: Sequence[Trial]) -> list[Notice]:
    messages = [f"{format_settings(t.settings)} was {t.reason}." for t in taken if t.code == "shm"]
    return [Notice("shm", each, "In Docker, --shm-size sets its size.") for each in messages[:1]]


def nothing_worked(taken: Sequence[Trial]) -> RunError:
    if not (first := next((trial for trial in taken if trial.status != "ok"), None)):
        return RunError("no trial could be finished within the budget. Raise it.")
    remedy = ". Raise the timeout if it is only slow." if first.code == "time-limit" else ""
    return RunError(
        f"no trial worked. With {format_settings(first.settings)}: {first.reason}{remedy}"
    )
