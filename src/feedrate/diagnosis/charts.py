"""The chart of a trace: what the training loop and each worker were doing."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from feedrate.diagnosis.result import Interval
from feedrate.report.charts import svg_chart


@svg_chart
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
