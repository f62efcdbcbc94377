"""CPU time, disk reads and memory of a process together with all of its descendants."""

import contextlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from feedrate.system.machine import SHM, allowed_cpus
from feedrate.system.processes import PROCESS_GONE, named_segments, process_tree


@dataclass(frozen=True)
class ResourceUsage:
    """Totals that only rise, for this process's tree. Two readings give the use between them."""

    at: float
    cpu_seconds: float
    disk_read_bytes: int | None
    machine_cpu_seconds: float
    """What all programs, and the hypervisor, have taken of the CPUs that we may use."""

    @classmethod
    def read(cls) -> "ResourceUsage":
        cpu, disk = 0.0, 0
        for process in process_tree(os.getpid()):
            with contextlib.suppress(*PROCESS_GONE):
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

    def disk_read_since(self, earlier: "ResourceUsage") -> int | None:
        if self.disk_read_bytes is None or earlier.disk_read_bytes is None:
            return None
        return max(0, self.disk_read_bytes - earlier.disk_read_bytes)

    def other_load_since(self, earlier: "ResourceUsage") -> float:
        """The share of our CPUs that went to others."""
        everyone = self.machine_cpu_seconds - earlier.machine_cpu_seconds
        ours = self.cpu_seconds - earlier.cpu_seconds
        capacity = (self.at - earlier.at) * len(allowed_cpus())
        return min(1.0, max(0.0, (everyone - ours) / capacity))


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """The memory that some processes hold, with what they share counted once.

    PSS splits each page between the processes that map it. It misses a batch that waits in a
    queue, because that is a file in shared memory which nobody maps until it is received. Such
    files are found through the descriptors that keep them alive. And PSS gives away a part of each
    library that some other program has loaded too, so files count as no less than one process maps.
    """
    private = mapped = files_shared = files_whole = 0
    queued: dict[tuple[int, int], int] = {}
    for process in processes:
        with contextlib.suppress(*PROCESS_GONE):
            sizes = _sizes(process)
            private += sizes["Pss:"] - sizes["Pss_Shmem:"] - sizes["Pss_File:"]
            mapped += sizes["Pss_Shmem:"]
            files_shared += sizes["Pss_File:"]
            files_whole = max(files_whole, sizes["RssFile:"] if sizes["Pss_File:"] else 0)
            queued.update(
                ((f.st_dev, f.st_ino), f.st_blocks * 512) for f in _shm_files(process.pid)
            )
    # A received batch is both mapped and open, so the two ways to count must not be added.
    return private + max(files_shared, files_whole) + max(mapped, sum(queued.values()))


def own_bytes(process: psutil.Process) -> int:
    """The memory that one more such process would take, without what it shares."""
    sizes = _sizes(process)
    return min(sizes["Private_Dirty:"], sizes["Pss:"] - sizes["Pss_Shmem:"]) or sizes["Pss:"]


def _sizes(process: psutil.Process) -> Counter[str]:
    """The kernel's figures, in bytes. One that this system lacks is 0."""
    try:
        texts = [
            Path(f"/proc/{process.pid}/{name}").read_bytes() for name in ("smaps_rollup", "status")
        ]
    except FileNotFoundError:  # Not Linux, or a kernel before 4.14.
        try:
            info = process.memory_full_info()
        except psutil.AccessDenied:  # macOS tells only root. This counts shared pages again.
            return Counter({"Pss:": process.memory_info().rss})
        return Counter({"Pss:": getattr(info, "pss", info.uss)})
    found = re.findall(rb"^(\w+:)\s+(\d+) kB$", b"".join(texts), re.MULTILINE)
    return Counter({name.decode(): int(size) * 1024 for name, size in found})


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
