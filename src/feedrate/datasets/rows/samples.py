"""The samples of a catalog as `Rows`: a column for each sample's file, and its other columns."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from feedrate.catalog.columns import Column, Lists
from feedrate.catalog.labels import UNKNOWN, Labels, read_labels, whole_numbers
from feedrate.catalog.rows import Feature, Rows, StoredFile, Values
from feedrate.catalog.targets import NO_LABEL
from feedrate.catalog.texts import Integers
from feedrate.datasets.indexes import FileIndexes
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError
from feedrate.media.mediums import video
from feedrate.storage.per_process import per_process

_KEPT_INDEXES = 1024  # That of an hour's video has some hundred kB.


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
            self._reader.read_ahead([row for row in rows if not self._is_large_video(row)])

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
        if title == self._files and feature.medium == "video":
            large = {row: self._large_video(row) for row in rows if self._is_large_video(row)}
            small = iter(self._read([row for row in rows if row not in large], as_files=True))
            return [large[row] if row in large else next(small) for row in rows]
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

    def _is_large_video(self, row: int) -> bool:
        return self.features[self._files].medium == "video" and self._reader.is_read_in_parts(row)

    def _large_video(self, row: int) -> video.LargeVideoFile:
        reader, path = self._reader, self._catalog.locate(row)
        index_of = per_process(
            self,
            "indexes",
            lambda: lru_cache(_KEPT_INDEXES)(FileIndexes(reader, video.MEDIUM).__getitem__),
        )
        return video.LargeVideoFile(
            partial(reader.open, row), partial(index_of, row), path, self.place(row)
        )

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
