"""What to make of a ranking: the recommendation, and reasons for caution."""

import statistics
from collections.abc import Iterator

from feedrate.bench.ranking import in_doubt
from feedrate.bench.result import LoaderResult
from feedrate.measure.stats import speed_ratio
from feedrate.measure.timing import format_settings
from feedrate.notices import Notice
from feedrate.report.text import join_names
from feedrate.units import format_bytes, format_rate, format_seconds

_GOOD_UTILISATION = 0.9  # MLPerf Storage's bar for an accelerator's utilisation.
_BUSY_MACHINE = 0.1
_WIDE_SPREAD = 0.1
_MOST_NAMED = 5


def recommend(ranked: list[LoaderResult]) -> tuple[str | None, str]:
    """Return the loader to use, and why. Of those that tie, it is the one that is least trouble."""
    local = [result for result in ranked if result.scenario == "local" and result.rank]
    if not local:
        return None, "No loader could be ranked."
    tied = [result for result in local if result.rank == 1]
    best = min(
        tied, key=lambda r: (r.conversion is not None, r.loader not in ("torch", "torch-tv"))
    )
    how = f" with {format_settings(best.settings)}" if best.settings else ""
    speed = f"{format_rate(best.samples_per_second or 0)} samples/s"
    lines = [f"Use {best.loader}{how}: {speed}."]
    if best.ties_with:
        simpler = best.conversion is None and any(result.conversion for result in tied)
        lines.append(
            f"It ties with {join_names(best.ties_with)}{', and needs no conversion' * simpler}."
        )
    behind = [r for r in local if r is not best and r.loader not in best.ties_with]
    if rival := next((r for r in behind if r.loader == "torch"), behind[0] if behind else None):
        gain = speed_ratio(best.speeds, rival.speeds)
        lines.append(
            f"It has {gain.value:.2f}x {rival.loader}'s speed ({gain.low:.2f} to {gain.high:.2f})."
        )
    if best.conversion:
        took, size = best.conversion.seconds, best.conversion.size_bytes
        lines.append(
            f"Converting the samples took {format_seconds(took)} and {format_bytes(size)}."
        )
    if (busy := best.median(lambda timing: timing.utilisation)) is not None:
        verdict = (
            "so loading is not the limit"
            if busy >= _GOOD_UTILISATION
            else "so loading is still the limit"
        )
        lines.append(f"The step is busy {busy:.0%} of the time, {verdict}.")
    return best.loader, " ".join(lines)


def cautions(ranked: list[LoaderResult]) -> Iterator[Notice]:
    """Yield the reasons not to take a ranking at face value."""
    timed = [result for result in ranked if result.rank]
    runs = [run for result in timed for run in result.runs]
    ranks = {(result.loader, result.scenario): result.rank or 0 for result in timed}
    across = [
        f"{result.loader} with {join_names(lower)}"
        + f" ({result.scenario})" * (result.scenario != "local")
        for result in timed
        if (
            lower := [o for o in result.ties_with if ranks[o, result.scenario] > (result.rank or 0)]
        )
    ]
    if across:
        named = "; ".join(across[:_MOST_NAMED])
        more = ' There are more, under "ties_with" in the JSON.' * (len(across) > _MOST_NAMED)
        yield Notice("near-tie", f"These also tie, though their ranks differ: {named}.{more}")
    quieter = "Stop other work, or raise --runs."
    if busy := [run for run in runs if run.timing.other_load > _BUSY_MACHINE]:
        most = max(run.timing.other_load for run in busy)
        message = (
            f"The machine was noisy: in {len(busy)} of {len(runs)} runs, other programs took up "
            f"to {most:.0%} of the CPUs."
        )
        yield Notice("noisy", message, quieter)
    if spread := [result.loader for result in timed if _spread(result) > _WIDE_SPREAD]:
        message = (
            f"The runs of {join_names(spread)} were noisy: they vary by over {_WIDE_SPREAD:.0%}."
        )
        yield Notice("spread", message, quieter)
    if doubtful := sorted({loader for loader, _ in in_doubt(ranked)}):
        message = f"The runs of {join_names(doubtful)} are too few to rule out a large difference."
        yield Notice("undecided", message, "Raise --runs.")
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


def _spread(result: LoaderResult) -> float:
    speeds = result.speeds
    return statistics.stdev(speeds) / statistics.fmean(speeds) if len(speeds) > 1 else 0
