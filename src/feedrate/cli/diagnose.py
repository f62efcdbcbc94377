"""`feedrate diagnose`."""

import contextlib
import sys

from feedrate.cli.loaders import BatchSize, Budget, Step, Target, step_of
from feedrate.cli.output import HtmlPath, JsonPath, TracePath, check_writable, save, show
from feedrate.targets import split_target
from feedrate.units import parse_seconds


def diagnose(
    target: Target,
    step: Step = None,
    budget: Budget = "20s",
    batch_size: BatchSize = None,
    json: JsonPath = None,
    html: HtmlPath = None,
    trace: TracePath = None,
) -> None:
    """Find whether your loader slows training, why, and what to change."""
    check_writable(json, html, trace, inputs=(split_target(target)[0],))
    seconds, consumer = parse_seconds(budget, "--budget"), step_of(step)

    from feedrate.diagnosis import api
    from feedrate.tuning.named import named_loader

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        found = api.diagnose(named_loader(target, batch_size), step=consumer(), budget=seconds)
    if found.rank == 0:
        show(found)
        save(found, json, html, trace)
