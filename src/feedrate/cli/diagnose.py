"""`feedrate diagnose`."""

import contextlib
import sys

from feedrate.cli.loader_options import (
    BatchSizeOption,
    BudgetOption,
    StepOption,
    TargetArgument,
    step_factory,
)
from feedrate.cli.output import HtmlPath, JsonPath, TracePath, check_writable, save, show
from feedrate.system.importing import split_target
from feedrate.units import parse_seconds


def diagnose(
    target: TargetArgument,
    step: StepOption = None,
    budget: BudgetOption = "20s",
    batch_size: BatchSizeOption = None,
    json: JsonPath = None,
    html: HtmlPath = None,
    trace: TracePath = None,
) -> None:
    """Find whether your loader slows training, why, and what to change."""
    check_writable(json, html, trace, inputs=(split_target(target)[0],))
    seconds, make_step = parse_seconds(budget, "--budget"), step_factory(step)

    from feedrate.cli.user_code import load_loader
    from feedrate.diagnosis import diagnose as api

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        found = api.diagnose(load_loader(target, batch_size), step=make_step(), budget=seconds)
    if found.rank == 0:
        show(found)
        save(found, json, html, trace)
