"""From the cells of a text table, or from JSON values, to typed columns.

A column has a type only if all of its cells have it. Otherwise it stays as it was written.
"""

import ast
import json
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np

from feedrate.catalog.columns import NULL, CodedColumn, Kind
from feedrate.catalog.texts import Texts, TextsBuilder, chunks
from feedrate.errors import InputError

MAX_KEYS = 1024
FORMULA_ERROR = re.compile(r"#.*[!?]|#n/a", re.IGNORECASE)
"""What a spreadsheet writes for a formula that failed."""
NO_VALUE = re.compile(
    rf"|nan|[-+]?inf(inity)?|n/?a|null|none|{FORMULA_ERROR.pattern}", re.IGNORECASE
)
"""What spreadsheets and data frames write for a missing number."""

_LOOKED_UP = 32_768  # Distinct cells. Beyond that a column hardly repeats, so a lookup is no gain.
_NO_STRING = "\0"  # Marks the cells that hold JSON text. Strings, the usual case, stay as they are.
_BOOLEANS = {"true": "True", "false": "False"}
_WHOLE = r"(0|[1-9]\d{0,17})"  # 007 is a code, and a longer number is an id.
_INTEGER = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(rf"[-+]?({_WHOLE}(\.\d*)?|\.\d+)([eE][-+]?\d{{1,3}})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3}){1,5}(\.\d+)?")
_DECIMAL_COMMA = re.compile(
    rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}([. ]\d{{3}}){{1,5}})(,\d+)?([eE][-+]?\d+)?"
)
_NUMBER_LIKE = re.compile(r"[-+]?\d[\d.,]*")


class ColumnBuilder:
    """Takes cells a chunk at a time. None is a missing value."""

    def __init__(self, nulls: int = 0) -> None:
        self._codes = array("i", [NULL]) * nulls
        self._spellings = TextsBuilder()
        self._known: dict[str | None, int] = {None: NULL}

    def extend(self, cells: Sequence[str | None]) -> None:
        known, start = self._known, len(self._spellings)
        if len(known) > _LOOKED_UP and None not in cells:
            self._spellings.extend(cast(Sequence[str], cells))
            self._codes.frombytes(np.arange(start, start + len(cells), dtype=np.int32).tobytes())
            return
        if len(known) > 2 * _LOOKED_UP:
            known = self._known = {None: NULL}
        new: list[Any] = [cell for cell in dict.fromkeys(cells) if cell not in known]
        known.update(zip(new, range(start, start + len(new)), strict=True))
        self._spellings.extend(new)
        self._codes.fromlist([*map(known.__getitem__, cells)])

    def finish(self) -> CodedColumn:
        return CodedColumn(np.frombuffer(self._codes, np.int32), self._spellings.finish())


def text_column(cells: Iterable[str | None]) -> CodedColumn:
    builder = ColumnBuilder()
    for chunk in chunks(cells):
        builder.extend(chunk)
    return builder.finish()


def json_column(values: Iterable[Any]) -> CodedColumn:
    return _typed_json(text_column(map(_json_cell, values)))


def json_columns(parts: Iterable[Sequence[Mapping[str, Any]]], name: str) -> dict[str, CodedColumn]:
    """A column for each key, from records that come a chunk at a time.

    Keys are taken in lower case, and one that a record lacks is null.
    """
    builders: dict[str, ColumnBuilder] = {}
    count = 0
    for chunk in parts:
        spellings: dict[str, list[str]] = {title: [] for title in builders}
        for key in dict.fromkeys(chain.from_iterable(chunk)):
            spellings.setdefault(key.strip().lower(), []).append(key)
        if len(spellings) > MAX_KEYS:
            raise InputError(
                f"{name} has more than {MAX_KEYS:,} different keys. Put those that vary from "
                "sample to sample under one key."
            )
        for title, keys in spellings.items():
            values: list[Any] = (
                [each.get(keys[0]) for each in chunk] if keys else [None] * len(chunk)
            )
            for key in keys[1:]:
                values = [each.get(key, value) for each, value in zip(chunk, values, strict=True)]
            if title not in builders:
                builders[title] = ColumnBuilder(count)
            are_strings = set(map(type, values)) == {str} and _NO_STRING not in "".join(values)
            builders[title].extend(values if are_strings else list(map(_json_cell, values)))
        count += len(chunk)
    return {title: _typed_json(builder.finish()) for title, builder in builders.items()}


def typed(column: CodedColumn, *, is_comma_separated: bool) -> CodedColumn:
    """The column as booleans, numbers or JSON, if all of its text is one of those."""
    return (
        _booleans(column)
        or _numbers(column)
        or _numbers_with_commas(column, is_comma_separated=is_comma_separated)
        or _literals(column)
        or column
    )


def why_no_numbers(column: CodedColumn) -> int | None:
    """For a column of text that looks like numbers, a row whose cell keeps it from being them."""
    cells = column.spellings.some(range(len(column.spellings))[:_LOOKED_UP])
    if column.kind not in ("text", "json") or 2 * sum(
        bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells
    ) <= len(cells):
        return None
    odd = [not _FLOAT.fullmatch(cell) and not NO_VALUE.fullmatch(cell) for cell in column.spellings]
    return int(np.array([*odd, False])[column.codes].argmax())


def _json_cell(value: Any) -> str | None:
    if value is None or (type(value) is str and _NO_STRING not in value):
        return value
    return _NO_STRING + (str(value) if type(value) is int else json.dumps(value))


def _typed_json(column: CodedColumn) -> CodedColumn:
    """Strings stay strings, such as the transcript "911", unless all are booleans or fractions."""
    if column.spellings.data.all():
        numbers = _numbers(column)
        return _booleans(column) or (numbers if numbers and numbers.kind == "float" else column)
    bare = CodedColumn(
        column.codes, Texts.of(each.removeprefix(_NO_STRING) for each in column.spellings)
    )
    as_json = (
        each[1:] if each[:1] == _NO_STRING else json.dumps(each) for each in column.spellings
    )
    return _booleans(bare) or _numbers(bare) or CodedColumn(column.codes, Texts.of(as_json), "json")


def _booleans(column: CodedColumn) -> CodedColumn | None:
    return _converted(column, "boolean", lambda cell: _BOOLEANS.get(cell.lower()))


def _numbers(column: CodedColumn, plain: Callable[[str], str] = str) -> CodedColumn | None:
    def matching(pattern: re.Pattern[str]) -> Callable[[str], str | None]:
        def convert(cell: str) -> str | None:
            number = plain(cell if cell.isascii() else unicodedata.normalize("NFKC", cell))
            return number if pattern.fullmatch(number) else None

        return convert

    integers = _converted(column, "integer", matching(_INTEGER))
    return integers or _converted(column, "float", matching(_FLOAT))


def _numbers_with_commas(column: CodedColumn, *, is_comma_separated: bool) -> CodedColumn | None:
    """Where commas part the cells, 1,250 is a thousand. Elsewhere other cells have to tell."""

    def without_thousands(cell: str) -> str:
        return cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell

    def with_point(cell: str) -> str:
        return re.sub("[. ]", "", cell).replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else ""

    if is_comma_separated:
        return _numbers(column, without_thousands)
    english, other = _numbers(column, without_thousands), _numbers(column, with_point)
    if (english and other) or not (english or other):
        return None
    return english or (other if any("," in cell for cell in column.spellings) else None)


def _literals(column: CodedColumn) -> CodedColumn | None:
    """Lists and objects, as JSON or as pandas writes them."""

    def as_json(cell: str) -> str | None:
        for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
            try:
                return json.dumps(parse(cell))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        return None

    return _converted(column, "json", as_json)


def _converted(
    column: CodedColumn, kind: Kind, convert: Callable[[str], str | None]
) -> CodedColumn | None:
    """None as soon as `convert` declines a cell that holds a value."""
    spellings, codes = TextsBuilder(), array("i")
    for chunk in column.spellings.chunks():
        values: list[str] = []
        for cell in map(str.strip, chunk):
            if (value := convert(cell)) is not None:
                codes.append(len(spellings) + len(values))
                values.append(value)
            elif NO_VALUE.fullmatch(cell):
                codes.append(NULL)
            else:
                return None
        spellings.extend(values)
    if not len(spellings):
        return None
    codes.append(NULL)
    return CodedColumn(np.frombuffer(codes, np.int32)[column.codes], spellings.finish(), kind)
