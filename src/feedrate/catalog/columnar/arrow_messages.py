"""Finds the messages of an Arrow file or stream, whose metadata is written as FlatBuffers.

The slot numbers are those of the format's `Message.fbs` and `File.fbs`.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from feedrate.catalog.columnar.base import Damaged, ReadAt, Span

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
MAX_METADATA_BYTES = 256_000_000

_FIRST_LOOK = 2048


class _Table(NamedTuple):
    """A FlatBuffers table, whose vtable gives the place of each slot that is present."""

    data: bytes
    start: int

    def number(self, slot: int, code: str) -> int:
        return self._read(code, at) if (at := self._place(slot)) else 0

    def has(self, slot: int) -> bool:
        return bool(self._place(slot))

    def table(self, slot: int) -> "_Table":
        return _Table(self.data, self._follow(self._place(slot)))

    def structs(self, slot: int, layout: str) -> list[tuple[int, ...]]:
        if not (at := self._place(slot)):
            return []
        start = self._follow(at)
        size = self._read("I", start) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self.data[start + 4 : start + 4 + size]))

    def _place(self, slot: int) -> int:
        vtable = self.start - self._read("i", self.start)
        entry = 4 + 2 * slot
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return offset and self.start + offset

    def _follow(self, at: int) -> int:
        return at + self._read("I", at)

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])


def _root(data: bytes, start: int = 0) -> _Table:
    return _Table(data, start + int.from_bytes(data[start : start + 4], "little"))


class Message(NamedTuple):
    """A schema, a dictionary or a batch of rows. Its body follows its metadata in the file."""

    start: int
    metadata: bytes
    """With the length that precedes it."""

    @property
    def kind(self) -> int:
        return self._table.number(1, "B")

    @property
    def body(self) -> Span:
        return self.start + len(self.metadata), self._table.number(3, "q")

    @property
    def span(self) -> Span:
        return self.start, sum(self.body) - self.start

    @property
    def rows(self) -> int:
        return self._table.table(2).number(0, "q")

    @property
    def is_compressed(self) -> bool:
        return self._table.table(2).has(3)

    @property
    def buffers(self) -> list[Span]:
        """Where each buffer of a batch lies in the file."""
        start, _ = self.body
        return [(start + at, size) for at, size in self._table.table(2).structs(2, "<qq")]

    @property
    def _table(self) -> _Table:
        return _root(self.metadata, 8 if self.metadata.startswith(CONTINUATION) else 4)


def stream_messages(size: int, read: ReadAt) -> Iterator[Message]:
    """Yield a stream's messages. It has no footer, so each one's length leads to the next."""
    start = 0
    while start < size:
        head = bytes(read(start, _FIRST_LOOK))
        prefix = 8 if head.startswith(CONTINUATION) else 4
        if not (length := int.from_bytes(head[prefix - 4 : prefix], "little")):
            return
        if length > min(size - start - prefix, MAX_METADATA_BYTES):
            raise Damaged("it is cut short")
        length += prefix
        message = Message(start, head[:length] if length <= len(head) else read(start, length))
        if not start < sum(message.body) <= size:
            raise Damaged("it is cut short")
        yield message
        start = sum(message.body)


def footer_blocks(footer: bytes) -> list[Span]:
    """Return where the metadata of a file's messages lie: the dictionaries, then the batches."""
    blocks = (block for slot in (2, 3) for block in _root(footer).structs(slot, "<qi4xq"))
    return [(start, length) for start, length, _ in blocks]
