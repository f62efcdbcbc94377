"""The "grid" strategy, which is DPT's: try every point, and confirm the fastest."""

from collections.abc import Mapping
from datetime import UTC, datetime

from feedrate.measure.loop import TimingSpec
from feedrate.measure.timing import Settings, Trial, format_settings
from feedrate.notices import Notice
from feedrate.system.machine import Machine
from feedrate.tuning.result import OWN_SETTINGS, Comparison, Tuning
from feedrate.tuning.search.grid import Grid
from feedrate.tuning.search.space import Space, distinct
from feedrate.tuning.trials import (
    BudgetedTrials,
    Confirmation,
    OnTrial,
    RunsTrials,
    nothing_worked,
    shm_notices,
    unreliable_notice,
)

_ROUNDS = 4
_TRIAL_SECONDS = (0.25, 1.5)


def tune_on_grid(
    runner: RunsTrials,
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
    spec = TimingSpec(seconds, max_seconds=max(3 * seconds, share))
    trials = BudgetedTrials(runner, lambda _: spec, budget=budget, on_trial=on_trial)
    leader = _search(trials, grid, keep)

    confirmation = Confirmation(trials, leader.settings if leader else None, baselines.values())
    if baselines:
        confirmation.run(_ROUNDS)
    notices = shm_notices(trials.taken)
    if grid.remaining:
        message = f"The budget ran out with {grid.remaining} of the grid's {points} points untried."
        notices.insert(0, Notice("budget", message, "Raise the budget to try them all."))
    if leader and (failures := [t for t in confirmation.failures if t.settings == leader.settings]):
        notices.append(unreliable_notice(failures[0]))
        leader = None
    own = baselines.get(OWN_SETTINGS)
    chosen = _choose(trials, confirmation, leader, own)
    if leader and chosen == own:
        notices += confirmation.doubts(chosen)
    searched = (each.samples_per_second for each in trials.taken if each.settings == chosen)
    comparisons = confirmation.comparisons(chosen, baselines)
    return Tuning(
        strategy="grid",
        settings=chosen,
        kwargs={},
        samples_per_second=confirmation.speed(chosen) or next(filter(None, searched), 0),
        trials=tuple(trials.taken),
        comparisons=tuple(comparisons),
        notices=(*notices, *_faster_baseline(comparisons)),
        machine=machine,
        seconds=trials.seconds_spent,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _search(trials: BudgetedTrials, grid: Grid, keep_trials: int) -> Trial | None:
    """Work through a grid, leave time for `keep_trials` more, and return the fastest trial."""
    while (settings := grid.ask()) is not None and not trials.hopeless:
        wanted = keep_trials * trials.seconds_for(settings)
        kept = min(wanted, trials.budget / 3)
        if kept < wanted / 4 or not trials.has_result:
            kept = 0  # Too little for anything to come of it, or nothing to confirm.
        if not trials.affords(settings, keeping=kept):
            break
        if not (trial := trials.take(settings, "search", grid.remaining - 1 + keep_trials)):
            break
        grid.tell(trial)
    good = (trial for trial in trials.taken if trial.samples_per_second)
    return max(good, key=lambda trial: trial.samples_per_second or 0, default=None)


def _choose(
    trials: BudgetedTrials, confirmation: Confirmation, leader: Trial | None, own: Settings | None
) -> Settings:
    """The user's own settings stay, unless they fail or fresh trials have shown a gain."""
    if not trials.has_result:
        raise nothing_worked(trials.taken)
    # If the grid has nothing to offer, a baseline such as no workers still may.
    best = (
        leader.settings if leader else max(confirmation.timed, key=confirmation.speed, default=None)
    )
    has_failed = any(trial.settings == own and trial.status != "ok" for trial in trials.taken)
    if own is not None and not has_failed:
        return best if best is not None and confirmation.justifies(best, own) else own
    if best is None:
        raise nothing_worked(trials.taken)
    return best


def _faster_baseline(comparisons: list[Comparison]) -> list[Notice]:
    losses = [each for each in comparisons if each.gain < 1 and not each.tie]
    if not (worst := min(losses, key=lambda each: each.gain, default=None)):
        return []
    message = f"These settings lose to a baseline, which is {1 / worst.gain:.2f}x as fast."
    return [Notice("baseline-wins", message, f"Prefer {format_settings(worst.settings)}.")]
