"""What watching gathers. Its size does not grow with the length of a run."""

import copy
import os
import pickle
from collections import deque
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from feedrate.diagnosis.stages import Site
from feedrate.records.traffic import Traffic

MOST_SITES, SLOWEST = 500, 5
Spans = deque[tuple[str, float, float]]
"""Each has a name, a start and a length."""


@dataclass
class Tally:
    """The batches that were sampled where they were made."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    wait_seconds: float = 0
    """Neither computing nor queueing for a CPU."""
    ticks: dict[tuple[Site, bool], int] = field(default_factory=dict)
    """How often the stack was at a site, by whether it was waiting there."""

    def add(self, other: "Tally") -> None:
        _add_numbers(self, other)
        for key, count in other.ticks.items():
            if key in self.ticks or len(self.ticks) < MOST_SITES:
                self.ticks[key] = self.ticks.get(key, 0) + count


@dataclass
class Work:
    """What one worker did, or several."""

    first: Tally = field(default_factory=Tally)
    """A worker's first batch, which also pays for whatever is opened lazily."""
    later: Tally = field(default_factory=Tally)
    batches: int = 0
    send_seconds: float = 0
    """The CPU time for pickling all those batches."""
    starts: int = 0
    start_cpu_seconds: float = 0
    slowest: dict[str, float] = field(default_factory=dict)
    tracks: dict[str, Spans] = field(default_factory=dict)

    @property
    def usual(self) -> Tally:
        return self.later if self.later.ticks else self.first if self.first.ticks else self.later

    def add(self, other: "Work") -> None:
        _add_numbers(self, other)
        self.first.add(other.first)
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
class Totals:
    """The consumer's side."""

    epochs: int = 0
    batches: int = 0
    steps: int = 0
    waited_seconds: float = 0
    step_seconds: float = 0
    step_cpu_seconds: float = 0
    turn_seconds: float = 0
    """The part of the waiting that was for first batches, and for the ends of epochs."""
    first_turn_seconds: float = 0
    receive_seconds: float = 0
    """The consumer's CPU time in getting the other batches from workers."""
    sampler_seconds: float = 0

    @property
    def wait_share(self) -> float | None:
        whole = self.waited_seconds + self.step_seconds
        return self.waited_seconds / whole if self.steps and whole else None


@dataclass(frozen=True)
class Setup:
    """What advice has to know of a loader."""

    name: str
    workers: int = 0
    batch_size: int | None = None
    epoch_batches: int | None = None
    persistent: bool = False
    is_stream: bool = False
    is_ours: bool = False
    is_auto: bool = False
    is_dataloader: bool = True


@dataclass
class Observation:
    setup: Setup
    rank: int = 0
    local_ranks: int = 1
    totals: Totals = field(default_factory=Totals)
    work: Work = field(default_factory=Work)
    """Of the workers that have ended. The others each have a file beside this one's."""
    stale_epoch: bool = False
    """Whether a sampler that shuffles by its epoch was not told of a new one."""
    traffic: Traffic | None = None
    kept_without_workers: str | None = None
    """Why `run --auto` gave the loader none."""


def save(value: Work | Observation, path: Path) -> None:
    """To a private temporary folder. Watching must never be the cause of an error."""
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
    """A copy, with all that workers have written."""
    seen = copy.deepcopy(seen)
    for work in filter(None, map(load, folder.glob("*.work"))):
        seen.work.add(work)
    return seen


def _add_numbers(total: Any, other: Any) -> None:
    for each in fields(total):
        if isinstance(value := getattr(other, each.name), int | float):
            setattr(total, each.name, getattr(total, each.name) + value)
