"""The benchmark paper's own experiments: its grid of ten-batch runs, and whole epochs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

from feedrate.bench.result import LoaderResult, PaperRun, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.process import AdapterProcess, Starting
from feedrate.bench.runner.protocol import Consumer
from feedrate.measure.timing import Settings

WORKERS = (0, 1, 2)
BATCHES = 10
MODES: tuple[Scenario, ...] = ("local", "ranks", "filtered")
_WHOLE_EPOCHS: tuple[Literal["alone", "model"], ...] = ("alone", "model")
_WORKER_SETTINGS = ("num_workers", "num_threads")


def batch_sizes(plan: Plan) -> tuple[int, ...]:
    return (1, 2, 4) if plan.data.task == "detection" else (16, 64, 128)


def most_cells(plan: Plan) -> int:
    """Of the grid and of loading alone, for one loader."""
    modes = len(set(MODES) & set(plan.scenarios))
    return (plan.options.runs or 1) * (modes * len(WORKERS) * len(batch_sizes(plan)) + 1)


def model_seconds(plan: Plan) -> float:
    return _consumer(plan, "model").rough_seconds(plan.data)


def cells_of(
    plan: Plan, entries: Mapping[str, AdapterClient], results: Sequence[LoaderResult]
) -> list[PaperRun]:
    """All that are to be run, in an order in which loaders take turns."""
    local = {r.loader: _by_workers(entries[r.loader], r) for r in results if r.scenario == "local"}
    able = {(each.loader, each.scenario) for each in results if each.status == "ok"}
    loaders = [name for name in local if (name, "local") in able]
    cells = []
    for repetition in range(1, (plan.options.runs or 1) + 1):
        for mode, size, workers, name in product(
            MODES, batch_sizes(plan), (*WORKERS, None), loaders
        ):
            if (name, mode) in able and workers in local[name]:
                consumer = str(_consumer(plan, "grid"))
                cells.append(PaperRun(name, "grid", mode, workers, size, repetition, consumer))
        for name, experiment in product(loaders, _WHOLE_EPOCHS):
            fewest = next(count for count in (*WORKERS, None) if count in local[name])
            size, consumer = plan.data.batch_size, str(_consumer(plan, experiment))
            cells.append(PaperRun(name, experiment, "local", fewest, size, repetition, consumer))
    return cells


def start_cell(cell: PaperRun, entry: AdapterClient, local: LoaderResult) -> Starting:
    length = {"batches": BATCHES} if cell.experiment == "grid" else {"epochs": 1}
    return _entry(cell, entry).start_run(_by_workers(entry, local)[cell.workers], **length)


def run_cell(cell: PaperRun, entry: AdapterClient, job: AdapterProcess) -> PaperRun:
    done = _entry(cell, entry).run(LoaderResult(cell.loader, "ok"), job)
    timing = done.runs[0].timing if done.status == "ok" else None
    return replace(cell, timing=timing, reason=done.reason)


def _entry(cell: PaperRun, entry: AdapterClient) -> AdapterClient:
    consumer = _consumer(entry.plan, cell.experiment)
    return replace(entry, scenario=cell.scenario, consumer=consumer, batch_size=cell.batch_size)


def _consumer(plan: Plan, experiment: str) -> Consumer:
    """The grid trains the model on a GPU. On a CPU, the model would hide every loader."""
    model = Consumer(model="fasterrcnn" if plan.data.task == "detection" else "resnet18")
    if experiment != "grid":
        return model if experiment == "model" else Consumer()
    return model if plan.data.gpu and plan.options.consumer == Consumer() else plan.options.consumer


def _by_workers(entry: AdapterClient, local: LoaderResult) -> Mapping[int | None, Settings]:
    """The tuned settings at each of the paper's worker counts that the library allows."""
    if entry.contender.is_ours:  # Its "auto" has nothing to tune, but would be alone in that.
        return {None: {}, **{count: {"num_workers": count} for count in WORKERS}}
    return dict(_with_workers(local)) or {None: local.settings}


def _with_workers(local: LoaderResult) -> Iterator[tuple[int | None, Settings]]:
    for name, count in product(_WORKER_SETTINGS, WORKERS):
        fitting = [point for point in local.space if point.get(name) == count]
        if fitting:
            yield (
                count,
                max(fitting, key=lambda p: sum(local.settings.get(k) == v for k, v in p.items())),
            )
