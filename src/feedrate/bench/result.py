"""What a benchmark found."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from feedrate.bench.link import Link
from feedrate.measure.timing import Settings, Timing, Trial
from feedrate.notices import Notice
from feedrate.system.machine import Machine

Status = Literal["ok", "wrong", "failed", "unsupported", "unavailable"]
Scenario = Literal["local", "cold", "filtered", "ranks", "filtered-ranks", "shuffle", "remote"]
FILTERED: tuple[Scenario, ...] = ("filtered", "filtered-ranks")
WITH_RANKS: tuple[Scenario, ...] = ("ranks", "filtered-ranks")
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
class Installation:
    """What a library added to an environment that had feedrate and torch."""

    seconds: float
    size_bytes: int


@dataclass(frozen=True)
class ShuffleScore:
    """How well class-sorted samples were mixed. The first two are shares of a perfect shuffle's."""

    gap_entropy: float
    label_mixing: float
    overlap: float
    """The share of the pairs in a batch that meet in a batch of the next epoch too."""
    perfect_overlap: float


@dataclass(frozen=True)
class Features:
    """What a loader did when it was tried, in a few words each."""

    boxes: str
    resume: str
    bad_file: str


@dataclass(frozen=True)
class Run:
    """One timing in a fresh process."""

    timing: Timing
    page_cache: PageCache
    """Judged by the blocks that the run read from disk."""


@dataclass(frozen=True)
class LoaderResult:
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
    space: tuple[Settings, ...] = ()
    """All settings that tuning could choose from."""
    ranks: int = 1
    where: tuple[str, ...] = ()
    """The labels that a filter kept."""
    samples: int | None = None
    """In a whole epoch, over all ranks."""
    shuffle: ShuffleScore | None = None
    features: Features | None = None
    installation: Installation | None = None
    system_packages: tuple[str, ...] = ()

    @property
    def speeds(self) -> list[float]:
        return [run.timing.samples_per_second for run in self.runs]

    @property
    def conditions(self) -> str:
        """The scenario, and all that tells it from the same one in another benchmark."""
        ranks = f"{self.ranks} ranks" * (self.ranks > 1)
        given = (ranks, ",".join(self.where), str(self.link or ""))
        details = "; ".join(filter(None, given))
        return f"{self.scenario} ({details})" if details else self.scenario

    def place(self, ranked: "list[LoaderResult]") -> str:
        """Its rank, with "=" before a shared one."""
        return f"{'=' * (sum(other.rank == self.rank for other in ranked) > 1)}{self.rank}"

    def median(self, figure: Callable[[Timing], float | None]) -> float | None:
        values = [value for run in self.runs if (value := figure(run.timing)) is not None]
        return statistics.median(values) if values else None


@dataclass(frozen=True)
class PaperRun:
    """One run of the benchmark paper's protocol. One that failed has a reason, and no timing."""

    loader: str
    experiment: Literal["grid", "alone", "model"]
    """Ten batches; or a whole epoch, without and with the model."""
    scenario: Scenario
    workers: int | None
    """None for a loader that has no such setting."""
    batch_size: int
    repetition: int
    consumer: str
    timing: Timing | None = None
    reason: str = ""


@dataclass(frozen=True)
class Benchmark:
    machine: Machine
    workload: WorkloadFacts
    results: tuple[LoaderResult, ...]
    recommended: str | None
    recommendation: str
    notices: tuple[Notice, ...]
    started_at: str
    complete: bool
    cells: tuple[PaperRun, ...] = ()

    def ranked(self, scenario: Scenario = "local") -> list[LoaderResult]:
        return [each for each in self.results if each.scenario == scenario and each.rank]

    def unranked(self) -> list[LoaderResult]:
        return [each for each in self.results if each.status != "ok"]

    def result(self, loader: str, scenario: Scenario = "local") -> LoaderResult | None:
        return next((r for r in self.results if (r.loader, r.scenario) == (loader, scenario)), None)


@dataclass(frozen=True)
class Collection:
    """Benchmarks from several machines, or of several versions."""

    benchmarks: tuple[Benchmark, ...]
