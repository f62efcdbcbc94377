"""What `loader.stats` reports, and the running figures behind it."""

from dataclasses import dataclass

from feedrate.measure.costs import wait_share


@dataclass(frozen=True)
class LoaderStats:
    """The figures of the current epoch so far, or else of the last one."""

    workers: int = 0
    """The number of workers. With 0, batches are made in the main process."""
    prefetch: int = 0
    """The number of batches in flight, over all workers."""
    batches: int = 0
    """The number of batches delivered."""
    wait_share: float = 0.0
    """The share of the time since the first batch in which the loop waited for one."""
    skipped: int = 0
    """The number of samples that `on_error="skip"` left out."""
    replaced_workers: int = 0
    """The number of workers that died and were replaced."""


@dataclass
class EpochStats:
    """The figures that an epoch updates as it runs. They outlast its iterator."""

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
