"""A DataLoader's parts in an SPDL pipeline."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from spdl.pipeline import PipelineBuilder
from torch.utils.data import DataLoader

from feedrate.bench.wrappers.base import Job, Load, Wrapper

SINK = 2  # Batches.
_held: list[Load] = []


class SPDLLoader(Wrapper):
    """`method` is "thread" or "process". Persistent processes do not see the dataset change."""

    def __init__(
        self,
        loader: DataLoader[Any],
        method: str,
        num_workers: int,
        persistent_workers: bool = False,
    ) -> None:
        super().__init__(loader)
        self.method, self.num_workers = method, num_workers
        self.persistent_workers = persistent_workers
        self._pool: ProcessPoolExecutor | None = None

    def batches(self, jobs: Iterator[Job]) -> Iterator[Any]:
        workers = self.num_workers
        if self.method == "process" and self._pool is None:
            self._pool = ProcessPoolExecutor(workers, initializer=_hold, initargs=(self.load,))
            self._pool.submit(int).result()  # It forks now, before the pipeline has threads.
        load = _load_held if self._pool else self.load
        pipeline = (
            PipelineBuilder()
            .add_source(jobs)
            .pipe(load, concurrency=workers, executor=self._pool, output_order="input")
            .add_sink(SINK)
            .build(num_threads=workers, max_failures=0)  # By default it drops a failed batch.
        )
        try:
            with pipeline.auto_stop():
                yield from pipeline.get_iterator()
        finally:
            if self._pool and not self.persistent_workers:
                self._pool.shutdown(cancel_futures=True)
                self._pool = None


def _hold(load: Load) -> None:
    """Keep the dataset in the worker, so that a job's message has nothing but keys."""
    _held.append(load)


def _load_held(job: Job) -> Any:
    return _held[-1](job)
