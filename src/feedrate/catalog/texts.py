"""Many strings in one buffer.

Millions of Python strings would be copied into every forked worker, page by page, as their
reference counts change.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
T = TypeVar("T")

CHUNK = 4096
"""How many Python objects exist at once while a table is built or scanned."""
_BETWEEN = 0x1F  # A control character that text hardly ever holds.
_CODEC = ("utf-8", "surrogatepass")  # A file's name need not be Unicode.


@dataclass(frozen=True, eq=False)
class Texts:
    """String `i` lies between `offsets[i]` and `offsets[i + 1]`."""

    data: NDArray[np.uint8]
    offsets: Integers

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        builder = TextsBuilder()
        for chunk in chunks(texts):
            builder.extend(chunk)
        return builder.finish()

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> "Texts":
        starts = offsets_of(len(part.data) for part in parts).tolist()
        ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate([part.data for part in parts]), np.concatenate([[0], *ends]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes().decode(*_CODEC)

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[str]]:
        for start in range(0, len(self), CHUNK):
            offsets = self.offsets[start : start + CHUNK + 1]
            data = self.data[offsets[0] : offsets[-1]]
            if not (data == _BETWEEN).any():  # One split beats a slice for each string.
                joined = np.insert(data, offsets[1:-1] - offsets[0], _BETWEEN)
                yield str(joined.data, *_CODEC).split(chr(_BETWEEN))
            else:
                yield self.some(range(start, start + len(offsets) - 1))

    def some(self, indices: Sequence[int]) -> list[str]:
        data, at = self.data.data, np.asarray(indices, np.int64)
        ends = zip(self.offsets[at].tolist(), self.offsets[at + 1].tolist(), strict=True)
        return [str(data[start:end], *_CODEC) for start, end in ends]

    def take(self, indices: Integers) -> "Texts":
        builder = TextsBuilder()
        for start in range(0, len(indices), CHUNK):
            builder.extend(self.some(indices[start : start + CHUNK].tolist()))
        return builder.finish()


class TextsBuilder:
    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, texts: Sequence[str]) -> None:
        joined = "".join(texts)
        sizes = map(len, texts if joined.isascii() else (each.encode(*_CODEC) for each in texts))
        ends = np.fromiter(sizes, np.int64, len(texts)).cumsum() + len(self._data)
        self._offsets.frombytes(ends.tobytes())
        self._data += joined.encode(*_CODEC)

    def finish(self) -> Texts:
        return Texts(np.frombuffer(self._data, np.uint8), np.frombuffer(self._offsets, np.int64))


def chunks(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def offsets_of(lengths: Iterable[int]) -> Integers:
    return np.concatenate([[0], np.cumsum(np.fromiter(lengths, np.int64))])
