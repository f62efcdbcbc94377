"""The protocol of a source of rows, which `feedrate.Dataset` reads a column at a time."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.names import quoted
from feedrate.catalog.texts import CHUNK, Integers
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.storage.traffic import TrafficCounters

Values = list[Any] | NDArray[Any]
"""One column's values for some rows. Numbers without a null may come as an array."""


@dataclass(frozen=True)
class Feature:
    """What a column's values mean, beyond their type."""

    medium: str | None = None
    """The kind of file that each value is, such as "image", "audio" or "video"."""
    classes: tuple[str, ...] | None = None
    """The names that the column's numbers stand for."""
    item: "Feature | None" = None
    """The feature of each item, in a column of lists."""
    fields: "Mapping[str, Feature]" = field(default_factory=dict)
    """The feature of each field, in a column of dicts."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """How the source says that the medium is to be opened, such as an image's `mode`."""

    @property
    def has_media(self) -> bool:
        inner = [*filter(None, [self.item]), *self.fields.values()]
        return bool(self.medium) or any(each.has_media for each in inner)


class StoredFile(NamedTuple):
    """A value of a medium, as its source holds it. Without `content`, `path` says where it is."""

    content: bytes | None
    path: str | None

    @classmethod
    def of(cls, value: Any, source: "Rows", row: int, column: str) -> "StoredFile":
        """Take a cell that has a file's bytes, its path, or both as Hugging Face keeps them."""
        if isinstance(value, cls):
            return value
        if isinstance(value, dict) and not value.keys().isdisjoint(("bytes", "path")):
            content, path = value.get("bytes"), value.get("path")
        else:
            content, path = (None, value) if isinstance(value, str) else (value, None)
        if not (isinstance(content, bytes | None) and isinstance(path, str | None)):
            raise InputError(f"{source.place(row)}: {column!r} holds no file, but {value!r:.60}.")
        return cls(content, path)


class Rows:
    """Rows by their number, in an order that depends on the source alone.

    `take` reads only the columns that it is given, where the format allows that. It raises
    `InputError` for damage and `OSError` for a failed read, and both name the file and the row.
    What is cached or read ahead never changes a value. An instance may be forked or pickled at any
    moment, and used by several threads.
    """

    name: str
    """The source's path or URL."""
    storage: Storage
    features: Mapping[str, Feature]
    """Each column that a row has by default, in order."""
    notes: tuple[str, ...] = ()
    counters: TrafficCounters | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def feature(self, column: str) -> Feature:
        """Return a column's feature, or raise `InputError` unless all the files have the column."""
        if column not in self.features:
            raise InputError(
                f"{self.name} has no column {column!r}. It has: {quoted(self.features)}."
            )
        return self.features[column]

    def take(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> dict[str, Values]:
        """Return the values of some columns. One with a medium may give `StoredFile`s."""
        raise NotImplementedError

    def read_ahead(self, columns: Mapping[str, Feature], rows: Sequence[int]) -> None:
        """Start to fetch what `take` will need, and return at once."""

    def samples_ahead(self, columns: Mapping[str, Feature]) -> int:
        """Return how many rows early `read_ahead` should be called, which is 0 on a disk."""
        return 0

    def place(self, row: int) -> str:
        """Name a row's file and its place in it, for an error message."""
        raise NotImplementedError

    def key_of(self, path: str) -> str:
        """Return the key in `storage` of a file that a row names."""
        return path

    def scan(self, column: str) -> Iterator[Values]:
        """Yield all of a column's values, in order and in parts."""
        for start in range(0, len(self), CHUNK):
            rows = range(start, min(start + CHUNK, len(self)))
            yield self.take({column: self.feature(column)}, rows)[column]

    def stored_order(self, rows: Integers) -> Integers:
        """Return the order in which some rows, given in ascending order, are stored."""
        return np.arange(len(rows))

    def groups(self, rows: Integers) -> Integers | None:
        """Return the number of each row's row group, if there are such."""
        return None


def as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else values.tolist()


def read_stored(file: StoredFile, source: Rows, row: int, column: str) -> bytes:
    """Return the bytes of a medium's value, or raise an error that names its row."""
    if file.content is not None:
        return file.content
    if not file.path:
        raise InputError(
            f"{source.place(row)}: {column!r} is null, and should hold a file. Remove the row, "
            'or pass on_error="skip" to the loader.'
        )
    try:
        if source.storage.size(key := source.key_of(file.path)) is None:  # A device has none.
            raise FileNotFoundError(errno.ENOENT, "there is no such file")
        return source.storage.read(key)
    except OSError as error:
        why = f"{column!r} names {file.path!r}, which cannot be read: {error.strerror}"
        raise type(error)(error.errno, why, source.place(row)) from None
