"""`feedrate run`."""

import sys
from typing import Annotated

from typer import Argument, Option

from feedrate.cli.output import HtmlPath, JsonPath, TracePath, check_writable, save, show

_AUTO = (
    "feedrate: with --auto, a DataLoader chooses its own workers, if it has some already or they "
    "are known to be safe. Its random augmentations then come from other draws."
)


def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="Such as: python train.py --epochs 2")
    ],
    auto: Annotated[
        bool, Option("--auto", help="Also give its loaders the self-tuning engine.")
    ] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
    trace: TracePath = None,
) -> None:
    """Watch every DataLoader of an unedited program, and give a verdict at its end."""
    check_writable(json, html, trace, inputs=tuple(command))

    from feedrate.diagnosis import run as running
    from feedrate.system.foreground import exit_like

    if auto:
        print(_AUTO, file=sys.stderr, flush=True)
    status, watched = running.run(command, auto=auto)
    try:
        show(watched, stderr=True)  # Standard output is the program's.
        save(watched, json, html, trace)
    except OSError as error:
        print(f"feedrate: cannot save the verdict: {error}", file=sys.stderr)
    finally:
        exit_like(status)
