"""`--preset paper`: the benchmark paper's grid of ten-batch runs, and its whole epochs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

from feedrate.bench.result import Link, LoaderResult, PaperRun, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import BenchOptions, Plan
from feedrate.bench.runner.protocol import Consumer, RunLength
from feedrate.bench.workloads.base import Workload
from feedrate.errors import InputError
from feedrate.measure.timing import Settings
from feedrate.system.machine import Machine

_WORKERS = (0, 1, 2)
_GRID_BATCHES = 10
_GRID_SCENARIOS: tuple[Scenario, ...] = ("local", "ranks", "filtered")
_WHOLE_EPOCHS: tuple[Literal["alone", "model"], ...] = ("alone", "model")
_WORKER_SETTINGS = ("num_workers", "num_threads")


def with_defaults(options: BenchOptions, machine: Machine) -> BenchOptions:
    """Fill in the options that were not given from the paper's protocol."""
    return replace(
        options,
        workload=replace(options.workload, samples=options.workload.samples or math.inf),
        ranks=options.ranks if options.ranks > 1 or len(machine.gpus) == 1 else 2,
        links=options.links or (Link(0.03),),
        runs=options.runs or 3,
        batch_sizes=options.batch_sizes or (),
    )


def labels_for(options: BenchOptions, data: Workload) -> tuple[str, ...]:
    """Return the labels that the protocol filters by, or refuse an unfit workload."""
    if not data.classes:
        raise InputError(f"--preset paper filters by label, and {data.summary.title} has none.")
    if not data.model:
        raise InputError(f"--preset paper trains a model, and {data.summary.title} has none.")
    return options.where or data.usual_filter


def most_runs(plan: Plan) -> int:
    """Count one loader's runs in the grid and of loading alone, if it allows every worker count."""
    scenarios = len(set(_GRID_SCENARIOS) & set(plan.scenarios))
    grid = scenarios * len(_WORKERS) * len(plan.data.usual_batch_sizes)
    return (plan.options.runs or 1) * (grid + 1)


def model_seconds(plan: Plan) -> float:
    return _consumer(plan, "model").rough_seconds(plan.data)


def planned_runs(
    plan: Plan, clients: Mapping[str, AdapterClient], results: Sequence[LoaderResult]
) -> list[PaperRun]:
    """List every run of the protocol, in an order in which the loaders take turns."""
    able = {(each.loader, each.scenario) for each in results if each.status == "ok"}
    counts = {
        each.loader: _settings_by_workers(clients[each.loader], each).keys()
        for each in results
        if each.scenario == "local" and each.status == "ok"
    }
    grid = product(_GRID_SCENARIOS, plan.data.usual_batch_sizes, (*_WORKERS, None), counts)
    once = [
        PaperRun(name, "grid", scenario, workers, size, 1, str(_consumer(plan, "grid")))
        for scenario, size, workers, name in grid
        if (name, scenario) in able and workers in counts[name]
    ]
    for name, experiment in product(counts, _WHOLE_EPOCHS):
        fewest = next(count for count in (*_WORKERS, None) if count in counts[name])
        consumer = str(_consumer(plan, experiment))
        once.append(PaperRun(name, experiment, "local", fewest, plan.data.batch_size, 1, consumer))
    repetitions = range(1, (plan.options.runs or 1) + 1)
    return [replace(run, repetition=repetition) for repetition in repetitions for run in once]


def take_run(run: PaperRun, client: AdapterClient, local: LoaderResult) -> PaperRun:
    is_grid = run.experiment == "grid"
    length = RunLength(epochs=int(not is_grid), batches=_GRID_BATCHES * is_grid, whole=True)
    settings = _settings_by_workers(client, local)[run.workers]
    done = _client_for(run, client).run(LoaderResult(run.loader, "ok", settings=settings), length)
    timing = done.runs[0].timing if done.status == "ok" else None
    return replace(run, timing=timing, reason=done.reason)


def _client_for(run: PaperRun, client: AdapterClient) -> AdapterClient:
    consumer = _consumer(client.plan, run.experiment)
    return replace(client, scenario=run.scenario, consumer=consumer, batch_size=run.batch_size)


def _consumer(plan: Plan, experiment: str) -> Consumer:
    model = Consumer(model=plan.data.model)
    if experiment != "grid":
        return model if experiment == "model" else Consumer()
    # The grid trains the model only on a GPU. On a CPU, the model would hide every loader.
    return model if plan.data.gpu and plan.consumer == Consumer() else plan.consumer


def _settings_by_workers(
    client: AdapterClient, local: LoaderResult
) -> Mapping[int | None, Settings]:
    """Return the settings for each of the paper's worker counts that the library allows."""
    if client.info.is_ours:  # Its space is empty, but it takes a worker count in place of "auto".
        return {None: {}, **{count: {"num_workers": count} for count in _WORKERS}}
    return dict(_nearest_to_tuned(local)) or {None: local.settings}


def _nearest_to_tuned(local: LoaderResult) -> Iterator[tuple[int | None, Settings]]:
    def likeness(point: Settings) -> int:
        return sum(local.settings.get(name) == value for name, value in point.items())

    for setting, count in product(_WORKER_SETTINGS, _WORKERS):
        if fitting := [point for point in local.space if point.get(setting) == count]:
            yield count, max(fitting, key=likeness)
