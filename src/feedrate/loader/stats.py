"""An epoch's running figures, which outlast its iterator."""

from dataclasses import dataclass

from feedrate.records.loader import LoaderStats


@dataclass
class EpochStats:
    workers: int = 0
    prefetch: int = 0
    batches: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    skipped: int = 0
    replaced_workers: int = 0

    def read(self) -> LoaderStats:
        share = self.waited_seconds / self.seconds if self.seconds else 0.0
        return LoaderStats(
            self.workers, self.prefetch, self.batches, share, self.skipped, self.replaced_workers
        )
