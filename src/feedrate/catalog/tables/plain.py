"""A CSV file that names no samples' files: a header, and then a row of values in each record."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.cells import ColumnBuilder
from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.tables.base import AT_ONCE
from feedrate.catalog.tables.rows import large_cells
from feedrate.catalog.tables.separated import MAX_COLUMNS
from feedrate.catalog.textfiles import lines_of
from feedrate.catalog.texts import chunks
from feedrate.errors import InputError
from feedrate.units import format_count

_EXCELS_HINT = re.compile(r'"?sep=(.)"?[ \t,;]*\n', re.IGNORECASE)

Lines = Iterator[str]


class PlainRows(NamedTuple):
    separator: str
    header_line: int
    titles: list[str]
    rows: Iterator[tuple[int, list[str]]]
    """Each row's line and cells. There may be fewer cells than titles, or further blank ones."""


def plain_table(text: str, name: str) -> tuple[dict[str, CodedColumn], NDArray[np.int32], str]:
    """Return the columns as text under their own titles, each row's line, and the separator."""
    with large_cells():
        separator, header_line, titles, rows = plain_rows(
            lines_of(text), name, lambda: lines_of(text if '"' in text else "")
        )
        builders, lines = [ColumnBuilder() for _ in titles], list[NDArray[np.int32]]()
        for chunk in chunks(rows, AT_ONCE):
            for _, cells in chunk:
                cells += [""] * (len(titles) - len(cells))
            for at, builder in enumerate(builders):
                builder.extend([cells[at] or None for _, cells in chunk])
            lines.append(np.array([line for line, _ in chunk], np.int32))
    if not lines:
        raise InputError(f"{name} has a header but no rows.")
    columns: dict[str, CodedColumn] = {}
    for number, (title, builder) in enumerate(zip(titles, builders, strict=True), start=1):
        if len((column := builder.finish()).spellings) or title:
            if not title and number > 1:  # pandas and R give their first column, the index, none.
                raise InputError(
                    f"{name}, line {header_line}: column {number} has values but no title. The "
                    "first row must name the columns, so remove any row above it."
                )
            columns[title or f"column{number}"] = column
    return columns, np.concatenate(lines), separator


def plain_rows(lines: Lines, name: str, again: Callable[[], Lines]) -> PlainRows:
    """Read a table's header, and stream its rows. Use it under `large_cells`.

    `again` gives the lines once more, since only the whole of a file with tabs shows its quoting.
    """
    separator, records = _records(lines, name, again)
    header_line, header = next(records, (0, []))
    if not (titles := [cell.strip() for cell in header]):
        raise InputError(f"{name} is empty.")
    if (width := len(titles)) > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    for title in (each for each, count in Counter(titles).items() if each and count > 1):
        raise InputError(f"{name} has two columns called {title!r}. Rename one of them.")
    # Joined files repeat their header. But one word, or pandas' titles 0 and 1, may well be a row.
    can_repeat = width > 1 and any(map(str.isalpha, "".join(titles)))

    def rows() -> Iterator[tuple[int, list[str]]]:
        for line, cells in records:
            if any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{name}, line {line}: there are {len(cells)} values under "
                    f"{format_count(width, 'column')}. Put a value that holds the separator in "
                    "double quotes."
                )
            if not (can_repeat and cells == header):
                yield line, cells

    return PlainRows(separator, header_line, titles, rows())


def _records(
    lines: Lines, name: str, again: Callable[[], Lines]
) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Return the separator, which the header shows, and each record's line and cells."""
    skipped, first = 0, ""
    for skipped, first in enumerate(lines):  # noqa: B007
        if first.strip():
            break
    unquoted = re.sub(r'"[^"]*"', "", first)
    separator = max("\t,;|" if ".tsv" in name.lower() else ",\t;|", key=unquoted.count)
    if hint := _EXCELS_HINT.fullmatch(first):
        separator, first = hint[1], "\n"
    # Writers of files with tabs often leave quotation marks as they are.
    is_raw = separator == "\t" and not _is_well_quoted(again())
    reader = csv.reader(
        chain([first], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in unquoted,
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        strict=True,
    )

    def numbered() -> Iterator[tuple[int, list[str]]]:
        line = skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: {error}. Is a quotation mark left open?"
            ) from None

    return separator, numbered()


def _is_well_quoted(lines: Lines) -> bool:
    """A cell with a tab and a line break comes of two stray marks, if each line is a whole row."""
    widths = set[int]()

    def measured(line: str) -> str:
        widths.update([line.count("\t")] if line.strip() else ())
        return line

    try:
        rows = csv.reader(map(measured, lines), delimiter="\t", strict=True)
        joining = sum("\t" in cell and "\n" in cell for cells in rows for cell in cells)
    except csv.Error:
        return False
    return not joining or len(widths) > 1
