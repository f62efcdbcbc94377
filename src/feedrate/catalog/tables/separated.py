"""Separated values as people save them: with titles, comments and totals around the samples."""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from feedrate.catalog.cells import ColumnBuilder, typed
from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.names import PATH_COLUMNS, SampleFileTypes, fold, named
from feedrate.catalog.request import Request
from feedrate.catalog.segments import failed_time, has_starts
from feedrate.catalog.tables.base import (
    AT_ONCE,
    MARGIN,
    Row,
    Table,
    file_columns,
    is_file_name,
    path_column,
)
from feedrate.catalog.tables.rows import is_by_place, split_rows, swallows_rows
from feedrate.errors import InputError
from feedrate.units import format_count

MAX_COLUMNS = 4096
_REMARK = re.compile(r"^\W*$|[\s:=]|^(total|sum|mean|average|count|end)", re.IGNORECASE)


class _Header(NamedTuple):
    titles: list[str] | None
    first_row: int
    """Where the samples begin, among the rows that are not blank."""


def separated_table(
    lines: Iterator[str], name: str, request: Request, notes: tuple[str, ...], *, strict: bool
) -> Table:
    separator, rows = split_rows(lines, name, request, strict=strict)
    top = list(islice(rows, AT_ONCE))
    filled = [at for at, cells in enumerate(top) if any(map(str.strip, cells))][: 2 * MARGIN]
    if not filled:
        raise InputError(f"{name} is empty.")
    stripped = [[cell.strip() for cell in top[at]] for at in filled]
    header, first = _find_header(stripped, request, name)
    if not (samples := stripped[first:]):
        raise InputError(f"{name} has a header but no samples.")
    width = len(header) if header else max(map(len, samples))
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    titles = [each.lower() for each in header or [""] * width]
    titles = [title or f"column{place + 1}" for place, title in enumerate(titles)]
    path = path_column(titles, samples, request, name)
    body = _Body(name, header, width, path or 0, request.wanted, strict)
    lines_above = _lines_of_rows(top, 1)
    body.skipped += [lines_above[at] for at in filled[: max(first - bool(header), 0)]]
    body.read(chain(top[filled[first] :], rows), lines_above[filled[first]])

    columns: dict[str, CodedColumn] = {}
    has_segments = request.wanted.is_timed and has_starts(titles)
    for place, (title, builder) in enumerate(zip(titles, body.builders, strict=True)):
        column = builder.finish()
        if place != path:
            is_index = header and place < (path or 0)  # As pandas and R write it.
            if not (header and header[place]) and (is_index or not len(column.spellings)):
                continue
            if not has_segments or failed_time(title, column) is None:
                column = typed(column, is_comma_separated=separator == ",")
        if columns.setdefault(title, column) is not column and [*columns[title]] != [*column]:
            raise InputError(f"{name} has two columns called {title!r}. Rename one of them.")
    path_title = None if path is None else titles[path]
    lines_read = np.frombuffer(body.lines, np.int32)
    return Table(columns, lines_read, path_title, bool(header), notes + body.notes())


def _find_header(top: list[list[str]], request: Request, name: str) -> _Header:
    """The header is the nearest row above the samples that names a column of paths.

    A title is no header, and it is no sample either, even if it ends in the name of a file.
    """

    def is_sample(cells: list[str]) -> bool:
        has_file = any(is_file_name(cell, request.wanted) for cell in cells)
        return has_file and not _is_comment(cells, request.wanted)

    def names_paths(cells: list[str]) -> bool:
        if request.path_column:
            return fold(request.path_column) in map(fold, cells)
        return bool(named(cells, PATH_COLUMNS)) and not is_sample(cells)

    headers = [at for at, cells in enumerate(top[:MARGIN]) if names_paths(cells)]
    if is_by_place(request) and not headers:
        return _Header(None, 0)
    titles = headers[0] if headers and headers[0] < 5 else 0
    first = next((at for at in range(titles, min(len(top), MARGIN)) if is_sample(top[at])), None)
    if first is None:  # Ids without an extension are fine, if a header says where they are.
        if not headers:
            raise InputError(
                f"no column of {name} can be told to hold the files. Pass its name as "
                'path_column=, or "column1" for the first if there is no header.'
            )
        at = next((each for each in headers if len(top[each]) > 1), headers[0])
    elif above := [each for each in headers if each < first]:
        at = above[-1]
    elif first and sum(map(bool, top[first - 1])) >= max(2, sum(map(bool, top[first])) - 1):
        at = first - 1
    else:
        return _Header(None, first)
    header, samples = top[at], top[at + 1 :]
    # R leaves the column of row names out of its header.
    places = [header.index(title) + 1 for title in named(header, PATH_COLUMNS)]
    is_shifted = all(len(row) == len(header) + 1 and row[-1] for row in samples)
    if is_shifted and set(places) & set(file_columns(samples, request.wanted)):
        header = ["", *header]
    return _Header(header, at + 1)


class _Body:
    """Collects the rows below the header, a chunk at a time."""

    def __init__(
        self,
        name: str,
        header: list[str] | None,
        width: int,
        path: int,
        wanted: SampleFileTypes,
        strict: bool,
    ) -> None:
        self._name, self._header, self._path, self._wanted = name, header, path, wanted
        self._strict = strict
        self.builders = [ColumnBuilder() for _ in range(width)]
        self.lines, self.skipped = array("i"), list[int]()

    def read(self, rows: Iterator[Row], line: int) -> None:
        """The last rows are held back, since they may turn out to be totals."""
        held: list[Row] = []
        while chunk := list(islice(rows, AT_ONCE)):
            if self._are_usual(chunk):
                self.lines.frombytes(np.arange(line, line + len(chunk), dtype=np.int32).tobytes())
                line += len(chunk)
                held += chunk
            else:
                *lines, line = _lines_of_rows(chunk, line)
                for number, cells in zip(lines, chunk, strict=True):
                    if sample := self._fitted(number, [cell.strip() for cell in cells]):
                        self.lines.append(number)
                        held.append(sample)
            self._add(held[: -2 * MARGIN])
            del held[: -2 * MARGIN], chunk
        self._drop_totals(held)
        if not self.lines:
            raise InputError(f"{self._name} has a header but no samples.")
        self._add(held)

    def notes(self) -> tuple[str, ...]:
        if not self.skipped:
            return ()
        more = f" and {len(self.skipped) - 3:,} more" if self.skipped[3:] else ""
        where = f"line{'s' * bool(self.skipped[1:])} {', '.join(map(str, self.skipped[:3]))}{more}"
        return (f"Passed over a title, comment or total in {where}.",)

    def _are_usual(self, rows: list[Row]) -> bool:
        """Whether each is one sample in one line, told without a loop in Python."""
        if set(map(len, rows)) != {len(self.builders)}:
            return False
        paths = list(map(str.strip, map(itemgetter(self._path), rows)))
        is_header = self._header and self._header[self._path] in paths
        text = "".join(chain.from_iterable(rows))
        has_comment = "#" in text and "#" in "".join(map(itemgetter(0), rows))
        return all(paths) and not (is_header or has_comment or "\n" in text)

    def _fitted(self, line: int, cells: Row) -> Row:
        """The cells in the table's width, or none for a row that is no sample."""
        width = len(self.builders)
        fitted = (cells + [""] * width)[:width]
        if not any(cells) or fitted == self._header:  # Joined files repeat their header.
            return []
        if _is_comment(cells, self._wanted):
            self.skipped.append(line)
            return []
        if self._strict and swallows_rows(cells, self._wanted):
            raise csv.Error  # The other reading knows what to make of it.
        if any(cells[width:]):
            raise InputError(
                f"{self._name}, line {line}: there are {len(cells)} values under "
                f"{format_count(width, 'column')}. Put a value that holds the separator in double "
                "quotes."
            )
        return fitted

    def _drop_totals(self, rows: list[Row]) -> None:
        """A total or a remark below the table names no file, while the rows above it do."""
        paths = [cells[self._path].strip() for cells in rows]
        if 2 * sum(is_file_name(path, self._wanted) for path in paths) > len(paths):
            end = len(rows)
            while not is_file_name(paths[end - 1], self._wanted) and _REMARK.search(paths[end - 1]):
                end -= 1
            if dropped := len(rows) - end:
                self.skipped += self.lines[-dropped:]
                del rows[end:], self.lines[-dropped:]

    def _add(self, rows: list[list[str]]) -> None:
        for place, builder in enumerate(self.builders):
            stripped = list(map(str.strip, map(itemgetter(place), rows)))
            builder.extend(stripped if all(stripped) else [cell or None for cell in stripped])


def _lines_of_rows(rows: list[Row], first: int) -> list[int]:
    """The line in which each row begins, and the one after the last. A cell may span lines."""
    return list(accumulate((1 + "".join(cells).count("\n") for cells in rows), initial=first))


def _is_pathlike(cell: str) -> bool:
    return " " not in cell and bool(re.search(r"[/\\.]", cell))


def _is_comment(cells: list[str], wanted: SampleFileTypes) -> bool:
    """A file may be called `#1.jpg`."""
    first = cells[0]
    is_alone = not any(cells[1:]) and not (is_file_name(first, wanted) or _is_pathlike(first))
    return first.startswith("# ") or (first.startswith("#") and is_alone)
