"""The benchmark paper's experiments, with its own figure of speed beside the true one."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

from feedrate.bench.result import Benchmark, PaperRun
from feedrate.measure.timing import Timing
from feedrate.report.text import TextTable
from feedrate.units import format_rate, format_seconds

_MODES = {"local": "one rank", "ranks": "several ranks", "filtered": "filtered with its set-up"}


def mean_of_rates(timing: Timing) -> float:
    """Return the paper's speed: each batch's size over the time since the last, averaged."""
    gaps = (max(later - earlier, 1e-7) for earlier, later in pairwise(timing.arrivals))
    rates = [size / gap for size, gap in zip(timing.batch_sizes[1:], gaps, strict=True)]
    return statistics.fmean(rates or [true_speed(timing)])


def true_speed(timing: Timing) -> float:
    """Return the samples over the wall time since the loader was built."""
    return sum(timing.batch_sizes) / max(timing.arrivals[-1] - timing.setup_seconds, 1e-7)


def _with_setup(timing: Timing) -> float:
    return sum(timing.batch_sizes) / timing.arrivals[-1]


def sections(benchmark: Benchmark) -> list[tuple[str, TextTable]]:
    runs, found = benchmark.cells, []
    for mode, title in _MODES.items():
        if grid := [run for run in runs if (run.experiment, run.scenario) == ("grid", mode)]:
            line = (
                f"The paper's grid, {title}, feeding {grid[0].consumer}: samples/s over ten "
                "batches, and in brackets the paper's mean of rates."
            )
            found.append((line, _grid(grid)))
    if early := early_runs(benchmark):
        size = next(iter(early.values()))[0].batch_size
        line = f"The timeline of ten batches of {size}, with the fewest workers."
        found.append((line, _timeline(early)))
    if whole := _by_loader(run for run in runs if run.experiment != "grid"):
        found.append((_correlation_line(benchmark), _whole_epochs(whole)))
    if failed := [run for run in runs if run.reason]:
        rows = [
            [
                run.loader,
                f"{run.experiment}, {run.scenario}",
                _workers(run),
                str(run.batch_size),
                run.reason,
            ]
            for run in failed
        ]
        header = ["loader", "experiment", "workers", "batch", "reason"]
        found.append(("Runs of the protocol that failed.", TextTable(header, rows, left=(0, 1, 4))))
    return found


def early_runs(benchmark: Benchmark) -> dict[str, list[PaperRun]]:
    """Return each loader's ten-batch runs whose settings are nearest to its whole epochs'."""
    grid = [
        run
        for run in benchmark.cells
        if (run.experiment, run.scenario) == ("grid", "local") and run.timing
    ]

    def distance(run: PaperRun) -> tuple[bool, int, int]:
        size = abs(run.batch_size - benchmark.workload.batch_size)
        return run.workers is None, run.workers or 0, size

    return {
        loader: [run for run in runs if distance(run) == min(map(distance, runs))]
        for loader, runs in _by_loader(grid).items()
    }


def correlation(
    benchmark: Benchmark, speed: Callable[[Timing], float], experiment: str
) -> float | None:
    """Correlate the loaders' speeds over ten batches with their times for a whole epoch."""
    whole = _by_loader(run for run in benchmark.cells if run.experiment == experiment)
    pairs = [
        (early, total)
        for loader, runs in early_runs(benchmark).items()
        if (early := _median(runs, speed))
        and (total := _median(whole.get(loader, []), lambda timing: timing.total_seconds))
    ]
    try:
        return statistics.correlation(*zip(*pairs, strict=True)) if len(pairs) > 2 else None
    except statistics.StatisticsError:
        return None


def _correlation_line(benchmark: Benchmark) -> str:
    line = "One whole epoch with the fewest workers, from set-up to wrap-up."
    for experiment, title in (("alone", "alone"), ("model", "with the model")):
        true, papers = (correlation(benchmark, f, experiment) for f in (true_speed, mean_of_rates))
        if true is not None and papers is not None:
            line += (
                f" Early speed correlates with the time {title} at {true:.2f} "
                f"(the mean of rates at {papers:.2f})."
            )
    return line


def _grid(grid: list[PaperRun]) -> TextTable:
    sizes, rows = sorted({run.batch_size for run in grid}), []
    for loader, runs in _by_loader(grid).items():
        for workers in dict.fromkeys(map(_workers, runs)):
            own = [run for run in runs if _workers(run) == workers]
            speeds = (_speeds([run for run in own if run.batch_size == size]) for size in sizes)
            rows.append([loader, workers, *speeds])
    return TextTable(["loader", "workers", *(f"batches of {size}" for size in sizes)], rows)


def _speeds(runs: list[PaperRun]) -> str:
    speed = _with_setup if runs and runs[0].scenario == "filtered" else true_speed
    true, papers = _median(runs, speed), _median(runs, mean_of_rates)
    return f"{format_rate(true)} ({format_rate(papers)})" if true and papers else "-"


def _timeline(early: dict[str, list[PaperRun]]) -> TextTable:
    stages: dict[str, Callable[[Timing], float]] = {
        "set-up": lambda timing: timing.setup_seconds,
        "first batch": lambda timing: timing.first_batch_seconds,
        "the rest": lambda timing: timing.arrivals[-1] - timing.arrivals[0],
        "wrap-up": lambda timing: timing.total_seconds - timing.arrivals[-1],
    }
    rows = [
        [loader, _workers(runs[0]), *(_seconds(runs, stage) for stage in stages.values())]
        for loader, runs in early.items()
    ]
    return TextTable(["loader", "workers", *stages], rows)


def _whole_epochs(whole: dict[str, list[PaperRun]]) -> TextTable:
    rows = [
        [loader, _workers(runs[0])]
        + [
            _seconds(
                [run for run in runs if run.experiment == experiment], lambda t: t.total_seconds
            )
            for experiment in ("alone", "model")
        ]
        for loader, runs in whole.items()
    ]
    return TextTable(["loader", "workers", "loading alone", "with the model"], rows)


def _by_loader(runs: Iterable[PaperRun]) -> dict[str, list[PaperRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.loader].append(run)
    return dict(sorted(groups.items()))


def _median(runs: list[PaperRun], figure: Callable[[Timing], float]) -> float | None:
    values = [figure(run.timing) for run in runs if run.timing]
    return statistics.median(values) if values else None


def _seconds(runs: list[PaperRun], figure: Callable[[Timing], float]) -> str:
    return "-" if (value := _median(runs, figure)) is None else format_seconds(value)


def _workers(run: PaperRun) -> str:
    return "its own" if run.workers is None else str(run.workers)
