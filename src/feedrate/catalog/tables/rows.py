"""Rows of cells from the lines of a file, whichever separator and quoting it has."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.request import Request
from feedrate.catalog.tables.base import Row, is_file_name
from feedrate.errors import InputError

MAX_CELL = 2**24
"""Characters. A mask in run-length encoding can take a million."""
_SEPARATORS = ",\t;|"
_LOOKED_AT = 200  # Lines, to choose a separator.
_COMMON_VOICE = re.compile(r"client_id\tpath\t")  # Its sentences hold quotation marks as they are.


def split_rows(
    lines: Iterator[str], name: str, request: Request, *, strict: bool
) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows. With `strict`, doubtful quoting raises `csv.Error`."""
    wanted = request.wanted
    top = list(islice(lines, _LOOKED_AT))
    if stated := top and re.fullmatch(r'"?sep=(.)"?[ \t,;]*\n', top[0], re.IGNORECASE):
        top[0], separator = "\n", stated[1]  # Excel's hint.
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(top, candidate, wanted))
        if not _fit(top, separator, wanted)[1] and is_by_place(request):
            return " ", map(str.split, chain(top, lines))
        if not _fit(top, separator, wanted)[0] and _is_spaced(top, wanted):
            return " ", _spaced_rows(chain(top, lines), wanted)
    # Writers of files with tabs or bars often leave quotation marks as they are.
    is_raw = top and (_COMMON_VOICE.match(top[0]) or not (strict or top[0].startswith('"')))
    is_raw = is_raw and separator in "\t|"
    reader = csv.reader(
        chain(top, lines),
        delimiter=separator,
        skipinitialspace=separator != " ",
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        strict=strict,
    )
    return separator, reader if strict else _closed_rows(reader, name, wanted)


@contextlib.contextmanager
def large_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _closed_rows(reader: Any, name: str, wanted: SampleFileTypes) -> Iterator[Row]:
    line = 1
    try:
        for cells in reader:
            if any(cell.endswith("\n") for cell in cells) or swallows_rows(cells, wanted):
                raise InputError(f"{name}, line {line}: a quotation mark is never closed.")
            yield cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quotation mark left open?") from None


def swallows_rows(cells: Row, wanted: SampleFileTypes) -> bool:
    """Whether a quoted cell holds later rows, because its quotation mark was left open."""
    later = [line for cell in cells for line in cell.split("\n")[1:]]
    parts = (part.strip() for line in later for part in re.split(f"[{_SEPARATORS}]", line))
    return any("\t" in line.strip() for line in later) or any(
        is_file_name(p, wanted) for p in parts
    )


def is_by_place(request: Request) -> bool:
    """Whether the caller names a column as a table without a header has them."""
    return bool(re.fullmatch(r"column\d+", request.path_column or "", re.IGNORECASE))


def _fit(lines: list[str], separator: str, wanted: SampleFileTypes) -> tuple[int, int, bool, int]:
    """How well a separator works: rows in which it sets a file apart, then rows of one width.

    At a tie a tab or a bar wins, since sentences hold commas and never those.
    """
    try:
        rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
    except csv.Error:
        return 0, 0, False, 0
    files = sum(any(is_file_name(cell.strip('" '), wanted) for cell in row) for row in rows)
    width, alike = next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))
    return files, alike, alike > 0 and separator in "\t|", width


def _is_spaced(lines: list[str], wanted: SampleFileTypes) -> bool:
    """Whether most lines are like `cat/1.jpg 3`, as in Caffe's and ImageNet's lists."""
    rows = list(filter(None, _spaced_rows(lines, wanted)))
    return sum(bool(rest) and is_file_name(path, wanted) for path, rest in rows) > len(rows) / 2


def _spaced_rows(lines: Iterable[str], wanted: SampleFileTypes) -> Iterator[Row]:
    for words in map(str.split, lines):
        ends = (at for at, word in enumerate(words, start=1) if is_file_name(word, wanted))
        cut = next(ends, 1)
        yield [" ".join(words[:cut]), " ".join(words[cut:])] if words else []
