import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from feedrate.system import pagecache
from feedrate.system.processes import process_tree
from feedrate.system.usage import ResourceUsage, memory_bytes
from support import linux_only, wait_for

pytestmark = linux_only
MB = 1_000_000


def tree_memory():
    return memory_bytes(process_tree(os.getpid()))


def test_memory_that_forked_workers_share_is_counted_once():
    shared = np.ones(400 * MB, np.uint8)
    alone = tree_memory()
    batches = iter(DataLoader(range(len(shared)), num_workers=3, multiprocessing_context="fork"))
    next(batches)
    assert alone > 400 * MB
    assert tree_memory() - alone < 200 * MB


class Blocks:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.ones(10 * MB, dtype=torch.uint8)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_batches_that_wait_in_the_queue_are_counted(strategy):
    earlier = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        before = tree_memory()
        batches = iter(DataLoader(Blocks(), batch_size=2, num_workers=1, prefetch_factor=16))
        wait_for(lambda: tree_memory() - before > 16 * 20 * MB, seconds=30)
        assert tree_memory() - before < 16 * 20 * MB + 200 * MB
        assert sum(1 for _ in batches) == 50
    finally:
        torch.multiprocessing.set_sharing_strategy(earlier)


def burn(seconds):
    while time.process_time() < seconds:
        pass


def test_cpu_time_includes_children_that_have_ended():
    before = ResourceUsage.read()
    child = multiprocessing.get_context("fork").Process(target=burn, args=(0.5,))
    child.start()
    child.join()
    assert ResourceUsage.read().cpu_seconds - before.cpu_seconds >= 0.45


def test_other_load_is_what_is_not_ours():
    cpus = len(os.sched_getaffinity(0))
    later = ResourceUsage(
        at=10, cpu_seconds=3, disk_read_bytes=0, machine_cpu_seconds=3 + 2.5 * cpus
    )
    assert later.other_load_since(ResourceUsage(0, 0, 0, 0)) == pytest.approx(0.25)


def test_an_evicted_file_is_read_from_disk_and_a_warm_one_is_not(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(os.urandom(8 * MB))  # Not yet written out, so eviction must sync first.

    def blocks_read():
        before = ResourceUsage.read().disk_read_bytes
        pagecache.warm([path])
        return ResourceUsage.read().disk_read_bytes - before

    if os.major(path.stat().st_dev) == 0:
        pytest.skip("the temporary folder is not on a block device")
    pagecache.evict([path])
    assert blocks_read() >= 8 * MB
    assert blocks_read() < 2 * MB
