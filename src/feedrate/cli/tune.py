"""`feedrate tune`."""

import contextlib
import sys
from typing import Annotated

from typer import Option

from feedrate.cli.loader_options import BatchSizeOption, StepOption, TargetArgument, step_factory
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.system.importing import split_target
from feedrate.units import parse_bytes, parse_counts, parse_seconds


def tune(
    target: TargetArgument,
    step: StepOption = None,
    budget: Annotated[str, Option(metavar="TIME|none", help="How long to take.")] = "60s",
    strategy: Annotated[
        str,
        Option(metavar="NAME", help="`auto` probes, predicts and races. `grid` is DPT's search."),
    ] = "auto",
    batch_sizes: Annotated[
        str | None, Option(metavar="N,N", help="The batch sizes that may be chosen.")
    ] = None,
    allow: Annotated[
        str,
        Option(
            metavar="A,B",
            show_default=False,
            help="Settings that may be chosen although they change samples or order: "
            "persistent_workers, in_order, and an IterableDataset's num_workers.",
        ),
    ] = "",
    batch_size: BatchSizeOption = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Stop any trial that needs more, such as 8GB.")
    ] = None,
    timeout: Annotated[
        str | None, Option(metavar="TIME", help="When a trial counts as hung.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Do not reuse a remembered result.")] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Find the fastest settings for your own DataLoader."""
    check_writable(json, html, inputs=(split_target(target)[0],))
    make_step = step_factory(step)
    seconds = None if budget.lower() == "none" else parse_seconds(budget, "--budget")
    limit = parse_bytes(max_memory, "--max-memory") if max_memory else None
    timeout_seconds = parse_seconds(timeout, "--timeout") if timeout else None
    sizes = None if batch_sizes is None else parse_counts(batch_sizes, "--batch-sizes")

    from feedrate.cli.user_code import load_loader
    from feedrate.tuning import api

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        best = api.tune(
            load_loader(target, batch_size),
            step=make_step(),
            budget=seconds,
            strategy=strategy,
            batch_sizes=sizes,
            allow=allow.replace(",", " ").replace("-", "_").split(),
            max_memory=limit,
            timeout=timeout_seconds,
            fresh=fresh,
        )
    show(best)
    save(best, json, html)
