"""`feedrate check`."""

import contextlib
import os
import sys

import typer

from feedrate.cli.loader_options import BatchSizeOption, BudgetOption, TargetArgument
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.system.importing import split_target
from feedrate.units import parse_seconds


def check(
    target: TargetArgument,
    budget: BudgetOption = "30s",
    batch_size: BatchSizeOption = None,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Find the faults in a loader that silently spoil training. Exits with 1 on a finding."""
    check_writable(json, html, inputs=(split_target(target)[0],))
    seconds = parse_seconds(budget, "--budget")

    from feedrate.checks import api
    from feedrate.cli.user_code import load_loader

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        checked = api.check(load_loader(target, batch_size), budget=seconds)
    # All ranks have the same result. If another one failed first, torchrun would end the first.
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("RANK", "0") != "0":
        return
    show(checked)
    save(checked, json, html)
    raise typer.Exit(int(bool(checked.findings)))
