"""A whole benchmark, from its options to its results."""

import contextlib
from collections.abc import Callable, Iterator

import filelock

from feedrate.bench.contenders import gather, resolve_names
from feedrate.bench.entry import Entry
from feedrate.bench.plan import Options, make_plan
from feedrate.bench.ranks.follower import follow
from feedrate.bench.ranks.nodes import Nodes, under_torchrun
from feedrate.bench.schedule import OnProgress, Schedule
from feedrate.errors import InputError
from feedrate.records.bench import Benchmark
from feedrate.storage.cache import cache_folder


def run_benchmark(
    options: Options,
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
    with nodes.connected() if nodes else contextlib.nullcontext():
        if nodes and options.ranks not in (1, nodes.per_node * nodes.count):
            raise InputError("torchrun has started another number of ranks. Leave --ranks out.")
        if nodes and nodes.node:
            follow(nodes, options, lambda what: on_progress(what, None))
            return None
        with _only_benchmark(on_progress):
            on_progress("reading the data", None)
            plan = make_plan(options, nodes)
            entries = {each.name: Entry(each, plan) for each in gather(targets, plan)}
            return Schedule(plan, entries, on_progress, on_result).carry_out()


@contextlib.contextmanager
def _only_benchmark(on_progress: OnProgress) -> Iterator[None]:
    """Two at once would spoil each other's timings, and fill the same folders."""
    lock = filelock.FileLock(cache_folder("bench") / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        on_progress("waiting for another benchmark to end", None)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
