"""Fills or empties the page cache before a run, and judges afterwards what it really held."""

from pathlib import Path

from feedrate.bench.result import PageCache
from feedrate.bench.workloads.base import Workload
from feedrate.measure.timing import Timing
from feedrate.system import pagecache
from feedrate.system.own_folder import files_in


def set_page_cache(data: Workload, converted: Path, *, cold: bool) -> int:
    """Warm or evict the converted files, or the originals if there are none. Return their size."""
    files = files_in(converted) or list(map(Path, set(data.files().values())))
    (pagecache.evict if cold else pagecache.warm)(files)
    return sum(path.stat().st_size for path in files)


def judge_page_cache(timing: Timing, size_bytes: int, samples: int, *, evicted: bool) -> PageCache:
    """Tell the state of the page cache from what a run had to read from the disk."""
    if timing.disk_read_bytes is None or timing.later_disk_read_bytes is None or not size_bytes:
        return "unknown"
    touched = max(size_bytes * min(1, sum(timing.batch_sizes) / samples), 1)
    total, timed = timing.disk_read_bytes / touched, timing.later_disk_read_bytes / touched
    # What was read before the first batch is not in the speed, so it does not make a run cold.
    if total > 0.5 and timed > 0.25:
        return "cold"
    return "warm" if (total if evicted else timed) < 0.1 else "mixed"
