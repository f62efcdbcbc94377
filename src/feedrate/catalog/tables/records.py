"""JSON Lines, and JSON lists of objects."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.cells import json_columns
from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.request import Request
from feedrate.catalog.tables.base import AT_ONCE, MARGIN, Table, is_file_name, path_column
from feedrate.catalog.texts import chunks
from feedrate.errors import InputError

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a text, with its line. A value may span lines."""
    decode, skip = json.JSONDecoder().raw_decode, _BETWEEN_VALUES.match
    position, counted, line = 0, 0, 1
    while (blanks := skip(text, position)) and (position := blanks.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: bad JSON ({error.msg})."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{name}, line {line}: a value nests too deeply, or a number is too long."
            ) from None
        yield line, value


def json_lines_table(
    lines: Iterable[str], name: str, request: Request, notes: tuple[str, ...]
) -> Table | None:
    """For the usual file, with one record in each line. Many lines take one call of the parser."""
    count = 0

    def parts() -> Iterator[list[Any]]:
        nonlocal count
        for chunk in chunks(lines, AT_ONCE):
            records = json.loads(f"[{','.join(chunk)}]")
            is_usual = len(records) == len(chunk) and set(map(type, records)) == {dict}
            if not (is_usual and all(records)) or _is_by_file(records[0], request.wanted):
                raise ValueError
            count += len(records)
            yield records

    try:
        columns = json_columns(parts(), name)
    except (ValueError, RecursionError):
        return None  # `json_table` reads any other form, and says what is wrong.
    return _table(columns, np.arange(1, count + 1, dtype=np.int32), name, request, notes)


def json_table(text: str, name: str, request: Request, notes: tuple[str, ...]) -> Table:
    lines = array("i")

    def records() -> Iterator[dict[str, Any]]:
        for line, value in json_values(text, name):
            for record in _records(value, request.wanted):
                if not isinstance(record, dict):
                    raise InputError(
                        f'{name}, line {line}: expected an object such as {{"path": "a.jpg", '
                        f'"label": "cat"}}, not {json.dumps(record)[:40]}.'
                    )
                if record:
                    lines.append(line)
                    yield record

    columns = json_columns(chunks(records(), AT_ONCE), name)
    return _table(columns, np.frombuffer(lines, np.int32), name, request, notes)


def _table(
    columns: dict[str, CodedColumn],
    lines: NDArray[np.int32],
    name: str,
    request: Request,
    notes: tuple[str, ...],
) -> Table:
    if not len(lines):
        raise InputError(f"{name} is empty.")
    top = [[str(each[row]) for each in columns.values()] for row in range(len(lines))[:MARGIN]]
    path = path_column(list(columns), top, request, name)
    title = None if path is None else list(columns)[path]
    return Table(columns, lines, title, True, notes)


def _records(value: Any, wanted: SampleFileTypes) -> Iterable[Any]:
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and _is_by_file(value, wanted):
        fields = (each if isinstance(each, dict) else {"value": each} for each in value.values())
        return ({**each, "path": key} for key, each in zip(value, fields, strict=True))
    return (value,)


def _is_by_file(value: dict[str, Any], wanted: SampleFileTypes) -> bool:
    """An object whose keys are all files, as in `{"a.jpg": "cat"}`, has a record for each."""
    return all(is_file_name(key, wanted) for key in value)
