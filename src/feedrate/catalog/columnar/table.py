"""Parquet and Arrow files as `Rows`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from feedrate.catalog.columnar.base import (
    ColumnPath,
    TableFile,
    is_binary,
    is_file_struct,
    is_number,
)
from feedrate.catalog.columnar.columns import ColumnReader
from feedrate.catalog.columnar.features import features_of
from feedrate.catalog.columnar.layout import Layout, naming_damage
from feedrate.catalog.columnar.memory import numbers_of
from feedrate.catalog.rows import Feature, Rows, StoredFile, Values, as_list
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError
from feedrate.storage.read_ahead import samples_ahead

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ColumnarTable(Rows):
    """The rows of all the files, in order. A folder such as `year=2024/` adds a column."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.files, self.group_starts = layout, layout.files, layout.group_starts
        self.reader, self.columns = layout.reader, ColumnReader(layout)
        self.storage = self.reader.storage
        self.name = self.storage.locate(self.files[0].key)
        firsts: dict[int, TableFile] = {}
        for file in self.files:
            firsts.setdefault(id(file.schema), file)
        self._distinct = [(file, self._features_of(file)) for file in firsts.values()]
        """The first file of each schema, with its features."""
        self._types, features = dict[str, pa.DataType](), dict[str, Feature]()
        for file, own in self._distinct:
            for field in file.schema:
                self._types.setdefault(field.name, field.type)
                features.setdefault(field.name, own[field.name])
        self._partitions = _partitions([file.key for file in self.files], features)
        for name, values in self._partitions.items():
            self._types[name] = pa.string() if str in map(type, values) else pa.int32()
        self.features = features | dict.fromkeys(self._partitions, Feature())

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def counters(self) -> Any:  # type: ignore[override]
        return self.reader.counters

    def feature(self, column: str) -> Feature:
        feature = super().feature(column)
        if column not in self._partitions:
            self._check_agreement(column)
        return feature

    def type_of(self, column: str) -> pa.DataType:
        return self._types[column]

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        if len(columns) > 1:  # So that a store serves all the columns at once.
            self._request(columns, rows, now=True)
        return {name: self._take(name, feature, rows) for name, feature in columns.items()}

    def read_ahead(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> None:
        self._request(columns, rows, now=False)

    def samples_ahead(self, columns: Mapping[str, Feature]) -> int:
        return samples_ahead(self.row_bytes(columns)) if self.reader.remote else 0

    def row_bytes(self, columns: Mapping[str, Feature]) -> float:
        """Estimate how many stored bytes one row has in some columns."""
        return sum(map(self.layout.row_bytes, self._paths(columns)))

    def place(self, row: int) -> str:
        return self.layout.place(row)

    def scan(self, column: str) -> Iterator[Values]:
        self.feature(column)
        if column in self._partitions:
            yield from super().scan(column)
            return
        for start, array in zip(self.group_starts, self.columns.scan((column,)), strict=False):
            with self.layout.naming(int(start), (column,)):
                are_numbers = is_number(array.type) and not array.null_count
                values = numbers_of(array).copy() if are_numbers else array.to_pylist()
            yield values

    def groups(self, rows: Integers) -> Integers:
        return self.layout.groups_of(rows)

    def _features_of(self, file: TableFile) -> dict[str, Feature]:
        with naming_damage(lambda: self.storage.locate(file.key)):
            return features_of(file.schema)

    def _take(self, name: str, feature: Feature, rows: Sequence[int]) -> Values:
        if name in self._partitions:
            return [self._partitions[name][file] for file in self.layout.files_of(rows).tolist()]
        paths = self._paths({name: feature})
        values = self.columns.take(paths[0], rows)
        if len(paths[0]) == 1:
            return values
        # An image's name is read only if it is all that there is.
        pairs = zip(rows, values, strict=True)
        named = rows if paths[1:] else [row for row, content in pairs if content is None]
        names = as_list(self.columns.take((name, "path"), named)) if named else []
        name_of = dict(zip(named, names, strict=True))
        return list(map(StoredFile, values, map(name_of.get, rows)))

    def _paths(self, columns: Mapping[str, Feature]) -> list[ColumnPath]:
        """Return what has to be read. The two fields of a file are read apart."""
        paths: list[ColumnPath] = []
        for name, feature in columns.items():
            if feature.medium and is_file_struct(self._types[name]):
                paths += [(name, "bytes"), *[(name, "path")] * (feature.medium != "image")]
            elif name not in self._partitions:
                paths.append((name,))
        return paths

    def _request(self, columns: Mapping[str, Feature], rows: Sequence[int], *, now: bool) -> None:
        for path in self._paths(columns) if self.reader.remote else ():
            self.columns.read_ahead(path, rows, now=now)

    def _check_agreement(self, column: str) -> None:
        first: tuple[str, str, Feature] | None = None
        for file, features in self._distinct:
            place, count = self.storage.locate(file.key), file.schema.names.count(column)
            if count != 1:
                has = f"{count} columns called" if count else "no column"
                raise InputError(
                    f"{place} has {has} {column!r}, for its rows 0 to {sum(file.group_rows) - 1}. "
                    "Choose other columns with columns=, or other files."
                )
            kind = _spelled(file.schema.field(column).type)
            first = first or (place, kind, features[column])
            if kind != first[1]:
                difference = f"is {kind} in {place} from its row 0 on, but {first[1]} in {first[0]}"
            elif features[column] != first[2]:
                difference = f"has other classes or media in {place} than in {first[0]}"
            else:
                continue
            raise InputError(
                f"the column {column!r} {difference}. Write the files with one schema, or choose "
                "other columns with columns=."
            )


def holds_bytes(kind: pa.DataType) -> bool:
    """Whether a type has binary values at any depth."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return is_binary(kind) or any(map(holds_bytes, inner))


def _spelled(kind: pa.DataType) -> str:
    """Spell a type without what leaves its values the same: sizes of offsets, and encodings."""
    if pa.types.is_dictionary(kind):
        return _spelled(kind.value_type)
    if pa.types.is_struct(kind):
        return f"struct<{', '.join(sorted(f'{f.name}: {_spelled(f.type)}' for f in kind))}>"
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"list<{_spelled(kind.value_type)}>"
    return str(kind).removeprefix("large_")


def _partitions(keys: Sequence[str], stored: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return each file's value for the columns that its folders state, as Hive and Spark do."""
    stated = [dict(_PARTITION.findall(key)) for key in keys]
    columns: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for each in stated for name in each if name not in stored):
        texts = [each.get(name, _NO_PARTITION) for each in stated]
        are_whole = all(re.fullmatch(rf"-?\d{{1,9}}|{_NO_PARTITION}", each) for each in texts)
        parse = int if are_whole else unquote
        columns[name] = [None if each == _NO_PARTITION else parse(each) for each in texts]
    return columns
