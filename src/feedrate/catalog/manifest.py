"""A table of paths and labels."""

import posixpath
import re

import numpy as np

from feedrate.catalog.catalog import Catalog, Column, Texts
from feedrate.catalog.columns import Columns, find_columns, is_comment
from feedrate.catalog.folders import is_image_name
from feedrate.catalog.labels import first_without_value, number_labels, values_of
from feedrate.catalog.paths import PathFinder
from feedrate.catalog.tables import Row
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_count


class MissingFilesError(InputError):
    """Another reading of the same bytes, in another encoding, may still find them."""


def read_manifest(storage: Storage, name: str, rows: list[Row]) -> Catalog:
    columns = find_columns(rows, name)
    samples, notes = _sample_rows(rows, columns, name)
    paths = [cells[columns.path] for _, cells in samples]
    finder = PathFinder(storage, paths, ["", "..", "images", posixpath.splitext(name)[0]])
    keys = [finder.find(path) for path in paths]
    if missing := [index for index, key in enumerate(keys) if key is None]:
        more = f" So are {len(missing) - 1:,} more of its files." if len(missing) > 1 else ""
        raise MissingFilesError(
            f"{name}, line {samples[missing[0]][0]}: {finder.expected(paths[missing[0]])} is "
            f"missing.{more} Paths start from the manifest's folder."
        )
    found = [key for key in keys if key]
    labels = [] if columns.label is None else [cells[columns.label] for _, cells in samples]
    metadata = _metadata(samples, columns)
    if not any(labels):
        return Catalog(
            storage, Texts.of(found), (), np.zeros(len(found), np.int64), notes, metadata
        )
    if (void := first_without_value(labels)) is not None:
        raise InputError(
            f"{name}, line {samples[void][0]}: the label is {labels[void] or 'empty'}. "
            "Give one, or drop the row."
        )
    numbered = number_labels(labels, found)
    targets = np.array(numbered.targets, np.int64)
    notes += numbered.notes
    return Catalog(storage, Texts.of(found), numbered.classes, targets, notes, metadata)


def _metadata(samples: list[Row], columns: Columns) -> dict[str, Column]:
    metadata = {}
    for place, name in enumerate(columns.header or ()):
        if name and place not in (columns.path, columns.label):
            cells = [row[place] if place < len(row) else "" for _, row in samples]
            metadata[name.lower()] = Column.of(map(values_of(set(cells)).get, cells))
    return metadata


def _sample_rows(rows: list[Row], columns: Columns, name: str) -> tuple[list[Row], tuple[str, ...]]:
    body = [
        (line, cells + [""] * (max(columns.path, columns.label or 0) + 1 - len(cells)))
        for line, cells in rows[columns.first_row :]
        if cells != columns.header and not is_comment(cells)  # Joined files repeat their header.
    ]
    # A total or a remark below the table names no image, while the rows above it do.
    images = [i for i, (_, cells) in enumerate(body) if is_image_name(cells[columns.path])]
    end = len(body)
    if len(images) > len(body) / 2:
        while end > images[-1] + 1 and not _looks_like_path(body[end - 1][1][columns.path]):
            end -= 1
    body, footer = body[:end], body[end:]
    if not body:
        raise InputError(f"{name} has a header but no samples.")
    for line, cells in body:
        if not cells[columns.path]:
            raise InputError(f"{name}, line {line}: the path is empty. Give one, or drop the row.")
        if columns.header and any(cells[len(columns.header) :]):
            raise InputError(
                f"{name}, line {line}: there are {len(cells)} values under "
                f"{format_count(len(columns.header), 'column')}. Put a value that holds the "
                "separator in double quotes."
            )
    return body, tuple(f"Passed over line {line}, which names no image." for line, _ in footer[:3])


def _looks_like_path(cell: str) -> bool:
    return " " not in cell and bool(re.search(r"[/\\.]", cell))
