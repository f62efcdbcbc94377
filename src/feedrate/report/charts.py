"""Charts as inline SVG. Their text stays text, so that a browser draws, finds and escapes it."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from feedrate.records.bench import Result
from feedrate.records.diagnosis import Interval
from feedrate.records.timing import Trial
from feedrate.report.text import printable
from feedrate.report.tuning import typical_trials
from feedrate.units import format_rate

Arguments = ParamSpec("Arguments")
Colours = Mapping[str, str]

# Paul Tol's muted scheme, which colour-blind readers can tell apart.
PALETTE = ("#332288", "#117733", "#cc6677", "#44aa99", "#aa4499", "#999933", "#882255", "#4499cc")
_MARKERS = "osD^vP*X<>"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_RATE = FuncFormatter(lambda value, _: format_rate(value))


def _svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        buffer = io.StringIO()
        # Glyphs that Matplotlib's font lacks do not matter, since the browser draws the text.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            draw(*args, **kwargs).savefig(buffer, format="svg")
        svg = buffer.getvalue()
        return re.sub(r"<metadata>.*?</metadata>", "", svg[svg.index("<svg") :], flags=re.DOTALL)

    return render


@_svg
def ranking(ranked: list[Result], colours: Colours) -> Figure:
    figure = Figure(figsize=(9, 0.7 + 0.36 * len(ranked)))
    axes = figure.subplots()
    for row, result in enumerate(ranked):
        speed, (low, high) = result.samples_per_second or 0, result.interval or (0, 0)
        axes.barh(row, speed, 0.66, color=colours[result.loader], alpha=0.45)
        axes.errorbar(
            speed, row, xerr=[[speed - low], [high - speed]], color="#222", capsize=4, lw=1
        )
        axes.plot(result.speeds, [row] * len(result.speeds), ".", color=colours[result.loader])
        axes.annotate(
            format_rate(speed),
            (max(result.speeds), row),
            (8, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_yticks(range(len(ranked)), [f"{_name(r.loader)}   {r.place(ranked)}" for r in ranked])
    axes.invert_yaxis()
    axes.set_xlim(0, 1.1 * max(speed for result in ranked for speed in result.speeds))
    axes.set_xlabel("samples a second")
    axes.xaxis.set_major_formatter(_RATE)
    axes.grid(axis="x")
    return figure


@_svg
def mixing(ranked: list[Result], colours: Colours) -> Figure:
    figure = Figure(figsize=(9, max(3.4, 0.22 * len(ranked))))
    axes = figure.subplots()
    for number, result in enumerate(ranked):
        share = 100 * result.shuffle.label_mixing if result.shuffle else 0
        marker = _MARKERS[number % len(_MARKERS)]
        axes.plot(result.samples_per_second or 0, share, marker, color=colours[result.loader], ms=7)
    axes.set(xlabel="samples a second", ylabel="label mixing, % of a perfect shuffle's")
    axes.set(xlim=(0, None), ylim=(0, 105))
    axes.xaxis.set_major_formatter(_RATE)
    axes.grid()
    figure.legend(axes.lines, [_name(r.loader) for r in ranked], loc="outside right upper")
    return figure


@_svg
def scaling(ranked: list[Result], colours: Colours, batch_size: int) -> Figure:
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
    by_workers.yaxis.set_major_formatter(_RATE)
    figure.legend(by_batch.lines, [_name(r.loader) for r in ranked], loc="outside right upper")
    return figure


@_svg
def heat_maps(searches: Mapping[str, tuple[Sequence[Trial], Mapping[str, Any]]]) -> Figure:
    """For each name, its trials and the settings that were chosen."""
    grids = {name: _grid(trials) for name, (trials, _) in searches.items()}
    widest, tallest = (max(len(grid[axis]) for grid in grids.values()) for axis in (1, 2))
    columns = max(1, min(len(searches), 3, 14 // (widest + 1)))
    rows = -(-len(searches) // columns)
    width = min(9, columns * (1.8 + 0.9 * widest))
    figure = Figure(figsize=(width, rows * (1 + 0.36 * tallest)))
    panels = figure.subplots(rows, columns, squeeze=False).flat
    for name, (_, chosen) in searches.items():
        axes, (across, xs, ys, cells) = next(panels), grids[name]
        speeds = np.full((len(ys), len(xs)), np.nan)
        for (x, y), trial in cells.items():
            speeds[ys.index(y), xs.index(x)] = trial.samples_per_second or np.nan
        top = np.nanmax(speeds, initial=1e-9)
        axes.pcolormesh(speeds, cmap="Blues", vmin=0, vmax=1.15 * top, edgecolors="white", lw=1)
        for (x, y), trial in cells.items():
            speed, best = trial.samples_per_second, trial.settings == chosen
            if widest <= 16 or best:
                axes.text(
                    xs.index(x) + 0.5,
                    ys.index(y) + 0.5,
                    (format_rate(speed) if speed else trial.status) + " ✓" * best,
                    ha="center",
                    va="center",
                    size=8.5,
                    color="white" if speed and speed > 0.65 * top else "#222",
                    weight="bold" if best else "normal",
                )
        every = -(-len(xs) // 16)
        axes.set_xticks(np.arange(len(xs))[::every] + 0.5, xs[::every])
        axes.set_yticks(np.arange(len(ys)) + 0.5, ys, size=8)
        axes.set(title=_name(name), xlabel=printable(across))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    for unused in panels:
        unused.remove()
    return figure


@_svg
def timelines(ranked: list[Result], colours: Colours) -> Figure:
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
        axes.set_title(_name(result.loader))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(_RATE)
        axes.grid()
    for unused in panels:
        unused.remove()
    figure.supxlabel("seconds from the start of set-up", size=9.5)
    figure.supylabel("samples delivered", size=9.5)
    return figure


def _name(text: str) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= 28 else text[:27] + "…"


def _best_by(trials: Sequence[Trial], setting: str) -> dict[int, float]:
    best: dict[int, float] = {}
    for trial, _ in typical_trials(trials):
        value = trial.settings.get(setting)
        if isinstance(value, int) and trial.samples_per_second:
            best[value] = max(best.get(value, 0), trial.samples_per_second)
    return best


def _grid(
    trials: Sequence[Trial],
) -> tuple[str, list[str], list[str], dict[tuple[str, str], Trial]]:
    """The setting that runs across, its values, the other settings of each row, and the cells."""
    searched = [trial for trial, _ in typical_trials(trials)]
    names = list(dict.fromkeys(name for trial in searched for name in trial.settings))
    across = "num_workers" if "num_workers" in names or not names else names[0]
    with contextlib.suppress(TypeError):  # Values of mixed types stay in the order of trying.
        searched = sorted(searched, key=lambda trial: trial.settings.get(across, 0))
    cells = {
        (_name(str(t.settings.get(across, ""))), "\n".join(_others(t, across))): t for t in searched
    }
    xs, ys = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
    return across, xs, sorted(ys, key=lambda label: (len(label), label)), cells


def _others(trial: Trial, across: str) -> Iterator[str]:
    for name, value in trial.settings.items():
        if name != across and value is not None:
            yield _name(f"{name.removesuffix('_factor')} {value}")


@_svg
def activity(trace: Sequence[Interval]) -> Figure:
    """The last stretch of a trace, a row for each track."""
    training = [each for each in trace if each.track == "training"][-80:] or list(trace)
    start, end = training[0].start, training[-1].start + training[-1].seconds
    shown = [each for each in trace if start < each.start + each.seconds and each.start < end]
    names = sorted({each.track for each in shown}, key=lambda n: (n != "training", len(n), n))[:17]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(names)))
    axes = figure.subplots()
    colours = {"step": "#117733", "wait": "#cc6677", "start": "#882255", "load": "#4499cc"}
    for kind, colour in colours.items():
        bars = [e for e in shown if e.track in names and e.name.replace("end", "start") == kind]
        if bars:
            rows, lefts = [names.index(e.track) for e in bars], [e.start - start for e in bars]
            style: dict[str, Any] = {"color": colour, "edgecolor": "white", "linewidth": 0.3}
            label = "start of an epoch" if kind == "start" else kind
            axes.barh(rows, [e.seconds for e in bars], 0.7, lefts, label=label, **style)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, max(end - start, 1e-6)), ylim=(len(names) - 0.5, -0.5), xlabel="seconds")
    figure.legend(loc="outside upper center", ncols=4)
    return figure
