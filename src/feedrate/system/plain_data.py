"""Dataclasses to plain lists and dicts and back, for JSON files and for other processes."""

from typing import Any, TypeVar

import msgspec

Record = TypeVar("Record")


def to_data(record: object) -> Any:
    """Convert to plain lists and dicts. A value that JSON cannot hold becomes its repr."""
    return msgspec.to_builtins(record, enc_hook=repr)


def from_data(data: Any, kind: type[Record]) -> Record:
    return msgspec.convert(data, kind)
