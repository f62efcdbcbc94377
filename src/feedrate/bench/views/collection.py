"""Several benchmarks side by side: a table for each workload and scenario, a column for each."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType

from feedrate.bench.result import Benchmark, Collection, LoaderResult
from feedrate.report.machine import machine_line
from feedrate.report.text import TextTable, plain
from feedrate.report.views import ResultView, register, render
from feedrate.units import format_rate

_ResultsByBenchmark = dict[int, list[LoaderResult]]
"""Each benchmark's results, by its number."""


def show_collection(found: Collection) -> RenderableType:
    parts: list[RenderableType] = [legend(found)]
    for title, table in sections(found):
        parts += ["", plain(title), table]
    return Group(*parts)


def legend(found: Collection) -> TextTable:
    rows = [
        [str(number), machine_line(each.machine), each.started_at[:10], _workload(each)]
        for number, each in enumerate(found.benchmarks, 1)
    ]
    return TextTable(["", "machine", "date", "workload"], rows, left=(1, 2, 3))


def sections(found: Collection) -> Iterator[tuple[str, TextTable]]:
    groups: dict[tuple[str, str], _ResultsByBenchmark] = defaultdict(lambda: defaultdict(list))
    for number, benchmark in enumerate(found.benchmarks, 1):
        work = benchmark.workload
        title = f"{work.name} in batches of {work.batch_size} ({work.transform})"
        for result in benchmark.results:
            fed = f"{title}, feeding {result.consumer or work.consumer}"
            groups[fed, result.conditions][number].append(result)
    for (title, conditions), columns in groups.items():
        if any(result.rank for results in columns.values() for result in results):
            line = f"{title}; {conditions}. Samples/s, and the share of each column's fastest."
            yield line, _speed_table(columns)


def _workload(benchmark: Benchmark) -> str:
    work = benchmark.workload
    return f"{work.name}, {work.samples:,} samples" + ", interrupted" * (not benchmark.complete)


def _speed_table(columns: _ResultsByBenchmark) -> TextTable:
    """Sort rows by their best share of a column, since speeds do not compare across machines."""
    cells: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    best: dict[tuple[str, str], float] = defaultdict(float)
    for number, results in columns.items():
        fastest = max(result.samples_per_second or 0 for result in results)
        for result in results:
            row, speed = (result.loader, _version(result)), result.samples_per_second
            share = speed / fastest if speed else 0
            cells[row][number] = f"{format_rate(speed)} ({share:.0%})" if speed else result.status
            best[row] = max(best[row], share)
    rows = [
        [*row, *(cells[row].get(number, "") for number in columns)]
        for row in sorted(cells, key=lambda row: -best[row])
    ]
    return TextTable(["loader", "version", *map(str, columns)], rows, left=(0, 1))


def _version(result: LoaderResult) -> str:
    return " ".join(next(iter(result.versions.items()), ()))


def _html(record: Collection) -> str:
    return render("bench/views/collection.html", record=record, view=globals())


register(Collection, ResultView(show_collection, _html, lambda _: "Benchmarks side by side"))
