"""One whole automatic tuning: the race, the confirmation, and the choice."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from feedrate.measure.loop import Span
from feedrate.measure.stats import SMALLEST_DIFFERENCE, differs
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS, Offer, Tuning
from feedrate.report.text import format_settings
from feedrate.tuning.confirm import (
    UNCONFIRMED,
    Confirmation,
    nothing_worked,
    relapse_notice,
    shm_notices,
)
from feedrate.tuning.search.model import Model
from feedrate.tuning.search.race import Race, plain_cost
from feedrate.tuning.search.space import distinct
from feedrate.tuning.session import OnTrial, Runner, Session

_TRIAL_SECONDS = (0.3, 1.0)
_OVERHEAD_SECONDS = 0.15  # Of starting and ending a trial.
_ROUNDS, _MOST_ROUNDS = 3, 5
_INERTIA = 0.02  # What other settings must be worth more, to replace the user's own.
_NARROW = 1.1  # A tie within this ratio hides nothing that matters.
_CUT_SHORT = Notice(
    "budget",
    "The budget ended the search while other settings could still win.",
    "Raise it to time them.",
)

Limit = Callable[[Settings], Notice]
"""Explains why some settings are out of reach."""


@dataclass(frozen=True)
class Field:
    """The settings that an automatic tuning considers."""

    entrants: Sequence[Settings]
    """Those that it may choose."""
    baselines: Mapping[str, Settings] = field(default_factory=dict)
    offers: Mapping[str, Sequence[Settings]] = field(default_factory=dict)
    """Those that it may only offer, under the option that each would need."""
    beyond: Mapping[Limit, Sequence[Settings]] = field(default_factory=dict)
    """Those that it must not try, under the limit that each passes."""
    model: Model | None = None
    cost: Callable[[Settings], float] = plain_cost


def tune_by_racing(
    runner: Runner,
    field: Field,
    *,
    machine: Machine,
    budget: float,
    timeout: float = math.inf,
    on_trial: OnTrial,
) -> Tuning:
    session = _session(runner, field.model, budget, timeout, on_trial)
    aside = [each for group in (*field.offers.values(), *field.beyond.values()) for each in group]
    baselines = list(field.baselines.values())
    race = Race(field.entrants, onlookers=[*baselines, *aside], model=field.model, cost=field.cost)
    run_race(session, race, baselines)
    cut_short = race.ask() is not None and not session.hopeless

    fresh, offered = _confirm(session, race, field)
    relapses = [trial for trial in fresh.failures if trial.settings == fresh.winner]
    if relapses:
        fresh, offered = _confirm(session, race, field)
    notices = [_CUT_SHORT] if cut_short and race.ask() is not None else []
    notices += map(relapse_notice, relapses)

    own = field.baselines.get(OWN_SETTINGS)
    chosen = _choose(race, fresh, field, own)
    if chosen is None or (session.taken and not session.has_result):
        raise nothing_worked([trial for trial in session.taken if trial.status != "ok"])
    notices += _gaps(session, fresh, chosen, own)
    notices += [
        explain(min(better, key=field.cost))
        for explain, points in field.beyond.items()
        if (better := _much_better(race, points, chosen))
    ]
    return Tuning(
        strategy="auto",
        settings=chosen,
        kwargs={},
        samples_per_second=fresh.speed(chosen) or race.speed(chosen),
        trials=tuple(session.taken),
        comparisons=tuple(fresh.comparisons(chosen, field.baselines)),
        notices=(*notices, *shm_notices(session.taken)),
        machine=machine,
        seconds=session.seconds_spent,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        offers=tuple(
            Offer(option, each, fresh.speed(each), gain.value, (gain.low, gain.high))
            for option, each in offered.items()
            if (gain := fresh.ratio(each, chosen)) and gain.value > 1 and differs(gain)
        ),
        profile=field.model.profile if field.model else None,
    )


def run_race(
    session: Session,
    race: Race,
    baselines: Sequence[Settings] = (),
    give_up: Callable[[], bool] = lambda: False,
) -> None:
    """Leaves time to confirm the winner against the baselines: one round, or three if cheap."""

    def affordable(settings: Settings) -> bool:
        contenders = distinct([settings, *baselines]) if session.has_result or baselines else []
        one_round = sum(filter(math.isfinite, map(session.seconds_for, contenders)))
        kept = max(one_round, min(_ROUNDS * one_round, 0.4 * session.budget))
        return session.affords(settings, keeping=min(kept, 0.8 * session.budget))

    while not (session.hopeless or give_up()) and (settings := race.ask(affordable)) is not None:
        to_come = race.remaining / 2 + _ROUNDS * len(baselines)
        if not (trial := session.take(settings, "search", to_come)):
            return
        race.tell(trial)


def _session(
    runner: Runner, model: Model | None, budget: float, timeout: float, on_trial: OnTrial
) -> Session:
    seconds = min(max(budget / 40, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    if model is None:
        span = Span(seconds, max_seconds=max(3 * seconds, budget / 20))
        return Session(runner, lambda _: span, budget=budget, on_trial=on_trial)
    seconds *= min(max(model.variation, 1), 2)  # Uneven batches need longer to average out.

    def two_rounds(settings: Settings) -> int:
        return 2 * max(int(settings["num_workers"]), 1)

    def predict(settings: Settings) -> float:
        expected = model.seconds_for(settings, two_rounds(settings), seconds) + _OVERHEAD_SECONDS
        return expected if expected < timeout else math.inf  # It would be taken for a hang.

    return Session(
        runner,
        lambda settings: Span(seconds, min_batches=two_rounds(settings)),
        budget=budget,
        predict=predict,
        on_trial=on_trial,
    )


def _confirm(
    session: Session, race: Race, field: Field
) -> tuple[Confirmation, dict[str, Settings]]:
    """Time the race's winner against the baselines, and against the best offer of each kind."""
    winner, searched = race.winner(), len(session.taken)
    offered = {
        option: best
        for option, points in field.offers.items()
        if winner is not None and (best := race.best_of(_much_better(race, points, winner)))
    }
    fresh = Confirmation(session, winner, [*field.baselines.values(), *offered.values()])
    fresh.run(_MOST_ROUNDS, lambda rival: _is_settled(session, fresh, rival))
    for trial in session.taken[searched:]:
        race.tell(trial)
    return fresh, offered


def _much_better(race: Race, points: Sequence[Settings], than: Settings) -> list[Settings]:
    gains = race.advantages(points, than)
    return [each for each, gain in zip(points, gains, strict=True) if gain >= SMALLEST_DIFFERENCE]


def _is_settled(session: Session, fresh: Confirmation, rival: Settings) -> bool:
    """A clear loser is timed again only for a narrower interval, and only if that is cheap."""
    if not (fresh.timed and (gain := fresh.ratio(fresh.timed[0], rival))):
        return True
    if len(fresh.scores(rival)) < _ROUNDS:
        far_behind = gain.low > 1.5
        return far_behind and session.seconds_for(rival) > min(session.budget / 30, 2)
    return differs(gain) or max(gain.high, 1 / gain.low) < _NARROW


def _choose(race: Race, fresh: Confirmation, field: Field, own: Settings | None) -> Settings | None:
    """All trials count. The user's own settings stay unless others are cheaper or faster."""
    eligible = [each for each in fresh.timed if each in field.entrants or each == own]
    if fresh.winner is not None:  # Even if there was no time to confirm it.
        eligible.append(fresh.winner)
    best = race.best_of(eligible)
    if best is None or own is None or own not in eligible:
        return best
    gain, (advantage,) = fresh.ratio(best, own), race.advantages([best], own)
    if gain and gain.value < 1 and differs(gain):
        return own
    borne_out = not gain or gain.value >= 1 + SMALLEST_DIFFERENCE
    needed = _INERTIA if borne_out else 2 * SMALLEST_DIFFERENCE
    return best if field.cost(best) < field.cost(own) or advantage > needed else own


def _gaps(
    session: Session, fresh: Confirmation, chosen: Settings, own: Settings | None
) -> list[Notice]:
    """What the budget left unmeasured."""
    if not any(trial.settings == chosen and trial.status == "ok" for trial in session.taken):
        message = (
            f"No trial of {format_settings(chosen)} fitted into the budget, so the settings and "
            "their speed are a prediction from the probe."
        )
        return [Notice("predicted", message, "Raise the budget to measure them.")]
    failed = any(trial.settings == own for trial in fresh.failures)
    return (
        [UNCONFIRMED] if own and chosen != own and not (failed or fresh.ratio(chosen, own)) else []
    )
