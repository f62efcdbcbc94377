"""A DataLoader's parts under Grain. The dataset has to be indexed, and an epoch finite."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import grain
from absl import flags
from torch.utils.data import DataLoader

from feedrate.bench.wrappers.base import Job, Load, Wrapper

BUFFER = 2  # Batches, for each thread or process.


class GrainLoader(Wrapper):
    """`method` is "thread" or "process". Grain spawns its processes anew for each epoch."""

    def __init__(self, loader: DataLoader[Any], method: str, num_workers: int) -> None:
        super().__init__(loader)
        self.method, self.num_workers = method, num_workers
        flags.FLAGS.mark_as_parsed()  # It expects to run under absl's `app.run`.

    def batches(self, jobs: Iterator[Job]) -> Iterator[Any]:
        threads = self.num_workers if self.method == "thread" else 0
        loaded = grain.MapDataset.source(list(jobs)).map(partial(_boxed, self.load))
        stream = loaded.to_iter_dataset(grain.ReadOptions(threads, BUFFER * threads))
        if not threads:
            stream = stream.mp_prefetch(grain.MultiprocessingOptions(self.num_workers, BUFFER))
        iterator = iter(stream)
        try:
            for box in iterator:
                yield box.batch
        finally:
            iterator.close()


def _boxed(load: Load, job: Job) -> SimpleNamespace:
    """Grain would rebuild a batch's containers on their way between processes."""
    return SimpleNamespace(batch=load(job))
