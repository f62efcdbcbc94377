"""A CSV file that names no samples' files: a header, and then a row of values in each record."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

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


def plain_table(text: str, name: str) -> tuple[dict[str, CodedColumn], NDArray[np.int32], str]:
    """Return the columns as text under their own titles, each row's line, and the separator."""
    with large_cells():
        separator, rows = records(text, name)
        if (header := next(rows, None)) is None:
            raise InputError(f"{name} is empty.")
        titles = [cell.strip() for cell in header[1]]
        if (width := len(titles)) > MAX_COLUMNS:
            raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
        builders, lines = [ColumnBuilder() for _ in titles], list[NDArray[np.int32]]()
        for chunk in chunks((row for row in rows if row[1] != header[1]), AT_ONCE):
            for line, cells in chunk:
                if any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"{name}, line {line}: there are {len(cells)} values under "
                        f"{format_count(width, 'column')}. Put a value that holds the separator "
                        "in double quotes."
                    )
                cells += [""] * (width - len(cells))
            for at, builder in enumerate(builders):
                builder.extend([cells[at] or None for _, cells in chunk])
            lines.append(np.array([line for line, _ in chunk], np.int32))
    if not lines:
        raise InputError(f"{name} has a header but no rows.")
    columns: dict[str, CodedColumn] = {}
    for number, (title, builder) in enumerate(zip(titles, builders, strict=True), start=1):
        if title in columns:
            raise InputError(f"{name} has two columns called {title!r}. Rename one of them.")
        if len((column := builder.finish()).spellings) or title:
            if not title and number > 1:  # pandas and R give their first column, the index, none.
                raise InputError(
                    f"{name}, line {header[0]}: column {number} has values but no title. The first "
                    "row must name the columns, so remove any row above it."
                )
            columns[title or f"column{number}"] = column
    return columns, np.concatenate(lines), separator


def records(text: str, name: str) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Return the separator, which the header shows, and each record's line and cells."""
    lines, skipped, first = lines_of(text), 0, ""
    for skipped, first in enumerate(lines):  # noqa: B007
        if first.strip():
            break
    unquoted = re.sub(r'"[^"]*"', "", first)
    separator = max("\t,;|" if ".tsv" in name.lower() else ",\t;|", key=unquoted.count)
    if hint := _EXCELS_HINT.fullmatch(first):
        separator, first = hint[1], "\n"
    # Writers of files with tabs often leave quotation marks as they are.
    is_raw = separator == "\t" and not _is_well_quoted(text)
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


def _is_well_quoted(text: str) -> bool:
    try:
        return '"' not in text or all(
            "\t" not in cell or "\n" not in cell
            for cells in csv.reader(lines_of(text), delimiter="\t", strict=True)
            for cell in cells
        )
    except csv.Error:
        return False
