"""Rows of cells, from separated values or JSON. What the cells mean is the manifest's concern."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from feedrate.catalog.folders import is_image_name
from feedrate.errors import InputError

Row = tuple[int, list[str]]
"""A line number, and the cells there."""

_SEPARATORS = ",\t;|"
_LOOKED_AT = 200  # Rows, to choose a separator.
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def separated_rows(text: str, name: str) -> list[Row]:
    """The rows that are not blank, with the spaces around each cell removed."""
    if stated := re.match(r'"?sep=(.)"?[ \t,;]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's hint.
        text, separator = text[stated.end() :], stated[1]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text[:200_000], candidate))
        if not _fit(text[:200_000], separator)[0] and (spaced := _spaced_rows(text)):
            return spaced
    reader = _reader(text, separator)
    rows, line = [], 1
    try:
        for cells in reader:
            if any("\n" in cell and is_image_name(cell.strip()) for cell in cells) or (
                reader.line_num > line and _has_open_quote(text, line, reader.line_num)
            ):
                raise InputError(f"{name}, line {line}: a quotation mark is never closed.")
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quotation mark left open?") from None
    return rows


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _has_open_quote(text: str, first: int, last: int) -> bool:
    lines = islice(io.StringIO(text, newline=None), first - 1, last)
    return sum(line.count('"') for line in lines) % 2 == 1


def _fit(text: str, separator: str) -> tuple[int, int, int]:
    """How well a separator works: rows in which it sets an image apart, then rows of one width."""
    try:
        rows = [row for row in islice(_reader(text, separator), _LOOKED_AT) if row]
    except csv.Error:
        return 0, 0, 0
    split = [row for row in rows if len(row) > 1]
    images = sum(any(is_image_name(cell.strip()) for cell in row) for row in split)
    width, alike = next(iter(Counter(map(len, split)).most_common(1)), (0, 0))
    return images, alike, width


def _spaced_rows(text: str) -> list[Row]:
    """Lines such as `cat/1.jpg 3`, as Caffe's and ImageNet's lists have them; or none."""
    rows, images = [], 0
    for number, line in enumerate(text.splitlines(), start=1):
        words = line.split()
        ends = [i for i, word in enumerate(words[:-1], start=1) if is_image_name(word)]
        images += bool(ends)
        if words:
            cut = ends[0] if ends else 1
            rows.append((number, [" ".join(words[:cut]), " ".join(words[cut:])]))
    return rows if images > len(rows) / 2 else []


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a text, with its line. A value may span lines."""
    decoder = json.JSONDecoder()
    position, counted, line = 0, 0, 1
    while (position := _skip_blanks(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: bad JSON ({error.msg})."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{name}, line {line}: a value nests too deeply, or a number is too long."
            ) from None
        yield line, value


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BETWEEN_VALUES.match(text, position)
    return blanks.end() if blanks else position


def json_rows(values: list[tuple[int, Any]], name: str) -> list[Row]:
    """A header, and a row for each object. The values are objects, or lists of objects."""
    records: list[tuple[int, dict[str, Any]]] = []
    for line, value in values:
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise InputError(
                    f'{name}, line {line}: expected an object such as {{"path": "a.jpg", '
                    f'"label": "cat"}}, not {json.dumps(record)[:40]}.'
                )
            if record:
                records.append((line, {key.strip().lower(): cell for key, cell in record.items()}))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [_cell(record.get(key)) for key in header]) for line, record in records]
    return [(0, header), *rows] if rows else []


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value.replace("\0", "").strip() if isinstance(value, str) else json.dumps(value)
