"""What a `feedrate.DataLoader` says of itself: how it is doing, and where it stands."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderStats:
    """The current epoch so far, or else the last one."""

    workers: int = 0
    prefetch: int = 0
    """The batches that it works ahead, over all workers."""
    batches: int = 0
    wait_share: float = 0.0
    """The share of the time since the first batch in which the caller waited for one."""
    skipped: int = 0
    """The samples that `on_error="skip"` left out."""
    replaced_workers: int = 0


@dataclass(frozen=True)
class LoaderState:
    """A checkpoint. It fits every rank, since frameworks save that of the first for all."""

    epoch: int
    position: int
    """The batches of that epoch that were delivered without a gap."""
    beyond: tuple[int, ...]
    """Those delivered past a gap, with `in_order=False`."""
    announced_epoch: int | None
    """What `set_epoch` last told the sampler and the data set."""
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
