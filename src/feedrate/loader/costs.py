"""What a running loader has measured over some stretch of time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class BatchCost(NamedTuple):
    """Of making one batch."""

    seconds: float
    cpu_seconds: float
    queued_seconds: float
    """Ready to compute, with no CPU free."""
    size_bytes: int
    is_cold: bool = False
    """Whether it paid for page faults or set-up that later batches are spared."""


@dataclass(slots=True)
class CostTotals:
    steps: int = 0
    step_seconds: float = 0.0
    waited_seconds: float = 0.0
    longest_step: float = 0.0
    loads: int = 0
    load_seconds: float = 0.0
    load_squares: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    longest_load: float = 0.0
    largest_bytes: int = 0

    def stepped(self, seconds: float, waited: float) -> None:
        self.steps += 1
        self.step_seconds += seconds
        self.waited_seconds += waited
        if seconds > self.longest_step:
            self.longest_step = seconds

    def loaded(self, cost: BatchCost) -> None:
        seconds, cpu, queued, size, is_cold = cost
        self.loads += 1
        self.load_seconds += seconds
        self.load_squares += seconds * seconds
        self.cpu_seconds += cpu
        self.queued_seconds += queued
        self.longest_load = max(self.longest_load, seconds - cpu - queued if is_cold else seconds)
        if size > self.largest_bytes:
            self.largest_bytes = size

    def add(self, other: "CostTotals") -> None:
        self.steps += other.steps
        self.step_seconds += other.step_seconds
        self.waited_seconds += other.waited_seconds
        self.loads += other.loads
        self.load_seconds += other.load_seconds
        self.load_squares += other.load_squares
        self.cpu_seconds += other.cpu_seconds
        self.queued_seconds += other.queued_seconds
        self.longest_step = max(self.longest_step, other.longest_step)
        self.longest_load = max(self.longest_load, other.longest_load)
        self.largest_bytes = max(self.largest_bytes, other.largest_bytes)

    @classmethod
    def of(cls, newest_first: Iterable["CostTotals"], seconds: float, batches: int) -> "CostTotals":
        """The sum of as many as it takes to cover both the time and the batches."""
        total = cls()
        for each in newest_first:
            total.add(each)
            if total.seconds >= seconds and min(total.loads, total.steps) >= batches:
                break
        return total

    @property
    def seconds(self) -> float:
        return self.step_seconds + self.waited_seconds

    @property
    def wait_share(self) -> float:
        return self.waited_seconds / self.seconds if self.seconds else 0.0

    @property
    def step(self) -> float:
        """The mean, less one pause that outweighs all else, as for validation or a checkpoint."""
        if self.steps > 1 and self.longest_step > 0.75 * self.step_seconds:
            return max((self.step_seconds - self.longest_step) / (self.steps - 1), 1e-6)
        return max(self.step_seconds / max(self.steps, 1), 1e-6)

    @property
    def load(self) -> float:
        return max(self.load_seconds / max(self.loads, 1), 1e-6)

    @property
    def cpu(self) -> float:
        return max(self.cpu_seconds / max(self.loads, 1), 1e-6)

    @property
    def blocked(self) -> float:
        """The mean time that a batch waits for something other than a CPU."""
        return max(self.load - self.cpu - self.queued_seconds / max(self.loads, 1), 0.0)

    @property
    def spread(self) -> float:
        """The standard deviation of a batch's time, over its mean."""
        return math.sqrt(max(self.load_squares / max(self.loads, 1) / self.load**2 - 1, 0.0))
