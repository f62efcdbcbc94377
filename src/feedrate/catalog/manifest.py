"""A table of paths and labels."""

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from feedrate.catalog.catalog import Catalog, Column, Texts
from feedrate.catalog.columns import Columns, find_columns, is_comment
from feedrate.catalog.folders import is_image_name
from feedrate.catalog.labels import first_without_value, number_labels, values_of
from feedrate.catalog.paths import PathFinder, Spread
from feedrate.catalog.tables import Row, Rows
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_count


class MissingFilesError(InputError):
    """Another reading of the same bytes, in another encoding, may still find them."""


def read_manifest(storage: Storage, name: str, rows: Rows) -> Catalog:
    columns = find_columns(rows(), name)
    count, spread, notes = _survey(_body(rows, columns), columns, name)

    def samples() -> Iterator[Row]:
        return islice(_body(rows, columns), count)

    paths = (cells[columns.path] for _, cells in samples())
    finder = PathFinder(storage, spread, paths, ["", "..", "images", posixpath.splitext(name)[0]])
    wanted = {columns.label, *(place for place, title in enumerate(columns.header or ()) if title)}
    others = {place: list[str]() for place in wanted - {columns.path} if place is not None}
    keys = Texts.of(_found(_noting(samples(), others), finder, columns, name))
    labels = [] if columns.label is None else others.pop(columns.label, [])
    metadata = {
        title.lower(): Column.of(map(values_of(set(cells)).get, cells))
        for place, title in enumerate(columns.header or ())
        if (cells := others.get(place))
    }
    if not any(labels):
        return Catalog(storage, keys, (), np.zeros(count, np.int64), notes, metadata)
    if (void := first_without_value(labels)) is not None:
        line, _ = next(islice(samples(), void, None))
        raise InputError(
            f"{name}, line {line}: the label is {labels[void] or 'empty'}. "
            "Give one, or drop the row."
        )
    numbered = number_labels(labels, keys)
    targets = np.array(numbered.targets, np.int64)
    return Catalog(storage, keys, numbered.classes, targets, notes + numbered.notes, metadata)


def _body(rows: Rows, columns: Columns) -> Iterator[Row]:
    width = max(columns.path + 1, (columns.label or 0) + 1, len(columns.header or ()))
    for line, cells in islice(rows(), columns.first_row, None):
        if cells != columns.header and not is_comment(cells):  # Joined files repeat their header.
            yield line, cells + [""] * (width - len(cells))


def _survey(
    body: Iterable[Row], columns: Columns, name: str
) -> tuple[int, Spread, tuple[str, ...]]:
    """The number of samples, some of their paths, and notes on the rows below them."""
    count = images = end = 0
    spread, footer = Spread(), list[int]()
    for count, (line, cells) in enumerate(body, start=1):
        spread.add(path := cells[columns.path])
        images += (is_image := is_image_name(path))
        if is_image or _looks_like_path(path):
            end, footer = count, []
        elif len(footer) < 3:
            footer.append(line)
    if not count:
        raise InputError(f"{name} has a header but no samples.")
    # A total or a remark below the table names no image, while the rows above it do.
    if images <= count / 2:
        return count, spread, ()
    return end, spread, tuple(f"Passed over line {line}, which names no image." for line in footer)


def _noting(rows: Iterable[Row], others: dict[int, list[str]]) -> Iterator[Row]:
    """Collects the other columns on the way. Equal cells become one string."""
    for row in rows:
        for place, cells in others.items():
            cells.append(sys.intern(row[1][place]))
        yield row


def _found(rows: Iterable[Row], finder: PathFinder, columns: Columns, name: str) -> Iterator[str]:
    missing, first = 0, ""
    for line, cells in rows:
        if not (path := cells[columns.path]):
            raise InputError(f"{name}, line {line}: the path is empty. Give one, or drop the row.")
        if columns.header and any(cells[len(columns.header) :]):
            raise InputError(
                f"{name}, line {line}: there are {len(cells)} values under "
                f"{format_count(len(columns.header), 'column')}. Put a value that holds the "
                "separator in double quotes."
            )
        if key := finder.find(path):
            yield key
        else:
            missing, first = missing + 1, first or f"line {line}: {finder.expected(path)}"
    if missing:
        more = f" So are {missing - 1:,} more of its files." if missing > 1 else ""
        raise MissingFilesError(
            f"{name}, {first} is missing.{more} Paths start from the manifest's folder."
        )


def _looks_like_path(cell: str) -> bool:
    return " " not in cell and bool(re.search(r"[/\\.]", cell))
