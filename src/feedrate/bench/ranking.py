"""From raw runs to ranks. A loader is ahead of another only by a difference that is real."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import get_args

from feedrate.bench.result import LoaderResult, Scenario
from feedrate.measure.stats import median_interval, speed_ratio

_WIDEST_TIE = 1.2
_DECISIVE = 1.7  # Times the 95% margin. From five runs on, chance gives that once in a hundred.
_STATUSES = ("ok", "wrong", "failed", "unsupported", "unavailable")


def rank(results: Iterable[LoaderResult]) -> list[LoaderResult]:
    """Return the results in order, each with its median, its rank and its ties."""
    results = sorted(map(_summarised, results), key=lambda result: _STATUSES.index(result.status))
    ranked: list[LoaderResult] = []
    contests = [
        *((each, None) for each in get_args(Scenario)),
        *((e.scenario, e.link) for e in results),
    ]
    for contest in dict.fromkeys(contests):
        timed = [e for e in results if (e.scenario, e.link) == contest and e.samples_per_second]
        timed.sort(key=lambda result: -(result.samples_per_second or 0))
        for group in _groups(timed):
            place = timed.index(group[0]) + 1
            for result in group:
                ties = [o.loader for o in timed if o is not result and not _differ(result, o)]
                ranked.append(replace(result, rank=place, ties_with=tuple(ties)))
    return ranked + [result for result in results if not result.samples_per_second]


def in_doubt(ranked: list[LoaderResult]) -> set[tuple[str, str]]:
    """Return the loader and scenario of each result whose rank more runs could change.

    A tie may hide a large difference. And a difference that is only just significant is no reason
    to stop: whoever looks after every round will see one by chance far more often than 5%.
    """
    doubtful: set[tuple[str, str]] = set()
    for a, b in combinations(ranked, 2):
        if a.rank and b.rank and a.scenario == b.scenario:
            ratio = speed_ratio(a.speeds, b.speeds)
            if not ratio.is_settled(widest_tie=_WIDEST_TIE, certainty=_DECISIVE):
                doubtful |= {(a.loader, a.scenario), (b.loader, b.scenario)}
    return doubtful


def _groups(ordered: list[LoaderResult]) -> list[list[LoaderResult]]:
    """Split results into groups whose members all tie with each other.

    Ties are not transitive: A may tie with B, and B with C, while A beats C. Such a group is split
    at its widest gap, so that the loaders which are most alike stay together.
    """
    if not any(_differ(a, b) for a, b in combinations(ordered, 2)):
        return [ordered] if ordered else []
    speeds = [result.samples_per_second or 1 for result in ordered]
    cut = max(range(1, len(ordered)), key=lambda i: speeds[i - 1] / speeds[i])
    return _groups(ordered[:cut]) + _groups(ordered[cut:])


def _differ(a: LoaderResult, b: LoaderResult) -> bool:
    return speed_ratio(a.speeds, b.speeds).differs


def _summarised(result: LoaderResult) -> LoaderResult:
    if result.status != "ok" or not result.runs:
        return replace(result, samples_per_second=None, interval=None, rank=None, ties_with=())
    speed = median_interval(result.speeds)
    return replace(result, samples_per_second=speed.value, interval=(speed.low, speed.high))
