"""`feedrate report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.errors import InputError


def report(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="What --json saved. Benchmarks are merged.")
    ],
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Show saved results again, or several benchmarks side by side."""
    from feedrate.bench.result import Benchmark, Collection
    from feedrate.cli.saved import open_saved
    from feedrate.report.views import for_terminal

    check_writable(json, html, inputs=tuple(map(str, files)))
    records = [open_saved(file) for file in files]
    benchmarks: list[Benchmark] = []
    for file, each in zip(files, records, strict=True):
        if isinstance(each, Benchmark | Collection):
            inside = each.benchmarks if isinstance(each, Collection) else [each]
            benchmarks += [one for one in inside if one not in benchmarks]
        elif len(files) > 1:
            raise InputError(f"{file} is no benchmark, so it cannot be merged. Give it alone.")
    record = Collection(tuple(benchmarks)) if len(benchmarks) > 1 else records[0]
    show(for_terminal(record))
    save(record, json, html)
