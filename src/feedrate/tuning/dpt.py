"""One whole grid tuning: the search, and then its winner against the baselines."""

import statistics
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from feedrate.errors import RunError
from feedrate.measure.loop import Span
from feedrate.measure.stats import differs, speed_ratio
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings, Trial
from feedrate.records.tuning import Comparison, Tuning
from feedrate.report.text import format_settings
from feedrate.tuning.grid import Grid, Space
from feedrate.tuning.session import OnTrial, Session
from feedrate.tuning.trials import Trials

_ROUNDS = 4
_TRIAL_SECONDS = (0.25, 1.5)


def tune_on_grid(
    trials: Trials,
    space: Space,
    baselines: Mapping[str, Settings],
    *,
    machine: Machine,
    budget: float,
    on_trial: OnTrial,
) -> Tuning:
    started = time.monotonic()
    grid = Grid(space)
    points = grid.remaining
    keep = _ROUNDS * (len(_distinct(list(baselines.values()))) + 1) if baselines else 0
    share = budget / (points + keep)
    seconds = min(max(share / 2, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    if share < 2 * seconds:
        grid.spread()
    session = Session(
        trials, Span(seconds, max_seconds=max(3 * seconds, share)), budget=budget, on_trial=on_trial
    )
    session.search(grid, keep_trials=keep)

    leaders = session.best()
    candidates = _distinct([*(trial.settings for trial in leaders), *baselines.values()])
    scores = session.confirm(candidates, _ROUNDS) if baselines else [[] for _ in candidates]
    notices = _notices(session.taken, untried=grid.remaining, points=points)
    failed = [trial for trial in session.taken if trial.status != "ok"]
    if leaders and (relapse := next((t for t in failed if t.settings == candidates[0]), None)):
        message = f"{format_settings(relapse.settings)} led, but went wrong when timed again"
        notices.append(Notice("unreliable", f"{message}: {relapse.reason}"))
        leaders = []
    if leaders:
        chosen, ours = candidates[0], scores[0]
        speed = statistics.median(ours or [leaders[0].samples_per_second or 0])
    elif any(scores):  # The grid has nothing to offer. A baseline, such as no workers, still does.
        ours = max(filter(None, scores), key=statistics.median)
        chosen, speed = candidates[scores.index(ours)], statistics.median(ours)
    else:
        raise RunError(
            f"no trial worked. With {format_settings(failed[0].settings)}: {failed[0].reason}"
            + ". Raise the timeout if it is only slow." * (failed[0].status == "timeout")
        )

    comparisons = [
        _compare(name, settings, ours, theirs)
        for name, settings in baselines.items()
        if ours and (theirs := scores[candidates.index(settings)])
    ]
    if baselines and not any(scores):
        message = "No time was left to compare the result with your own settings."
        notices.append(Notice("unconfirmed", message, "Raise the budget."))
    return Tuning(
        strategy="grid",
        settings=chosen,
        kwargs={},
        samples_per_second=speed,
        trials=tuple(session.taken),
        comparisons=tuple(comparisons),
        notices=(*notices, *_faster_baseline(comparisons)),
        machine=machine,
        seconds=time.monotonic() - started,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _distinct(settings: list[Settings]) -> list[Settings]:
    return [each for index, each in enumerate(settings) if each not in settings[:index]]


def _compare(name: str, settings: Settings, ours: list[float], theirs: list[float]) -> Comparison:
    speed = statistics.median(theirs)
    if ours is theirs:
        return Comparison(name, settings, speed, 1.0, (1.0, 1.0), tie=True)
    gain = speed_ratio(ours, theirs)
    return Comparison(name, settings, speed, gain.value, (gain.low, gain.high), not differs(gain))


def _notices(taken: list[Trial], *, untried: int, points: int) -> list[Notice]:
    notices = []
    if untried:
        message = f"The budget ran out with {untried} of the grid's {points} points untried."
        notices.append(Notice("budget", message, "Raise the budget to try them all."))
    if cramped := next((trial for trial in taken if "/dev/shm" in trial.reason), None):
        message = f"{format_settings(cramped.settings)} was {cramped.reason}."
        notices.append(Notice("shm", message, "In Docker, --shm-size sets its size."))
    return notices


def _faster_baseline(comparisons: list[Comparison]) -> list[Notice]:
    losses = [each for each in comparisons if each.gain < 1 and not each.tie]
    if not (worst := min(losses, key=lambda each: each.gain, default=None)):
        return []
    message = f"The grid's best loses to a baseline, which is {1 / worst.gain:.2f}x as fast."
    return [Notice("baseline-wins", message, f"Prefer {format_settings(worst.settings)}.")]
