"""A DataLoader's parts under Grain. The dataset has to be indexed, and an epoch finite."""

import io
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import cloudpickle
import grain
import numpy as np
import torch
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
        load = self.load if threads else partial(_load_apart, self.load)
        loaded = grain.MapDataset.source(list(jobs)).map(load)
        stream = loaded.to_iter_dataset(grain.ReadOptions(threads, BUFFER * threads))
        if not threads:
            stream = stream.mp_prefetch(grain.MultiprocessingOptions(self.num_workers, BUFFER))
        iterator = iter(stream)
        try:
            for each in iterator:
                yield each if threads else _put_together(*each)
        finally:
            iterator.close()


def _load_apart(load: Load, job: Job) -> tuple[bytes, list[Any]]:
    """Return a batch as its arrays, which go through shared memory, and a pickle of the rest.

    Grain would rebuild the batch's containers, and hangs on a class that the main script defines.
    """
    buffer, arrays = io.BytesIO(), []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if type(value) not in (torch.Tensor, np.ndarray):
                return None
            arrays.append(value)
            return len(arrays) - 1

    Pickler(buffer).dump(load(job))
    return buffer.getvalue(), arrays


def _put_together(rest: bytes, arrays: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return arrays[place]

    return Unpickler(io.BytesIO(rest)).load()
