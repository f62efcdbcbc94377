"""What the scheduler asks of a worker, and what it gets back."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from os import PathLike
from typing import Any, Literal, NamedTuple

from feedrate.loader.rng import Seeds
from feedrate.loader.transport.buffers import Bytes
from feedrate.measure.costs import BatchCost

_NO_FILE = (FileNotFoundError, NotADirectoryError, PermissionError)


class WorkerProgress(NamedTuple):
    """How far one worker's copy of a stream, or of a dataset with `state_dict`, has come."""

    batches: int = 0
    ended: bool = False
    state: bytes | None = None
    """The pickled `state_dict` of the dataset and of its iterator, after the last batch."""
    digest: int | None = None
    """A hash of all those batches, for a stream without `state_dict`."""
    start_rng: str | None = None
    """The packed global generators as that stream was opened, unless the loader seeded them."""


class BatchJob(NamedTuple):
    """A request for one batch."""

    run: int
    """The number of the pass over the data. A worker that is kept sees several."""
    position: int
    keys: Any
    seeds: Seeds | None
    """The epoch's seeds, if the draws are to follow from the position."""
    worker: int | None = None
    """The worker that must do the job, if that matters."""
    resume: WorkerProgress | None = None
    """The progress that the worker restores first."""


class Missing(NamedTuple):
    """A file or a module for lack of which a sample failed. Another machine may have it."""

    kind: Literal["file", "module"]
    name: str

    @classmethod
    def behind(cls, error: BaseException | None) -> "Missing | None":
        seen: list[BaseException] = []
        while error is not None and error not in seen:
            if isinstance(error, ModuleNotFoundError) and error.name:
                return cls("module", error.name)
            if isinstance(error, _NO_FILE) and isinstance(error.filename, str | bytes | PathLike):
                return cls("file", os.fsdecode(error.filename))
            seen.append(error)
            error = error.__cause__ or error.__context__
        return None

    def is_here(self) -> bool:
        if self.kind == "file":
            return os.access(self.name, os.R_OK)
        return self.name in sys.modules or ("." not in self.name and bool(find_spec(self.name)))

    def describe(self, machine: str) -> str:
        if self.kind == "file":
            remedy = "Mount the data at the same path on every node, or read it from a store"
            return f"{machine} cannot read {self.name!r}, which the trainer can. {remedy}."
        return f"{machine} lacks the module {self.name!r}. Install it on every node."


class NoBatch(Enum):
    """The reasons for a result to have no batch."""

    ENDED = "the worker's stream has no more"
    ALL_SKIPPED = "every sample failed"
    NEEDS_CUDA = "the batch can be made only in the main process"
    STALE = "an earlier epoch changed the worker's copy of the dataset"


@dataclass(slots=True)
class BatchResult:
    batch: Any = None
    error: BaseException | None = None
    skipped: tuple[str, ...] = ()
    """The name and the error of each sample that was left out."""
    progress: WorkerProgress | None = None
    """The worker's progress, including this batch."""
    cost: BatchCost | None = None
    worker: int = 0
    shared: Sequence[tuple[Bytes, int]] = ()
    """The shared block and the offset of each of the batch's large buffers."""
    missing: tuple[Missing, ...] = ()
    """What was missing for the error, or for the samples that were left out."""
