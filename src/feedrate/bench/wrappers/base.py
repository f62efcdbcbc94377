"""A DataLoader's work in two halves: drawing jobs in one process, and loading them in any."""

import os
import random
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from feedrate.measure import cuda
from feedrate.torch_internals import pin_batch

Job = tuple[int, Any]
"""A seed, and a batch's keys. For a stream, the samples take the place of the keys."""


class Load:
    """Makes the batch of a job. It pickles as the dataset and the collate function."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = None if isinstance(loader.dataset, IterableDataset) else loader.dataset
        self.collate, self.is_batched = loader.collate_fn, loader.batch_sampler is not None
        self.caller = os.getpid()

    def __call__(self, job: Job) -> Any:
        seed, keys = job
        if is_worker_process := os.getpid() != self.caller:  # Threads share their generators.
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
        is_worker = is_worker_process or threading.current_thread() is not threading.main_thread()
        if is_worker and torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        return self.collate(self._samples(keys))

    def _samples(self, keys: Any) -> Any:
        if self.dataset is None:
            return keys
        if not self.is_batched:
            return self.dataset[keys]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(keys)
        return [self.dataset[key] for key in keys]


class Wrapper:
    """Stands in for a DataLoader, and has its `dataset`, its samplers and its `batch_size`.

    It gives the batches in the sampler's order. It does not call `worker_init_fn`, has no state to
    save, and is no DataLoader, so a framework does not split it over ranks.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.load = loader, Load(loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "sampler", "batch_sampler", "batch_size"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        pin = self.loader.pin_memory and cuda.device_count()
        for batch in self.batches(self._jobs()):
            yield pin_batch(batch) if pin else batch

    def batches(self, jobs: Iterator[Job]) -> Iterable[Any]:
        """Run `self.load` on one epoch's jobs."""
        raise NotImplementedError

    def _jobs(self) -> Iterator[Job]:
        loader = self.loader
        keys: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if isinstance(loader.dataset, IterableDataset):
            size = loader.batch_size
            keys = BatchSampler(loader.dataset, size, loader.drop_last) if size else loader.dataset
        jobs = enumerate(keys, int(torch.randint(2**31, (), generator=loader.generator)))
        # A sampler shuffles now, and not in a thread: a worker that is forked meanwhile can hang.
        return chain(list(islice(jobs, 1)), jobs)
