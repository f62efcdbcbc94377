"""Medians with intervals, and whether two series of runs differ, tie or leave that undecided."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

SMALLEST_DIFFERENCE = 0.05
"""A difference below this is a tie, however sure we are of it."""
FEWEST_LOOKS = 3
"""The rounds that give a first interval, if the result is looked at after every round."""
MOST_ROUNDS = 1000

_ENOUGH_LOOKS = 5
_FALSE_ALARMS = 0.05
_EFFECT_VARIANCE = 50  # It shapes the intervals of repeated looks: larger favours the early rounds.

# Student's t for a two-sided 95% interval, from 1 degree of freedom on.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class SpeedRatio(Estimate):
    """How many times as fast one candidate is as another, with a 95% interval.

    With too few rounds to show a spread, the interval runs from 0 to infinity.
    """

    differs: bool
    """Whether the difference is both significant and large."""
    rounds: int = 0

    @property
    def has_interval(self) -> bool:
        return self.high < math.inf

    @property
    def is_tie(self) -> bool:
        """Whether the two were shown to be within `SMALLEST_DIFFERENCE` of each other."""
        return self._lies_within(1 + SMALLEST_DIFFERENCE)

    @property
    def is_undecided(self) -> bool:
        return not (self.differs or self.is_tie)

    @property
    def is_gain(self) -> bool:
        return self.differs and self.value > 1

    def is_settled(self, *, widest_tie: float) -> bool:
        """Whether the two differ, or the interval lies within the ratio `widest_tie`."""
        return self.differs or self._lies_within(widest_tie)

    def widened(self, others: Iterable["SpeedRatio"]) -> "SpeedRatio":
        """Return this ratio with an interval that also holds other readings of the same runs."""
        every = [self, *others]
        low, high = min(each.low for each in every), max(each.high for each in every)
        return replace(self, low=low, high=high, differs=self.differs and not low <= 1 <= high)

    def _lies_within(self, ratio: float) -> bool:
        return self.low >= 1 / ratio and self.high <= ratio


def median_interval(values: Sequence[float]) -> Estimate:
    """The median, between the two order statistics that hold the true one with 95% confidence.

    This assumes nothing about the distribution. Up to eight values it is their whole range, which
    gives 94% for five values and less for fewer.
    """
    ordered, n = sorted(values), len(values)
    cut, tail = 0, 1
    while 2 * (tail := tail + math.comb(n, cut + 1)) / 2**n <= 0.05:
        cut += 1
    return Estimate(statistics.median(ordered), ordered[cut], ordered[-1 - cut])


def speed_ratio(
    first: Sequence[float], second: Sequence[float], *, repeated_looks: bool = False
) -> SpeedRatio:
    """Compare two series of speeds that were taken in turns. All wins and ties come from here.

    Pairing the runs by round cancels a machine's slow drift. The interval is Student's, on the
    logarithms of the ratios. From seven rounds on, the extremes are trimmed (Tukey and McLaughlin),
    so that one disturbed run cannot hide a real difference.

    Pass `repeated_looks` if the rounds stop as soon as the answer is clear. The interval is then
    wider, so that it holds after all rounds at once.
    """
    logs = sorted(math.log(a / b) for a, b in zip(first, second, strict=False))
    n = len(logs)
    trim = _trimmed(n)
    kept = logs[trim : n - trim]
    centre = statistics.fmean(kept)
    if (errors := _critical_value(len(kept), repeated_looks)) == math.inf:
        return SpeedRatio(math.exp(centre), 0, math.inf, differs=False, rounds=n)
    winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
    mean = statistics.fmean(winsorised)
    squares = math.fsum((each - mean) ** 2 for each in winsorised)
    margin = errors * math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    # The medians are what a reader sees, so they must lie apart as well as the paired runs.
    medians = math.log(statistics.median(first[:n]) / statistics.median(second[:n]))
    is_large = min(abs(centre), abs(medians)) >= math.log1p(SMALLEST_DIFFERENCE)
    # A few rounds can agree by luck, so they end a race only if their interval rules out a tie.
    clearance = math.log1p(SMALLEST_DIFFERENCE) * (repeated_looks and n < _ENOUGH_LOOKS)
    differs = is_large and abs(centre) - margin > clearance
    low, value, high = (math.exp(centre + side * margin) for side in (-1, 0, 1))
    return SpeedRatio(value, low, high, differs, rounds=n)


def rounds_to_settle(ratio: SpeedRatio, *, repeated_looks: bool) -> int | None:
    """Forecast the rounds in all that would give a difference or a tie. None if it is too many."""

    def width(rounds: int) -> float:
        kept = rounds - 2 * _trimmed(rounds)
        return _critical_value(kept, repeated_looks) / math.sqrt(kept)

    gap, smallest = abs(math.log(ratio.value)), math.log1p(SMALLEST_DIFFERENCE)
    # A gap just under the smallest difference will come to lie on one side of it or the other.
    wanted = gap if gap >= smallest else max(smallest - gap, smallest / 2)
    spread = math.log(ratio.high / ratio.low) / 2 / width(ratio.rounds)
    later = range(2 * ratio.rounds, MOST_ROUNDS + 1)  # Fewer would rest on this run's luck.
    return next((rounds for rounds in later if spread * width(rounds) < wanted), None)


def welch(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value for equal means, of unpaired series with at least two values each."""
    parts = [statistics.variance(each) / len(each) for each in (first, second)]
    gap = abs(statistics.fmean(first) - statistics.fmean(second))
    if not sum(parts):
        return float(not gap)
    spread = parts[0] ** 2 / (len(first) - 1) + parts[1] ** 2 / (len(second) - 1)
    degrees = sum(parts) ** 2 / spread
    # With t = sqrt(degrees) * cot(angle), Student's density is a power of the angle's sine.
    end = math.atan2(math.sqrt(degrees * sum(parts)), gap)
    height = statistics.fmean(math.sin((i + 0.5) / 500 * end) ** (degrees - 1) for i in range(500))
    scale = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(math.pi)
    return min(2 * scale * height * end, 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for their number, so that each bounds the chance of any false finding."""
    corrected, highest = list(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = highest = min(max(highest, (len(p_values) - place) * p_values[index]), 1)
    return corrected


def _trimmed(rounds: int) -> int:
    """Return how many ratios are left out at each extreme."""
    return rounds // 7


def _critical_value(count: int, repeated_looks: bool) -> float:
    """Return the standard errors that a 95% interval reaches to each side of a mean."""
    if count < 2:
        return math.inf
    if not repeated_looks:
        return _student(count - 1)
    # A confidence sequence for a mean of unknown variance. With a normal prior on the effect size,
    # the t-test's Bayes factor is a martingale while the hypothesis is true. So the chance that it
    # ever reaches 20 is at most one in 20 (Ville's inequality). This is the t at which it does.
    shrinkage = 1 + count * _EFFECT_VARIANCE
    root = (shrinkage / _FALSE_ALARMS**2) ** (1 / count)
    if root >= shrinkage:
        return math.inf
    return math.sqrt((count - 1) * (root - 1) / (1 - root / shrinkage))


def _student(degrees: int) -> float:
    if degrees <= len(_T):
        return _T[degrees - 1]
    return 1.96 + 2.372 / degrees + 3.1 / degrees**2  # Within 0.002 of the exact value.
