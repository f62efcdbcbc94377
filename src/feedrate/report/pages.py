"""Self-contained HTML pages: no script, and nothing to fetch."""

from itertools import cycle

import jinja2

from feedrate.records.bench import Benchmark
from feedrate.records.tuning import Tuning
from feedrate.report import bench, charts, tuning
from feedrate.report.machine import machine_sheet
from feedrate.report.text import machine_line, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("feedrate.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["text"] = lambda value: printable(str(value))
_TEMPLATES.globals.update(bench=bench, charts=charts, tuning=tuning)
_TEMPLATES.globals.update(machine_line=machine_line, machine_sheet=machine_sheet)


def benchmark_page(benchmark: Benchmark) -> str:
    ranked = benchmark.ranked()
    names = dict.fromkeys(result.loader for result in benchmark.results)
    return _TEMPLATES.get_template("bench.html").render(
        record=benchmark,
        ranked=ranked,
        colours=dict(zip(names, cycle(charts.PALETTE), strict=False)),
        searches={r.loader: (r.trials, r.settings) for r in ranked if r.settings},
        winner=next((r for r in ranked if r.loader == benchmark.recommended), None),
    )


def tuning_page(record: Tuning) -> str:
    return _TEMPLATES.get_template("tuning.html").render(record=record)


def tuning_fragment(record: Tuning) -> str:
    """For a notebook, which has styles of its own."""
    return _TEMPLATES.get_template("tuning_body.html").render(record=record)
