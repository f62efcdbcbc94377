"""What a benchmark was asked to do, and the plan that follows from that."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from feedrate.bench.ranking import Rules
from feedrate.bench.result import Link, Scenario, WorkloadFacts
from feedrate.bench.runner.nodes import TorchrunNodes
from feedrate.bench.runner.process import ChildProcesses
from feedrate.bench.runner.protocol import Consumer, RankGroup
from feedrate.bench.runner.s3.bucket import UserBucket
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.notices import Notice
from feedrate.system.machine import Machine
from feedrate.system.own_folder import cache_folder


@dataclass(frozen=True)
class BenchOptions:
    """The options of `feedrate bench`, parsed."""

    workload: WorkloadRequest = field(default_factory=WorkloadRequest)
    loaders: tuple[str, ...] = ()
    baseline: str | None = None
    """The name of the loader that the user has today. The verdict is the gain over it."""
    batch_sizes: tuple[int, ...] | None = None
    step_seconds: float | None = None
    model: str | None = None
    runs: int | None = None
    """The runs of every loader. With None, rounds go on where the answer is open."""
    budget_seconds: float | None = None
    """The time for those rounds. By default it depends on the time that one takes."""
    run_seconds: float = 1
    timeout_seconds: float = 120
    install: bool = False
    cold: bool = False
    fresh: bool = False
    resumable: bool = True
    """Whether unfinished results are kept in the cache. Those of the user's own code are not."""
    links: tuple[Link, ...] = ()
    """The emulated networks of the remote scenario. With none, that scenario is left out."""
    bucket: str | None = None
    epochs: int = 2
    """The epochs of a remote run."""
    where: tuple[str, ...] = ()
    """The labels to keep in the filtered scenario."""
    ranks: int = 1
    shuffle: bool = False
    features: bool = False
    paper: bool = False


@dataclass(frozen=True)
class Plan:
    """Everything that the loaders of one benchmark have in common."""

    options: BenchOptions
    machine: Machine
    data: Workload
    """The workload, with no filter and on one rank."""
    marked: Workload | None
    """Its marked stand-in, with the filter that the filtered scenarios are verified with."""
    consumer: Consumer
    batch_sizes: tuple[int, ...]
    where: tuple[int, ...]
    bucket: UserBucket | None
    nodes: TorchrunNodes | None
    notices: tuple[Notice, ...] = ()

    @cached_property
    def facts(self) -> WorkloadFacts:
        data, summary = self.data, self.data.summary
        return WorkloadFacts(
            name=summary.title,
            task=data.task,
            samples=len(data),
            source_samples=summary.source_samples,
            classes=data.classes,
            size_bytes=summary.size_bytes,
            content=summary.content,
            transform=str(data.recipe),
            batch_size=data.batch_size,
            consumer=str(self.consumer),
            tokens_per_sample=data.tokens_per_sample,
            epoch_samples=data.epoch_length,
        )

    @cached_property
    def children(self) -> ChildProcesses:
        """Starts this node's jobs. Whoever carries the plan out closes it."""
        return ChildProcesses([type(self.data).__module__, *self.data.modules])

    @property
    def rules(self) -> Rules:
        return Rules(self.facts.epoch_samples, self.options.runs is None, self.options.baseline)

    @property
    def ranks(self) -> int:
        return self.group().size

    @property
    def fewest_for_ranks(self) -> int:
        """The samples that give each rank two batches."""
        return 2 * self.ranks * self.data.batch_size

    @cached_property
    def kept(self) -> int:
        """The number of samples that pass the filter."""
        return len(replace(self.data, where=self.where).kept())

    @property
    def scenarios(self) -> list[Scenario]:
        """The scenarios that take turns in each round. The remote one comes after them."""
        filtered, parallel = bool(self.where), self.ranks > 1
        asked: dict[Scenario, bool] = {
            "local": True,
            "cold": self.options.cold,
            "filtered": filtered,
            "ranks": parallel,
            "filtered-ranks": filtered and parallel and self.kept >= self.fewest_for_ranks,
            "shuffle": self.options.shuffle,
        }
        return [scenario for scenario, is_asked in asked.items() if is_asked]

    def group(self) -> RankGroup:
        return self.nodes.group() if self.nodes else RankGroup(self.options.ranks)

    def workload_file(self, name: Literal["real", "marked", "sorted"]) -> Path:
        """Return where a workload is saved for this node's children."""
        return cache_folder("bench", f"node-{self._node}") / f"{name}.npz"

    def log_file(self, name: str) -> Path:
        node = f"-node{self._node}" if self._node else ""
        return cache_folder("logs") / f"{name}{node}.log"

    @property
    def _node(self) -> int:
        return self.nodes.node if self.nodes else 0
