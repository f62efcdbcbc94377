"""A worker that is a thread, for datasets whose work releases the GIL."""

import queue
import threading
from typing import Any

from feedrate.loader.config import FetchSpec
from feedrate.loader.fetch.fetcher import Fetcher, Stopped
from feedrate.loader.jobs import BatchJob, BatchResult
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.workers.server import stack_of
from feedrate.measure.batches import count_bytes
from feedrate.measure.costs import Stopwatch
from feedrate.protocols.tracked_keys import NO_SAMPLE


class ThreadWorker:
    """A worker that runs in the dispatcher's thread that waits for its results."""

    def __init__(self, number: int, spec: FetchSpec) -> None:
        self.name = f"DataLoader worker thread {number}"
        self._jobs: queue.SimpleQueue[BatchJob | None] = queue.SimpleQueue()
        self._current_sample = [NO_SAMPLE]
        self._arena = Arena.private()
        self._fetcher = Fetcher(spec, self._arena, self._current_sample)
        self._stopwatch = Stopwatch(whole_process=False)
        self._thread = threading.current_thread()

    def send(self, job: BatchJob) -> None:
        self._jobs.put(_unseeded(job))

    def read_ahead(self, keys: Any) -> None:
        """Do nothing: threads share the dataset, which the scheduler tells directly."""

    def await_ready(self) -> bool:
        self._thread = threading.current_thread()
        return True

    def receive(self) -> BatchResult | None:
        if (job := self._jobs.get()) is None or self._fetcher.stopping:
            return None
        self._stopwatch.start()
        try:
            self._fetcher.refresh()
            result = self._fetcher.attempt(job)
        except Stopped:
            return None
        except BaseException as error:  # sys.exit() in a sample.
            result = BatchResult(error=error)
        self._arena.end_batch()
        result.cost = self._stopwatch.read(count_bytes(result.batch))
        return result

    def sample(self) -> int:
        return self._current_sample[0]

    def stack(self) -> str:
        return stack_of(self._thread)

    def memory_bytes(self) -> int:
        return 0

    def check(self) -> None:
        """Do nothing: a thread cannot be killed, so it cannot be gone."""

    def stop(self) -> None:
        self._fetcher.stopping = True
        self._jobs.put(None)

    kill = stop

    def exit_code(self) -> int | None:
        return 0


def _unseeded(job: BatchJob) -> BatchJob:
    """Remove a job's seeds. A thread must not set the generators that it shares with the loop."""
    return job._replace(seeds=None, resume=job.resume and job.resume._replace(start_rng=None))
