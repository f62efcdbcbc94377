"""Reasons not to take a ranking at face value."""

import statistics
from collections.abc import Iterator

from feedrate.bench.epochs import has_steady_part
from feedrate.bench.result import LoaderResult
from feedrate.notices import Notice
from feedrate.report.text import join_names

_BUSY_MACHINE = 0.1
_WIDE_SPREAD = 0.1


def cautions(ranked: list[LoaderResult], epoch_samples: int | None = None) -> Iterator[Notice]:
    """Yield the notes on a ranking, for a user whose epoch has `epoch_samples`."""
    timed = [result for result in ranked if result.rank]
    if noise := _noise(timed):
        yield Notice("noisy", noise)
    if unsteady := [
        result.loader
        for result in timed
        if result.epoch_seconds and _is_stretched(result, epoch_samples or 0)
    ]:
        message = (
            f"The sample is too small to tell the restart of {join_names(unsteady)} from the work "
            "of an epoch, so a longer epoch may take less than is shown."
        )
        yield Notice("unsteady", message, "Raise --samples.")
    for scenario, wanted, remedy in (
        ("local", "warm", "The samples may not fit in memory: lower --samples."),
        (
            "cold",
            "cold",
            "Either the files are not on a local disk, or most were read before the first batch.",
        ),
    ):
        states = [
            (r.loader, run.page_cache) for r in timed if r.scenario == scenario for run in r.runs
        ]
        if odd := [loader for loader, state in states if state not in (wanted, "unknown")]:
            message = f"The page cache was not {wanted} in some runs of {join_names(odd)}."
            yield Notice(f"not-{wanted}", message, remedy)
    short_of_shm = [(r.loader, t.reason) for r in timed for t in r.trials if t.code == "shm"]
    if short_of_shm:
        loaders = join_names(name for name, _ in short_of_shm)
        message = f"A setting of {loaders} was {short_of_shm[-1][1]}."
        yield Notice("shm", message, "In Docker, --shm-size sets its size.")


def _noise(timed: list[LoaderResult]) -> str:
    """Describe the noise in one sentence, by its cause if that is known."""
    loads = [run.timing.other_load for result in timed for run in result.runs]
    # One reading is coarse, and our own supervisor counts in it.
    if len(busy := [load for load in loads if load > _BUSY_MACHINE]) > len(loads) / 4:
        return (
            f"The machine was noisy: in {len(busy)} of {len(loads)} runs, other programs took up "
            f"to {max(busy):.0%} of the CPUs."
        )
    if (spread := max(map(_spread, timed), default=0)) > _WIDE_SPREAD:
        return f"The machine was noisy: a loader's runs vary by up to {spread:.0%}."
    return ""


def _is_stretched(result: LoaderResult, epoch_samples: int) -> bool:
    """Whether the user's epoch is far longer than the timed one, whose restart is in the rate."""
    unsteady = sum(not has_steady_part(run.timing, result.queue) for run in result.runs)
    return epoch_samples > 2 * (result.samples or epoch_samples) and unsteady > len(result.runs) / 2


def _spread(result: LoaderResult) -> float:
    speeds = result.speeds
    return statistics.stdev(speeds) / statistics.fmean(speeds) if len(speeds) > 1 else 0
