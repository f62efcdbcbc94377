"""What passes between the loader and its workers."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from feedrate.loader.costs import BatchCost
from feedrate.loader.order.rng import Seeds


class Job(NamedTuple):
    run: int
    """Which pass over the data it is from. A persistent worker sees several."""
    position: int
    keys: Any
    seeds: Seeds | None
    """The epoch's, if draws are to follow from the position."""


class NoBatch(Enum):
    """In place of a batch."""

    ENDED = "the worker's stream has no more"
    ALL_SKIPPED = "every sample failed"


@dataclass(slots=True)
class Result:
    batch: Any = None
    error: BaseException | None = None
    skipped: tuple[str, ...] = ()
    """For each sample that was left out, which and why."""
    cost: BatchCost | None = None
    left_traces: bool = False
    """Whether loading changed the data set or left a file open."""


NO_SAMPLE = -1


class Worker(Protocol):
    """A process or a thread. It does its jobs in the order in which they were sent."""

    name: str

    def send(self, job: Job) -> None: ...

    def expect(self, keys: Any) -> None:
        """Of a later job."""

    def await_ready(self) -> bool:
        """False if it ended instead."""

    def receive(self) -> Result | None:
        """Waits for the next result. None once the worker has ended."""

    def sample(self) -> int:
        """The place in its batch of the sample that it is at or ended at, or `NO_SAMPLE`."""

    def stack(self) -> str: ...

    def memory_bytes(self) -> int:
        """What it holds beside its batches and beside what it shares with the caller."""

    def check(self) -> None:
        """Make `receive` return if the worker is gone."""

    def stop(self) -> None: ...

    def kill(self) -> None: ...

    def exit_code(self) -> int | None:
        """Waits for its end, after `receive` has reported that."""
