"""Medians with intervals, and whether two series of runs really differ."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

SMALLEST_DIFFERENCE = 0.05
"""A difference below this is a tie, however sure we are of it."""

_SINGLE_RUN_SPREAD = 0.3  # How far two lone runs of one loader may lie apart on a shared machine.

# Student's t for a two-sided 95% interval, from 1 degree of freedom on.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class SpeedRatio(Estimate):
    """How many times as fast one candidate is as another, with a 95% interval."""

    differs: bool
    """Whether the difference is both significant and large. Otherwise the two tie."""

    @property
    def is_gain(self) -> bool:
        return self.differs and self.value > 1

    def is_settled(self, *, widest_tie: float, certainty: float = 1) -> bool:
        """Whether more rounds are unlikely to change the answer.

        A tie is settled once its interval lies within the ratio `widest_tie`. A difference is
        settled once it is `certainty` times its margin of error.
        """
        if self.differs:
            return abs(math.log(self.value)) > certainty * math.log(self.high / self.value)
        return max(self.high, 1 / self.low) <= widest_tie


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


def speed_ratio(first: Sequence[float], second: Sequence[float]) -> SpeedRatio:
    """Compare two series of speeds that were taken in turns. All wins and ties come from here.

    Pairing the runs by round cancels a machine's slow drift. The interval is Student's, on the
    logarithms of the ratios. From seven rounds on, the extremes are trimmed (Tukey and McLaughlin),
    so that one disturbed run cannot hide a real difference.
    """
    logs = sorted(math.log(a / b) for a, b in zip(first, second, strict=False))
    n = len(logs)
    trim = n // 7
    kept = logs[trim : n - trim]
    centre = statistics.fmean(kept)
    margin = math.log1p(_SINGLE_RUN_SPREAD) + (logs[-1] - logs[0]) / 2
    if n > 1:
        winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
        error = statistics.stdev(winsorised) * math.sqrt((n - 1) / (len(kept) * (len(kept) - 1)))
        student = _student(len(kept) - 1) * error
        margin = min(margin, student) if n == 2 else student  # Two runs tell no less than one.
    # The medians are what a reader sees, so they must lie apart as well as the paired runs.
    medians = math.log(statistics.median(first) / statistics.median(second))
    is_large = min(abs(centre), abs(medians)) >= math.log1p(SMALLEST_DIFFERENCE)
    low, value, high = (math.exp(centre + side * margin) for side in (-1, 0, 1))
    return SpeedRatio(value, low, high, differs=is_large and abs(centre) > margin)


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


def _student(degrees: int) -> float:
    if degrees <= len(_T):
        return _T[degrees - 1]
    return 1.96 + 2.372 / degrees + 3.1 / degrees**2  # Within 0.002 of the exact value.
