"""Whether loading slows a training, why, and what to change."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.printing import Printable
from feedrate.records.traffic import Traffic

Stage = Literal["read", "decode", "transform", "collate", "transfer", "other"]
Bottleneck = Literal["none", "startup", Stage]


@dataclass(frozen=True)
class Cost:
    """Of a stage, a part of one, or a line of code. Times are for one sample."""

    stage: Stage
    name: str
    cpu_seconds: float
    wait_seconds: float

    @property
    def seconds(self) -> float:
        return self.cpu_seconds + self.wait_seconds


@dataclass(frozen=True)
class SlowSample:
    name: str
    seconds: float


@dataclass(frozen=True)
class Caching:
    """The time for one sample, with its files in the page cache and without."""

    warm_seconds: float
    cold_seconds: float


@dataclass(frozen=True)
class Advice:
    change: str
    """What to paste. For a `bound`, what to make cheaper."""
    gain: float
    """How many times as fast training would go."""
    basis: Literal["measured", "predicted", "bound"]
    """A bound is the gain if that part cost nothing."""
    caveat: str = ""


@dataclass(frozen=True)
class Interval:
    """A piece of the trace. It begins at `start` on the clock that a node's processes share."""

    track: str
    name: str
    start: float
    seconds: float


@dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    loader: str
    bottleneck: Bottleneck
    wait_share: float | None
    """From 0 to 1. None without a step."""
    ceiling: float | None
    """How many times as fast training would go with a perfect loader."""
    batches_per_second: float
    batch_size: float
    step_seconds: float | None
    workers: int
    machine: Machine
    startup_seconds: float = 0
    """What the start of an epoch costs, beyond loading a batch."""
    startup_cpu_seconds: float = 0
    """The CPU time of one worker until its first batch."""
    stages: tuple[Cost, ...] = ()
    parts: tuple[Cost, ...] = ()
    """Each transform, and each library that reads or decodes."""
    lines: tuple[Cost, ...] = ()
    """The dearest lines of the user's own code."""
    slowest: tuple[SlowSample, ...] = ()
    caching: Caching | None = None
    cores_needed: float | None = None
    """For loading to keep up with the step."""
    advice: tuple[Advice, ...] = ()
    rank: int = 0
    notices: tuple[Notice, ...] = ()
    trace: tuple[Interval, ...] = ()
    waited_seconds: float | None = None
    """In all of a real run."""
    traffic: Traffic | None = None
    """Of a data set in an object store, or with a cache, since it was opened."""

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest batches and steps in a form that Perfetto opens."""
        from feedrate.report.trace import trace_json

        Path(path).write_text(trace_json([self]), encoding="ascii")


@dataclass(frozen=True, repr=False)
class Watched(Printable):
    """All the loaders of a program, on all of this node's ranks."""

    diagnoses: tuple[Diagnosis, ...]
    notices: tuple[Notice, ...]
    machine: Machine
