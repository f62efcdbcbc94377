"""The samples of a catalog as `Rows`: a column for each sample's file, and its other columns."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedrate.catalog.columns import Column, Lists
from feedrate.catalog.labels import UNKNOWN, Labels, read_labels, whole_numbers
from feedrate.catalog.rows import Feature, Rows, StoredFile, Values
from feedrate.catalog.targets import NO_LABEL
from feedrate.catalog.texts import Integers
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError


class Samples(Rows):
    """The files are in the manifest's column of paths, or else in one named after their medium.

    Class folders, and packs of them, give `label` as a class number. Any source has `path`.
    """

    def __init__(self, reader: SampleReader, medium: str) -> None:
        self._reader, self._catalog = reader, (catalog := reader.catalog)
        self.name, self.notes, self.counters = catalog.name, catalog.notes, reader.counters
        self.storage = catalog.storage
        title = catalog.origin.path_column
        is_named = title != "file_name" and (medium == "file" or not catalog.spans)
        self._files = title.lower() if title and is_named else medium
        self._labels = self._stated_labels()
        features = {name: Feature() for name in catalog.columns if name != self._files}
        if labels := self._labels:
            named = Feature(classes=labels.classes)
            features[labels.title] = named if labels.offsets is None else Feature(item=named)
        self.features = {self._files: Feature(medium), **features}

    def __len__(self) -> int:
        return len(self._catalog)

    def feature(self, column: str) -> Feature:
        return self.features.get(self._title(column), Feature())

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        return {name: self._take(self._title(name), columns[name], rows) for name in columns}

    def read_ahead(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> None:
        if any(feature.medium for feature in columns.values()):
            self._reader.read_ahead(rows)

    def samples_ahead(self, columns: Mapping[str, Feature]) -> int:
        return self._reader.samples_ahead * any(
            each.medium is not None for each in columns.values()
        )

    def place(self, row: int) -> str:
        path = self._catalog.locate(row)
        return path if self._catalog.lines is None else f"{path} ({self._catalog.place(row)})"

    def key_of(self, path: str) -> str:
        return posixpath.join(self._catalog.origin.folder, path)

    def stored_order(self, rows: Integers) -> Integers:
        spans = self._catalog.spans
        return spans.stored_order(rows) if spans else super().stored_order(rows)

    def _title(self, column: str) -> str:
        is_files = column.lower() == self._files
        try:
            return self._files if is_files else self._catalog.find_column(column)
        except InputError as error:
            hint = " Shards give one field as files, which path_column= chooses."
            is_tar = self._catalog.origin.format == "tar"
            raise InputError(f"{error} Its files are {self._files!r}.{hint * is_tar}") from None

    def _take(self, title: str, feature: Feature, rows: Sequence[int]) -> Values:
        catalog, labels = self._catalog, self._labels
        if title == self._files and feature.medium:
            return self._read(rows, as_files=feature.medium != "image")
        if labels and title == labels.title:
            numbers = np.where(labels.numbers == UNKNOWN, NO_LABEL, labels.numbers)
            if labels.offsets is None:
                return numbers.take(labels.codes.take(rows))
            return [numbers[labels.in_row(row)].tolist() for row in rows]
        if title not in catalog.columns:
            return catalog.keys.some(rows)
        return [catalog.columns[title][row] for row in rows]

    def _read(self, rows: Sequence[int], *, as_files: bool) -> list[Any]:
        files: list[StoredFile] = []
        try:
            for row, content in zip(rows, self._reader.read(rows), strict=True):
                content = self._reader.as_file(content) if as_files else content
                files.append(StoredFile(content, self._catalog.locate(row)))
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.place(rows[len(files)])) from None
        return files

    def _stated_labels(self) -> Labels | None:
        """Return the labels, if the source itself numbers them."""
        catalog, choice = self._catalog, self._catalog.choice
        if not choice.label or choice.label not in catalog.columns:
            return None
        column: Column = catalog.columns[choice.label]
        spellings = getattr(column.items if isinstance(column, Lists) else column, "spellings", ())
        if not (choice.classes or whole_numbers(spellings)):
            return None
        return read_labels(column, choice.label, choice.classes, choice.label_separator, self.name)
