"""Runs a whole benchmark, from its options to its results."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import filelock

from feedrate.bench import views  # noqa: F401  # Registers how a result prints.
from feedrate.bench.adapters import resolve_names, split_names
from feedrate.bench.own_code import on_own_loader, on_own_transform
from feedrate.bench.result import Benchmark
from feedrate.bench.runner.adapter_info import describe_all
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.nodes import TorchrunNodes, under_torchrun
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.scenarios.follower import follow
from feedrate.bench.scenarios.planning import make_plan
from feedrate.bench.scenarios.schedule import OnProgress, Schedule
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.errors import InputError
from feedrate.report.progress import Progress
from feedrate.system.own_folder import cache_folder, size_limit, trim
from feedrate.units import parse_seconds

_MTIME_TICK_SECONDS = 2  # The coarsest that file systems have.


def bench(
    source: Any,
    *,
    transform: Any = None,
    batch_size: int | None = None,
    loaders: str | Iterable[str] = (),
    step: float | str | None = None,
    budget: float | str | None = None,
    runs: int | None = None,
    run_time: float | str = BenchOptions.run_seconds,
    timeout: float | str = BenchOptions.timeout_seconds,
    install: bool = False,
    progress: bool = True,
) -> Benchmark:
    """Rank loader libraries on your own dataset or loader, each verified and tuned.

    Everything runs on copies in other processes, so `source` and the random state stay as they are.

    Args:
        source: A dataset, a DataLoader, a wrapper around one, a LightningDataModule or a Trainer.
            Or the path or URL of data that feedrate reads itself.
        transform: With a path or a URL of images, your own transform of a Pillow image.
        batch_size: For a bare dataset or a path. By default 64.
        loaders: The libraries to rank, as `--loaders` names them. By default, all that can run it.
        step: The time of an emulated training step, in seconds or as "50ms".
        budget: The time for the rounds that compare the libraries.
        runs: How often to run every library, in place of a budget.
        run_time: The least that a run lasts.
        timeout: When a run counts as hung.
        install: Whether to install missing libraries, each into an environment of its own.
        progress: Whether to show progress on standard error.

    Returns:
        The result, which prints as the ranking and its verdict.

    Example:
        ```python
        result = feedrate.bench(loader, loaders=["torch", "feedrate"])
        print(result)
        print(result.recommended)
        ```
    """
    is_location = isinstance(source, str | os.PathLike)
    if transform is not None and not is_location:
        raise InputError("transform= is for a path or a URL of images. A dataset has its own.")
    for name, count in (("batch_size", batch_size), ("runs", runs)):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise InputError(f"{name} must be a whole number, 1 or more: {count!r}")
    options = BenchOptions(
        WorkloadRequest(os.fsdecode(source) if is_location else None, batch_size=batch_size),
        loaders=split_names([loaders] if isinstance(loaders, str) else loaders),
        step_seconds=None if step is None else parse_seconds(step, "step", allow_zero=True),
        runs=runs,
        budget_seconds=None if budget is None else parse_seconds(budget, "budget"),
        run_seconds=parse_seconds(run_time, "run_time"),
        timeout_seconds=parse_seconds(timeout, "timeout"),
        install=install,
    )
    with contextlib.ExitStack() as stack:
        if not is_location:
            from feedrate.measure.user_loader import loader_or_dataset

            found = loader_or_dataset(source, batch_size, f"this {type(source).__name__}")
            options = stack.enter_context(on_own_loader(options, lambda take: take(found)))
        elif transform is not None:
            options = stack.enter_context(on_own_transform(options, lambda: transform))
        result = run_benchmark(options, stack.enter_context(Progress(enabled=progress)).update)
    if result is None:
        raise InputError("under torchrun, run the command `feedrate bench` instead.")
    return result


def run_benchmark(
    options: BenchOptions,
    on_progress: OnProgress = lambda *_: None,
    on_result: Callable[[Benchmark], None] = lambda _: None,
) -> Benchmark | None:
    """Rank the loaders. `on_result` is given the benchmark so far, each time that it grows.

    Under torchrun only the first rank has results, and the others return None.
    """
    targets = resolve_names(options.loaders, on_loader="loader" in options.workload.options)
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
