"""Loading with no workers, in the caller's own thread."""

import contextlib
import time

from feedrate.loader.config import LoaderConfig
from feedrate.loader.costs import BatchCost
from feedrate.loader.device import pin
from feedrate.loader.order.rng import GLOBALS, preserved
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.fetch import Fetcher
from feedrate.loader.workers.gather import collates_by_default
from feedrate.loader.workers.protocol import NO_SAMPLE, Job, Result
from feedrate.measure.batches import count_bytes


class InlineWorker:
    """With a number of workers it does what torch does. With "auto", what a worker would."""

    def __init__(self, config: LoaderConfig) -> None:
        self._config = config
        self._arena = Arena.private() if config.auto else None
        self.fetcher = Fetcher(config.spec, self._arena, [NO_SAMPLE])
        self._libraries = (
            threadlimits.libraries() if config.auto and not self.fetcher.gather else []
        )
        self._stacks = collates_by_default(config.spec)
        self._size_bytes: int | None = None

    def load(self, job: Job) -> Result:
        started, cpu = time.perf_counter(), time.thread_time()
        if job.seeds is None or self.fetcher.gather:
            result = self.fetcher.attempt(job)
        else:
            with preserved(GLOBALS), threadlimits.limited(self._libraries):
                result = self.fetcher.attempt(job)
            if not self._stacks and result.error is None:
                # A worker's batch is a copy, so a step that works in place cannot reach the data.
                with contextlib.suppress(Exception):
                    result.batch = serialization.decode(serialization.encode(result.batch)[0])
        if self._arena:
            self._arena.end_batch()
        if self._size_bytes is None:
            self._size_bytes = count_bytes(result.batch)
        if self._config.pin:
            pin(result)
        seconds = time.perf_counter() - started
        result.cost = BatchCost(seconds, time.thread_time() - cpu, 0.0, self._size_bytes)
        return result
