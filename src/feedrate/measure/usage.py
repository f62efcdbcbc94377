"""CPU time, disk reads and memory of a process together with all of its descendants."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from feedrate.measure.machine import SHM, allowed_cpus
from feedrate.measure.processes import GONE, family, named_segments


@dataclass(frozen=True)
class Counters:
    """Totals that only rise, for this process's tree. Two readings give the use between them."""

    at: float
    cpu_seconds: float
    disk_read_bytes: int | None
    machine_cpu_seconds: float
    """What all programs, and the hypervisor, have taken of the CPUs that we may use."""

    @classmethod
    def read(cls) -> "Counters":
        cpu, disk = 0.0, 0
        for process in family(os.getpid()):
            with contextlib.suppress(*GONE):
                # The third and fourth fields hold the children that have ended.
                cpu += sum(process.cpu_times()[:4])
                if sys.platform == "linux":
                    disk += process.io_counters().read_bytes
        allowed = allowed_cpus()
        busy = sum(
            getattr(times, state, 0.0)
            for index, times in enumerate(psutil.cpu_times(percpu=True))
            if index in allowed
            for state in ("user", "nice", "system", "steal")
        )
        counts_reads = os.path.exists("/proc/self/io")
        return cls(time.perf_counter(), cpu, disk if counts_reads else None, busy)

    def disk_read_since(self, earlier: "Counters") -> int | None:
        if self.disk_read_bytes is None or earlier.disk_read_bytes is None:
            return None
        return max(0, self.disk_read_bytes - earlier.disk_read_bytes)

    def other_load_since(self, earlier: "Counters") -> float:
        """The share of our CPUs that went to others."""
        everyone = self.machine_cpu_seconds - earlier.machine_cpu_seconds
        ours = self.cpu_seconds - earlier.cpu_seconds
        capacity = (self.at - earlier.at) * len(allowed_cpus())
        return min(1.0, max(0.0, (everyone - ours) / capacity))


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """The memory that some processes hold, with what they share counted once.

    PSS splits each page between the processes that map it. It misses a batch that waits in a
    queue, because that is a file in shared memory which nobody maps until it is received. Such
    files are found through the descriptors that keep them alive.
    """
    unshared = mapped = 0
    files: dict[tuple[int, int], int] = {}
    for process in processes:
        with contextlib.suppress(*GONE):
            total, shared = _proportional_size(process)
            unshared += total - shared
            mapped += shared
            files.update(((f.st_dev, f.st_ino), f.st_blocks * 512) for f in _shm_files(process.pid))
    # A received batch is both mapped and open, so the two ways to count must not be added.
    return unshared + max(mapped, sum(files.values()))


def _proportional_size(process: psutil.Process) -> tuple[int, int]:
    """PSS, and the part of it that is shared memory."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
    except FileNotFoundError:  # Not Linux, or a kernel before 4.14.
        try:
            info = process.memory_full_info()
        except psutil.AccessDenied:  # macOS tells only root. This counts shared pages again.
            return process.memory_info().rss, 0
        return getattr(info, "pss", info.uss), 0
    sizes = {fields[0]: int(fields[1]) * 1024 for fields in map(str.split, lines)}
    return sizes.get("Pss:", 0), sizes.get("Pss_Shmem:", 0)


def _shm_files(pid: int) -> Iterator[os.stat_result]:
    if sys.platform != "linux":
        return
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith((f"{SHM}/", "/memfd:")):
                yield link.stat()
    for segment in named_segments(pid):
        with contextlib.suppress(OSError):
            yield segment.stat()
