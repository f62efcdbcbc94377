"""The list of a data set's samples.

It is held in a few arrays. Millions of Python objects would be copied into every forked worker,
page by page, as their reference counts change.
"""

import errno
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.storage.base import Storage

Integers = NDArray[np.int64]

_AT_ONCE = 65_536


@dataclass(frozen=True, eq=False)
class Texts:
    """Many strings in one buffer. String `i` lies between `offsets[i]` and `offsets[i + 1]`."""

    data: NDArray[np.uint8]
    offsets: Integers

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        data, offsets = bytearray(), array("q", [0])
        for text in texts:
            data += text.encode("utf-8", "surrogatepass")
            offsets.append(len(data))
        return cls(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> "Texts":
        starts = offsets_of(len(part.data) for part in parts).tolist()
        ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate([part.data for part in parts]), np.concatenate([[0], *ends]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        start, end = self.offsets[index], self.offsets[index + 1]
        return self.data[start:end].tobytes().decode("utf-8", "surrogatepass")

    def some(self, indices: Sequence[int]) -> list[str]:
        data, at = self.data.data, np.asarray(indices, np.int64)
        ends = zip(self.offsets[at].tolist(), self.offsets[at + 1].tolist(), strict=True)
        return [str(data[start:end], "utf-8", "surrogatepass") for start, end in ends]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self.some(range(start, min(start + _AT_ONCE, len(self))))


@dataclass(frozen=True, eq=False)
class Boxes:
    """Each sample's objects, as rows of left, top, right, bottom (in pixels) and class."""

    rows: NDArray[np.float32]
    offsets: Integers

    @classmethod
    def of(cls, per_sample: Iterable[object]) -> "Boxes":
        arrays = [np.asarray(rows, np.float32).reshape(-1, 5) for rows in per_sample]
        return cls(np.concatenate(arrays), offsets_of(map(len, arrays)))

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        return self.rows[self.offsets[index] : self.offsets[index + 1]]


class Column(NamedTuple):
    """One field of the metadata. Each sample's code picks one of its distinct values, in JSON."""

    codes: NDArray[np.int32]
    values: Texts

    @classmethod
    def of(cls, values: Iterable[object]) -> "Column":
        known: dict[tuple[type, object], int] = {}
        codes = np.fromiter((known.setdefault((type(v), v), len(known)) for v in values), np.int32)
        return cls(codes, Texts.of(json.dumps(value) for _, value in known))

    def distinct(self) -> list[Any]:
        return list(json.loads(f"[{','.join(self.values)}]"))

    def value(self, index: int) -> Any:
        return json.loads(self.values[int(self.codes[index])])


@dataclass(frozen=True, eq=False)
class Spans:
    """Where samples lie in shards, as rows of a shard's number, an offset and a size."""

    shards: tuple[str, ...]
    rows: Integers
    checksums: NDArray[np.uint64] | None = None

    def of(self, index: int) -> tuple[str, int, int]:
        shard, offset, size = self.rows[index].tolist()
        return self.shards[shard], offset, size

    def read(self, storage: Storage, indices: Sequence[int]) -> Iterator[bytes]:
        ranges = [(self.shards[shard], at, size) for shard, at, size in self.rows[indices].tolist()]
        sums = [None] * len(ranges) if self.checksums is None else self.checksums[indices].tolist()
        for data, (_, _, size), checksum in zip(
            storage.read_ranges(ranges), ranges, sums, strict=True
        ):
            yield _checked(data, size, checksum)

    def check(self, index: int, data: bytes) -> None:
        checksum = None if self.checksums is None else int(self.checksums[index])
        _checked(data, int(self.rows[index, 2]), checksum)

    def take(self, indices: Integers) -> "Spans":
        checksums = None if self.checksums is None else self.checksums[indices]
        return Spans(self.shards, self.rows[indices], checksums)


@dataclass(frozen=True, eq=False)
class Catalog:
    storage: Storage
    keys: Texts
    classes: tuple[str, ...]
    targets: Integers | Boxes
    """An index into `classes` for each sample, or its boxes. Without classes, every target is 0."""
    notes: tuple[str, ...] = ()
    """What was chosen or passed over while reading, a line each."""
    metadata: Mapping[str, Column] = field(default_factory=dict)
    spans: Spans | None = None
    """With these, a key is only a sample's name."""
    source: str = ""
    """Its full address, without any secret."""
    kind: tuple[str, ...] = ()
    """The endings of the files that were taken from there."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_packed(self) -> bool:
        """Whether `read` gives a pack's records, and not files."""
        return self.spans is not None and self.spans.checksums is not None

    def locate(self, index: int) -> str:
        key = self.keys[index]
        return self.storage.locate(f"{self.spans.of(index)[0]}/{key}" if self.spans else key)

    def read(self, index: int) -> bytes:
        (data,) = self.read_many([index])
        return data

    def read_many(self, indices: Sequence[int]) -> Iterator[bytes]:
        if self.spans:
            return self.spans.read(self.storage, indices)
        return map(self.storage.read, self.keys.some(indices))

    def take(self, indices: Integers) -> "Catalog":
        """Some of the samples, in the order given. The classes keep their numbers."""
        targets = self.targets
        return replace(
            self,
            keys=Texts.of(self.keys[index] for index in indices),
            targets=Boxes.of(targets[index] for index in indices)
            if isinstance(targets, Boxes)
            else targets[indices],
            metadata={n: Column(c.codes[indices], c.values) for n, c in self.metadata.items()},
            spans=self.spans and self.spans.take(indices),
        )


def _checked(data: bytes, size: int, checksum: int | None) -> bytes:
    if len(data) < size:
        raise OSError(errno.EIO, "the shard is cut short")
    if checksum is not None and xxhash.xxh3_64_intdigest(data) != checksum:
        raise OSError(errno.EIO, "the shard is damaged, for a checksum does not match")
    return data


def offsets_of(lengths: Iterable[int]) -> Integers:
    return np.concatenate([[0], np.cumsum(np.fromiter(lengths, np.int64))])
