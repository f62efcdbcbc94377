"""Results to JSON and back. A stored result carries the version of its format."""

import json
from typing import TypeVar

import msgspec

from feedrate.errors import InputError
from feedrate.system.plain_data import from_data, to_data

FORMAT = 1

Record = TypeVar("Record")


def to_json(record: object) -> str:
    # The standard encoder, since it also carries file names that are not valid Unicode.
    return json.dumps({"format": FORMAT, **to_data(record)}, separators=(",", ":")) + "\n"


def from_json(text: str | bytes, kind: type[Record]) -> Record:
    try:
        data = json.loads(text)
        version = data["format"]
        if version == FORMAT:
            return from_data(data, kind)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"this is no {kind.__name__.lower()} file of feedrate: {error}") from None
    raise InputError(
        f"the file has format {version!r}, and this feedrate reads format {FORMAT}. "
        "Upgrade feedrate."
    )
