"""The options that say how to read a source, which are the same in every command."""

import csv
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from feedrate.errors import InputError

if TYPE_CHECKING:
    from feedrate.catalog.request import SourceOptions

Label = Annotated[str | None, Option(metavar="COLUMN", help="The column of classes.")]
LabelSeparator = Annotated[
    str | None, Option(metavar="TEXT", help="What stands between the labels in one cell.")
]
Target = Annotated[
    str | None, Option(metavar="A,B", help="The columns whose values are the targets as they are.")
]
Classes = Annotated[str | None, Option(metavar="A,B", help="The classes, in their order.")]
Split = Annotated[str | None, Option(metavar="NAME", help="The split to read. By default, train.")]
PathColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="The column or the shards' field that has the files.")
]
FileRoot = Annotated[
    str | None, Option(metavar="FOLDER", help="Where a manifest's or a COCO file's paths start.")
]
BoxFormat = Annotated[
    Literal["xyxy", "xywh", "cxcywh", "none"] | None,
    Option(help="What a table's four numbers are, or none to ignore boxes."),
]
MaskSource = Annotated[
    str | None,
    Option(metavar="WHERE", help="The folder, column or field of masks, or `coco` for COCO's own."),
]
Conditions = Annotated[
    list[str] | None,
    Option(metavar="FIELD=A,B", help="Only the samples that match, as in label=dog,truck."),
]


def source_options(
    *, target: str | None, classes: str | None, boxes: str | None, masks: str | None, **same: Any
) -> "SourceOptions":
    """As the Python functions take them."""
    columns = None if target is None else _values(target)
    options: Any = same | {
        "target": columns[0] if columns and len(columns) == 1 else columns,
        "classes": None if classes is None else _values(classes),
        "boxes": False if boxes == "none" else boxes,
        "masks": masks == "coco" or masks,
    }
    return options  # type: ignore[no-any-return]


def conditions(texts: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, rest = text.partition("=")
        if not (name.strip() and (values := _values(rest))):
            raise InputError(f"--where must be like label=dog,truck: {text!r}")
        found.setdefault(name.strip(), []).extend(values)
    return found


def _values(text: str) -> list[str]:
    """They are read as a row of CSV, so that one with a comma in it can be quoted."""
    row = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return list(filter(None, map(str.strip, row)))
