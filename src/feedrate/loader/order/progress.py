"""Where a loader stands, from epoch to epoch. `checkpoint` saves and loads it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from feedrate.loader.jobs import WorkerProgress
from feedrate.loader.order.sampler_pass import SamplerFindings, SamplerPass
from feedrate.loader.order.sampler_state import SamplerState
from feedrate.loader.order.state_format import LayoutStage, LoaderState, ShuffleRule
from feedrate.loader.rng import States, pack
from feedrate.system.ranks import rank


class Delivered(NamedTuple):
    """What the loop has received of an epoch. It is replaced whole, so Ctrl-C cannot split it."""

    position: int = 0
    beyond: frozenset[int] = frozenset()
    last_keys: Any = None
    workers: tuple[WorkerProgress, ...] = ()


@dataclass
class Cursor:
    """The position and the sampler pass of an epoch that has begun."""

    epoch: int
    keys: SamplerPass
    moments: list[States]
    delivered: Delivered = field(default_factory=Delivered)
    offset: int = 0
    """The position of the first batch of `keys`."""
    workers: int | None = None
    """The number of workers, if it shows in the batches."""
    unrestored: set[int] = field(default_factory=set)
    """The workers that are yet to be sent their progress."""
    saves_queue: bool = False
    stages: tuple[LayoutStage, ...] = ()
    length: int | None = None
    """The position of the epoch's end, if resharding has moved it."""
    finished: bool = False

    @property
    def is_midway(self) -> bool:
        return bool(self.delivered.position or self.delivered.beyond)

    @cached_property
    def packed_moments(self) -> str:
        """The packed `moments`, cached because Accelerate asks for a checkpoint at every batch."""
        return pack(self.moments)


@dataclass(frozen=True)
class ShuffleOrigin:
    """The global generators at the start of the first epoch with "auto"."""

    states: States
    rule: ShuffleRule = "by epoch"

    @cached_property
    def packed(self) -> str:
        return pack(self.states)


@dataclass(frozen=True)
class Checkpoint:
    """A loaded state, decoded."""

    state: LoaderState
    moments: list[States]
    sampler: SamplerState
    dataset: Any
    """The `state_dict` of the main process's copy of the dataset."""
    workers: tuple[WorkerProgress, ...]

    @property
    def is_from_this_rank(self) -> bool:
        return self.state.rank == rank()


@dataclass
class LoaderProgress:
    epoch: int = 0
    """The epoch that the next iterator runs."""
    announced_epoch: int | None = None
    seed: int | None = None
    origin: ShuffleOrigin | None = None
    findings: SamplerFindings = field(default_factory=SamplerFindings)
    fixed_workers: int | None = None
    """The number of workers that "auto" had before a resume, if it shows in the batches."""
    cursor: Cursor | None = None
    loaded: Checkpoint | None = None
    """The checkpoint that the next iterator resumes from."""

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.loaded = None
        self.epoch = self.announced_epoch = epoch
        self.cursor = None

    def begin(self, cursor: Cursor) -> None:
        self.cursor, self.loaded, self.epoch = cursor, None, cursor.epoch + 1

    def follow(self, cursor: Cursor) -> None:
        """Make that epoch the current one again, after another iterator has taken a peek."""
        if self.cursor is not None:
            self.cursor = cursor

    @property
    def saved_workers(self) -> int | None:
        """How many workers the next epoch must have, if it gets a fixed number."""
        loaded = self.loaded
        if (
            loaded
            and loaded.state.workers is not None
            and (loaded.workers or loaded.state.is_midway)
        ):
            return max(loaded.state.workers, 1)
        return self.fixed_workers

    def for_a_copy(self) -> "LoaderProgress":
        """Return the progress for a copy of the loader, which draws its own shuffles.

        A checkpoint that is yet to be resumed is kept.
        """
        if self.loaded:
            return replace(self, findings=replace(self.findings))
        return LoaderProgress(self.announced_epoch or 0, self.announced_epoch)
