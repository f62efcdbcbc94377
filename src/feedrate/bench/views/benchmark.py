"""A benchmark, in words and tables."""

import statistics
from collections.abc import Callable
from itertools import cycle

from rich.console import Group, RenderableType

from feedrate.bench.result import FILTERED, WITH_RANKS, Benchmark, LoaderResult, Scenario
from feedrate.bench.views import features, paper
from feedrate.bench.views.fitting import FittedTable
from feedrate.bench.views.legend import rank_legend
from feedrate.bench.views.remote import by_link, link_line, remote_table
from feedrate.measure.timing import Timing, format_settings
from feedrate.report.machine import machine_line
from feedrate.report.text import TextTable, join_names, notice_lines, plain
from feedrate.report.views import ResultView, register, render
from feedrate.units import format_bytes, format_count, format_large, format_rate, format_seconds

SCENARIOS: dict[Scenario, str] = {
    "local": "Ranking",
    "cold": "Ranking from a cold disk",
    "filtered": "Filtered",
    "ranks": "Several ranks",
    "filtered-ranks": "Filtered, on several ranks",
    "shuffle": "Shuffling",
}
_LESSER_COLUMNS = ("CPU a\nsample", "first\nbatch", "conversion", "interval")
_ResultColumn = tuple[str, Callable[[LoaderResult], str]]


def show_benchmark(benchmark: Benchmark) -> RenderableType:
    parts: list[RenderableType] = [
        plain(workload_line(benchmark)),
        plain(machine_line(benchmark.machine), "dim"),
    ]
    for scenario in SCENARIOS:
        if ranked := benchmark.ranked(scenario):
            fitted = FittedTable(ranking_table(benchmark, scenario), _LESSER_COLUMNS)
            parts += ["", plain(scenario_line(ranked)), fitted]
    for ranked in by_link(benchmark).values():
        parts += ["", plain(link_line(ranked)), remote_table(ranked)]
    for title, table in (*features.sections(benchmark), *paper.sections(benchmark)):
        parts += ["", plain(title), table]
    parts.append("")
    for names, result in unranked(benchmark):
        colour = "red" if result.status in ("wrong", "failed") else "dim"
        line = plain(f"{join_names(names)} ({status_of(result, len(names))}): ", colour)
        parts.append(line + plain(f"{result.reason.rstrip('.')}. {result.remedy}".strip()))
    parts += [*notice_lines(benchmark.notices), plain(benchmark.recommendation, "bold")]
    if (winner := benchmark.result(benchmark.recommended or "")) and winner.snippet:
        parts += ["", *map(plain, winner.snippet.splitlines())]
    return Group(*parts)


def unranked(benchmark: Benchmark) -> list[tuple[list[str], LoaderResult]]:
    """Return the loaders that are not ranked, grouped by their cause, with one result for each."""
    groups: dict[object, tuple[list[str], LoaderResult]] = {}
    for result in benchmark.unranked():
        cause = (result.status, result.scenario, result.reason, result.remedy)
        groups.setdefault(cause, ([], result))[0].append(result.loader)
    return [(list(dict.fromkeys(names)), result) for names, result in groups.values()]


def workload_line(benchmark: Benchmark) -> str:
    work = benchmark.workload
    classes = format_count(len(work.classes), "class") if work.classes else "no labels"
    samples = format_count(work.samples, "sample")
    if work.size_bytes:
        samples += f" ({classes}, {format_bytes(work.size_bytes)})"
    return (
        f"{work.name}: {samples if work.source_samples else 'an epoch of unknown length'} "
        f"in batches of {work.batch_size}. Transform: {work.transform}. Consumer: {work.consumer}."
    )


def scenario_line(ranked: list[LoaderResult]) -> str:
    states = {run.page_cache for result in ranked for run in result.runs}
    state = states.pop() if len(states) == 1 else "mixed"
    counts = sorted({len(result.runs) for result in ranked})
    runs = format_count(counts[-1], "run")
    runs = runs if len(counts) == 1 else f"{counts[0]} to {runs}"
    return f"{_lead(ranked[0])}; page cache {state}; medians of {runs}{rank_legend(ranked)}."


def _lead(result: LoaderResult) -> str:
    kept = f"{join_names(result.where or ['all'])} ({format_count(result.samples or 0, 'sample')})"
    return {
        "cold": "Cold runs",
        "filtered": f"Only {kept}: a first epoch with its set-up",
        "ranks": f"On {result.ranks} ranks in step, summed",
        "filtered-ranks": f"Only {kept}, on {result.ranks} ranks: a first epoch with its set-up",
        "shuffle": "Stored class by class; entropy and mixing as shares of a perfect shuffle's",
    }.get(result.scenario, "Verified and tuned")


def ranking_table(benchmark: Benchmark, scenario: Scenario) -> TextTable:
    ranked = benchmark.ranked(scenario)
    speed_title = "sustained\nsamples/s" if ranked[0].epoch_seconds else "samples/s"
    columns: list[_ResultColumn] = [
        ("", lambda result: result.place(ranked)),
        ("loader", lambda result: result.loader),
        *_epoch_columns(benchmark, ranked),
        (speed_title, lambda result: format_rate(result.samples_per_second or 0)),
        ("interval", _interval),
        ("first\nbatch", _median(lambda t: t.first_batch_seconds, format_seconds)),
    ]
    if tokens := benchmark.workload.tokens_per_sample:
        columns.insert(
            -1, ("tokens/s", lambda r: format_large(tokens * (r.samples_per_second or 0)))
        )
    if scenario in FILTERED:
        columns.insert(-1, ("set-up", _median(lambda t: t.setup_seconds, format_seconds)))
        columns += [("second\nepoch", _median(_second_epoch_speed, format_rate))]
    elif scenario == "shuffle":
        columns += _shuffle_columns(ranked[0])
    else:
        columns += [("CPU a\nsample", _median(lambda t: t.cpu_seconds_per_sample, format_seconds))]
    columns += [("memory", _median(lambda t: t.peak_memory_bytes, format_bytes))]
    if ranked[0].median(lambda timing: timing.utilisation) is not None:
        columns += [("step\nbusy", _median(lambda t: t.utilisation, "{:.0%}".format))]
    if scenario in WITH_RANKS:
        columns += [("scaling", lambda result: _percent(scaling(benchmark, result)))]
        columns += [("left\nout", lambda result: _percent(_left_out(result), 1))]
    if scenario in ("local", "cold") and any(result.conversion for result in ranked):
        columns += [("conversion", _conversion)]
    rows = [[cell(result) for _, cell in columns] for result in ranked]
    return TextTable([title for title, _ in columns], rows, left=(1,))


def _epoch_columns(benchmark: Benchmark, ranked: list[LoaderResult]) -> list[_ResultColumn]:
    """Return the columns for the user's own epoch, and for the gain over the user's own loader."""
    columns: list[_ResultColumn] = []
    if ranked[0].epoch_seconds:
        title = f"an epoch\nof {benchmark.workload.epoch_samples:,}"
        columns += [(title, lambda result: format_seconds(result.epoch_seconds or 0))]
    if any(result.loader == benchmark.baseline for result in ranked):
        columns += [(f"gain over\n{benchmark.baseline}", _gain)]
    return columns


def _gain(result: LoaderResult) -> str:
    gain = result.gain
    return f"{gain.value:.2f}x ({gain.low:.2f}-{gain.high:.2f})" if gain else "-"


def scaling(benchmark: Benchmark, result: LoaderResult) -> float | None:
    """Return the ranks' speed over that of as many single processes, paired by round."""
    alone = benchmark.result(result.loader, "filtered" if result.where else "local")
    pairs = list(zip(result.speeds, alone.speeds if alone else [], strict=False))
    return statistics.median(many / one for many, one in pairs) / result.ranks if pairs else None


def _left_out(result: LoaderResult) -> float | None:
    fewest = result.median(lambda timing: min(timing.epoch_samples, default=None))
    return max(1 - fewest / result.samples, 0) if fewest and result.samples else None


def _shuffle_columns(any_result: LoaderResult) -> list[_ResultColumn]:
    def score(name: str) -> Callable[[LoaderResult], str]:
        return lambda result: _percent(getattr(result.shuffle, name, None))

    return [
        ("gap\nentropy", score("gap_entropy")),
        ("label\nmixing", score("label_mixing")),
        (f"overlap\n(perfect {score('perfect_overlap')(any_result)})", score("overlap")),
    ]


def _interval(result: LoaderResult) -> str:
    return "-".join(map(format_rate, result.interval or ())) if len(result.runs) > 1 else "-"


def _conversion(result: LoaderResult) -> str:
    cost = result.conversion
    return f"{format_seconds(cost.seconds)}, {format_bytes(cost.size_bytes)}" if cost else "none"


def _second_epoch_speed(timing: Timing) -> float | None:
    return timing.epoch_samples[1] / timing.epoch_seconds[1] if timing.epoch_ends[1:] else None


def _percent(share: float | None, digits: int = 0) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def detail_table(ranked: list[LoaderResult]) -> TextTable:
    on_gpu = any(run.timing.device for run in ranked[0].runs)
    header = ["loader", "settings", "decoder", "versions", "set-up"]
    rows = []
    for result in ranked:
        versions = ", ".join(f"{name} {number}" for name, number in result.versions.items())
        setup = _median(lambda t: t.setup_seconds, format_seconds)(result)
        gpu = [
            _median(lambda t: t.transfer_seconds, format_seconds)(result),
            _median(lambda t: t.device.utilisation if t.device else None, _percent)(result),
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
    return TextTable(header + ["transfer a batch", "GPU busy"] * on_gpu, rows, left=(0, 1, 2, 3))


def status_of(result: LoaderResult, loaders: int) -> str:
    place = {"local": "", "remote": " from S3"}.get(result.scenario, f", {result.scenario}")
    return "each " * (loaders > 1) + result.status + place


def _median(
    figure: Callable[[Timing], float | None], show: Callable[[float], str]
) -> Callable[[LoaderResult], str]:
    return lambda result: "-" if (value := result.median(figure)) is None else show(value)


def _html(benchmark: Benchmark) -> str:
    from feedrate.bench.views import charts  # Matplotlib is slow to import.
    from feedrate.tuning.charts import heat_maps

    ranked = benchmark.ranked()
    names = dict.fromkeys(result.loader for result in benchmark.results)
    return render(
        "bench/views/benchmark.html",
        record=benchmark,
        view=globals(),
        charts=charts,
        heat_maps=heat_maps,
        ranked=ranked,
        colours=dict(zip(names, cycle(charts.PALETTE), strict=False)),
        searches={r.loader: (r.trials, r.settings) for r in ranked if r.settings},
        winner=next((r for r in ranked if r.loader == benchmark.recommended), None),
    )


register(
    Benchmark, ResultView(show_benchmark, _html, lambda each: f"Loaders on {each.workload.name}")
)
