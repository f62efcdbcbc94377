"""`feedrate diagnose`."""

from functools import partial
from typing import Any

from feedrate.cli.loader_options import (
    BatchSizeOption,
    BudgetOption,
    NthLoaderOption,
    StepOption,
    TargetArgument,
    make_step,
    parse_step,
)
from feedrate.cli.output import HtmlPath, JsonPath, TracePath, check_writable, save, show
from feedrate.units import parse_seconds


def diagnose(
    target: TargetArgument,
    step: StepOption = None,
    budget: BudgetOption = "20s",
    batch_size: BatchSizeOption = None,
    nth_loader: NthLoaderOption = None,
    json: JsonPath = None,
    html: HtmlPath = None,
    trace: TracePath = None,
) -> None:
    """Find whether your loader slows training, why, and what to change."""
    from feedrate.measure.targets import input_files, with_loader

    check_writable(json, html, trace, inputs=input_files(target))
    action = partial(_diagnose, step=parse_step(step), budget=parse_seconds(budget, "--budget"))
    found = with_loader(target, action, batch_size=batch_size, nth_loader=nth_loader)
    if found.rank == 0:
        show(found)
        save(found, json, html, trace)


def _diagnose(loader: Any, step: Any, budget: float) -> Any:
    from feedrate.diagnosis import diagnose as api

    return api.diagnose(loader, step=make_step(step), budget=budget)
