"""Draws the charts of docs/results.md from what landscape.sh saved.

python benchmarks/landscape_charts.py
"""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feedrate.bench.result import Benchmark, LoaderResult, Scenario
from feedrate.report.json_format import from_json
from feedrate.units import format_rate

RESULTS = Path(__file__).parent.parent / "docs" / "results"
OURS, PEERS = "#332288", "#88aacc"
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "figure.constrained_layout.use": True,
    "savefig.dpi": 110,
}


def load(part: str) -> Benchmark:
    return from_json((RESULTS / f"landscape-{part}.json").read_bytes(), Benchmark)


def decoding(benchmark: Benchmark, scenario: Scenario) -> list[LoaderResult]:
    """Return the results by speed. Those of raw pixels do less work, and stand only in tables."""
    results = [each for each in benchmark.ranked(scenario) if each.decodes]
    return sorted(results, key=lambda each: -(each.samples_per_second or 0))


def colour(result: LoaderResult) -> str:
    return OURS if result.loader.startswith("feedrate") else PEERS


def bars(axes: Axes, ranked: list[LoaderResult], title: str, rows: int) -> None:
    """A bar is the median, and a dot is a run."""
    top = max(max(result.speeds) for result in ranked)
    for row, result in enumerate(ranked):
        speed, runs = result.samples_per_second or 0, result.speeds
        axes.barh(row, speed, 0.72, color=colour(result))
        axes.plot(runs, [row] * len(runs), "o", ms=3, mfc="white", mec="#222", mew=0.6)
        axes.text(max(runs) + 0.025 * top, row, format_rate(speed), va="center")
    axes.set_yticks(range(len(ranked)), [result.loader for result in ranked])
    axes.set(title=title, xlabel="samples a second", xlim=(0, 1.18 * top), ylim=(rows - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)


def panels(benchmark: Benchmark, titles: dict[Scenario, str], columns: int) -> Figure:
    rows = len(decoding(benchmark, "local"))
    lines = -(-len(titles) // columns)
    figure = Figure(figsize=(9.5, lines * (0.8 + 0.2 * rows)))
    for number, (scenario, title) in enumerate(titles.items(), 1):
        bars(figure.add_subplot(lines, columns, number), decoding(benchmark, scenario), title, rows)
    return figure


def shuffles(benchmark: Benchmark) -> Figure:
    graded = [(each, each.shuffle) for each in decoding(benchmark, "shuffle") if each.shuffle]
    figure = Figure(figsize=(9.5, 0.8 + 0.2 * len(graded)))
    speed, mixing, gaps = figure.subplots(1, 3, sharey=True, width_ratios=[3, 2, 2])
    bars(speed, [result for result, _ in graded], "Class-sorted samples", len(graded))
    for axes, title, shares in (
        (mixing, "Label mixing", [grade.label_mixing for _, grade in graded]),
        (gaps, "Gap entropy", [grade.gap_entropy for _, grade in graded]),
    ):
        colours = [colour(result) for result, _ in graded]
        drawn = axes.barh(range(len(graded)), shares, 0.72, color=colours)
        axes.bar_label(drawn, fmt="{:.0%}", padding=3)
        axes.set(title=title, xlabel="share of a perfect shuffle's", xlim=(0, 1.2), xticks=[])
        axes.tick_params(axis="y", length=0)
    return figure


def main() -> None:
    matplotlib.rcParams.update(STYLE)
    near_and_far: dict[Scenario, str] = {
        "local": "ImageNet photos from the disk, on 2 CPUs",
        "remote": "A cold epoch from S3, feeding a step",
    }
    panels(load("photos"), near_and_far, 2).savefig(RESULTS / "landscape.png")
    split: dict[Scenario, str] = {
        "local": "All samples, on one rank",
        "ranks": "All samples, on two ranks",
        "filtered": "A tenth of them, with set-up, on one rank",
        "filtered-ranks": "A tenth of them, with set-up, on two ranks",
    }
    scenarios = load("scenarios")
    panels(scenarios, split, 2).savefig(RESULTS / "landscape-scenarios.png")
    shuffles(scenarios).savefig(RESULTS / "landscape-shuffle.png")


if __name__ == "__main__":
    main()
