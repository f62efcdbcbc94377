"""What a `feedrate.DataLoader` says of itself: how it is doing, and where it stands."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BatchLayout:
    """How a sampler's order is cut into batches and dealt to ranks."""

    order: str
    """The kind of sampler."""
    shuffle_seed: int | None
    """Of a DistributedSampler that shuffles."""
    samples: int
    """Over all ranks."""
    ranks: int
    batch_size: int
    drop_last: bool
    split: Literal["samples", "batches", "blocks"]
    """What the ranks take in turn. With blocks, each has one stretch of the order."""


@dataclass(frozen=True)
class LayoutStage:
    """The part of an epoch that ran under an earlier layout."""

    layout: BatchLayout
    position: int
    beyond: tuple[int, ...]


@dataclass(frozen=True)
class WorkerRecord:
    """How far one worker's copy of the dataset had come. See `WorkerProgress`."""

    batches: int
    ended: bool
    digest: int | None
    start_rng: str | None


ShuffleRule = Literal["by epoch", "torch's stream", "apart"]
"""How later shuffles follow from the origin. The last two come only from format 1."""


@dataclass(frozen=True)
class LoaderState:
    """A checkpoint, less what datasets and samplers save themselves.

    It fits every rank, since frameworks save that of the first for all.
    """

    epoch: int
    position: int
    """The batches of that epoch that were delivered without a gap."""
    beyond: tuple[int, ...]
    """Those delivered past a gap, with `in_order=False`."""
    announced_epoch: int | None
    """What `set_epoch` last told the sampler and the dataset."""
    seed: int | None
    origin: str | None
    """With "auto", the global generators at the start of the first epoch. Packed."""
    moments: str
    """The states that the sampler drew from as it began the epoch, or will draw from. Packed."""
    batches: int | None
    """The length of an epoch."""
    rank: int
    last_keys: int | None
    """A checksum of that rank's latest batch of keys."""
    shuffle_rule: ShuffleRule = "by epoch"
    ranks: int | None = None
    """None in a state of format 1, which also lacks all that follows."""
    batch_size: int | None = None
    workers: int | None = None
    """Their number, if it shows in the batches."""
    worker_records: tuple[WorkerRecord, ...] = ()
    layout: BatchLayout | None = None
    stages: tuple[LayoutStage, ...] = ()
    sampler_counts: bool | None = None
    """Whether the sampler's own state says how far it has come. None while that is unknown."""

    @property
    def is_midway(self) -> bool:
        return bool(self.position or self.beyond)
