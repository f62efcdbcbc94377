"""The chart of a search: a heat map of its trials."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from feedrate.measure.timing import Trial, typical_trials
from feedrate.report.charts import short_label, svg_chart
from feedrate.report.text import printable
from feedrate.units import format_rate


@svg_chart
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
        axes.set(title=short_label(name), xlabel=printable(across))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    for unused in panels:
        unused.remove()
    return figure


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
        (short_label(str(t.settings.get(across, ""))), "\n".join(_others(t, across))): t
        for t in searched
    }
    xs, ys = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
    return across, xs, sorted(ys, key=lambda label: (len(label), label)), cells


def _others(trial: Trial, across: str) -> Iterator[str]:
    for name, value in trial.settings.items():
        if name != across and value is not None:
            yield short_label(f"{name.removesuffix('_factor')} {value}")
