"""What a benchmark found. These records are stored as JSON, so their fields keep their names."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from feedrate.measure.stats import Estimate
from feedrate.measure.timing import Settings, Timing, Trial
from feedrate.notices import Notice
from feedrate.report.views import Printable
from feedrate.system.machine import Machine
from feedrate.units import format_bytes, format_seconds

Status = Literal["ok", "wrong", "failed", "unsupported", "unavailable"]
Scenario = Literal["local", "cold", "filtered", "ranks", "filtered-ranks", "shuffle", "remote"]
FILTERED: tuple[Scenario, ...] = ("filtered", "filtered-ranks")
WITH_RANKS: tuple[Scenario, ...] = ("ranks", "filtered-ranks")
ResultKey = tuple[str, Scenario]
"""A loader's name and a scenario."""
PageCache = Literal["warm", "cold", "mixed", "unknown"]


@dataclass(frozen=True)
class Link:
    """The latency and the bandwidth that are put between a loader and its store."""

    latency_seconds: float = 0
    """The time of a round trip."""
    bytes_per_second: float | None = None

    def __str__(self) -> str:
        away = f"{format_seconds(self.latency_seconds)} away" if self.latency_seconds else "direct"
        return away + (f" at {format_bytes(rate)}/s" if (rate := self.bytes_per_second) else "")


@dataclass(frozen=True)
class WorkloadFacts:
    """The work that every loader was given."""

    name: str
    task: str
    """Such as "classification" or "detection"."""
    samples: int
    """The samples in one epoch."""
    source_samples: int
    classes: tuple[str, ...]
    size_bytes: int
    content: str
    """A digest of the samples and their targets."""
    transform: str
    batch_size: int
    consumer: str
    tokens_per_sample: int | None = None
    """The length of a sample that is a sequence of tokens."""
    epoch_samples: int | None = None
    """The samples in an epoch of the user's own, if that is known."""


@dataclass(frozen=True)
class Fault:
    """One way in which a loader delivered other data than was asked for."""

    code: str
    message: str


@dataclass(frozen=True)
class Conversion:
    """What writing the samples in a library's own format cost."""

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
    """What a loader did when `--features` tried it, in a few words each."""

    boxes: str
    resume: str
    bad_file: str


@dataclass(frozen=True)
class Run:
    """One timing in a fresh process."""

    timing: Timing
    page_cache: PageCache
    """The state of the page cache, judged by the blocks that the run read from disk."""


@dataclass(frozen=True)
class LoaderResult:
    """The result of one loader in one scenario."""

    loader: str
    status: Status
    scenario: Scenario = "local"
    samples_per_second: float | None = None
    """The median of the runs. For local, cold and parallel runs it is the sustained rate."""
    interval: tuple[float, float] | None = None
    rank: int | None = None
    """Loaders share a rank when none of them was shown to beat another."""
    ties_with: tuple[str, ...] = ()
    """Every loader that was shown to be within 5% of this one, whatever its rank."""
    settings: Settings = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    trials: tuple[Trial, ...] = ()
    batch_trials: tuple[Trial, ...] = ()
    """Trials of the chosen settings at other batch sizes."""
    conversion: Conversion | None = None
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    remedy: str = ""
    decoder: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    code: str = ""
    """The adapter's source."""
    link: Link | None = None
    """The emulated network of a remote result."""
    consumer: str = ""
    """The step that a remote result fed."""
    local_runs: tuple[Run, ...] = ()
    """For each run of a remote result, the run from the local disk that it is paired with."""
    space: tuple[Settings, ...] = ()
    """All settings that tuning could choose from."""
    ranks: int = 1
    where: tuple[str, ...] = ()
    """The labels that a filter kept."""
    samples: int | None = None
    """The samples in a whole epoch, over all ranks."""
    shuffle: ShuffleScore | None = None
    features: Features | None = None
    installation: Installation | None = None
    system_packages: tuple[str, ...] = ()
    snippet: str = ""
    """Code to paste, which builds this loader at its settings."""
    queue: int = 0
    """The batches that it prefetches at its settings."""
    epoch_seconds: float | None = None
    """What one of the user's epochs would take, with its restart. It sets the local rank."""
    undecided_with: tuple[str, ...] | None = None
    """Every loader with which neither a difference nor a tie was shown.

    A file that lacks it counted those under `ties_with`.
    """
    gain: Estimate | None = None
    """How many times as fast it is as the baseline, or else as torch."""

    @property
    def speeds(self) -> list[float]:
        return [run.timing.samples_per_second for run in self.runs]

    @property
    def decodes(self) -> bool:
        """Whether the loader decodes. One that stores decoded samples names its decoder "none"."""
        return self.decoder.partition(":")[0] != "none"

    @property
    def conditions(self) -> str:
        """The scenario with its ranks, labels and link, to match results between benchmarks."""
        ranks = f"{self.ranks} ranks" * (self.ranks > 1)
        given = (ranks, ",".join(self.where), str(self.link or ""))
        details = "; ".join(filter(None, given))
        return f"{self.scenario} ({details})" if details else self.scenario

    def place(self, ranked: "list[LoaderResult]") -> str:
        """Format the rank. A shared one has "=" for a tie, and "?" if the order is undecided."""
        sharing = {other.loader for other in ranked if other.rank == self.rank} - {self.loader}
        undecided = sharing if self.undecided_with is None else sharing & set(self.undecided_with)
        mark = "?" if undecided else "=" if sharing else ""
        return f"{mark}{self.rank}"

    def median(self, figure: Callable[[Timing], float | None]) -> float | None:
        values = [value for run in self.runs if (value := figure(run.timing)) is not None]
        return statistics.median(values) if values else None


@dataclass(frozen=True)
class PaperRun:
    """One run of the benchmark paper's protocol. One that failed has a reason, and no timing."""

    loader: str
    experiment: Literal["grid", "alone", "model"]
    """A run of the grid has ten batches. The others are an epoch without and with the model."""
    scenario: Scenario
    workers: int | None
    """None for a loader that has no such setting."""
    batch_size: int
    repetition: int
    consumer: str
    timing: Timing | None = None
    reason: str = ""


@dataclass(frozen=True, repr=False)
class Benchmark(Printable):
    """The whole result of `feedrate bench`."""

    machine: Machine
    workload: WorkloadFacts
    results: tuple[LoaderResult, ...]
    recommended: str | None
    recommendation: str
    notices: tuple[Notice, ...]
    started_at: str
    complete: bool
    cells: tuple[PaperRun, ...] = ()
    """The runs of the paper's protocol."""
    baseline: str | None = None
    """The loader that the user has today, if it took part."""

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
