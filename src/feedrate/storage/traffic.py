"""Counts a dataset's requests, bytes and cache hits, over all of its workers."""

import contextlib
import mmap
import os
import threading
import weakref
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from feedrate.storage.per_process import per_process
from feedrate.system.scratch import scratch_folder
from feedrate.units import format_bytes, format_count


@dataclass(frozen=True)
class Traffic:
    """What a dataset has fetched so far, as `dataset.traffic` reports it.

    Example:
        ```python
        dataset = feedrate.ImageDataset("s3://bucket/train", cache_size="50GB")
        for batch in feedrate.DataLoader(dataset, 256, collate_fn=list):
            pass
        print(dataset.traffic.fetched_bytes, dataset.traffic.hit_rate)
        ```
    """

    fetched_bytes: int = 0
    """The bytes that came from the source."""
    requests: int = 0
    """All requests to the store, including listings and retries."""
    retries: int = 0
    """The requests that repeated a failed one."""
    hits: int = 0
    """The samples that came from the cache."""
    misses: int = 0
    """The samples that came from the source."""
    waited_seconds: float = 0
    """The time spent waiting for the source and writing to the cache, summed over the workers."""

    @property
    def hit_rate(self) -> float:
        """The share of the samples that came from the cache."""
        return self.hits / max(self.hits + self.misses, 1)

    def __str__(self) -> str:
        asked = f" in {format_count(self.requests, 'request')} ({self.retries:,} repeated)"
        cached = f" {self.hit_rate:.0%} of the samples came from the cache."
        return (
            f"Fetched {format_bytes(self.fetched_bytes)}{asked * bool(self.requests)}."
            f"{cached * bool(self.hits)}"
        )


_COLUMNS = {field.name: column for column, field in enumerate(fields(Traffic))}
_ROWS = 4096
_BYTES = 8 * _ROWS * len(_COLUMNS)


class TrafficCounters:
    """The running totals behind `Traffic`, which workers add to however they were started.

    They lie in a memory-mapped temporary file. Each process adds to the row that its pid picks, so
    none waits for another.
    """

    def __init__(self) -> None:
        cleanup, self._path = contextlib.ExitStack(), ""
        weakref.finalize(self, cleanup.close)
        with contextlib.suppress(OSError):  # Each process then counts for itself.
            path = cleanup.enter_context(scratch_folder()) / "counters"
            path.write_bytes(bytes(_BYTES))
            self._path = str(path)

    def add(self, **amounts: float) -> None:
        table, lock = per_process(self, "table", self._open)
        row = os.getpid() % _ROWS * len(_COLUMNS)
        with lock:
            for name, amount in amounts.items():
                table[row + _COLUMNS[name]] += amount

    def read(self) -> Traffic:
        table, _ = per_process(self, "table", self._open)
        *counts, seconds = np.asarray(table).reshape(_ROWS, -1).sum(0).tolist()
        return Traffic(*map(int, counts), seconds)  # type: ignore[call-arg]

    def _open(self) -> tuple[Any, threading.Lock]:
        try:
            with open(self._path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), _BYTES)
        except (OSError, ValueError):  # This copy has outlived the original.
            memory = mmap.mmap(-1, _BYTES)
        return memoryview(memory).cast("d"), threading.Lock()
