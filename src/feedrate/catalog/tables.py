"""Rows of cells, from separated values or JSON. What the cells mean is the manifest's concern."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from feedrate.catalog.folders import is_image_name
from feedrate.errors import InputError

Row = tuple[int, list[str]]
"""A line number, and the cells there."""
Rows = Callable[[], Iterator[Row]]
"""Reads the rows afresh at each call. Millions of them would take gigabytes as a list."""

_SEPARATORS = ",\t;|"
_LOOKED_AT = 200  # Rows, to choose a separator.
_LINE_END = re.compile(r"\r\n?|\n")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def separated_rows(text: str, name: str) -> Rows:
    """The rows that are not blank, with the spaces around each cell removed."""
    if stated := re.match(r'"?sep=(.)"?[ \t,;]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's hint.
        text, separator = text[stated.end() :], stated[1]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text[:200_000], candidate))
        if not _fit(text[:200_000], separator)[0] and _is_spaced(text[:200_000]):
            return partial(_spaced_rows, text)
    return partial(_separated_rows, text, separator, name)


def _separated_rows(text: str, separator: str, name: str) -> Iterator[Row]:
    reader, line = _reader(text, separator), 1
    again, passed = _lines(text), 0  # Follows behind, to count the quotes of rows that span lines.
    try:
        for cells in reader:
            if "\n" in "".join(cells):
                own = islice(again, line - 1 - passed, reader.line_num - passed)
                is_odd, passed = sum(each.count('"') for each in own) % 2, reader.line_num
                if (is_odd and reader.line_num > line) or any(
                    "\n" in cell and is_image_name(cell.strip()) for cell in cells
                ):
                    raise InputError(f"{name}, line {line}: a quotation mark is never closed.")
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quotation mark left open?") from None


def _lines(text: str) -> Iterator[str]:
    """A piece at a time, since a StringIO takes four bytes for a character."""
    start = 0
    while start < len(text):
        end = found.end() if (found := _LINE_END.search(text, start + 2**20)) else len(text)
        yield from io.StringIO(text[start:end], newline=None)
        start = end


def _reader(text: str, separator: str) -> Any:
    return csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)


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


def _is_spaced(text: str) -> bool:
    """Whether most lines are like `cat/1.jpg 3`, as in Caffe's and ImageNet's lists."""
    rows = [cells for _, cells in _spaced_rows(text)]
    return sum(bool(label) and is_image_name(path) for path, label in rows) > len(rows) / 2


def _spaced_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text), start=1):
        if words := line.split():
            cut = next((i for i, word in enumerate(words[:-1], start=1) if is_image_name(word)), 1)
            yield number, [" ".join(words[:cut]), " ".join(words[cut:])]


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


def json_rows(values: Callable[[], Iterable[tuple[int, Any]]], name: str) -> Rows:
    """A header, and a row for each object. The values are objects, or lists of objects."""
    header = list(dict.fromkeys(key for _, record in _records(values(), name) for key in record))

    def rows() -> Iterator[Row]:
        if header:
            yield 0, header
        for line, record in _records(values(), name):
            yield line, [_cell(record.get(key)) for key in header]

    return rows


def _records(values: Iterable[tuple[int, Any]], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, value in values:
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise InputError(
                    f'{name}, line {line}: expected an object such as {{"path": "a.jpg", '
                    f'"label": "cat"}}, not {json.dumps(record)[:40]}.'
                )
            if record:
                yield line, {key.strip().lower(): cell for key, cell in record.items()}


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value.replace("\0", "").strip() if isinstance(value, str) else json.dumps(value)
