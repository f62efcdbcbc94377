"""Whether loading slows a training, why, and what to change."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from feedrate.measure.contents import Contents
from feedrate.notices import Notice
from feedrate.report.views import Printable
from feedrate.storage.traffic import Traffic
from feedrate.system.machine import Machine

Stage = Literal[
    "read",
    "decode",
    "resample",
    "features",
    "transform",
    "tokenize",
    "collate",
    "transfer",
    "other",
]
Bottleneck = Literal["none", "startup", "first-batch", Stage]


@dataclass(frozen=True)
class Cost:
    """The time that one sample spends in a stage, in a part of one, or on a line of code."""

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
class RemoteNeeds:
    """What one rank would need of other machines, beside its own CPUs, to keep its step fed."""

    cpus: int
    bytes_per_second: float
    """On the link to the trainer. It is 0 if the batches hold no arrays to measure."""


@dataclass(frozen=True)
class Advice:
    change: str
    """What to paste. For a `bound`, what to make cheaper."""
    gain: float
    """How many times as fast training would go."""
    basis: Literal["measured", "predicted", "bound"]
    """A bound is the gain if that part cost nothing."""
    caveat: str = ""
    interval: tuple[float, float] | None = None
    """Where the true gain should lie. A bound has none."""
    rounds: int = 0
    """How often a measured change was timed in turn with the loader as it is."""


@dataclass(frozen=True)
class Interval:
    """A piece of the trace. It begins at `start` on the clock that a node's processes share."""

    track: str
    name: str
    start: float
    seconds: float


@dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    """Whether one loader keeps its step waiting, why, and what would help."""

    loader: str
    bottleneck: Bottleneck
    """The stage that most of the waiting goes to, "startup", "first-batch", or "none"."""
    wait_share: float | None
    """The share of its time that the step waits for data, from 0 to 1. None without a step."""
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
    """What a sample costs in each stage, the costliest first."""
    parts: tuple[Cost, ...] = ()
    """Each transform, and each library that reads or decodes."""
    lines: tuple[Cost, ...] = ()
    """The costliest lines of the user's own code."""
    slowest: tuple[SlowSample, ...] = ()
    caching: Caching | None = None
    cores_needed: float | None = None
    """The CPUs that loading needs to keep up with the step."""
    advice: tuple[Advice, ...] = ()
    rank: int = 0
    notices: tuple[Notice, ...] = ()
    trace: tuple[Interval, ...] = ()
    waited_seconds: float | None = None
    """The total wait of a watched run."""
    traffic: Traffic | None = None
    """What the dataset has fetched since it was opened, if it is remote or has a cache."""
    batches: int = 0
    """How many were timed."""
    wait_shares: tuple[float, ...] = ()
    """The share of waiting in each trial of `diagnose`."""
    first_batch_seconds: float = 0
    """From the start of an epoch to its first batch."""
    queued_seconds: float = 0
    """What a sample waits for a free CPU. That is a part of no stage."""
    idle_workers: int = 0
    """Those that got nothing of a stream."""
    contents: Contents | None = None
    """The tokens, audio and padding of the profiled batches, if they have any."""
    is_evaluation: bool = False
    """Whether `run` took the loader's loop for validation or testing."""
    remote: RemoteNeeds | None = None
    """What workers on Ray would need, if this machine has too few CPUs. It is predicted."""

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest batches and steps in a form that Perfetto opens."""
        Path(path).write_text(trace_json([self]), encoding="ascii")


@dataclass(frozen=True, repr=False)
class Watched(Printable):
    """All the loaders of a program, on all of this node's ranks."""

    diagnoses: tuple[Diagnosis, ...]
    notices: tuple[Notice, ...]
    machine: Machine
    seconds: float | None = None
    """From the program's first use of a loader to its last."""
    waited_seconds: float | None = None
    """For all its loaders together, on the rank that waited longest."""


def trace_json(diagnoses: Sequence[Diagnosis]) -> str:
    """Workers and steps in Chrome's Trace Event Format, which Perfetto opens."""
    zero = min((each.start for found in diagnoses for each in found.trace), default=0)
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], int] = {}
    for process, found in enumerate(diagnoses, start=1):
        title = f"{found.loader}, rank {found.rank}"
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for each in found.trace:
            if (process, each.track) not in threads:
                thread = threads[process, each.track] = len(diagnoses) + len(threads) + 1
                named = {"ph": "M", "name": "thread_name", "args": {"name": each.track}}
                events.append(named | {"pid": process, "tid": thread})
            # Both ends are rounded, so that neighbours never overlap.
            start, end = (
                round((at - zero) * 1e6) for at in (each.start, each.start + each.seconds)
            )
            place = {"pid": process, "tid": threads[process, each.track]}
            events.append({"ph": "X", "name": each.name, "ts": start, "dur": end - start} | place)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
