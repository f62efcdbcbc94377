"""A benchmark, in words and tables."""

from collections.abc import Callable

from rich.console import Group, RenderableType

from feedrate.records.bench import Benchmark, Result, Scenario
from feedrate.records.timing import Timing
from feedrate.report.remote import by_link, link_line, remote_sheet
from feedrate.report.text import Sheet, format_settings, machine_line, notice_lines, plain
from feedrate.units import format_bytes, format_count, format_rate, format_seconds

SCENARIOS: tuple[Scenario, ...] = ("local", "cold")


def show_benchmark(benchmark: Benchmark) -> RenderableType:
    parts: list[RenderableType] = [
        plain(workload_line(benchmark)),
        plain(machine_line(benchmark.machine), "dim"),
    ]
    for scenario in SCENARIOS:
        if ranked := benchmark.ranked(scenario):
            parts += ["", plain(scenario_line(ranked)), ranking_sheet(ranked)]
    for ranked in by_link(benchmark).values():
        parts += ["", plain(link_line(ranked)), remote_sheet(ranked)]
    parts.append("")
    for result in benchmark.unranked():
        colour = "red" if result.status in ("wrong", "failed") else "dim"
        line = plain(f"{result.loader} ({status_of(result)}): ", colour)
        parts.append(line + plain(f"{result.reason.rstrip('.')}. {result.remedy}".strip()))
    return Group(*parts, *notice_lines(benchmark.notices), plain(benchmark.recommendation, "bold"))


def workload_line(benchmark: Benchmark) -> str:
    work = benchmark.workload
    classes = format_count(len(work.classes), "class") if work.classes else "no labels"
    return (
        f"{work.name}: {format_count(work.samples, 'sample')} ({classes}, "
        f"{format_bytes(work.size_bytes)}) in batches of {work.batch_size}. "
        f"Transform: {work.transform}. Consumer: {work.consumer}."
    )


def scenario_line(ranked: list[Result]) -> str:
    states = {run.page_cache for result in ranked for run in result.runs}
    state = states.pop() if len(states) == 1 else "mixed"
    counts = sorted({len(result.runs) for result in ranked})
    runs = format_count(counts[-1], "run")
    runs = runs if len(counts) == 1 else f"{counts[0]} to {runs}"
    lead = "Cold runs" if ranked[0].scenario == "cold" else "Verified and tuned"
    return f"{lead}; page cache {state}; medians of {runs}; = marks a tie."


def ranking_sheet(ranked: list[Result]) -> Sheet:
    stepped = ranked[0].median(lambda timing: timing.utilisation) is not None
    header = ["", "loader", "samples/s", "interval", "first\nbatch", "CPU a\nsample", "memory"]
    header += ["step\nbusy"] * stepped + ["conversion"]
    rows = []
    for result in ranked:
        low, high = result.interval or (0, 0)
        cost = result.conversion
        rows.append(
            [
                result.place(ranked),
                result.loader,
                format_rate(result.samples_per_second or 0),
                f"{format_rate(low)}-{format_rate(high)}" if len(result.runs) > 1 else "-",
                _median(result, lambda t: t.first_batch_seconds, format_seconds),
                _median(result, lambda t: t.cpu_seconds_per_sample, format_seconds),
                _median(result, lambda t: t.peak_memory_bytes, format_bytes),
                *[_median(result, lambda t: t.utilisation, "{:.0%}".format)] * stepped,
                f"{format_seconds(cost.seconds)}, {format_bytes(cost.size_bytes)}"
                if cost
                else "none",
            ]
        )
    return Sheet(header, rows, left=(1,))


def detail_sheet(ranked: list[Result]) -> Sheet:
    on_gpu = any(run.timing.device for run in ranked[0].runs)
    header = ["loader", "settings", "decoder", "versions", "set-up"]
    rows = []
    for result in ranked:
        versions = ", ".join(f"{name} {number}" for name, number in result.versions.items())
        setup = _median(result, lambda t: t.setup_seconds, format_seconds)
        gpu = [
            _median(result, _transfer_seconds, format_seconds),
            _median(result, lambda t: t.device.utilisation if t.device else None, "{:.0%}".format),
        ]
        rows.append(
            [
                result.loader,
                format_settings(result.settings),
                result.decoder,
                versions,
                setup,
                *gpu * on_gpu,
            ]
        )
    return Sheet(header + ["transfer a batch", "GPU busy"] * on_gpu, rows, left=(0, 1, 2, 3))


def status_of(result: Result) -> str:
    return result.status + " from S3" * (result.scenario == "remote")


def _median(
    result: Result, figure: Callable[[Timing], float | None], show: Callable[[float], str]
) -> str:
    value = result.median(figure)
    return "-" if value is None else show(value)


def _transfer_seconds(timing: Timing) -> float | None:
    return timing.device.transfer_seconds / len(timing.arrivals) if timing.device else None
