"""What whole epochs of the user's own dataset would take, from runs on a sample of it.

An epoch takes its samples over the sustained rate, plus a restart: the time that is lost between
the end of one epoch and the steady part of the next. Only a run that reaches a second epoch shows
that restart.
"""

import statistics

from feedrate.bench.result import LoaderResult
from feedrate.measure.rate import sustained_rate, whole_epoch_rate
from feedrate.measure.timing import Timing

BRIEF_EPOCH = 3
"""Every run covers an epoch that takes at most so many times `--run-time`."""

_UNSTEADY = 1.25


def restart_seconds(timing: Timing) -> float | None:
    """Return what an epoch cost beyond its samples, or None if no second epoch began."""
    if not timing.epoch_ends or timing.epoch_ends[0] == len(timing.arrivals):
        return None
    whole = whole_epoch_rate(timing.arrivals, timing.batch_sizes, timing.epoch_ends)
    samples = sum(timing.batch_sizes[: timing.epoch_ends[0]])
    return max(samples / whole - samples / timing.samples_per_second, 0)


def has_steady_part(timing: Timing, queue: int) -> bool:
    """Whether the sustained rate is free of restarts. It counts them if they fill the epochs."""
    end = timing.epoch_ends[0] if timing.epoch_ends else len(timing.arrivals)
    inside = sustained_rate(timing.arrivals[:end], timing.batch_sizes[:end], (), queue)
    return inside < _UNSTEADY * timing.samples_per_second


def usual_restart(result: LoaderResult) -> float:
    """Return the median restart. If no run shows one, the wait for the first batch stands in."""
    shown = result.median(restart_seconds)
    if shown is None:
        return statistics.median(run.timing.first_batch_seconds for run in result.runs)
    return shown


def epoch_seconds(result: LoaderResult, samples: int, unseen_restart: float) -> list[float]:
    """Return an epoch's time by each run. One that shows no restart counts `unseen_restart`."""
    restarts = (restart_seconds(run.timing) for run in result.runs)
    return [
        samples / speed + (unseen_restart if restart is None else restart)
        for speed, restart in zip(result.speeds, restarts, strict=True)
    ]
