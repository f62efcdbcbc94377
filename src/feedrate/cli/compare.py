"""`feedrate compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.errors import InputError
from feedrate.units import parse_share


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="What `bench --json` saved before.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The same, after a change.")],
    threshold: Annotated[
        str, Option(metavar="PERCENT", help="The smallest change that matters.")
    ] = "10%",
    baseline: Annotated[
        str | None,
        Option(metavar="LOADER", help="Compare speeds over this one's, so the machine drops out."),
    ] = None,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Flag the changes between two benchmarks that are significant and large."""
    from feedrate.bench.compare import compare
    from feedrate.bench.result import Benchmark
    from feedrate.bench.views.changes import show_changes
    from feedrate.cli.saved import open_saved

    check_writable(json, html, inputs=(str(old), str(new)))
    before, after = open_saved(old), open_saved(new)
    for file, record in ((old, before), (new, after)):
        if not isinstance(record, Benchmark):
            raise InputError(f"{file} is not one benchmark. Give a file that `bench --json` wrote.")
    found = compare(before, after, parse_share(threshold, "--threshold"), baseline)
    show(show_changes(found))
    save(found, json, html)
    if found.regressions:
        raise typer.Exit(1)
