"""Follows the memory of a trial, and says when to stop it."""

import contextlib
import time
from collections.abc import Callable

import psutil

from feedrate.system.cgroup import ControlGroups
from feedrate.system.processes import PROCESS_GONE
from feedrate.system.usage import memory_bytes
from feedrate.units import format_bytes

_LONGEST_PAUSE = 0.02
_STOPPING_SECONDS = 0.01  # How long a job goes on growing once it should stop.
_DUTY = 0.03  # The share of one CPU that each kind of reading may take from what is being timed.
_FAST_GROWTH = 5e8  # Bytes a second.


class Watchdog:
    """Guards the memory of some processes. Call `check` after each `pause_seconds`.

    An exact reading walks every page table of the trial, so it is taken seldom. Two cheap figures
    cover the time in between. The growth of each process's private pages is added to the last
    reading. And a fall in the machine's free memory, which also shows shared and copied pages,
    calls for an early reading.

    Memory can grow by half a gigabyte in one pause. So the pauses shorten near the limit, which
    spares a job that grows fast and then fits.
    """

    def __init__(
        self, processes: Callable[[], list[psutil.Process]], max_bytes: int | None = None
    ) -> None:
        self.peak_bytes = 0
        self.pause_seconds = _LONGEST_PAUSE
        self._find = processes
        self._max_bytes = max_bytes
        self._groups = ControlGroups()
        self._free = self._free_at_reading = self._free_bytes()
        self._reserve = min(max(self._free // 20, 256_000_000), self._free // 2)
        self._used = 0
        self._private: dict[psutil.Process, int | None] = {}
        self._reading_due = self._search_due = self._private_at = 0.0
        if max_bytes is not None:
            self._read()  # Before the trial starts, so that its first growth is not missed.

    def check(self) -> str | None:
        """Return the reason why the job must stop now, or None."""
        free = self._free_bytes()
        # Memory that grows fast will have grown further by the time that the trial is stopped.
        fall, self._free = max(0, self._free - free), free
        if free - 2 * fall < self._reserve:
            return f"stopped with only {format_bytes(max(free, 0))} of the machine's memory left"
        if self._max_bytes is None:
            if time.monotonic() >= self._reading_due:
                self._read()
            return None

        growth = max(self._follow_private_pages(), 1)
        suspect = self._used + self._free_at_reading - free > self._max_bytes
        # A reading would blind us for too long while memory shoots up.
        due = self._reading_due + (growth > _FAST_GROWTH)
        if time.monotonic() >= due or (suspect and growth <= _FAST_GROWTH):
            self._read()
        if (seconds_left := (self._max_bytes - self._used) / growth) >= _STOPPING_SECONDS:
            self.pause_seconds = min(seconds_left / 4, _LONGEST_PAUSE)
            return None
        self.peak_bytes = max(self.peak_bytes, self._used)
        used, limit = format_bytes(self._used), format_bytes(self._max_bytes)
        return f"stopped at {used} of memory, with a limit of {limit}"

    def _read(self) -> None:
        started = time.thread_time()
        self._free_at_reading = self._free_bytes()
        processes = self._find()
        running = {process: _private_bytes(process) for process in processes}
        self._used = memory_bytes(processes)
        self._read_private_pages(processes)
        # A process that starts or ends during a reading shifts the others' shares under it.
        ended = any(before and not self._private[each] for each, before in running.items())
        if not ended and set(self._find()) == set(processes):
            self.peak_bytes = max(self.peak_bytes, self._used)
        self._reading_due = time.monotonic() + max(0.1, (time.thread_time() - started) / _DUTY)

    def _follow_private_pages(self) -> float:
        """Add the growth of private pages to the memory in use. Return it, in bytes a second."""
        started = time.thread_time()
        searching = time.monotonic() >= self._search_due
        processes = self._find() if searching else list(self._private)
        if searching:
            self._search_due = time.monotonic() + (time.thread_time() - started) / (2 * _DUTY)
        earlier, earlier_at = self._private, self._private_at
        self._read_private_pages(processes)
        if any(self._private.get(each) is None for each, size in earlier.items() if size):
            self._read()  # Only a reading tells what a process took with it when it ended.
            return 0
        pairs = ((earlier.get(each), size) for each, size in self._private.items())
        growth = sum(now - before for before, now in pairs if before and now)
        self._used += growth
        self._free_at_reading -= growth
        return growth / max(self._private_at - earlier_at, self.pause_seconds)

    def _read_private_pages(self, processes: list[psutil.Process]) -> None:
        self._private = {process: _private_bytes(process) for process in processes}
        self._private_at = time.monotonic()

    def _free_bytes(self) -> int:
        return free_memory_bytes(self._groups)


def free_memory_bytes(groups: ControlGroups | None = None) -> int:
    return min([psutil.virtual_memory().available, *(groups or ControlGroups()).free_memory()])


def _private_bytes(process: psutil.Process) -> int | None:
    with contextlib.suppress(*PROCESS_GONE):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0)) or None
    return None
