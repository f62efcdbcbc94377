"""A DataLoader's parts under torchdata's nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torchdata import nodes

from feedrate.bench.wrappers.base import Job, Wrapper


class TorchdataLoader(Wrapper):
    """`method` is "thread" or "process"."""

    def __init__(self, loader: DataLoader[Any], method: str, num_workers: int) -> None:
        super().__init__(loader)
        self.method, self.num_workers = method, num_workers

    def batches(self, jobs: Iterator[Job]) -> Iterable[Any]:
        source = nodes.IterableWrapper(jobs)
        mapped = nodes.ParallelMapper(source, self.load, self.num_workers, method=self.method)
        batches: Iterable[Any] = nodes.Loader(mapped)
        return batches
