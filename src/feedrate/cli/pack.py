"""`feedrate pack`."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from feedrate.cli.output import show
from feedrate.cli.source_options import WhereOption, parse_where, with_source_options
from feedrate.units import parse_bytes


@with_source_options
def pack(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="The path or URL of a dataset of images."),
    ],
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="A folder that is new or empty.")
    ],
    where: WhereOption = None,
    max_side: Annotated[
        int | None, Option(min=1, max=65_500, metavar="PIXELS", help="Shrink larger images.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Store decoded pixels: faster, and several times as large.")
    ] = False,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Store samples in a random order, for a block shuffle.")
    ] = False,
    shard_size: Annotated[str, Option(metavar="SIZE", help="Where a shard ends.")] = "256MB",
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="By default, one for each CPU.")
    ] = None,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out files that cannot be decoded, up to 5%.")
    ] = False,
    *,
    source_options: Any,
) -> None:
    """Write images in the form that feedrate reads fastest."""
    wanted, shard_bytes = parse_where(where), parse_bytes(shard_size, "--shard-size")
    from feedrate.datasets import packing
    from feedrate.report.text import plain

    try:
        done = packing.pack(
            source,
            destination,
            where=wanted,
            max_side=max_side,
            raw=raw,
            shuffle=shuffle,
            shard_size=shard_bytes,
            workers=workers,
            on_error="skip" if skip_bad else "raise",
            **source_options,
        )
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(130) from None
    show(*map(plain, str(done).splitlines()))
