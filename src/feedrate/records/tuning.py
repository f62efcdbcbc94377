"""What a tuning found."""

from dataclasses import dataclass

from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.printing import Printable
from feedrate.records.timing import Settings, Trial

OWN_SETTINGS = "your settings"
"""The name of the baseline that the user came with."""


@dataclass(frozen=True)
class Comparison:
    """The chosen settings against a baseline, from fresh trials that were taken in turns."""

    baseline: str
    settings: Settings
    samples_per_second: float
    gain: float
    """How many times as fast the chosen settings are."""
    interval: tuple[float, float]
    tie: bool


@dataclass(frozen=True)
class Offer:
    """Faster settings that would change which samples arrive, their order or their batching."""

    option: str
    """The setting that the user would have to allow."""
    settings: Settings
    samples_per_second: float
    gain: float
    """Over the chosen settings, from fresh trials that were taken in turns."""
    interval: tuple[float, float]


@dataclass(frozen=True)
class Profile:
    """What a probe found. Times and sizes are for one batch, unless they are a worker's."""

    batch_size: float
    batch_seconds: float
    """In a worker."""
    cpu_seconds: float
    """Of all that worker's threads."""
    spread: tuple[float, ...] = (1.0,)
    """Each batch's time, over the mean."""
    helper_share: float = 0
    """The part of the CPU time that went to a library's own threads."""
    receive_seconds: float = 0
    """The consumer's CPU time for taking a batch from the queue."""
    batch_bytes: int = 0
    largest_batch_bytes: int = 0
    batch_tensors: int = 1
    worker_bytes: int = 0
    """The memory that each worker adds."""
    launch_seconds: float = 0
    """The consumer's time for launching each worker."""
    start_seconds: float = 0
    """A worker's own time until it begins its first batch."""
    start_cpu_seconds: float = 0
    step_seconds: float = 0
    step_cpu_seconds: float = 0

    @property
    def wait_seconds(self) -> float:
        return max(self.batch_seconds - self.cpu_seconds, 0)


@dataclass(frozen=True, repr=False)
class Tuning(Printable):
    strategy: str
    settings: Settings
    """All that was chosen."""
    kwargs: Settings
    """Those of the settings that are keyword arguments of torch's DataLoader."""
    samples_per_second: float
    trials: tuple[Trial, ...]
    """All that was measured."""
    comparisons: tuple[Comparison, ...]
    notices: tuple[Notice, ...]
    machine: Machine
    seconds: float
    measured_at: str
    remembered: bool = False
    """Whether this is an earlier result, reused."""
    offers: tuple[Offer, ...] = ()
    profile: Profile | None = None
