"""What a benchmark found."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Link, Settings, Timing, Trial

Status = Literal["ok", "wrong", "failed", "unsupported", "unavailable"]
Scenario = Literal["local", "cold", "remote"]
PageCache = Literal["warm", "cold", "mixed", "unknown"]


@dataclass(frozen=True)
class WorkloadFacts:
    """The work that every contender was given."""

    name: str
    task: Literal["classification", "detection"]
    samples: int
    """In one epoch."""
    source_samples: int
    classes: tuple[str, ...]
    size_bytes: int
    content: str
    """A digest of the samples and their targets."""
    transform: str
    batch_size: int
    consumer: str


@dataclass(frozen=True)
class Fault:
    """One way in which a loader delivered other data than was asked for."""

    code: str
    message: str


@dataclass(frozen=True)
class Conversion:
    seconds: float
    size_bytes: int


@dataclass(frozen=True)
class Run:
    """One timing in a fresh process."""

    timing: Timing
    page_cache: PageCache
    """Judged by the blocks that the run read from disk."""


@dataclass(frozen=True)
class Result:
    """One loader in one scenario."""

    loader: str
    status: Status
    scenario: Scenario = "local"
    samples_per_second: float | None = None
    """The median of the runs."""
    interval: tuple[float, float] | None = None
    rank: int | None = None
    """Loaders share a rank when all of them tie with each other."""
    ties_with: tuple[str, ...] = ()
    """Every loader that this one cannot be told from, whatever its rank."""
    settings: Settings = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    trials: tuple[Trial, ...] = ()
    batch_trials: tuple[Trial, ...] = ()
    """The chosen settings at other batch sizes."""
    conversion: Conversion | None = None
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    remedy: str = ""
    decoder: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    code: str = ""
    """The adapter's source."""
    link: Link | None = None
    consumer: str = ""
    local_runs: tuple[Run, ...] = ()
    """These three are for a remote result. Each of its runs has a twin from the disk."""

    @property
    def speeds(self) -> list[float]:
        return [run.timing.samples_per_second for run in self.runs]

    def place(self, ranked: "list[Result]") -> str:
        """Its rank, with "=" before a shared one."""
        return f"{'=' * (sum(other.rank == self.rank for other in ranked) > 1)}{self.rank}"

    def median(self, figure: Callable[[Timing], float | None]) -> float | None:
        values = [value for run in self.runs if (value := figure(run.timing)) is not None]
        return statistics.median(values) if values else None


@dataclass(frozen=True)
class Benchmark:
    machine: Machine
    workload: WorkloadFacts
    results: tuple[Result, ...]
    recommended: str | None
    recommendation: str
    notices: tuple[Notice, ...]
    started_at: str
    complete: bool

    def ranked(self, scenario: Scenario = "local") -> list[Result]:
        return [each for each in self.results if each.scenario == scenario and each.rank]

    def unranked(self) -> list[Result]:
        return [each for each in self.results if each.status != "ok"]
