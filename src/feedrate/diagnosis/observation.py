"""What watching gathers. Its size does not grow with the length of a run."""

import copy
import os
import pickle
from collections import deque
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from feedrate.diagnosis.stages import Site
from feedrate.measure.contents import Contents
from feedrate.measure.costs import CostTotals, wait_share
from feedrate.storage.traffic import Traffic

FOLDER, AUTO = "FEEDRATE_RUN_FOLDER", "FEEDRATE_RUN_AUTO"
"""The environment variables by which `feedrate run` instructs the programs that it starts."""
MOST_SITES, SLOWEST = 500, 5
Intervals = deque[tuple[str, float, float]]
"""Stretches of a trace, each with a name, a start and a length."""


@dataclass
class ProfiledBatches:
    """The batches whose stacks were sampled while they were made."""

    costs: CostTotals = field(default_factory=CostTotals)
    samples: int = 0
    stack_samples: dict[tuple[Site, bool], int] = field(default_factory=dict)
    """How often the stack was at a site, by whether it was waiting there."""

    def add(self, other: "ProfiledBatches") -> None:
        self.costs.add(other.costs)
        self.samples += other.samples
        for key, count in other.stack_samples.items():
            if key in self.stack_samples or len(self.stack_samples) < MOST_SITES:
                self.stack_samples[key] = self.stack_samples.get(key, 0) + count


@dataclass
class WorkerTotals:
    """What one worker did, or several."""

    first: ProfiledBatches = field(default_factory=ProfiledBatches)
    """A worker's first batch, which also pays for whatever is opened lazily."""
    later: ProfiledBatches = field(default_factory=ProfiledBatches)
    batches: int = 0
    send_seconds: float = 0
    """The CPU time for pickling all those batches."""
    starts: int = 0
    start_cpu_seconds: float = 0
    slowest: dict[str, float] = field(default_factory=dict)
    tracks: dict[str, Intervals] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)
    """The workers whose stream ended before their first batch."""
    contents: Contents = field(default_factory=Contents)

    @property
    def steady(self) -> ProfiledBatches:
        return (
            self.later
            if self.later.stack_samples
            else self.first
            if self.first.stack_samples
            else self.later
        )

    def add(self, other: "WorkerTotals") -> None:
        _add_numbers(self, other)
        self.first.add(other.first)
        self.idle |= other.idle
        self.contents += other.contents
        self.later.add(other.later)
        for name, seconds in other.slowest.items():
            self.note_sample(name, seconds)
        for track, spans in other.tracks.items():
            both = sorted([*self.tracks.get(track, ()), *spans], key=lambda span: span[1])
            self.tracks[track] = deque(both, spans.maxlen)

    def note_sample(self, name: str, seconds: float) -> None:
        known = self.slowest | {name: max(seconds, self.slowest.get(name, 0))}
        self.slowest = dict(sorted(known.items(), key=lambda pair: -pair[1])[:SLOWEST])


@dataclass
class ConsumerTotals:
    """What the training loop did."""

    epochs: int = 0
    batches: int = 0
    steps: int = 0
    waited_seconds: float = 0
    step_seconds: float = 0
    step_cpu_seconds: float = 0
    epoch_change_seconds: float = 0
    """The part of the waiting that was for first batches, and for the ends of epochs."""
    first_start_seconds: float = 0
    receive_seconds: float = 0
    """The consumer's CPU time in getting the other batches from workers."""
    sampler_seconds: float = 0

    @property
    def wait_share(self) -> float | None:
        return wait_share(self.waited_seconds, self.step_seconds) if self.steps else None


@dataclass(frozen=True)
class LoaderFacts:
    """The settings of a loader that advice depends on."""

    name: str
    workers: int = 0
    batch_size: int | None = None
    epoch_batches: int | None = None
    persistent: bool = False
    is_stream: bool = False
    is_ours: bool = False
    is_auto: bool = False
    is_dataloader: bool = True
    framework: str = ""


@dataclass
class Observation:
    loader: LoaderFacts
    rank: int = 0
    local_ranks: int = 1
    is_evaluation: bool = False
    began: float = 0
    """When it was first iterated, on the clock that a node's processes share."""
    totals: ConsumerTotals = field(default_factory=ConsumerTotals)
    work: WorkerTotals = field(default_factory=WorkerTotals)
    """Summed over the workers that have ended. Each running worker has a file of its own."""
    stale_epoch: bool = False
    """Whether a sampler that shuffles by its epoch was not told of a new one."""
    traffic: Traffic | None = None
    kept_without_workers: str | None = None
    """Why `run --auto` gave the loader none."""
    compact_bytes: int = 0
    """The size in which a batch would cross a network, if the dataset has a form for that."""


def save(value: WorkerTotals | Observation, path: Path) -> None:
    """Write to a private temporary folder. A failure is ignored: watching must not raise."""
    try:
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(value))
        os.replace(partial, path)
    except (OSError, RuntimeError):  # The folder is gone, or another thread has added a span.
        pass


def load(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except OSError:
        return None


def with_workers(seen: Observation, folder: Path) -> Observation:
    """Return a copy that includes what the workers have written."""
    seen = copy.deepcopy(seen)
    for work in filter(None, map(load, folder.glob("*.work"))):
        seen.work.add(work)
    return seen


def _add_numbers(total: Any, other: Any) -> None:
    for each in fields(total):
        if isinstance(value := getattr(other, each.name), int | float):
            setattr(total, each.name, getattr(total, each.name) + value)
