"""`feedrate check`."""

import os
from functools import partial
from typing import Annotated, Any

import typer

from feedrate.cli.loader_options import (
    BatchSizeOption,
    BudgetOption,
    NthLoaderOption,
    TargetArgument,
)
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.errors import InputError
from feedrate.units import parse_seconds

_EXIT_STATUS = {"passed": 0, "faulty": 1, "unchecked": 3}
_PREVIEWS = 24


def check(
    target: TargetArgument,
    budget: BudgetOption = "30s",
    batch_size: BatchSizeOption = None,
    nth_loader: NthLoaderOption = None,
    val: Annotated[
        str | None,
        typer.Option(
            metavar="FILE:NAME", help="The validation loader or dataset, to compare class numbers."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="A finding that is intended. It may be repeated."),
    ] = None,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Find the faults in a loader that silently spoil training.

    Exits with 1 on a finding, and with 3 if it could not check. --html also shows some samples.
    """
    from feedrate.measure.targets import input_files, with_loader
    from feedrate.measure.targets.named import NamedTarget

    if val is not None and (":" not in val or val == target[0] or not NamedTarget.parse([val])):
        raise InputError(f"--val takes file.py:name of the validation loader or dataset: {val!r}")
    check_writable(json, html, inputs=(*input_files(target), *(input_files([val]) if val else ())))
    action = partial(
        _check,
        val=val,
        ignore=ignore or (),
        previews=_PREVIEWS if html else 0,
        budget=parse_seconds(budget, "--budget"),
    )
    checked = with_loader(target, action, batch_size=batch_size, nth_loader=nth_loader)
    # All ranks have the same result. If another one failed first, torchrun would end the first.
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("RANK", "0") != "0":
        return
    show(checked)
    save(checked, json, html)
    raise typer.Exit(_EXIT_STATUS[checked.status])


def _check(loader: Any, val: str | None, **options: Any) -> Any:
    from feedrate.checks import api
    from feedrate.measure.targets import with_loader

    other = with_loader([val], lambda found: found) if val else None
    return api.check(loader, val=other, **options)
