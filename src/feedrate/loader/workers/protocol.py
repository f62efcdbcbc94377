"""What passes between the loader and its workers."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from feedrate.errors import RunError
from feedrate.loader.order.rng import Seeds
from feedrate.measure.costs import BatchCost


class WorkerProgress(NamedTuple):
    """How far one worker's copy of a stream, or of a dataset with `state_dict`, has come."""

    batches: int = 0
    ended: bool = False
    state: bytes | None = None
    """What `state_dict` gave after the last of them, for the dataset and its iterator. Pickled."""
    digest: int | None = None
    """Of all those batches, for a stream without `state_dict`."""
    start_rng: str | None = None
    """The global generators as that stream was opened, unless they were seeded. Packed."""


class Job(NamedTuple):
    run: int
    """Which pass over the data it is from. A worker that is kept sees several."""
    position: int
    keys: Any
    seeds: Seeds | None
    """The epoch's, if draws are to follow from the position."""
    worker: int | None = None
    """The one that must do it, if it matters."""
    resume: WorkerProgress | None = None
    """What that worker restores first."""


class NoBatch(Enum):
    """In place of a batch."""

    ENDED = "the worker's stream has no more"
    ALL_SKIPPED = "every sample failed"
    NEEDS_CUDA = "the batch can be made only in the caller's process"
    STALE = "an earlier epoch changed the worker's copy of the dataset"


@dataclass(slots=True)
class Result:
    batch: Any = None
    error: BaseException | None = None
    skipped: tuple[str, ...] = ()
    """For each sample that was left out, which and why."""
    progress: WorkerProgress | None = None
    """The worker's, with this batch."""
    cost: BatchCost | None = None
    worker: int = 0


class TimedOut(RunError):
    """The batch may still come."""


class WorkerDied(RunError):
    """The epoch cannot go on."""


NO_SAMPLE = -1


class Worker(Protocol):
    """A process or a thread. It gives one result for each job, in the order of the jobs.

    Only `await_ready`, `receive` and `exit_code` may wait for the worker without a limit.
    """

    name: str

    def send(self, job: Job) -> None: ...

    def expect(self, keys: Any) -> None:
        """Announce the keys of a later job."""

    def await_ready(self) -> bool:
        """Return False if it ended instead."""

    def receive(self) -> Result | None:
        """Wait for the next result. Return None once the worker has ended."""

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
        """Wait for its end, after `receive` has reported that."""
