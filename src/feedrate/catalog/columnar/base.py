"""What a table asks of each of its files: where a column's bytes lie, and how to decode them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from feedrate.catalog.texts import Integers

ColumnPath = tuple[str, ...]
"""A column's name, or the names of a column of structs and of one of its fields."""
Span = tuple[int, int]
"""An offset in a file, and a size."""
ReadAt = Callable[[int, int], Any]
"""Returns the bytes at an offset, up to a size."""

NULL_SIZE = -1
MIN_RANGED_BYTES = 200
"""Values that are shorter on average are cheaper to decode together than to read one by one."""


class Damaged(Exception):
    """A file breaks its format. The message is the cause, and the caller adds the file."""


class ValueSpans(NamedTuple):
    """Where each row's value lies in its file. A null has the size `NULL_SIZE`."""

    offsets: Integers
    sizes: Integers

    def of(self, row: int) -> Span:
        return int(self.offsets[row]), int(self.sizes[row])


class Chunk:
    """One column of one row group, cut into pieces that can each be decoded alone."""

    first_rows: Sequence[int] = (0,)
    """The row of the group at which each piece starts."""
    has_plain_values = False
    """Whether each value is a run of bytes in the file, which `locate` can find."""
    is_mapped = False
    """Whether `decode` takes its spans as views of a memory-mapped file."""
    is_view = False
    """Whether a decoded piece is still a view of that map, and takes no memory."""

    def spans(self, piece: int) -> list[Span]:
        """Return the parts of the file that a piece needs."""
        raise NotImplementedError

    def decode(self, piece: int, parts: Sequence[Any]) -> pa.Array:
        """Return a piece's values, one for each of its rows, from the bytes of its spans."""
        raise NotImplementedError

    def locate(self, piece: int, read: ReadAt) -> ValueSpans:
        """Find a piece's values. `read` is asked only for bytes within the piece's spans."""
        raise NotImplementedError


class TableFile:
    """A file of row groups. Opening it reads no values, and it holds no open handle."""

    key: str
    schema: pa.Schema
    group_rows: list[int]
    """The number of rows in each row group."""

    def chunk(self, group: int, column: ColumnPath, *, whole: bool, disk: ReadAt | None) -> Chunk:
        """Describe a chunk, as one piece if `whole`. `disk` reads the file, if that is cheap."""
        raise NotImplementedError

    def stored_bytes(self, group: int, column: ColumnPath) -> int:
        """Return about how many bytes a chunk has in the file."""
        raise NotImplementedError


def column_paths(field: pa.Field) -> list[ColumnPath]:
    if pa.types.is_struct(field.type):
        return [(field.name, each.name) for each in field.type]
    return [(field.name,)]


def type_at(schema: pa.Schema, column: ColumnPath) -> pa.DataType:
    kind = schema.field(column[0]).type
    return kind.field(column[1]).type if column[1:] else kind


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_()))


def is_file_struct(kind: pa.DataType) -> bool:
    """Whether a type is the struct of `bytes` and `path` in which Hugging Face keeps a file."""
    types = {each.name: each.type for each in kind} if pa.types.is_struct(kind) else {}
    return types.keys() == {"bytes", "path"} and is_binary(types["bytes"])
