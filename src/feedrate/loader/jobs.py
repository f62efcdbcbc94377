"""What the scheduler asks of a worker, and what it gets back."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from feedrate.loader.rng import Seeds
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


class BatchJob(NamedTuple):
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
class BatchResult:
    batch: Any = None
    error: BaseException | None = None
    skipped: tuple[str, ...] = ()
    """For each sample that was left out, which and why."""
    progress: WorkerProgress | None = None
    """The worker's, with this batch."""
    cost: BatchCost | None = None
    worker: int = 0
