"""Splits the time of a batch into computing, queueing for a CPU, and waiting for something else."""

import contextlib
import os
import time

from feedrate.loader.costs import BatchCost


class Stopwatch:
    """For the thread that made it."""

    def __init__(self, *, whole_process: bool) -> None:
        self._cpu = time.process_time if whole_process else time.thread_time
        self._started = (0.0, 0.0, 0.0)

    def start(self) -> None:
        self._started = (time.perf_counter(), self._cpu(), _queued_seconds())

    def read(self, size_bytes: int) -> BatchCost:
        wall, cpu, queued = self._started
        return BatchCost(
            time.perf_counter() - wall, self._cpu() - cpu, _queued_seconds() - queued, size_bytes
        )


def _queued_seconds() -> float:
    """Only Linux tells. Elsewhere, a crowded CPU looks like storage that does not scale."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return 0.0
