"""Parquet and Arrow tables whose cells hold the samples' files, or name them."""

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from feedrate.catalog.boxes import with_boxes
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.formats.base import Format, SourceFiles
from feedrate.catalog.formats.folders import samples_under
from feedrate.catalog.formats.manifest import manifest_catalog
from feedrate.catalog.names import COLUMNAR_SUFFIXES, listed, quoted
from feedrate.catalog.repository import TableFiles, find_tables
from feedrate.catalog.tables.base import MARGIN, Table, path_column
from feedrate.errors import InputError

if TYPE_CHECKING:
    from feedrate.catalog.columnar.table import ColumnarTable


CARD_PICTURES = 8
"""A repository of tables may have this many pictures for its card."""


def read(source: SourceFiles) -> Catalog | None:
    if source.request.wanted.names(".parquet") or not (found := table_files(source)):
        return None
    from feedrate.catalog.columnar.opening import open_table  # These import pyarrow.
    from feedrate.catalog.columnar.samples import catalog_of, sample_column

    table, request = open_table(source.storage, found.keys), source.request
    if column := sample_column(table, request):
        if request.file_root:
            raise InputError(f"file_root= does not apply to {table.name}, which holds its files.")
        catalog = catalog_of(table, column, request)
    elif not source.key and next(samples_under(source, "", []), None):
        return None  # The tables only lie among the folder's samples.
    elif (manifest := _as_manifest(table, source)).path_column:
        if found.keys[1:]:
            raise InputError(f"a manifest is one file, and there are {listed(found.keys)}.")
        catalog = with_boxes(manifest_catalog(source, found.keys[0], manifest), request)
    else:
        wanted = repr(request.path_column) if request.path_column else f"of {request.wanted.noun}s"
        raise InputError(
            f"{table.name} has no column {wanted}. Its columns are {quoted(table.features)}. Pass "
            "the one that holds or names the files as path_column=, or read the rows with "
            "feedrate.Dataset."
        )
    origin = replace(catalog.origin, split=found.split)
    return replace(catalog, origin=origin).with_notes(*found.notes)


def read_columnar_manifest(source: SourceFiles, key: str) -> Catalog:
    from feedrate.catalog.columnar.opening import open_table

    return manifest_catalog(source, key, _as_manifest(open_table(source.storage, [key]), source))


def table_files(
    source: SourceFiles,
    suffixes: tuple[str, ...] = COLUMNAR_SUFFIXES,
    *,
    samples: int = CARD_PICTURES,
) -> TableFiles | None:
    """Find a source's tables. A stray one in a folder with more than `samples` does not count."""

    def has_samples() -> bool:
        keys = (key for key in samples_under(source, "", []) if not key.endswith(suffixes))
        return any(islice(keys, samples, None))

    return find_tables(
        source.storage,
        source.key,
        split=source.request.split,
        config=source.request.config,
        suffixes=suffixes,
        listing=source.listing,
        has_samples=has_samples,
    )


def _as_manifest(table: "ColumnarTable", source: SourceFiles) -> Table:
    from feedrate.catalog.columnar.samples import TableColumns

    columns, rows = TableColumns(table), range(min(len(table), MARGIN))
    top = table.take({name: table.features[name] for name in columns.names.values()}, rows)
    cells = [[str(values[row]) for values in top.values()] for row in rows]
    at = path_column(list(columns), cells, source.request, table.name)
    title = None if at is None else list(columns)[at]
    return Table(
        {**columns} if title else {}, np.arange(len(table), dtype=np.int32), title, True, ()
    )


FORMAT = Format(
    "Parquet or Arrow", read, priority=550, options=("path_column", "file_root", "config")
)
