"""Follows the memory of a trial, and says when to stop it."""

import time
from collections.abc import Callable

import psutil

from feedrate.measure.cgroup import ControlGroups
from feedrate.measure.usage import memory_bytes
from feedrate.units import format_bytes

POLL_SECONDS = 0.02
_DUTY = 0.03  # The share of one CPU that exact readings may take from what is being timed.


class Watchdog:
    """Call `check` every `POLL_SECONDS`.

    An exact reading walks every page table of the trial, so it is taken seldom. In between, the
    fall in the machine's free memory, which is cheap to read, stands in for the trial's growth and
    calls for an early reading when the limit comes near.
    """

    def __init__(
        self, processes: Callable[[], list[psutil.Process]], max_bytes: int | None = None
    ) -> None:
        self.peak_bytes = 0
        self._processes = processes
        self._max_bytes = max_bytes
        self._groups = ControlGroups()
        self._free = self._free_at_reading = self._free_bytes()
        self._reserve = min(max(self._free // 20, 256_000_000), self._free // 2)
        self._used = 0
        self._due = 0.0

    def check(self) -> str | None:
        """Why the trial must stop now, if it must."""
        free = self._free_bytes()
        # Memory that grows fast will have grown further by the time that the trial is stopped.
        momentum, self._free = 2 * max(0, self._free - free), free
        if free - momentum < self._reserve:
            return f"stopped with only {format_bytes(max(free, 0))} of the machine's memory left"
        estimate = self._used + self._free_at_reading - free
        if self._exceeds(estimate + momentum) or time.monotonic() >= self._due:
            self.read()
            if self._max_bytes is not None and self._exceeds(self._used + momentum):
                used, limit = format_bytes(self._used), format_bytes(self._max_bytes)
                return f"stopped at {used} of memory, with a limit of {limit}"
        return None

    def read(self) -> None:
        """Take an exact reading now."""
        started = time.thread_time()
        self._free_at_reading = self._free_bytes()
        self._used = memory_bytes(self._processes())
        self.peak_bytes = max(self.peak_bytes, self._used)
        self._due = time.monotonic() + max(0.1, (time.thread_time() - started) / _DUTY)

    def _exceeds(self, size: int) -> bool:
        return self._max_bytes is not None and size > self._max_bytes

    def _free_bytes(self) -> int:
        return min([psutil.virtual_memory().available, *self._groups.free_memory()])
