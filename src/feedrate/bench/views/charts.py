"""The charts of a benchmark's page."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from matplotlib.figure import Figure

from feedrate.bench.result import LoaderResult
from feedrate.measure.timing import Trial, typical_trials
from feedrate.report.charts import RATE_TICKS, short_label, svg_chart
from feedrate.units import format_rate

# Paul Tol's muted scheme, which colour-blind readers can tell apart.
PALETTE = ("#332288", "#117733", "#cc6677", "#44aa99", "#aa4499", "#999933", "#882255", "#4499cc")
_MARKERS = "osD^vP*X<>"
Colours = Mapping[str, str]


@svg_chart
def ranking(
    ranked: list[LoaderResult], colours: Colours, epoch_samples: int | None = None
) -> Figure:
    figure = Figure(figsize=(9, 0.7 + 0.42 * len(ranked)))
    axes = figure.subplots()
    for row, result in enumerate(ranked):
        speed, colour = result.samples_per_second or 0, colours[result.loader]
        axes.barh(row, speed, 0.5, color=colour, alpha=0.45)
        if epoch_samples and result.epoch_seconds:
            axes.barh(row + 0.33, epoch_samples / result.epoch_seconds, 0.16, color=colour)
        if result.interval and len(result.runs) > 1:
            reach = [[speed - result.interval[0]], [result.interval[1] - speed]]
            axes.errorbar(speed, row, xerr=reach, color="#222", capsize=4, lw=1)
        axes.plot(result.speeds, [row] * len(result.speeds), ".", color=colours[result.loader])
        axes.annotate(
            format_rate(speed),
            (max(result.speeds), row),
            (8, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_yticks(
        range(len(ranked)), [f"{short_label(r.loader)}   {r.place(ranked)}" for r in ranked]
    )
    axes.invert_yaxis()
    axes.set_xlim(0, 1.1 * max(speed for result in ranked for speed in result.speeds))
    axes.set_xlabel("samples a second")
    axes.xaxis.set_major_formatter(RATE_TICKS)
    axes.grid(axis="x")
    return figure


@svg_chart
def mixing(ranked: list[LoaderResult], colours: Colours) -> Figure:
    figure = Figure(figsize=(9, max(3.4, 0.22 * len(ranked))))
    axes = figure.subplots()
    for number, result in enumerate(ranked):
        share = 100 * result.shuffle.label_mixing if result.shuffle else 0
        marker = _MARKERS[number % len(_MARKERS)]
        axes.plot(result.samples_per_second or 0, share, marker, color=colours[result.loader], ms=7)
    axes.set(xlabel="samples a second", ylabel="label mixing, % of a perfect shuffle's")
    axes.set(xlim=(0, None), ylim=(0, 105))
    axes.xaxis.set_major_formatter(RATE_TICKS)
    axes.grid()
    figure.legend(axes.lines, [short_label(r.loader) for r in ranked], loc="outside right upper")
    return figure


@svg_chart
def scaling(ranked: list[LoaderResult], colours: Colours, batch_size: int) -> Figure:
    figure = Figure(figsize=(9, 3.4))
    by_workers, by_batch = figure.subplots(1, 2, sharey=True)
    workers = {r.loader: _best_by(r.trials, "num_workers") for r in ranked}
    batches = {
        r.loader: _best_by(r.batch_trials, "batch_size") | {batch_size: r.samples_per_second or 0}
        for r in ranked
    }
    for axes, series, label in (
        (by_workers, workers, "workers"),
        (by_batch, batches, "batch size"),
    ):
        ticks = sorted({value for points in series.values() for value in points})
        for number, (loader, points) in enumerate(series.items()):
            values = sorted(points)
            style = {"color": colours[loader], "marker": _MARKERS[number % len(_MARKERS)], "ms": 5}
            axes.plot([ticks.index(v) for v in values], [points[v] for v in values], **style)
        axes.set_xticks(range(len(ticks)), map(str, ticks))
        axes.set_xlabel(label)
        axes.grid(axis="y")
    by_workers.set_ylim(bottom=0)
    by_workers.set_ylabel("samples a second")
    by_workers.yaxis.set_major_formatter(RATE_TICKS)
    figure.legend(
        by_batch.lines, [short_label(r.loader) for r in ranked], loc="outside right upper"
    )
    return figure


@svg_chart
def timelines(ranked: list[LoaderResult], colours: Colours) -> Figure:
    columns = min(len(ranked), 4)
    rows = -(-len(ranked) // columns)
    figure = Figure(figsize=(min(9, 4 * columns), 0.5 + 1.9 * rows))
    panels = figure.subplots(rows, columns, squeeze=False).flat
    for result in ranked:
        axes = next(panels)
        for run in result.runs:
            timing = run.timing
            every = -(-len(timing.arrivals) // 300)  # More points than that cannot be seen.
            times, samples = timing.arrivals[::every], list(accumulate(timing.batch_sizes))[::every]
            axes.plot([0, timing.setup_seconds], [0, 0], color="#999", lw=4, solid_capstyle="butt")
            axes.step(
                [timing.setup_seconds, *times],
                [0, *samples],
                where="post",
                color=colours[result.loader],
                lw=0.9,
                alpha=0.75,
            )
        axes.set_title(short_label(result.loader))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(RATE_TICKS)
        axes.grid()
    for unused in panels:
        unused.remove()
    figure.supxlabel("seconds from the start of set-up", size=9.5)
    figure.supylabel("samples delivered", size=9.5)
    return figure


def _best_by(trials: Sequence[Trial], setting: str) -> dict[int, float]:
    best: dict[int, float] = {}
    for trial, _ in typical_trials(trials):
        value = trial.settings.get(setting)
        if isinstance(value, int) and trial.samples_per_second:
            best[value] = max(best.get(value, 0), trial.samples_per_second)
    return best
