"""The remote part of a benchmark, in words and tables."""

import statistics
from collections.abc import Callable
from typing import Any

from feedrate.bench.result import Benchmark, Link, LoaderResult
from feedrate.bench.views.legend import rank_legend
from feedrate.measure.timing import Timing
from feedrate.report.text import TextTable
from feedrate.units import format_bytes, format_count, format_seconds


def by_link(benchmark: Benchmark) -> dict[Link | None, list[LoaderResult]]:
    groups: dict[Link | None, list[LoaderResult]] = {}
    for result in benchmark.ranked("remote"):
        groups.setdefault(result.link, []).append(result)
    return groups


def link_line(ranked: list[LoaderResult]) -> str:
    runs = format_count(min(len(result.runs) for result in ranked), "pair")
    return (
        f"From S3, {ranked[0].link}, feeding {ranked[0].consumer}; medians of {runs} with the "
        f"disk{rank_legend(ranked)}."
    )


def remote_table(ranked: list[LoaderResult]) -> TextTable:
    again = len(ranked[0].runs[0].timing.epoch_ends) > 1
    counted = bool(ranked[0].runs[0].timing.transfers)
    header = ["", "loader", "cold\nepoch", "over\nlocal", *["second,\nover local"] * again]
    header += ["set-up", "first\nbatch", *["fetched", "requests", "server's\nCPU"] * counted]
    rows = []
    for result in ranked:
        row = [result.place(ranked), result.loader]
        row += [_median(result, lambda t: t.epoch_seconds[0], format_seconds)]
        row += [f"{over_local(result, epoch):.2f}x" for epoch in range(1 + again)]
        row += [_median(result, lambda t: t.setup_seconds, format_seconds)]
        row += [_median(result, lambda t: t.first_batch_seconds, format_seconds)]
        if counted:
            row += [_median(result, lambda t: t.transfers[1].size_bytes, format_bytes)]
            row += [_median(result, lambda t: t.transfers[1].requests, "{:,.0f}".format)]
            row += [_median(result, lambda t: t.transfers[1].server_cpu_seconds, format_seconds)]
        rows.append(row)
    return TextTable(header, rows, left=(1,))


def over_local(result: LoaderResult, epoch: int = 0) -> float:
    """Return an epoch's time as a multiple of its time from the disk."""
    pairs = zip(result.runs, result.local_runs, strict=False)
    return statistics.median(
        remote.timing.epoch_seconds[epoch] / local.timing.epoch_seconds[epoch]
        for remote, local in pairs
    )


def _median(
    result: LoaderResult, figure: Callable[[Timing], float], show: Callable[[Any], str]
) -> str:
    return show(result.median(figure))
