"""What `loader.stats` reports, and the running figures behind it."""

from dataclasses import dataclass

from feedrate.measure.costs import wait_share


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


@dataclass
class EpochStats:
    """Updated as an epoch runs. It outlasts the epoch's iterator."""

    workers: int = 0
    prefetch: int = 0
    batches: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    skipped: int = 0
    replaced_workers: int = 0

    def read(self) -> LoaderStats:
        share = wait_share(self.waited_seconds, self.seconds - self.waited_seconds)
        return LoaderStats(
            self.workers, self.prefetch, self.batches, share, self.skipped, self.replaced_workers
        )
