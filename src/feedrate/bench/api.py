"""A whole benchmark, from its options to its results."""

import contextlib
import time
from collections.abc import Callable, Iterator

import filelock

from feedrate.bench.result import Benchmark
from feedrate.bench.runner.adapter_info import gather, resolve_names
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.nodes import Nodes, under_torchrun
from feedrate.bench.runner.plan import BenchOptions, make_plan
from feedrate.bench.scenarios.follower import follow
from feedrate.bench.scenarios.schedule import OnProgress, Schedule
from feedrate.errors import InputError
from feedrate.system.own_folder import cache_folder, size_limit, trim

_MTIME_TICK_SECONDS = 2  # The coarsest that file systems have.


def run_benchmark(
    options: BenchOptions,
    on_progress: OnProgress = lambda *_: None,
    on_result: Callable[[Benchmark], None] = lambda _: None,
) -> Benchmark | None:
    """`on_result` is given the benchmark so far, each time that it grows.

    Under torchrun only the first rank has results, and the others give None.
    """
    targets = resolve_names(options.loaders)
    nodes = Nodes() if under_torchrun() else None
    if nodes and nodes.is_spare:
        return None
    with nodes.connected() if nodes else contextlib.nullcontext(), _trimming_conversions():
        if nodes and options.ranks not in (1, nodes.per_node * nodes.count):
            raise InputError("torchrun has started another number of ranks. Leave --ranks out.")
        if nodes and nodes.node:
            follow(nodes, options, lambda what: on_progress(what, None))
            return None
        with _only_benchmark(on_progress):
            on_progress("reading the data", None)
            plan = make_plan(options, nodes)
            entries = {each.name: AdapterClient(each, plan) for each in gather(targets, plan)}
            return Schedule(plan, entries, on_progress, on_result).carry_out()


@contextlib.contextmanager
def _only_benchmark(on_progress: OnProgress) -> Iterator[None]:
    """Two at once would spoil each other's timings, and fill the same folders."""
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
    """Trim at the end, since only then is it known which conversions this benchmark needs."""
    size_limit("converted")  # A mistake in it should show before the work is done.
    lock, started = _benchmark_lock(), time.time() - _MTIME_TICK_SECONDS
    try:
        yield
    finally:
        # If another benchmark is running, it may need any of them, and it trims when it ends.
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=0):
            trim("converted", keep_since=started)


def _benchmark_lock() -> filelock.BaseFileLock:
    return filelock.FileLock(cache_folder("bench") / "lock")
