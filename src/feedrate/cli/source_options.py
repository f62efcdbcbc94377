"""The options that say how to read a source, which are the same in every command."""

import csv
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Option

from feedrate.errors import InputError

WhereOption = Annotated[
    list[str] | None,
    Option(metavar="FIELD=A,B", help="Only the samples that match, as in label=dog,truck."),
]


def _source_options(
    *,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of classes.")] = None,
    label_separator: Annotated[
        str | None, Option(metavar="TEXT", help="What stands between the labels in one cell.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="A,B", help="Columns whose values are the targets as they are.")
    ] = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="The classes, in order.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="By default, train.")] = None,
    config: Annotated[
        str | None, Option(metavar="NAME", help="The configuration of a Hugging Face dataset.")
    ] = None,
    path_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column or the field that has the files.")
    ] = None,
    file_root: Annotated[
        str | None, Option(metavar="FOLDER", help="Where a manifest's or COCO's paths start.")
    ] = None,
    boxes: Annotated[
        Literal["xyxy", "xywh", "cxcywh", "none"] | None,
        Option(help="What a table's four numbers are, or none to ignore boxes."),
    ] = None,
    masks: Annotated[
        str | None,
        Option(metavar="WHERE", help="The folder, column or field of masks, or `coco`."),
    ] = None,
    keypoints: Annotated[bool, Option("--keypoints", help="Read COCO's keypoints.")] = False,
    crowds: Annotated[bool, Option("--crowds", help="Keep COCO's crowds.")] = False,
) -> dict[str, Any]:
    """Declare the options, and convert those whose form in Python is not the command line's."""
    columns = None if target is None else _values(target)
    return {
        "target": columns[0] if columns and len(columns) == 1 else columns,
        "classes": None if classes is None else _values(classes),
        "boxes": False if boxes == "none" else boxes,
        "masks": masks == "coco" or masks,
    }


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options above, which reach it together as `source_options`."""
    own, added = (dict(inspect.signature(each).parameters) for each in (command, _source_options))
    del own["source_options"]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        typed = {name: arguments.pop(name) for name in added}
        command(**arguments, source_options=typed | _source_options(**typed))

    # Typer reads a command's options from these two.
    run.__signature__ = inspect.Signature([*own.values(), *added.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in (own | added).items()}
    return run


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Keep the options that the user gave. Only `--boxes none` gives a False."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and (value is not False or name == "boxes")
    }


def parse_where(texts: list[str] | None) -> dict[str, list[str]]:
    """Parse each `--where FIELD=A,B`."""
    found: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, rest = text.partition("=")
        if not (name.strip() and (values := _values(rest))):
            raise InputError(f"--where must be like label=dog,truck: {text!r}")
        found.setdefault(name.strip(), []).extend(values)
    return found


def _values(text: str) -> list[str]:
    """Split a list as a row of CSV, so that a value with a comma in it can be quoted."""
    row = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return list(filter(None, map(str.strip, row)))
