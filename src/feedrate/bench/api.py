"""Runs a whole benchmark, from its options to its results."""

import contextlib
import time
from collections.abc import Callable, Iterator

import filelock

from feedrate.bench.adapters import resolve_names
from feedrate.bench.result import Benchmark
from feedrate.bench.runner.adapter_info import describe_all
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.nodes import TorchrunNodes, under_torchrun
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.scenarios.follower import follow
from feedrate.bench.scenarios.planning import make_plan
from feedrate.bench.scenarios.schedule import OnProgress, Schedule
from feedrate.errors import InputError
from feedrate.system.own_folder import cache_folder, size_limit, trim

_MTIME_TICK_SECONDS = 2  # The coarsest that file systems have.


def run_benchmark(
    options: BenchOptions,
    on_progress: OnProgress = lambda *_: None,
    on_result: Callable[[Benchmark], None] = lambda _: None,
) -> Benchmark | None:
    """Rank the loaders. `on_result` is given the benchmark so far, each time that it grows.

    Under torchrun only the first rank has results, and the others return None.
    """
    targets = resolve_names(options.loaders)
    nodes = TorchrunNodes() if under_torchrun() else None
    if nodes and not nodes.takes_part:
        return None
    with nodes.connected() if nodes else contextlib.nullcontext(), _trimming_conversions():
        if nodes and options.ranks not in (1, nodes.per_node * nodes.count):
            raise InputError("torchrun has started another number of ranks. Leave --ranks out.")
        if nodes and nodes.node:
            follow(nodes, options, lambda what: on_progress(what, None))
            return None
        with _exclusive(on_progress):
            on_progress("reading the data", None)
            plan = make_plan(options, nodes)
            clients = {info.name: AdapterClient(info, plan) for info in describe_all(targets, plan)}
            return Schedule(plan, clients, on_progress, on_result).run()


@contextlib.contextmanager
def _exclusive(on_progress: OnProgress) -> Iterator[None]:
    """Wait for any other benchmark: two would spoil each other's timings, and share folders."""
    lock = _benchmark_lock()
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        on_progress("waiting for another benchmark to end", None)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _trimming_conversions() -> Iterator[None]:
    """Trim the cached conversions at the end, when it is known which this benchmark needs."""
    size_limit("converted")  # A mistake in the limit should show before the work is done.
    lock, started = _benchmark_lock(), time.time() - _MTIME_TICK_SECONDS
    try:
        yield
    finally:
        # If another benchmark is running, it may need any of them, and it trims when it ends.
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=0):
            trim("converted", keep_since=started)


def _benchmark_lock() -> filelock.BaseFileLock:
    return filelock.FileLock(cache_folder("bench") / "lock")
