"""`feedrate pack`."""

import sys
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from feedrate.cli.output import show
from feedrate.cli.source_options import WhereOption, given, parse_where, with_source_options
from feedrate.errors import InputError
from feedrate.units import parse_bytes


@with_source_options
def pack(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="The path or URL of the samples, or of text to tokenise."),
    ],
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="A folder that is new or empty.")
    ],
    medium: Annotated[
        Literal["image", "audio", "video"] | None,
        Option(help="Which files to pack. By default, images if there are any."),
    ] = None,
    where: WhereOption = None,
    max_side: Annotated[
        int | None, Option(min=1, max=65_500, metavar="PIXELS", help="Shrink larger images.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Store decoded pixels: faster, and several times as large.")
    ] = False,
    pcm: Annotated[
        bool, Option("--pcm", help="Store recordings decoded: faster, larger and lossless.")
    ] = False,
    sample_rate: Annotated[
        int | None, Option(min=1, metavar="HZ", help="Resample that PCM.")
    ] = None,
    reencode: Annotated[
        bool, Option("--reencode", help="Encode videos again: much faster to load, and lossy.")
    ] = False,
    short_side: Annotated[
        int | None, Option(metavar="PIXELS", help="Their largest shorter side. By default, 256.")
    ] = None,
    keyframe_interval: Annotated[
        int | None, Option(metavar="FRAMES", help="Their keyframes' spacing. By default, 16.")
    ] = None,
    crf: Annotated[
        int | None, Option(metavar="N", help="Their loss, from 0 to 51. By default, 23.")
    ] = None,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Store samples in a random order, for a block shuffle.")
    ] = False,
    shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Where a shard ends: 256MB, or 1GB of tokens.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="By default, one for each CPU.")
    ] = None,
    ray: Annotated[
        bool, Option("--ray", help="Convert on a Ray cluster, to a path that all its nodes share.")
    ] = False,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out files that cannot be decoded, up to 5%.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="Tokenise text: a name on the Hub, a folder or a file."),
    ] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of text. By default, text.")
    ] = None,
    prompt_column: Annotated[
        str | None, Option(metavar="NAME", help="Text that comes first, and gets no labels.")
    ] = None,
    documents: Annotated[
        Literal["line", "paragraph", "file"] | None,
        Option(help="What a document is in a text file. By default, a line."),
    ] = None,
    end_token: Annotated[
        int | None,
        Option(min=0, metavar="ID", help="What ends a document. By default, the tokenizer's."),
    ] = None,
    *,
    source_options: Any,
) -> None:
    """Write images, audio, video or tokenised text in the form that feedrate reads fastest."""
    shared: dict[str, Any] = {"workers": workers, "ray": ray}
    if shard_size is not None:
        shared["shard_size"] = parse_bytes(shard_size, "--shard-size")
    of_media = {"medium": medium, "max_side": max_side, "raw": raw, "shuffle": shuffle}
    of_media |= {"pcm": pcm, "sample_rate": sample_rate, "reencode": reencode, "crf": crf}
    of_media |= {"short_side": short_side, "keyframe_interval": keyframe_interval}
    of_text = given(
        {
            "column": column,
            "prompt_column": prompt_column,
            "documents": documents,
            "end_token": end_token,
        }
    )
    wanted = parse_where(where)
    from feedrate.report.text import plain

    try:
        if tokenizer is None:
            _refuse(of_text, "needs --tokenizer")
            from feedrate.packing.samples import pack as pack_media

            done: object = pack_media(
                *(source, destination),
                where=wanted,
                on_error="skip" if skip_bad else "raise",
                **(shared | of_media | source_options),
            )
        else:
            of_text |= {name: source_options.pop(name) for name in ("split", "config")}
            unused = of_media | source_options | {"skip_bad": skip_bad}
            _refuse(given(unused), "does not go with --tokenizer")
            from feedrate.packing.tokens import pack_tokens

            done = pack_tokens(source, destination, tokenizer, where=wanted, **shared, **of_text)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(130) from None
    show(*map(plain, str(done).splitlines()))


def _refuse(options: dict[str, Any], why: str) -> None:
    if options:
        raise InputError(f"--{next(iter(options)).replace('_', '-')} {why}.")
