"""Fills or empties the page cache before a run, and judges afterwards what it really held."""

from pathlib import Path

from feedrate.bench.result import PageCache
from feedrate.bench.workloads.images.workload import Workload
from feedrate.measure.timing import Timing
from feedrate.system import pagecache
from feedrate.system.own_folder import files_in


def set_page_cache(data: Workload, converted: Path, *, cold: bool) -> int:
    """For the loader's converted files, or else the originals. It gives their size."""
    paths = (Path(data.path(index)) for index in range(len(data)))
    files = files_in(converted) or list(set(paths))
    (pagecache.evict if cold else pagecache.warm)(files)
    return sum(path.stat().st_size for path in files)


def page_cache_in(timing: Timing, size_bytes: int, samples: int, *, evicted: bool) -> PageCache:
    if timing.disk_read_bytes is None or timing.later_disk_read_bytes is None:
        return "unknown"
    touched = max(size_bytes * min(1, sum(timing.batch_sizes) / samples), 1)
    total, timed = timing.disk_read_bytes / touched, timing.later_disk_read_bytes / touched
    # What was read before the first batch is not in the speed, so it does not make a run cold.
    if total > 0.5 and timed > 0.25:
        return "cold"
    return "warm" if (total if evicted else timed) < 0.1 else "mixed"
