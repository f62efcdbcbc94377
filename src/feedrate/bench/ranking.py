"""From raw runs to ranks. Of two loaders one is faster, or they tie, or it is undecided."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import get_args

from feedrate.bench.epochs import epoch_seconds, usual_restart
from feedrate.bench.result import LoaderResult, Scenario
from feedrate.measure.stats import Estimate, SpeedRatio, median_interval, speed_ratio

_STATUSES = ("ok", "wrong", "failed", "unsupported", "unavailable")


@dataclass(frozen=True)
class Rules:
    """How the loaders of one benchmark are compared."""

    epoch_samples: int | None = None
    """The user's epoch, whose time decides the local ranking. With None, sustained rates do."""
    repeated_looks: bool = False
    """Whether the rounds end when the answer is clear, and not after a fixed number."""
    baseline: str | None = None


class Contest:
    """The timed loaders of one scenario, compared round by round. `loaders` has the best first."""

    def __init__(self, results: Iterable[LoaderResult], rules: Rules) -> None:
        self.results = {each.loader: each for each in results if each.status == "ok" and each.runs}
        self.rules = rules
        self._speeds = {name: self._scores(each) for name, each in self.results.items()}
        self._ratios: dict[tuple[str, str], SpeedRatio] = {}
        self.loaders = sorted(self.results, key=self._standing, reverse=True)

    @property
    def reference(self) -> str | None:
        """The loader that gains are told against: the user's own, or else torch's."""
        return next((each for each in (self.rules.baseline, "torch") if each in self.results), None)

    def ratio(self, first: str, second: str) -> SpeedRatio:
        """How many times as fast `first` is. It holds with and without the unseen restarts."""
        if (first, second) not in self._ratios:
            likely, *others = self._readings(first, second)
            self._ratios[first, second] = likely.widened(others)
        return self._ratios[first, second]

    def needs_longer_runs(self, first: str, second: str) -> bool:
        """Whether only the unseen restarts leave a pair undecided, so more rounds cannot help."""
        if not self.ratio(first, second).is_undecided:
            return False
        likely, *others = self._readings(first, second)
        without_spread = [
            replace(each, low=each.value, high=each.value) for each in (likely, *others)
        ]
        return not likely.is_undecided and without_spread[0].widened(without_spread).is_undecided

    def leaders(self) -> list[str]:
        """Return the loaders that no other has been shown to beat."""
        unbeaten = [
            name
            for name in self.loaders
            if not any(self.ratio(other, name).is_gain for other in self.loaders if other != name)
        ]
        return unbeaten or self.loaders[:1]  # Wins over different rounds could form a ring.

    def epoch_seconds(self, name: str) -> float | None:
        samples = self._epoch_samples(self.results[name])
        return samples / statistics.median(self._speeds[name][0]) if samples else None

    def ranked(self) -> list[LoaderResult]:
        return [
            self._summarised(name, self.loaders.index(group[0]) + 1)
            for group in self._groups(self.loaders)
            for name in group
        ]

    def _readings(self, first: str, second: str) -> list[SpeedRatio]:
        return [
            speed_ratio(ours, theirs, repeated_looks=self.rules.repeated_looks)
            for ours, theirs in zip(self._speeds[first], self._speeds[second], strict=True)
        ]

    def _epoch_samples(self, result: LoaderResult) -> int | None:
        return self.rules.epoch_samples if result.scenario == "local" else None

    def _scores(self, result: LoaderResult) -> list[list[float]]:
        """Return the speeds that count, with unseen restarts as the usual one and then as 0."""
        if not (samples := self._epoch_samples(result)):
            return [result.speeds]
        return [
            [samples / seconds for seconds in epoch_seconds(result, samples, restart)]
            for restart in (usual_restart(result), 0)
        ]

    def _standing(self, name: str) -> float:
        """Return a median over that of the longest runner in the same rounds, to cancel drift."""
        own, longest = self._speeds[name][0], max((s[0] for s in self._speeds.values()), key=len)
        return statistics.median(own) / statistics.median(longest[: len(own)])

    def _groups(self, ordered: list[str]) -> list[list[str]]:
        """Split loaders into groups, none of whose members was shown to beat another.

        A may not part from B, nor B from C, while A beats C. Such a group is split at its widest
        gap, so that the loaders which are most alike stay together.
        """
        if not any(self.ratio(a, b).differs for a, b in combinations(ordered, 2)):
            return [ordered] if ordered else []
        standings = list(map(self._standing, ordered))
        cut = max(range(1, len(ordered)), key=lambda i: standings[i - 1] / standings[i])
        return self._groups(ordered[:cut]) + self._groups(ordered[cut:])

    def _summarised(self, name: str, place: int) -> LoaderResult:
        result, speed = self.results[name], median_interval(self.results[name].speeds)
        ratios = {other: self.ratio(name, other) for other in self.loaders if other != name}
        gain = ratios.get(self.reference or "")
        return replace(
            result,
            samples_per_second=speed.value,
            interval=(speed.low, speed.high) if len(result.runs) > 1 else None,
            epoch_seconds=self.epoch_seconds(name),
            rank=place,
            ties_with=tuple(other for other, ratio in ratios.items() if ratio.is_tie),
            undecided_with=tuple(other for other, ratio in ratios.items() if ratio.is_undecided),
            gain=Estimate(gain.value, gain.low, gain.high) if gain and gain.has_interval else None,
        )


def rank(results: Iterable[LoaderResult], rules: Rules) -> list[LoaderResult]:
    """Return the results in order, each with its median, its rank and its ties."""
    results = sorted(results, key=lambda result: _STATUSES.index(result.status))
    contests = [
        *((each, None) for each in get_args(Scenario)),
        *((e.scenario, e.link) for e in results),
    ]
    ranked = [
        result
        for contest in dict.fromkeys(contests)
        for result in Contest(
            [e for e in results if (e.scenario, e.link) == contest], rules
        ).ranked()
    ]
    return ranked + [_unranked(each) for each in results if each.status != "ok" or not each.runs]


def _unranked(result: LoaderResult) -> LoaderResult:
    result = replace(result, samples_per_second=None, interval=None, epoch_seconds=None, gain=None)
    return replace(result, rank=None, ties_with=(), undecided_with=())
