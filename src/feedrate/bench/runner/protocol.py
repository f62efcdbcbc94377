"""What a child process is told about one contender, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal

from feedrate.bench.link import Link
from feedrate.bench.result import Conversion, Fault, ShuffleScore
from feedrate.bench.workloads.images.workload import Workload
from feedrate.errors import FailureCode
from feedrate.measure.timing import Settings, Trial
from feedrate.units import format_seconds

Model = Literal["resnet18", "fasterrcnn"]
_CPU_SECONDS = {"resnet18": 0.15, "fasterrcnn": 10.0}  # To train on a sample of 224 pixels.
_CPUS_A_GPU = 100


@dataclass(frozen=True)
class Consumer:
    step_seconds: float | None = None
    model: Model | None = None

    def __str__(self) -> str:
        if self.model:
            return {"resnet18": "ResNet-18", "fasterrcnn": "Faster R-CNN"}[self.model]
        return f"a step of {format_seconds(self.step_seconds)}" if self.step_seconds else "nothing"

    def rough_seconds(self, data: Workload) -> float:
        """What it may take for an epoch. It is for estimates and time limits, and no result."""
        if not self.model:
            return (self.step_seconds or 0) * len(data) / data.batch_size
        on_a_cpu = len(data) * _CPU_SECONDS[self.model] * max((data.recipe.size / 224) ** 2, 0.1)
        return on_a_cpu / (_CPUS_A_GPU if data.gpu else data.cpus)


@dataclass(frozen=True)
class RemoteSpec:
    """Where a contender's data lies in a remote run."""

    url: str
    objects: str = ""
    """A JSON file with each key's path, for a server of our own."""
    endpoint: str = ""
    """Or the user's server."""
    link: Link = field(default_factory=Link)


@dataclass(frozen=True)
class RankGroup:
    """The ranks of a data-parallel run."""

    per_node: int
    nodes: int = 1
    endpoint: str = "127.0.0.1:0"
    """Where the nodes meet."""
    name: str = "feedrate"
    """Of one meeting there."""

    @property
    def size(self) -> int:
        return self.per_node * self.nodes


@dataclass(frozen=True)
class JobSpec:
    target: str
    workload: str
    """The saved workload."""
    folder: str
    """Its converted form."""
    marked_workload: str
    marked_folder: str
    consumer: Consumer
    batch_sizes: tuple[int, ...]
    run_seconds: float
    timeout_seconds: float
    """For one trial or run."""
    pass_seconds: float
    """For a job that goes through all of the data: converting, or verifying."""
    batch_size: int
    faraway: RemoteSpec | None = None
    where: tuple[int, ...] = ()
    group: RankGroup | None = None
    sorted_by_class: bool = False


@dataclass(frozen=True)
class Preparation:
    """A contender after converting, tuning and verifying. With a reason or a fault, it is out."""

    conversion: Conversion | None = None
    settings: Settings = field(default_factory=dict)
    trials: tuple[Trial, ...] = ()
    batch_trials: tuple[Trial, ...] = ()
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    code: FailureCode | None = None
    shuffle: ShuffleScore | None = None
    space: tuple[Settings, ...] = ()
