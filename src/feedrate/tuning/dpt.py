"""One whole grid tuning: the search, and then its winner against the baselines."""

from collections.abc import Mapping
from datetime import UTC, datetime

from feedrate.measure.loop import Span
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings, Trial
from feedrate.records.tuning import Comparison, Tuning
from feedrate.report.text import format_settings
from feedrate.tuning.confirm import (
    UNCONFIRMED,
    Confirmation,
    nothing_worked,
    relapse_notice,
    shm_notices,
)
from feedrate.tuning.search.grid import Grid
from feedrate.tuning.search.space import Space, distinct
from feedrate.tuning.session import OnTrial, Runner, Session

_ROUNDS = 4
_TRIAL_SECONDS = (0.25, 1.5)


def tune_on_grid(
    runner: Runner,
    space: Space,
    baselines: Mapping[str, Settings],
    *,
    machine: Machine,
    budget: float,
    on_trial: OnTrial,
) -> Tuning:
    grid = Grid(space)
    points = grid.remaining
    keep = _ROUNDS * (len(distinct(baselines.values())) + 1) if baselines else 0
    share = budget / (points + keep)
    seconds = min(max(share / 2, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    if share < 2 * seconds:
        grid.spread()
    span = Span(seconds, max_seconds=max(3 * seconds, share))
    session = Session(runner, lambda _: span, budget=budget, on_trial=on_trial)
    leader = _search(session, grid, keep)

    fresh = Confirmation(session, leader.settings if leader else None, baselines.values())
    if baselines:
        fresh.run(_ROUNDS)
    notices = shm_notices(session.taken)
    if grid.remaining:
        message = f"The budget ran out with {grid.remaining} of the grid's {points} points untried."
        notices.insert(0, Notice("budget", message, "Raise the budget to try them all."))
    if leader and (relapses := [t for t in fresh.failures if t.settings == leader.settings]):
        notices.append(relapse_notice(relapses[0]))
        leader = None
    if leader:
        chosen, speed = leader.settings, fresh.speed(leader.settings) or leader.samples_per_second
    elif fresh.timed:  # The grid has nothing to offer. A baseline, such as no workers, still does.
        chosen = max(fresh.timed, key=fresh.speed)
        speed = fresh.speed(chosen)
    else:
        raise nothing_worked([trial for trial in session.taken if trial.status != "ok"])

    comparisons = fresh.comparisons(chosen, baselines)
    if baselines and not fresh.timed:
        notices.append(UNCONFIRMED)
    return Tuning(
        strategy="grid",
        settings=chosen,
        kwargs={},
        samples_per_second=speed or 0,
        trials=tuple(session.taken),
        comparisons=tuple(comparisons),
        notices=(*notices, *_faster_baseline(comparisons)),
        machine=machine,
        seconds=session.seconds_spent,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _search(session: Session, grid: Grid, keep_trials: int) -> Trial | None:
    """Work through a grid, leave time for `keep_trials` more, and return the fastest trial."""
    while (settings := grid.ask()) is not None and not session.hopeless:
        wanted = keep_trials * session.seconds_for(settings)
        kept = min(wanted, session.budget / 3)
        if kept < wanted / 4 or not session.has_result:
            kept = 0  # Too little for anything to come of it, or nothing to confirm.
        if not session.affords(settings, keeping=kept):
            break
        if not (trial := session.take(settings, "search", grid.remaining - 1 + keep_trials)):
            break
        grid.tell(trial)
    good = (trial for trial in session.taken if trial.samples_per_second)
    return max(good, key=lambda trial: trial.samples_per_second or 0, default=None)


def _faster_baseline(comparisons: list[Comparison]) -> list[Notice]:
    losses = [each for each in comparisons if each.gain < 1 and not each.tie]
    if not (worst := min(losses, key=lambda each: each.gain, default=None)):
        return []
    message = f"The grid's best loses to a baseline, which is {1 / worst.gain:.2f}x as fast."
    return [Notice("baseline-wins", message, f"Prefer {format_settings(worst.settings)}.")]
