"""From raw runs to ranks. A loader is ahead of another only by a difference that is real."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from feedrate.measure.stats import differs, median_interval, speed_ratio
from feedrate.records.bench import Result

_WIDEST_TIE = 1.2
_STATUSES = ("ok", "wrong", "failed", "unsupported", "unavailable")


def rank(results: Iterable[Result]) -> list[Result]:
    """The results in order, with medians and ranks. One that ties its group's leader joins it."""
    results = [_summarised(result) for result in results]
    results.sort(
        key=lambda r: (
            r.scenario != "local",
            _STATUSES.index(r.status),
            -(r.samples_per_second or 0),
        )
    )
    ranked: list[Result] = []
    leader: Result | None = None
    place = 0
    for result in results:
        if result.samples_per_second is not None:
            if leader and leader.scenario != result.scenario:
                leader, place = None, 0
            place += 1
            if leader is None or _is_ahead(leader, result):
                leader = replace(result, rank=place)
            result = replace(result, rank=leader.rank)
        ranked.append(result)
    return ranked


def in_doubt(ranked: list[Result]) -> set[tuple[str, str]]:
    """The loader and scenario of each result in a tie that could hide a large difference."""
    doubtful: set[tuple[str, str]] = set()
    timed = (result for result in ranked if result.rank)
    for _, (leader, *others) in groupby(timed, lambda result: (result.scenario, result.rank)):
        for other in others:
            ratio = speed_ratio(leader.speeds, other.speeds)
            if max(ratio.high, 1 / ratio.low) > _WIDEST_TIE:
                doubtful |= {(leader.loader, leader.scenario), (other.loader, other.scenario)}
    return doubtful


def _is_ahead(leader: Result, other: Result) -> bool:
    ratio = speed_ratio(leader.speeds, other.speeds)
    return ratio.value > 1 and differs(ratio)


def _summarised(result: Result) -> Result:
    if result.status != "ok" or not result.runs:
        return replace(result, samples_per_second=None, interval=None, rank=None)
    speed = median_interval(result.speeds)
    return replace(result, samples_per_second=speed.value, interval=(speed.low, speed.high))
