"""`--where`, which reads the same in every command."""

import csv
from typing import Annotated

from typer import Option

from feedrate.errors import InputError

Conditions = Annotated[
    list[str] | None,
    Option(metavar="FIELD=A,B", help="Only the samples that match, as in label=dog,truck."),
]


def conditions(texts: list[str] | None) -> dict[str, list[str]]:
    """The values are read as a row of CSV, so that one with a comma in it can be quoted."""
    found: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, rest = text.partition("=")
        row = next(csv.reader([" ".join(rest.splitlines())], skipinitialspace=True), [])
        if not (name.strip() and (values := list(filter(None, map(str.strip, row))))):
            raise InputError(f"--where must be like label=dog,truck: {text!r}")
        found.setdefault(name.strip(), []).extend(values)
    return found
