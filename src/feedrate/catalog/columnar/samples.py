"""A table whose cells hold files, as a `Catalog`: one column gives the samples' bytes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa

from feedrate.catalog.catalog import Catalog, Provenance, ShardSpans
from feedrate.catalog.cells import text_column
from feedrate.catalog.columnar.base import is_binary, is_file_struct, is_text
from feedrate.catalog.columnar.table import ColumnarTable, holds_bytes
from feedrate.catalog.columns import NULL, CodedColumn, Column, Kind, first_true
from feedrate.catalog.names import LABEL_COLUMNS, named, plain, quoted
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.rows import Feature, StoredFile, Values, as_list, read_stored
from feedrate.catalog.texts import Integers, Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage

_ONLY_BYTES = Feature("image")  # No name is read for this medium.


@dataclass(frozen=True, eq=False, kw_only=True)
class TableCells(ShardSpans):
    """Samples in one column of a table, which finds their bytes when they are first read.

    `rows` has each sample's file, its row in that file, and the usual size of a sample.
    """

    table: ColumnarTable
    column: str
    has_offsets: ClassVar[bool] = False

    def read(self, storage: Storage, indices: Sequence[int]) -> Iterator[bytes]:
        rows = self._table_rows(indices)
        cells = self.table.take({self.column: _ONLY_BYTES}, rows)[self.column]
        for row, cell in zip(rows, cells, strict=True):
            file = StoredFile.of(cell, self.table, row, self.column)
            yield read_stored(file, self.table, row, self.column)

    def read_ahead(self, indices: Sequence[int]) -> None:
        self.table.read_ahead({self.column: _ONLY_BYTES}, self._table_rows(indices))

    def locate(self, storage: Storage, index: int, key: str) -> str:
        return self.table.place(self._table_rows([index])[0])

    def groups(self, indices: Integers) -> Integers:
        return self.table.groups(np.array(self._table_rows(indices)))

    def _table_rows(self, indices: Sequence[int] | Integers) -> list[int]:
        files, rows, _ = self.rows[indices].T
        return list((self.table.layout.file_starts[files] + rows).tolist())


class TableColumns(Mapping[str, Column]):
    """The columns that hold no bytes, by lower-case names. Each is read when it is first used."""

    def __init__(self, table: ColumnarTable) -> None:
        self._table, self._read = table, dict[str, CodedColumn]()
        self.names = {n.lower(): n for n in table.features if not holds_bytes(table.type_of(n))}

    def __getitem__(self, title: str) -> CodedColumn:
        if title not in self._read:
            self._read[title] = _coded(self._table, self.names[title])
        return self._read[title]

    def __contains__(self, title: object) -> bool:
        return title in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def sample_column(table: ColumnarTable, request: Request) -> str | None:
    """Return the column that holds the samples' files, or None if the table only names files."""
    types = {name: table.type_of(name) for name in table.features}
    found = [name for name, kind in types.items() if is_file_struct(kind) or is_binary(kind)]
    if request.path_column:
        return next((name for name in found if plain(name) == plain(request.path_column)), None)
    found = [name for name in found if name.lower() != str(request.masks).lower()]
    media = {name: table.features[name].medium for name in found}
    if request.wanted.medium:
        found = [name for name in found if media[name] in (request.wanted.medium, None)]
    found = [name for name in found if media[name]] or found
    if found[1:]:
        raise InputError(
            f"in {table.name}, the columns {quoted(found)} could each be the samples. Pass "
            "path_column= with one of them, or masks= with the one that holds masks."
        )
    return found[0] if found else None


def catalog_of(table: ColumnarTable, column: str, request: Request) -> Catalog:
    columns, masks = TableColumns(table), None
    if isinstance(request.masks, str):
        for name in table.features:
            if name.lower() == request.masks.lower() and name.lower() not in columns:
                masks = _files_in(table, name)
    files = _files_in(table, column)
    return Catalog(
        table.storage,
        files.keys,
        columns,
        _stated(table, columns, request),
        files.spans,
        masks=masks,
        origin=Provenance(path_column=column),
    )


def _files_in(table: ColumnarTable, column: str) -> Catalog:
    """A sample's key is its file's name if the table has that, and otherwise its row's number."""
    table.feature(column)
    layout, rows = table.layout, np.arange(len(table))
    files, size = layout.files_of(rows), int(table.row_bytes({column: _ONLY_BYTES}))
    places = np.stack([files, rows - layout.file_starts[files], np.full_like(rows, size)], axis=1)
    keys = tuple(file.key for file in table.files)
    stamps = tuple(map(table.reader.stamps.__getitem__, keys))
    cells = TableCells(keys, places, stamps=stamps, table=table, column=column)
    names: Iterator[str | None] = (None for _ in rows)
    if is_file_struct(kind := table.type_of(column)) and is_text(kind.field("path").type):
        names = chain.from_iterable(
            each.to_pylist() for each in table.columns.scan((column, "path"))
        )
    return Catalog(
        table.storage, Texts.of(name or str(row) for row, name in enumerate(names)), spans=cells
    )


def _stated(table: ColumnarTable, columns: TableColumns, request: Request) -> TargetChoice:
    """Choose the column of class names that the caller or its own name picks, or the only one."""
    classes = {title: table.features[name].classes for title, name in columns.names.items()}
    if request.choice.label:
        titles = [title for title in classes if plain(title) == plain(request.choice.label)]
    else:
        titles = named(classes, LABEL_COLUMNS) or [title for title in classes if classes[title]]
    if len(titles) != 1:
        return TargetChoice()
    feature = table.features[columns.names[titles[0]]]
    names = (feature.item or feature).classes
    return TargetChoice(titles[0], classes=names) if names else TargetChoice()


def _coded(table: ColumnarTable, name: str) -> CodedColumn:
    feature, parts = table.feature(name), table.scan(name)
    if feature.classes:
        numbers = np.concatenate([_without_nulls(part) for part in parts]).astype(np.int64)
        if (row := first_true(numbers >= len(feature.classes))) is not None:
            raise InputError(
                f"{table.place(row)}: {name!r} is {numbers[row]}, but there are only "
                f"{len(feature.classes):,} classes."
            )
        return CodedColumn.of_names(np.maximum(numbers, NULL), feature.classes)
    kind = _kind_of(table, name)
    spell = str if kind != "json" else lambda value: json.dumps(value, default=str)
    values = chain.from_iterable(map(as_list, parts))
    column = text_column(None if value is None else spell(value) for value in values)
    return CodedColumn(column.codes, column.spellings, kind)


def _without_nulls(part: Values) -> Values:
    return [NULL if each is None else each for each in part] if isinstance(part, list) else part


def _kind_of(table: ColumnarTable, name: str) -> Kind:
    kind = table.type_of(name)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_boolean(kind):
        return "boolean"
    if pa.types.is_integer(kind):
        return "integer"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "float"
    return "json" if kind.num_fields or hasattr(kind, "storage_type") else "text"
