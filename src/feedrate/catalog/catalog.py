"""The table of a source's samples: a key for each, typed columns, and where its bytes lie."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.catalog.columns import CodedColumn, Column, Lists
from feedrate.catalog.names import plain, quoted, unit_of
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.texts import Integers, Texts
from feedrate.errors import InputError
from feedrate.storage.base import ByteRange, Stamp, Storage


@dataclass(frozen=True, eq=False)
class ShardSpans:
    """Where samples lie in shards, as rows of a shard's number, an offset and a size.

    A pack's records have checksums. A tar file has none, so its stamp shows a change instead.
    """

    shards: tuple[str, ...]
    rows: Integers
    checksums: NDArray[np.uint64] | None = None
    stamps: tuple[Stamp, ...] = ()
    has_offsets: ClassVar[bool] = True
    """Whether `rows` has byte ranges. If not, only `read` and `read_ahead` can fetch a sample."""

    def of(self, index: int) -> tuple[str, int, int]:
        """Return a sample's shard, offset and size."""
        shard, offset, size = self.rows[index].tolist()
        return self.shards[shard], offset, size

    def read(self, storage: Storage, indices: Sequence[int]) -> Iterator[bytes]:
        rows = self.rows[indices].tolist()
        sums = [None] * len(rows) if self.checksums is None else self.checksums[indices].tolist()
        contents = storage.read_ranges([(self.shards[shard], at, size) for shard, at, size in rows])
        for data, (shard, _, size), checksum in zip(contents, rows, sums, strict=True):
            self.check_stamp(storage, shard)
            yield _checked(data, size, checksum)

    def check_stamp(self, storage: Storage, shard: int) -> None:
        """Raise OSError if a shard has changed. Call it after a read, so that no change escapes."""
        if self.stamps and storage.stamp(self.shards[shard]) != self.stamps[shard]:
            raise OSError(
                errno.ESTALE,
                "the shard has changed since the dataset was opened. Open the dataset again",
            )

    def read_ahead(self, indices: Sequence[int]) -> None:
        """Start to fetch samples that have no offsets."""

    def locate(self, storage: Storage, index: int, key: str) -> str:
        return storage.locate(f"{self.of(index)[0]}/{key}")

    def stored_order(self, indices: Integers) -> Integers:
        """Return the order in which some samples are stored, as positions in `indices`."""
        shards, offsets, _ = self.rows[indices].T
        return np.lexsort((offsets, shards))

    def groups(self, indices: Integers) -> Integers | None:
        """Return the number of each sample's row group, if there are such."""
        return None

    def check(self, index: int, data: bytes) -> None:
        """Raise OSError if bytes that were fetched for a sample are short or damaged."""
        checksum = None if self.checksums is None else int(self.checksums[index])
        _checked(data, int(self.rows[index, 2]), checksum)

    def widest_empty_gap(self, most: int) -> int:
        """Return the widest gap between two samples, up to `most`, that cannot hold a third."""
        shards, starts, sizes = self.rows[np.lexsort((self.rows[:, 1], self.rows[:, 0]))].T
        is_own = (sizes > 0) & (np.diff(starts, prepend=-1) != 0)  # A link has its target's bytes.
        shards, starts, sizes = shards[is_own], starts[is_own], sizes[is_own]
        around_one = (starts[2:] - starts[:-2] - sizes[:-2])[shards[2:] == shards[:-2]]
        return max(int(around_one.min(initial=most + 1)) - 1, 0)

    def take(self, indices: Integers) -> "ShardSpans":
        checksums = None if self.checksums is None else self.checksums[indices]
        return replace(self, rows=self.rows[indices], checksums=checksums)


@dataclass(frozen=True, eq=False)
class MediaRecords:
    """What a pack of recordings or videos knows of its records, which samples may share."""

    medium: str
    index_version: int
    indexes: Lists
    """Each record's `Medium.index`."""
    numbers: Integers
    """Each sample's record."""


@dataclass(frozen=True)
class BoxInfo:
    """How to read the column `boxes`, which has each sample's left, top, right and bottom edges.

    The columns `width` and `height`, where they are above 0, state the size that was annotated.
    """

    is_relative: bool = False
    """Whether edges are fractions of the image's sides, and not pixels."""
    is_upright: bool = False
    """Whether boxes were drawn after the image was turned as its EXIF orientation says."""
    is_shrunk: bool = False
    """Whether a pack made images smaller than their stated size."""
    id_column: str | None = None
    category_ids: tuple[int | str, ...] | None = None
    """The source's own id for each entry in the dictionary of the label column."""


@dataclass(frozen=True)
class Provenance:
    """Which part of the source was read, and how. It is for `print(dataset)` and for messages."""

    format: str = ""
    name: str = ""
    """The file that lists the samples, if one does."""
    split: str | None = None
    path_column: str | None = None
    folder: str = ""
    """The folder in which that file's paths start, from the storage's root."""


@dataclass(frozen=True, eq=False)
class Catalog:
    """The samples of a source.

    It holds arrays, and no Python object for a sample, so forked workers copy none of it.
    """

    storage: Storage
    keys: Texts
    """Each sample's path from the storage's root, or its name inside a shard."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """The samples' metadata, by lower-case column names."""
    choice: TargetChoice = field(default_factory=TargetChoice)
    """The target that the source itself states, such as a class folder's name."""
    spans: ShardSpans | None = None
    """Where the samples lie in shards. None if each is a file of its own."""
    objects: BoxInfo | None = None
    """How to read the boxes, in a detection dataset."""
    masks: "Catalog | None" = None
    """The file of each sample's mask."""
    lines: NDArray[np.int32] | None = None
    """Each sample's line in a manifest."""
    origin: Provenance = field(default_factory=Provenance)
    notes: tuple[str, ...] = ()
    """A line for each choice that was made, or thing that was left out, while reading."""
    source: str = ""
    """The source's full path or URL, without any secret."""
    kind: tuple[str, ...] = ()
    """Which of the source's files were taken, such as their extensions. It names the cache."""
    records: MediaRecords | None = None
    """The records of a pack, unless they are images."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_packed(self) -> bool:
        """Whether `read` gives a pack's records, and not files."""
        return self.spans is not None and self.spans.checksums is not None

    @property
    def packed_medium(self) -> str | None:
        """The medium of a pack's records, or None for any other source."""
        return self.records.medium if self.records else "image" if self.is_packed else None

    @property
    def name(self) -> str:
        return self.origin.name or self.source or self.storage.locate("")

    def find_column(self, name: str) -> str:
        """Return the name of the column that a caller means, ignoring case and punctuation."""
        titles = dict.fromkeys(["path", *self.columns])
        found = [title for title in titles if plain(title) == plain(name)]
        if not found or (found[1:] and name.lower() not in titles):
            raise InputError(f"{self.name} has no column {name!r}. It has: {quoted(titles)}.")
        return name.lower() if name.lower() in titles else found[0]

    def column(self, name: str) -> Column:
        """Return a column. Every source has `path`, which holds the keys."""
        if (title := self.find_column(name)) in self.columns:
            return self.columns[title]
        return CodedColumn(np.arange(len(self), dtype=np.int32), self.keys)

    def place(self, index: int) -> str:
        """Say where the source gives a sample's metadata, for an error message."""
        if self.lines is None:
            return self.locate(index)
        return f"{self.origin.name}, {unit_of(self.origin.name)} {self.lines[index]}"

    def locate(self, index: int) -> str:
        """Return a sample's full path or URL."""
        key = self.keys[index]
        return (
            self.spans.locate(self.storage, index, key) if self.spans else self.storage.locate(key)
        )

    def read(self, index: int) -> bytes:
        (data,) = self.read_many([index])
        return data

    def read_many(self, indices: Sequence[int]) -> Iterator[bytes]:
        if self.spans:
            return self.spans.read(self.storage, indices)
        return map(self.storage.read, self.keys.some(indices))

    def byte_range(self, index: int) -> ByteRange:
        """Return where a sample's bytes lie."""
        if self.spans:
            return self.spans.of(index)
        key = self.keys[index]
        return key, 0, self.storage.stamp(key).size

    def first_with_same_file(self, indices: Integers) -> Integers:
        """For each of some samples, return the position of the first of them that has its file."""
        files = map(self.spans.of if self.spans else self.keys.__getitem__, indices.tolist())
        firsts: dict[object, int] = {}
        return np.fromiter((firsts.setdefault(file, at) for at, file in enumerate(files)), np.int64)

    def read_parts(self, index: int, parts: Sequence[tuple[int, int]]) -> Iterator[bytes]:
        """Yield the bytes at each offset and size in a sample. A pack's checksum is not checked."""
        key, start, _ = self.spans.of(index) if self.spans else (self.keys[index], 0, 0)
        contents = self.storage.read_ranges([(key, start + at, size) for at, size in parts])
        for data, (_, size) in zip(contents, parts, strict=True):
            if self.spans:
                self.spans.check_stamp(self.storage, self.spans.rows[index, 0])
            if len(data) < size:
                raise OSError(errno.EIO, "the file is cut short")
            yield data

    def take(self, indices: Integers) -> "Catalog":
        """Select samples, in the given order. Dictionaries stay whole, and so do the classes."""
        return replace(
            self,
            keys=self.keys.take(indices),
            columns={title: column.take(indices) for title, column in self.columns.items()},
            spans=self.spans and self.spans.take(indices),
            masks=self.masks and self.masks.take(indices),
            lines=None if self.lines is None else self.lines[indices],
            records=self.records and replace(self.records, numbers=self.records.numbers[indices]),
        )

    def with_notes(self, *notes: str) -> "Catalog":
        """Return a copy with more notes. Empty ones are dropped."""
        return replace(self, notes=(*self.notes, *filter(None, notes)))


def _checked(data: bytes, size: int, checksum: int | None) -> bytes:
    if len(data) < size:
        raise OSError(errno.EIO, "the shard is cut short")
    if checksum is not None and xxhash.xxh3_64_intdigest(data) != checksum:
        raise OSError(errno.EIO, "the shard is damaged, for a checksum does not match")
    return data
