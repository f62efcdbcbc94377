"""The "auto" strategy: race the likely settings, confirm the winner, and choose."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from feedrate.measure.loop import TimingSpec
from feedrate.measure.stats import SMALLEST_DIFFERENCE
from feedrate.measure.timing import Settings, format_settings
from feedrate.notices import Notice
from feedrate.system.machine import Machine
from feedrate.tuning.result import OWN_SETTINGS, Offer, Tuning
from feedrate.tuning.search.prior import Prior
from feedrate.tuning.search.race import Race, plain_cost
from feedrate.tuning.search.space import distinct
from feedrate.tuning.trials import (
    BudgetedTrials,
    Confirmation,
    OnTrial,
    RunsTrials,
    nothing_worked,
    shm_notices,
    unreliable_notice,
)

_TRIAL_SECONDS = (0.3, 1.0)
_OVERHEAD_SECONDS = 0.15  # Of starting and ending a trial.
_ROUNDS, _MOST_ROUNDS = 3, 5
_OPEN_ROUNDS = 4  # More, while it is open whether the user's own settings should change.
_DECIDING_ROUNDS = 4  # Under 10% of noise, two rounds often cannot show even a fivefold gain.
_WIDEST_TIE = 1.1  # A tie within this ratio hides nothing that matters.
_CUT_SHORT = Notice(
    "budget",
    "The budget ended the search while other settings could still win.",
    "Raise it to time them.",
)

LimitNotice = Callable[[Settings], Notice]
"""Explains why some settings are out of reach."""


@dataclass(frozen=True)
class Candidates:
    """The settings that an automatic tuning considers."""

    choices: Sequence[Settings]
    """The settings that it may choose."""
    baselines: Mapping[str, Settings] = field(default_factory=dict)
    offers: Mapping[str, Sequence[Settings]] = field(default_factory=dict)
    """Those that it may only offer, under the option that each would need."""
    over_limit: Mapping[LimitNotice, Sequence[Settings]] = field(default_factory=dict)
    """Those that it must not try, under the limit that each passes."""
    prior: Prior | None = None
    cost: Callable[[Settings], float] = plain_cost


def tune_by_racing(
    runner: RunsTrials,
    candidates: Candidates,
    *,
    machine: Machine,
    budget: float,
    timeout: float = math.inf,
    on_trial: OnTrial,
) -> Tuning:
    trials = _budgeted_trials(runner, candidates.prior, budget, timeout, on_trial)
    not_chosen = [
        each
        for group in (*candidates.offers.values(), *candidates.over_limit.values())
        for each in group
    ]
    baselines = list(candidates.baselines.values())
    race = Race(
        candidates.choices,
        observed=[*baselines, *not_chosen],
        prior=candidates.prior,
        cost=candidates.cost,
    )
    run_race(trials, race, baselines, rounds=_rounds_to_keep(candidates.prior))
    cut_short = race.ask() is not None and not trials.hopeless

    confirmation, offered = _confirm(trials, race, candidates)
    failures = [trial for trial in confirmation.failures if trial.settings == confirmation.winner]
    if failures:
        confirmation, offered = _confirm(trials, race, candidates)
    notices = [_CUT_SHORT] if cut_short and race.ask() is not None else []
    notices += map(unreliable_notice, failures)

    own = candidates.baselines.get(OWN_SETTINGS)
    chosen = _choose(race, confirmation, candidates, own)
    if chosen is None or (trials.taken and not trials.has_result):
        raise nothing_worked(trials.taken)
    notices += _unproved_notices(trials, race, confirmation, chosen, own)
    notices += [
        explain(min(better, key=candidates.cost))
        for explain, points in candidates.over_limit.items()
        if (better := _much_better(race, points, chosen))
    ]
    return Tuning(
        strategy="auto",
        settings=chosen,
        kwargs={},
        samples_per_second=confirmation.speed(chosen) or _searched_speed(trials, race, chosen),
        trials=tuple(trials.taken),
        comparisons=tuple(confirmation.comparisons(chosen, candidates.baselines)),
        notices=(*notices, *shm_notices(trials.taken)),
        machine=machine,
        seconds=trials.seconds_spent,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        offers=tuple(
            Offer(option, each, confirmation.speed(each), gain.value, (gain.low, gain.high))
            for option, each in offered.items()
            if (gain := confirmation.ratio(each, chosen)) and gain.is_gain
        ),
        profile=candidates.prior.profile if candidates.prior else None,
    )


def run_race(
    trials: BudgetedTrials,
    race: Race,
    baselines: Sequence[Settings] = (),
    give_up: Callable[[], bool] = lambda: False,
    rounds: int = _ROUNDS,
) -> None:
    """Take the race's trials, and leave time to confirm its winner.

    That is `rounds` against the first baseline. The others get two, or three if they are cheap.
    """

    def affordable(settings: Settings) -> bool:
        contenders = distinct([settings, *baselines]) if trials.has_result or baselines else []
        seconds = [*filter(math.isfinite, map(trials.seconds_for, contenders))]
        kept = max(2 * sum(seconds), min(_ROUNDS * sum(seconds), 0.4 * trials.budget))
        if baselines:
            kept = max(kept, rounds * sum(seconds[:2]))
        return trials.affords(settings, keeping=min(kept, 0.8 * trials.budget))

    while not (trials.hopeless or give_up()) and (settings := race.ask(affordable)) is not None:
        to_come = race.remaining / 2 + _ROUNDS * len(baselines)
        if not (trial := trials.take(settings, "search", to_come)):
            return
        race.tell(trial)


def _rounds_to_keep(prior: Prior | None) -> int:
    """Short trials of uneven batches vary so much that three rounds can miss a threefold gain."""
    return _MOST_ROUNDS if prior and prior.variation > 1 else _ROUNDS


def _budgeted_trials(
    runner: RunsTrials, prior: Prior | None, budget: float, timeout: float, on_trial: OnTrial
) -> BudgetedTrials:
    seconds = min(max(budget / 40, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    if prior is None:
        spec = TimingSpec(seconds, max_seconds=max(3 * seconds, budget / 20))
        return BudgetedTrials(runner, lambda _: spec, budget=budget, on_trial=on_trial)
    seconds *= min(max(prior.variation, 1), 2)  # Uneven batches need longer to average out.

    def two_rounds(settings: Settings) -> int:
        return 2 * max(int(settings["num_workers"]), 1)

    def predict(settings: Settings) -> float:
        expected = prior.seconds_for(settings, two_rounds(settings), seconds) + _OVERHEAD_SECONDS
        return expected if expected < timeout else math.inf  # It would be taken for a hang.

    return BudgetedTrials(
        runner,
        lambda settings: TimingSpec(seconds, min_batches=two_rounds(settings)),
        budget=budget,
        predict=predict,
        on_trial=on_trial,
    )


def _confirm(
    trials: BudgetedTrials, race: Race, candidates: Candidates
) -> tuple[Confirmation, dict[str, Settings]]:
    """Time the race's winner against the baselines, and against the best offer of each kind."""
    winner, searched = race.winner(), len(trials.taken)
    offered = {
        option: best
        for option, points in candidates.offers.items()
        if winner is not None and (best := race.best_of(_much_better(race, points, winner)))
    }
    own = candidates.baselines.get(OWN_SETTINGS)
    rivals = [*([] if own is None else [own]), *offered.values(), *candidates.baselines.values()]
    confirmation = Confirmation(trials, winner, rivals)

    def is_settled(rival: Settings) -> bool:
        if confirmation.rounds_of(rival) < _MOST_ROUNDS and not _is_settled(
            trials, confirmation, rival
        ):
            return False
        return rival != own or not confirmation.is_open(rival)

    kept = max(_rounds_to_keep(candidates.prior), _DECIDING_ROUNDS)
    deciding = 2 if own in (None, winner) else kept
    confirmation.run(_MOST_ROUNDS + _OPEN_ROUNDS, is_settled, deciding_rounds=deciding)
    for trial in trials.taken[searched:]:
        race.tell(trial)
    return confirmation, offered


def _searched_speed(trials: BudgetedTrials, race: Race, settings: Settings) -> float:
    """What the search measured, or else what it predicts."""
    speeds = [t.samples_per_second for t in trials.taken if t.settings == settings]
    return statistics.median([*filter(None, speeds)] or [race.speed(settings)])


def _much_better(race: Race, points: Sequence[Settings], than: Settings) -> list[Settings]:
    gains = race.advantages(points, than)
    return [each for each, gain in zip(points, gains, strict=True) if gain >= SMALLEST_DIFFERENCE]


def _is_settled(trials: BudgetedTrials, confirmation: Confirmation, rival: Settings) -> bool:
    """A clear loser is timed again only for a narrower interval, and only if that is cheap."""
    if not (confirmation.timed and (gain := confirmation.ratio(confirmation.timed[0], rival))):
        return confirmation.rounds_of(rival) != 1  # One round shows no spread.
    if confirmation.rounds_of(rival) < _ROUNDS:
        far_behind = gain.low > 1.5
        return far_behind and trials.seconds_for(rival) > min(trials.budget / 30, 2)
    return gain.is_settled(widest_tie=_WIDEST_TIE)


def _choose(
    race: Race, confirmation: Confirmation, candidates: Candidates, own: Settings | None
) -> Settings | None:
    """The user's own settings stay, unless they fail or fresh trials have shown a gain."""
    eligible = [each for each in confirmation.timed if each in candidates.choices]
    if own is not None and race.best_of([own]):
        shown = [each for each in eligible if confirmation.justifies(each, own)]
        return race.best_of(shown) or own
    if confirmation.winner is not None:  # Even if there was no time to confirm it.
        eligible.append(confirmation.winner)
    return race.best_of(eligible)


def _unproved_notices(
    trials: BudgetedTrials,
    race: Race,
    confirmation: Confirmation,
    chosen: Settings,
    own: Settings | None,
) -> list[Notice]:
    """What the budget left unmeasured or undecided."""
    notices, winner = [], confirmation.winner
    if not any(trial.settings == chosen and trial.status == "ok" for trial in trials.taken):
        message = (
            f"No trial of {format_settings(chosen)} fitted into the budget, so their speed is a "
            "prediction from the probe."
        )
        notices.append(Notice("predicted", message, "Raise the budget to measure it."))
    if chosen == own and winner is not None and race.best_of([winner]):
        notices += confirmation.doubts(chosen)
    return notices
