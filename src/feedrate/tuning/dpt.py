"""The "grid" strategy, which is DPT's: try every point, and confirm the fastest."""

from collections.abc import Mapping
from datetime import UTC, datetime

from feedrate.measure.loop import TimingSpec
from feedrate.measure.timing import Settings, Trial, format_settings
from feedrate.notices import Notice
from feedrate.system.machine import Machine
from feedrate.tuning.result import Comparison, Tuning
from feedrate.tuning.search.grid import Grid
from feedrate.tuning.search.space import Space, distinct
from feedrate.tuning.trials import (
    UNCONFIRMED,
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
    if leader:
        chosen, speed = (
            leader.settings,
            confirmation.speed(leader.settings) or leader.samples_per_second,
        )
    elif (
        confirmation.timed
    ):  # The grid has nothing to offer. A baseline, such as no workers, still does.
        chosen = max(confirmation.timed, key=confirmation.speed)
        speed = confirmation.speed(chosen)
    else:
        raise nothing_worked(trials.taken)

    comparisons = confirmation.comparisons(chosen, baselines)
    if baselines and not confirmation.timed:
        notices.append(UNCONFIRMED)
    return Tuning(
        strategy="grid",
        settings=chosen,
        kwargs={},
        samples_per_second=speed or 0,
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


def _faster_baseline(comparisons: list[Comparison]) -> list[Notice]:
    losses = [each for each in comparisons if each.gain < 1 and not each.tie]
    if not (worst := min(losses, key=lambda each: each.gain, default=None)):
        return []
    message = f"The grid's best loses to a baseline, which is {1 / worst.gain:.2f}x as fast."
    return [Notice("baseline-wins", message, f"Prefer {format_settings(worst.settings)}.")]
