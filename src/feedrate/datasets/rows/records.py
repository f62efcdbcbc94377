"""JSON and CSV files as `Rows`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.cells import typed, why_no_numbers
from feedrate.catalog.columns import concatenated
from feedrate.catalog.jsonlines import check_keys, parse_record
from feedrate.catalog.names import quoted
from feedrate.catalog.rows import Feature, Rows, Values
from feedrate.catalog.tables.plain import plain_table
from feedrate.catalog.tables.records import json_values
from feedrate.catalog.textfiles import read_text
from feedrate.catalog.texts import Integers, Texts, offsets_of
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError
from feedrate.storage.base import Storage


class _TextFiles(Rows):
    """Rows that each begin in a line of one of some files."""

    def __init__(self, storage: Storage, keys: Sequence[str], counts: Any, lines: Any) -> None:
        self.storage, self._keys = storage, keys
        self._file_starts, self._lines = offsets_of(counts), lines
        self.name = storage.locate(keys[0])

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, row: int) -> str:
        key = self._keys[int(self._file_starts.searchsorted(row, side="right")) - 1]
        return f"{self.storage.locate(key)}, line {self._lines[row]}"


class JsonLines(_TextFiles):
    """JSON Lines, read in place. A key that a record lacks is None."""

    def __init__(self, reader: SampleReader) -> None:
        catalog: Catalog = reader.catalog
        assert catalog.spans
        counts = np.bincount(catalog.spans.rows[:, 0], minlength=len(catalog.spans.shards))
        super().__init__(catalog.storage, catalog.spans.shards, counts, catalog.lines)
        self._reader, self.counters = reader, reader.counters
        self.features = dict.fromkeys(catalog.choice.target or (), Feature())

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        records: list[Any] = []
        try:
            records.extend(map(parse_record, self._reader.read(rows)))
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.place(rows[len(records)])) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.place(rows[len(records)])}: bad JSON ({error}).") from None
        return {name: [record.get(name) for record in records] for name in columns}

    def read_ahead(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> None:
        self._reader.read_ahead(rows)

    def samples_ahead(self, columns: Mapping[str, Feature]) -> int:
        return self._reader.samples_ahead


class JsonInMemory(_TextFiles):
    """JSON whose records cannot be read apart: a list, a compressed file or one in UTF-16."""

    def __init__(self, storage: Storage, keys: Sequence[str]) -> None:
        names, lines, parts = dict[str, None](), list[int](), list[Texts]()

        def texts(key: str) -> Iterator[str]:
            place, (text, notes) = storage.locate(key), read_text(storage, key, unpack=True)
            self.notes += notes
            for line, value in json_values(text, place):
                for record in value if isinstance(value, list) else [value]:
                    if not isinstance(record, dict):
                        raise InputError(
                            f'{place}, line {line}: expected an object such as {{"text": "a"}}, '
                            f"not {json.dumps(record)[:40]}."
                        )
                    names.update(dict.fromkeys(record))
                    check_keys(names, place)
                    lines.append(line)
                    yield json.dumps(record)

        parts += (Texts.of(texts(key)) for key in keys)
        if not lines:
            raise InputError(f"{storage.locate(keys[0])} is empty.")
        super().__init__(storage, keys, map(len, parts), np.array(lines, np.int32))
        self._records, self.features = Texts.joined(parts), dict.fromkeys(names, Feature())

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        records = list(map(parse_record, self._records.some(rows)))
        return {name: [record.get(name) for record in records] for name in columns}


class SeparatedValues(_TextFiles):
    """CSV and TSV files, in memory. A column has a type only if all of its cells have it."""

    def __init__(self, storage: Storage, keys: Sequence[str]) -> None:
        tables = []
        for key in keys:
            text, notes = read_text(storage, key, unpack=True)
            tables.append(plain_table(text, storage.locate(key)))
            self.notes += notes
            if tables[-1][0].keys() != tables[0][0].keys():
                raise InputError(
                    f"{storage.locate(key)}, line 1: its columns are {quoted(tables[-1][0])}, but "
                    f"those of {keys[0]} are {quoted(tables[0][0])}. Give files that agree."
                )
        parts, lines, separators = zip(*tables, strict=True)
        super().__init__(storage, keys, map(len, lines), np.concatenate(lines))
        self._columns = {
            name: typed(
                concatenated([each[name] for each in parts]),
                is_comma_separated=separators[0] == ",",
            )
            for name in parts[0]
        }
        self.features = dict.fromkeys(self._columns, Feature())
        for name, column in self._columns.items():
            if (row := why_no_numbers(column)) is not None:
                self.notes += (
                    f"{name!r} is text, since {self.place(row)} has {column[row]!r:.60}.",
                )
        self._numbers = {
            name: np.array(column.dictionary()[:-1])[column.codes]
            for name, column in self._columns.items()
            if column.kind in ("integer", "float", "boolean") and column.codes.min() >= 0
        }

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        at: Integers = np.asarray(rows, np.int64)
        return {
            name: self._numbers[name][at]
            if name in self._numbers
            else [self._columns[name][row] for row in rows]
            for name in columns
        }
