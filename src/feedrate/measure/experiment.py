"""Compares candidates by timing them in turns: peers, settings or remedies.

A shared machine's speed drifts within seconds, so only timings of the same round are compared with
each other. An experiment runs nothing itself. It says whose turn it is, and is told the speeds.

Invariant: a candidate's n-th speed is from round n. One that misses a round takes no further part.
"""

import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from feedrate.measure.stats import SpeedRatio, speed_ratio

Candidate = TypeVar("Candidate", bound=Hashable)


class Experiment(Generic[Candidate]):
    """The rounds of a comparison, and their results.

    Example:
        ```python
        experiment = Experiment({"ours": [], "theirs": []})
        for _, turns in experiment.rounds(5):
            for candidate in turns:
                experiment.record(candidate, time_one_run(candidate))
        experiment.ratio("ours", "theirs").differs
        ```
    """

    def __init__(self, speeds: Mapping[Candidate, Iterable[float]]) -> None:
        """`speeds` has every candidate, with the speeds of any rounds that it has already had."""
        self._speeds = {candidate: list(earlier) for candidate, earlier in speeds.items()}
        self.running = list(speeds)
        """The candidates that take part in later rounds."""
        self.disqualified: set[Candidate] = set()

    def rounds(self, most: int) -> Iterator[tuple[int, list[Candidate]]]:
        """Yield the number of each round, from 1, with the candidates that are due in it, in order.

        Rounds go there and back, from another start each time, so that none keeps a place.
        """
        for number in range(1, most + 1):
            due = [each for each in self.running if len(self._speeds[each]) == number - 1]
            if due:
                shift = (number - 1) // 2 % len(due)
                yield number, (due[shift:] + due[:shift])[:: 1 if number % 2 else -1]

    def record(self, candidate: Candidate, speed: float) -> None:
        self._speeds[candidate].append(speed)

    def retire(self, candidate: Candidate) -> None:
        """Time a candidate no more, and keep its speeds."""
        self.running = [each for each in self.running if each != candidate]

    def disqualify(self, candidate: Candidate) -> None:
        """Retire a candidate that has failed. Its earlier speeds no longer count."""
        self.retire(candidate)
        self.disqualified.add(candidate)
        self._speeds[candidate].clear()

    def speeds(self, candidate: Candidate) -> list[float]:
        return self._speeds.get(candidate, [])

    def median(self, candidate: Candidate) -> float | None:
        return statistics.median(speeds) if (speeds := self.speeds(candidate)) else None

    def ratio(self, first: Candidate, second: Candidate) -> SpeedRatio | None:
        """How many times as fast `first` is. None until two rounds have shown a spread."""
        rounds = min(len(self.speeds(first)), len(self.speeds(second)))
        if first == second and rounds:
            return SpeedRatio(1, 1, 1, differs=False, rounds=rounds)
        if rounds < 2:
            return None
        return speed_ratio(self.speeds(first), self.speeds(second))
