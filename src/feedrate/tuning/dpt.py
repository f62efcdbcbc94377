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

    leaders = [trial.settings for trial in session.best()]
    candidates = _distinct([*leaders, *baselines.values()])
    scores = session.confirm(candidates, _ROUNDS) if baselines else [[]]
    notices = _notices(session.taken, untried=grid.remaining, points=points)
    if leaders:
        winner = 0
        speed = statistics.median(scores[0] or [session.best()[0].samples_per_second or 0])
    else:  # No point of the grid works. A baseline, such as no workers at all, still may.
        winner = max(range(len(scores)), key=lambda i: statistics.median(scores[i] or [0]))
        if not scores[winner]:
            first = session.taken[0]
            raise RunError(
                f"no trial worked. With {format_settings(first.settings)}: {first.reason}"
            )
        speed = statistics.median(scores[winner])

    comparisons = [
        _compare(name, settings, scores[winner], theirs)
        for name, settings in baselines.items()
        if scores[winner] and (theirs := scores[candidates.index(settings)])
    ]
    return Tuning(
        strategy="grid",
        settings=candidates[winner],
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
