"""What the supervising process tells a child about its job, and what the child answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from feedrate.bench.result import Conversion, Fault, Link, ShuffleScore
from feedrate.bench.workloads.base import ModelInfo, Workload
from feedrate.errors import FailureCode
from feedrate.measure.timing import Settings, Trial
from feedrate.units import format_seconds

OnStage = Callable[[str], None]
"""Is told what is being done now, such as "tuning"."""
DataRole = Literal["marked", "real"]
"""Tells the workload that is timed from the marked stand-in that is only verified."""

LONGEST_RUN = 10
"""How many times `--run-time` a run may last, to reach the end of an epoch or enough batches."""

_CPUS_A_GPU = 100


@dataclass(frozen=True)
class Consumer:
    """What takes each batch: an emulated step, the workload's model, or nothing."""

    step_seconds: float | None = None
    model: ModelInfo | None = None

    def __str__(self) -> str:
        if self.model:
            return self.model.title
        return f"a step of {format_seconds(self.step_seconds)}" if self.step_seconds else "nothing"

    def rough_seconds(self, data: Workload) -> float:
        """Estimate its time for an epoch. This sets forecasts and time limits, and no result."""
        if not self.model:
            return (self.step_seconds or 0) * len(data) / data.batch_size
        return len(data) * self.model.cpu_seconds / (_CPUS_A_GPU if data.gpu else data.cpus)


@dataclass(frozen=True)
class RemoteSpec:
    """Where an adapter's data lies in a remote run. It has either `objects` or `endpoint`."""

    url: str
    objects: str = ""
    """A JSON file with each key's local path, for a server of our own."""
    endpoint: str = ""
    """The endpoint of the user's server."""
    link: Link = field(default_factory=Link)


@dataclass(frozen=True)
class RankGroup:
    """The ranks of a data-parallel run."""

    per_node: int
    nodes: int = 1
    endpoint: str = "127.0.0.1:0"
    """The address of the nodes' rendezvous."""
    name: str = "feedrate"
    """The id of that rendezvous."""

    @property
    def size(self) -> int:
        return self.per_node * self.nodes


@dataclass(frozen=True)
class JobData:
    """A workload as one adapter gets it."""

    file: str
    """What `Workload.save` wrote."""
    folder: str
    """The cached conversion: `converted`, and a record of its cost."""
    where: tuple[int, ...] = ()

    @property
    def converted(self) -> Path:
        """The folder that the adapter writes and reads."""
        return Path(self.folder, "data")


@dataclass(frozen=True)
class JobSpec:
    """All that a child needs to know about its adapter and its scenario."""

    target: str
    """The adapter's class, as `module:Class` or `file.py:Class`."""
    data: dict[DataRole, JobData]
    """In the order of conversion and verification."""
    consumer: Consumer
    batch_size: int
    other_batch_sizes: tuple[int, ...]
    run_seconds: float
    timeout_seconds: float
    """The time limit for one trial or run."""
    pass_seconds: float
    """The time limit for a pass over all of the data, to convert or to verify it."""
    remote: RemoteSpec | None = None
    group: RankGroup | None = None
    sorted_by_class: bool = False


@dataclass(frozen=True)
class RunLength:
    """How long a run lasts. By default that is `--run-time`, with enough batches."""

    covers_epoch: bool = False
    """Whether it also goes on into a second epoch."""
    epochs: int = 0
    batches: int = 0
    """Either of these two replaces the time."""
    whole: bool = False
    """Whether a slow run is let finish, and not cut short."""


@dataclass(frozen=True)
class Preparation:
    """The outcome of converting, tuning and verifying. With a reason or a fault, it failed."""

    conversion: Conversion | None = None
    settings: Settings = field(default_factory=dict)
    trials: tuple[Trial, ...] = ()
    batch_trials: tuple[Trial, ...] = ()
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    code: FailureCode | None = None
    shuffle: ShuffleScore | None = None
    space: tuple[Settings, ...] = ()
    snippet: str = ""
    queue: int = 0
