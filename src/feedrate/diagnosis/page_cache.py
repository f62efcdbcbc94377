"""Times some samples with their files in the page cache, and without."""

import os
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis.result import Caching
from feedrate.measure.torch_loader import batches_of_keys
from feedrate.system import pagecache
from feedrate.system.usage import ResourceUsage
from feedrate.torch_internals import become_worker

_MOST_SAMPLES = 100
_LARGEST_FILE_BYTES = 100_000_000  # Other jobs may count on a large shard staying cached.


def time_cold_and_warm(loader: DataLoader[Any], seconds: float) -> Caching | None:
    """Return None unless the disk was really read. Call it in a fork, which it changes for good."""
    if loader.num_workers:
        become_worker(0, 1, 0, loader.dataset, cpu_only=False)
        if loader.worker_init_fn:
            loader.worker_init_fn(0)
    batches = batches_of_keys(loader)
    keys, opened, deadline = [], set[Any](), time.monotonic() + seconds / 4
    sys.addaudithook(lambda event, details: opened.add(details[0]) if event == "open" else None)
    for key in islice((key for batch in batches for key in batch), _MOST_SAMPLES):
        keys.append(key)
        loader.dataset[key]
        if time.monotonic() > deadline:
            break
    opened.clear()  # The first pass also imports.

    def load() -> float:
        start = time.perf_counter()
        for key in keys:
            loader.dataset[key]
        return (time.perf_counter() - start) / len(keys)

    warm = load()
    paths = [Path(os.fsdecode(each)) for each in list(opened) if not isinstance(each, int)]
    pagecache.evict(p for p in paths if p.is_file() and p.stat().st_size <= _LARGEST_FILE_BYTES)
    before = ResourceUsage.read()
    cold = load()
    return Caching(warm, cold) if paths and ResourceUsage.read().disk_read_since(before) else None
