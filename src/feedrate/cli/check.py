"""`feedrate check`."""

import os
from functools import partial
from typing import Any

import typer

from feedrate.cli.loader_options import (
    BatchSizeOption,
    BudgetOption,
    NthLoaderOption,
    TargetArgument,
)
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.units import parse_seconds


def check(
    target: TargetArgument,
    budget: BudgetOption = "30s",
    batch_size: BatchSizeOption = None,
    nth_loader: NthLoaderOption = None,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Find the faults in a loader that silently spoil training. Exits with 1 on a finding."""
    from feedrate.measure.targets import input_files, with_loader

    check_writable(json, html, inputs=input_files(target))
    action = partial(_check, budget=parse_seconds(budget, "--budget"))
    checked = with_loader(target, action, batch_size=batch_size, nth_loader=nth_loader)
    # All ranks have the same result. If another one failed first, torchrun would end the first.
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("RANK", "0") != "0":
        return
    show(checked)
    save(checked, json, html)
    raise typer.Exit(int(bool(checked.findings)))


def _check(loader: Any, **options: Any) -> Any:
    from feedrate.checks import api

    return api.check(loader, **options)
