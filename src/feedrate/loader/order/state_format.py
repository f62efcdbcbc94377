"""The stored format of a loader's checkpoint. Its field names must not change."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BatchLayout:
    """How a sampler's order is cut into batches and dealt to ranks."""

    order: str
    """The kind of sampler."""
    shuffle_seed: int | None
    """The seed of a DistributedSampler that shuffles."""
    samples: int
    """The number of samples, over all ranks."""
    ranks: int
    batch_size: int
    drop_last: bool
    split: Literal["samples", "batches", "blocks"]
    """The unit that the ranks take in turn. With blocks, each has one slice of the order."""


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
    """The number of that epoch's batches that were delivered without a gap."""
    beyond: tuple[int, ...]
    """The positions that were delivered past a gap, with `in_order=False`."""
    announced_epoch: int | None
    """The epoch that `set_epoch` last told the sampler and the dataset."""
    seed: int | None
    origin: str | None
    """With "auto", the packed global generators at the start of the first epoch."""
    moments: str
    """The sampler's packed generators as it was opened, and as it gave its first batch.

    Between epochs there is one set of states, which the next pass begins on.
    """
    batches: int | None
    """The length of an epoch."""
    rank: int
    last_keys: int | None
    """A checksum of that rank's latest batch of keys."""
    shuffle_rule: ShuffleRule = "by epoch"
    ranks: int | None = None
    """The number of ranks. It is None in format 1, which also lacks all that follows."""
    batch_size: int | None = None
    workers: int | None = None
    """The number of workers, if it shows in the batches."""
    worker_records: tuple[WorkerRecord, ...] = ()
    layout: BatchLayout | None = None
    stages: tuple[LayoutStage, ...] = ()
    sampler_counts: bool | None = None
    """Whether the sampler's own state says how far it has come. None while that is unknown."""

    @property
    def is_midway(self) -> bool:
        return bool(self.position or self.beyond)
