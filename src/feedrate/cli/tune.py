"""`feedrate tune`."""

import contextlib
import sys
from typing import Annotated

from typer import Argument, Option

from feedrate.cli.output import HtmlPath, JsonPath, check_writable, show
from feedrate.targets import split_target
from feedrate.units import parse_bytes, parse_counts, parse_seconds


def tune(
    target: Annotated[
        str,
        Argument(
            metavar="TARGET",
            help="file.py:name or module:name of a DataLoader, a data set, or a function that "
            "returns one.",
        ),
    ],
    step: Annotated[
        str | None,
        Option(
            metavar="TIME|TARGET",
            help="What consumes a batch: an emulated step such as 50ms, or your own function, "
            "which really runs.",
        ),
    ] = None,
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
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="For a bare data set. By default 64.")
    ] = None,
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
    own_step = step is not None and ":" in step
    emulated = parse_seconds(step, "--step", allow_zero=True) if step and not own_step else None
    seconds = None if budget.lower() == "none" else parse_seconds(budget, "--budget")
    limit = parse_bytes(max_memory, "--max-memory") if max_memory else None
    patience = parse_seconds(timeout, "--timeout") if timeout else None
    sizes = None if batch_sizes is None else parse_counts(batch_sizes, "--batch-sizes")

    from feedrate.records.codec import to_json
    from feedrate.storage.cache import write_atomically
    from feedrate.tuning import api
    from feedrate.tuning.named import named_loader, named_step

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        best = api.tune(
            named_loader(target, batch_size),
            step=named_step(step) if step and own_step else emulated,
            budget=seconds,
            strategy=strategy,
            batch_sizes=sizes,
            allow=allow.replace(",", " ").replace("-", "_").split(),
            max_memory=limit,
            timeout=patience,
            fresh=fresh,
        )
    show(best)
    if json:
        write_atomically(json, to_json(best))
    if html:
        from feedrate.report.pages import tuning_page

        write_atomically(html, tuning_page(best))
