"""Makes the main process's batches in a thread, so that the loop can stop waiting for one.

The random generators belong to the whole process, and a batch has them only while the loop waits.
After a timeout the loop has its own states back, and the batch pauses before its next sample.
"""

import queue
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

import torch

from feedrate.loader import rng
from feedrate.loader.fetch.fetcher import Fetcher
from feedrate.loader.jobs import BatchJob, BatchResult
from feedrate.loader.workers import threadlimits
from feedrate.measure import cuda

_Task = tuple[BatchJob, bool, Future[BatchResult]]
"""A job, whether it records gradients, and the place for its result."""


class TimedFetcher:
    """Runs a fetcher in a daemon thread. An executor's thread would block a program's exit."""

    def __init__(self, fetcher: Fetcher, libraries: list[Any]) -> None:
        fetcher.gate = self._loop_waits = threading.Event()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._awaited: Future[BatchResult] | None = None
        self._paused_at: rng.States = {}
        device = cuda.current_device() if cuda.is_started() else None
        arguments = (fetcher, self._tasks, device, libraries)
        self.thread = threading.Thread(target=_work, args=arguments, daemon=True)
        self.thread.start()
        weakref.finalize(self, _stop, fetcher, self._loop_waits, self._tasks)

    def attempt(
        self, job: BatchJob, generators: Mapping[str, rng.StateRef], timeout: float
    ) -> BatchResult | None:
        """Return the job's result, or None if it is late. Then ask again, with the same job.

        The caller keeps the loop's states of `generators`, and restores them.
        """
        if self._awaited is None:
            self._awaited = Future()
            self._tasks.put((job, torch.is_grad_enabled(), self._awaited))
        else:
            rng.restore(generators, self._paused_at)
        future = self._awaited
        try:
            self._loop_waits.set()
            wait([future], timeout)
        finally:
            self._loop_waits.clear()
            if is_late := not future.done():
                self._paused_at = rng.capture(generators)
        if is_late:
            return None
        self._awaited = None
        return future.result()


def _work(
    fetcher: Fetcher,
    tasks: queue.SimpleQueue[_Task | None],
    device: torch.device | None,
    libraries: list[Any],
) -> None:
    if device and device.index:  # A thread begins with GPU 0, and setting that makes a context.
        cuda.set_device(device)
    threadlimits.limit_thread(libraries)
    while task := tasks.get():
        job, records_gradients, future = task
        try:
            with torch.set_grad_enabled(records_gradients):
                future.set_result(fetcher.attempt(job))
        except BaseException as error:
            future.set_exception(error)
        del task, future


def _stop(fetcher: Fetcher, gate: threading.Event, tasks: queue.SimpleQueue[_Task | None]) -> None:
    fetcher.stopping = True
    gate.set()
    tasks.put(None)
