"""`feedrate tune`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

from feedrate.cli.loader_options import (
    BatchSizeOption,
    NthLoaderOption,
    StepOption,
    TargetArgument,
    make_step,
    parse_step,
)
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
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
    nth_loader: NthLoaderOption = None,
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
    from feedrate.measure.targets import input_files, with_loader

    check_writable(json, html, inputs=input_files(target))
    action = partial(
        _tune,
        step=parse_step(step),
        budget=None if budget.lower() == "none" else parse_seconds(budget, "--budget"),
        strategy=strategy,
        batch_sizes=None if batch_sizes is None else parse_counts(batch_sizes, "--batch-sizes"),
        allow=allow.replace(",", " ").replace("-", "_").split(),
        max_memory=parse_bytes(max_memory, "--max-memory") if max_memory else None,
        timeout=parse_seconds(timeout, "--timeout") if timeout else None,
        fresh=fresh,
    )
    best = with_loader(target, action, batch_size=batch_size, nth_loader=nth_loader)
    show(best)
    save(best, json, html)


def _tune(loader: Any, step: Any, **options: Any) -> Any:
    from feedrate.tuning import api

    return api.tune(loader, step=make_step(step), **options)
