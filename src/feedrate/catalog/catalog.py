"""The list of a data set's samples.

It is held in a few arrays. Millions of Python objects would be copied into every forked worker,
page by page, as their reference counts change.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from feedrate.storage.base import Storage

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Texts:
    """Many strings in one buffer. String `i` lies between `offsets[i]` and `offsets[i + 1]`."""

    data: NDArray[np.uint8]
    offsets: Integers

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(map(len, encoded)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        start, end = self.offsets[index], self.offsets[index + 1]
        return self.data[start:end].tobytes().decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))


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


@dataclass(frozen=True, eq=False)
class Catalog:
    storage: Storage
    keys: Texts
    classes: tuple[str, ...]
    targets: Integers | Boxes
    """An index into `classes` for each sample, or its boxes. Without classes, every target is 0."""
    notes: tuple[str, ...] = ()
    """What was chosen or passed over while reading, a line each."""

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, index: int) -> bytes:
        return self.storage.read(self.keys[index])

    def take(self, indices: Integers) -> "Catalog":
        """Some of the samples, in the order given. The classes keep their numbers."""
        targets = self.targets
        return replace(
            self,
            keys=Texts.of(self.keys[index] for index in indices),
            targets=Boxes.of(targets[index] for index in indices)
            if isinstance(targets, Boxes)
            else targets[indices],
        )


def offsets_of(lengths: Iterable[int]) -> Integers:
    return np.concatenate([[0], np.cumsum(np.fromiter(lengths, np.int64))])
