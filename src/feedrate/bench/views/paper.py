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
    """The paper's speed: each batch's size over the time since the last, averaged."""
    gaps = (max(later - earlier, 1e-7) for earlier, later in pairwise(timing.arrivals))
    rates = [size / gap for size, gap in zip(timing.batch_sizes[1:], gaps, strict=True)]
    return statistics.fmean(rates or [true_speed(timing)])


def true_speed(timing: Timing) -> float:
    """The same batches over the wall time from the built loader on."""
    return sum(timing.batch_sizes) / max(timing.arrivals[-1] - timing.setup_seconds, 1e-7)


def _with_setup(timing: Timing) -> float:
    return sum(timing.batch_sizes) / timing.arrivals[-1]


def sections(benchmark: Benchmark) -> list[tuple[str, TextTable]]:
    cells, found = benchmark.cells, []
    for mode, title in _MODES.items():
        if grid := [cell for cell in cells if (cell.experiment, cell.scenario) == ("grid", mode)]:
            line = (
                f"The paper's grid, {title}, feeding {grid[0].consumer}: samples/s over ten "
                "batches, and in brackets the paper's mean of rates."
            )
            found.append((line, _grid(grid)))
    if early := early_runs(benchmark):
        size = next(iter(early.values()))[0].batch_size
        line = f"The timeline of ten batches of {size}, with the fewest workers."
        found.append((line, _timeline(early)))
    if whole := _by_loader(cell for cell in cells if cell.experiment != "grid"):
        found.append((_correlation_line(benchmark), _whole_epochs(whole)))
    if failed := [cell for cell in cells if cell.reason]:
        rows = [
            [c.loader, f"{c.experiment}, {c.scenario}", _workers(c), str(c.batch_size), c.reason]
            for c in failed
        ]
        header = ["loader", "experiment", "workers", "batch", "reason"]
        found.append(("Runs of the protocol that failed.", TextTable(header, rows, left=(0, 1, 4))))
    return found


def early_runs(benchmark: Benchmark) -> dict[str, list[PaperRun]]:
    """Each loader's ten-batch runs at the settings of its whole epochs, or the nearest ones."""
    grid = [
        c for c in benchmark.cells if (c.experiment, c.scenario) == ("grid", "local") and c.timing
    ]

    def distance(cell: PaperRun) -> tuple[bool, int, int]:
        size = abs(cell.batch_size - benchmark.workload.batch_size)
        return cell.workers is None, cell.workers or 0, size

    return {
        loader: [cell for cell in cells if distance(cell) == min(map(distance, cells))]
        for loader, cells in _by_loader(grid).items()
    }


def correlation(
    benchmark: Benchmark, speed: Callable[[Timing], float], experiment: str
) -> float | None:
    """Pearson's, across loaders, of early speed with the total time of a whole epoch."""
    whole = _by_loader(cell for cell in benchmark.cells if cell.experiment == experiment)
    pairs = [
        (early, total)
        for loader, cells in early_runs(benchmark).items()
        if (early := _median(cells, speed))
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
    sizes, rows = sorted({cell.batch_size for cell in grid}), []
    for loader, cells in _by_loader(grid).items():
        for workers in dict.fromkeys(map(_workers, cells)):
            own = [cell for cell in cells if _workers(cell) == workers]
            speeds = (_speeds([c for c in own if c.batch_size == size]) for size in sizes)
            rows.append([loader, workers, *speeds])
    return TextTable(["loader", "workers", *(f"batches of {size}" for size in sizes)], rows)


def _speeds(cells: list[PaperRun]) -> str:
    speed = _with_setup if cells and cells[0].scenario == "filtered" else true_speed
    true, papers = _median(cells, speed), _median(cells, mean_of_rates)
    return f"{format_rate(true)} ({format_rate(papers)})" if true and papers else "-"


def _timeline(early: dict[str, list[PaperRun]]) -> TextTable:
    stages: dict[str, Callable[[Timing], float]] = {
        "set-up": lambda timing: timing.setup_seconds,
        "first batch": lambda timing: timing.first_batch_seconds,
        "the rest": lambda timing: timing.arrivals[-1] - timing.arrivals[0],
        "wrap-up": lambda timing: timing.total_seconds - timing.arrivals[-1],
    }
    rows = [
        [loader, _workers(cells[0]), *(_seconds(cells, stage) for stage in stages.values())]
        for loader, cells in early.items()
    ]
    return TextTable(["loader", "workers", *stages], rows)


def _whole_epochs(whole: dict[str, list[PaperRun]]) -> TextTable:
    rows = [
        [loader, _workers(cells[0])]
        + [
            _seconds([c for c in cells if c.experiment == experiment], lambda t: t.total_seconds)
            for experiment in ("alone", "model")
        ]
        for loader, cells in whole.items()
    ]
    return TextTable(["loader", "workers", "loading alone", "with the model"], rows)


def _by_loader(cells: Iterable[PaperRun]) -> dict[str, list[PaperRun]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.loader].append(cell)
    return dict(sorted(groups.items()))


def _median(cells: list[PaperRun], figure: Callable[[Timing], float]) -> float | None:
    values = [figure(cell.timing) for cell in cells if cell.timing]
    return statistics.median(values) if values else None


def _seconds(cells: list[PaperRun], figure: Callable[[Timing], float]) -> str:
    return "-" if (value := _median(cells, figure)) is None else format_seconds(value)


def _workers(cell: PaperRun) -> str:
    return "its own" if cell.workers is None else str(cell.workers)
