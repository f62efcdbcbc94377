"""An Arrow file or stream as a `TableFile`. Its batches are the row groups.

On a disk a batch is memory-mapped. From a store only the buffers of one column are fetched.
"""

import io
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedrate.catalog.columnar import arrow_messages as messages
from feedrate.catalog.columnar.arrow_messages import MAGIC, Message
from feedrate.catalog.columnar.base import (
    MIN_RANGED_BYTES,
    NULL_SIZE,
    Chunk,
    ColumnPath,
    Damaged,
    ReadAt,
    Span,
    TableFile,
    ValueSpans,
    is_binary,
    is_text,
    type_at,
)


class ArrowFile(TableFile):
    def __init__(self, key: str, size: int, schema: bytes, found: Iterable[Message]) -> None:
        """`schema` is the schema's message, and `found` has the others in their order."""
        self.key, self.schema_message = key, schema
        self.schema = pa.ipc.open_stream(pa.BufferReader(schema)).schema
        self._dictionaries: list[Span] = []
        self._batches: list[tuple[Message, int]] = []
        """Each batch, with the number of dictionary messages that apply to it."""
        for message in found:
            if not 0 <= message.start <= message.body[0] <= sum(message.body) <= size:
                raise Damaged("a batch lies outside the file")
            if message.kind == messages.DICTIONARY:
                self._dictionaries.append(message.span)
            elif message.kind == messages.BATCH:
                self._batches.append((message, len(self._dictionaries)))
            else:
                raise Damaged("a message is neither a batch nor a dictionary")
        self.group_rows = [message.rows for message, _ in self._batches]

    @classmethod
    def of_stream(cls, key: str, size: int, read: ReadAt) -> "ArrowFile":
        found = messages.stream_messages(size, read)
        if (first := next(found, None)) is None or first.kind != messages.SCHEMA:
            raise Damaged("it does not start with a schema")
        return cls(key, size, first.metadata, found)

    @classmethod
    def of_file(
        cls, key: str, size: int, tail: bytes, read_all: Callable[[list[Span]], Iterable[bytes]]
    ) -> "ArrowFile":
        length = int.from_bytes(tail[-10:-6], "little") + 10
        if length > min(size, messages.MAX_METADATA_BYTES):
            raise Damaged("its footer is too long")
        (footer,) = [tail[-length:]] if length <= len(tail) else read_all([(size - length, length)])
        schema = pa.ipc.open_file(pa.BufferReader(MAGIC + b"\0\0" + footer)).schema
        blocks = messages.footer_blocks(footer)
        if not all(0 <= start < start + length <= size for start, length in blocks):
            raise Damaged("a batch lies outside the file")
        found = map(Message, (start for start, _ in blocks), read_all(blocks))
        return cls(key, size, schema.serialize().to_pybytes(), found)

    def chunk(self, group: int, column: ColumnPath, *, whole: bool, disk: ReadAt | None) -> Chunk:
        message, count = self._batches[group]
        buffers = None if disk else self._buffers(message, column)
        chunk = _BatchChunk(self, column, message, self._dictionaries[:count], buffers)
        chunk.is_mapped, kind = bool(disk), type_at(self.schema, column)
        chunk.is_view = chunk.is_mapped and not message.is_compressed
        if buffers and not (whole or message.is_compressed) and (is_binary(kind) or is_text(kind)):
            chunk.has_plain_values = buffers[-1][1] >= MIN_RANGED_BYTES * message.rows
        return chunk

    def stored_bytes(self, group: int, column: ColumnPath) -> int:
        message, _ = self._batches[group]
        return sum(size for _, size in self._buffers(message, column) or [message.body])

    def _buffers(self, message: Message, column: ColumnPath) -> list[Span] | None:
        """Return a column's buffers, or None if the schema does not tell which they are."""
        buffers, counts = message.buffers, [_buffer_count(each.type) for each in self.schema]
        if sum(counts) != len(buffers):
            return None
        number = self.schema.get_field_index(column[0])
        own = buffers[sum(counts[:number]) :][: counts[number]]
        if not column[1:] or message.is_compressed:
            return own
        kind = self.schema.field(number).type
        counts, number = [_buffer_count(f.type) for f in kind], kind.get_field_index(column[1])
        return [own[0], *own[1 + sum(counts[:number]) :][: counts[number]]]


class _BatchChunk(Chunk):
    def __init__(
        self,
        file: ArrowFile,
        column: ColumnPath,
        message: Message,
        dictionaries: list[Span],
        buffers: list[Span] | None,
    ) -> None:
        """Without `buffers`, the whole body is read."""
        self._file, self._column, self._message = file, column, message
        self._dictionaries, self._buffers = dictionaries, buffers

    def spans(self, piece: int) -> list[Span]:
        body = [self._message.body] if self._buffers is None else self._buffers
        return [*self._dictionaries, *body]

    def decode(self, piece: int, parts: Sequence[Any]) -> pa.Array:
        count, file = len(self._dictionaries), self._file
        body = parts[count] if self._buffers is None else self._sparse_body(parts[count:])
        stream = _Joined([file.schema_message, *parts[:count], self._message.metadata, body])
        number = file.schema.get_field_index(self._column[0])
        options = pa.ipc.IpcReadOptions(included_fields=[number], use_threads=False)
        array = pa.ipc.open_stream(stream, options=options).read_next_batch().column(0)
        if self._column[1:]:
            array.validate()
            array = array.flatten()[array.type.get_field_index(self._column[1])]
        array.validate(full=True)  # pyarrow trusts a file's offsets, and would crash on bad ones.
        # A copy lets go of the sparse body.
        return array if self.is_mapped else pa.concat_arrays([array])

    def locate(self, piece: int, read: ReadAt) -> ValueSpans:
        assert self._buffers
        array = self.decode(piece, [read(*span) for span in self.spans(piece)])
        is_large = array.type in (pa.large_binary(), pa.large_string())
        ends = np.frombuffer(read(*self._buffers[-2]), "<i8" if is_large else "<i4", len(array) + 1)
        sizes = np.where(array.is_valid().to_pylist(), np.diff(ends.astype(np.int64)), NULL_SIZE)
        return ValueSpans(ends[:-1].astype(np.int64) + self._buffers[-1][0], sizes)

    def _sparse_body(self, parts: Sequence[Any]) -> Any:
        """Put one column's buffers in their places. The pages of the rest are never touched."""
        start, size = self._message.body
        body = np.zeros(size, np.uint8)
        for (at, length), part in zip(self._buffers or (), parts, strict=True):
            body[at - start : at - start + length] = np.frombuffer(part, np.uint8)
        return body


class _Joined(io.RawIOBase):
    """A stream of several buffers, which copies none. No read may reach across two."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = deque(memoryview(part) for part in parts if len(part))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not self._parts:
            return b""
        part = self._parts.popleft()
        if size < len(part):
            self._parts.appendleft(part[size:])
        return part[:size]


def _buffer_count(kind: pa.DataType) -> int:
    """Return how many buffers a batch has for a type. For a union or a view, that is too many."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_null(kind):
        return 0
    if "view" in str(kind) or "union" in str(kind) or "run_end" in str(kind):
        return 2**31
    if pa.types.is_dictionary(kind):
        return 2
    children = (_buffer_count(kind.field(n).type) for n in range(kind.num_fields))
    return int(kind.num_buffers + sum(children))
