"""Self-contained HTML pages: no script, and nothing to fetch."""

from itertools import cycle

import jinja2

from feedrate.records.bench import Benchmark
from feedrate.report import (
    bench,
    charts,
    check,
    collection,
    comparison,
    diagnosis,
    features,
    paper,
    remote,
    tuning,
)
from feedrate.report.machine import loaders_sheet, machine_sheet
from feedrate.report.text import machine_line, printable
from feedrate.report.views import view_of

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("feedrate.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["text"] = lambda value: printable(str(value))
_TEMPLATES.globals.update(bench=bench, charts=charts, check=check, diagnosis=diagnosis)
_TEMPLATES.globals.update(collection=collection, comparison=comparison)
_TEMPLATES.globals.update(
    features=features, paper=paper, remote=remote, loaders_sheet=loaders_sheet
)
_TEMPLATES.globals.update(tuning=tuning, machine_line=machine_line, machine_sheet=machine_sheet)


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


def page(record: object) -> str:
    if isinstance(record, Benchmark):
        return benchmark_page(record)
    _, body, title = view_of(record)
    return _TEMPLATES.get_template("page.html").render(record=record, body=body, title=title)


def fragment(record: object) -> str:
    """For a notebook, which has styles of its own."""
    return _TEMPLATES.get_template(view_of(record)[1]).render(record=record)
