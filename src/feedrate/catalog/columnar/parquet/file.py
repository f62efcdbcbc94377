"""A Parquet file as a `TableFile`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedrate.catalog.columnar.base import (
    MIN_RANGED_BYTES,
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
from feedrate.catalog.columnar.parquet import pages
from feedrate.catalog.columnar.parquet.decoding import MAGIC, LeafPages, decode_pages, schema_fields
from feedrate.catalog.columnar.parquet.footer import (
    OPTIONAL,
    REPEATED,
    Footer,
    LeafChunk,
    page_index_start,
    parse_footer,
)
from feedrate.catalog.columnar.parquet.thrift import Encoded
from feedrate.catalog.columnar.parquet.values import locate_values
from feedrate.units import format_bytes

MAX_FOOTER_BYTES = 256_000_000
_UNCOMPRESSED = 0


class _Column(NamedTuple):
    leaves: range
    schema: dict[int, Encoded]
    is_flat: bool
    """Whether it has one value for each row."""
    max_level: int
    is_field: bool

    def decode(self, leaves: Sequence[LeafPages], rows: int) -> pa.Array:
        array = decode_pages(self.schema, leaves, rows)
        return array.flatten()[0] if self.is_field else array


class ParquetFile(TableFile):
    """Holds the footer and the page index as bytes, and parses them when a column is first read."""

    def __init__(self, key: str, size: int, tail: bytes, read: ReadAt) -> None:
        """`tail` is any number of the file's last bytes."""

        def last(count: int) -> bytes:
            if count > len(tail):
                return bytes(read(size - count, count - len(tail))) + tail
            return tail[-count:]

        length = int.from_bytes(tail[-8:-4], "little") + 8
        if length > size - len(MAGIC):
            raise Damaged("its footer is longer than the file")
        if length > MAX_FOOTER_BYTES:
            raise Damaged(f"its footer is larger than {format_bytes(MAX_FOOTER_BYTES)}")
        footer = last(length)
        tail = max(tail, footer, key=len)
        metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
        self.key, self.schema = key, metadata.schema.to_arrow_schema()
        self.group_rows = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        with_index = size - (page_index_start(footer) or size)
        self._tail = last(with_index if length < with_index <= MAX_FOOTER_BYTES else length)
        self._size, self._footer_length = size, length
        self._columns: dict[ColumnPath, _Column] = {}

    def metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + self._tail[-self._footer_length :]))

    @cached_property
    def _footer(self) -> Footer:
        return parse_footer(self._tail[-self._footer_length :])

    def chunk(self, group: int, column: ColumnPath, *, whole: bool, disk: ReadAt | None) -> Chunk:
        found, rows = self._column(column), self.group_rows[group]
        leaves = [self._footer.leaf(group, leaf) for leaf in found.leaves]
        if not all(0 <= leaf.start <= leaf.start + leaf.size <= self._size for leaf in leaves):
            raise Damaged("a column lies outside the file")
        if whole or len(leaves) != 1:
            return _WholeChunk(found, leaves, rows)
        (leaf,), kind = leaves, type_at(self.schema, column)
        span, index_start = (leaf.start, leaf.size), leaf.index_start - self._size + len(self._tail)
        if leaf.index_size and index_start >= 0:
            index = self._tail[index_start : index_start + leaf.index_size]
            locations = [*pages.indexed_locations(index, leaf.dictionary_pages)]
        elif disk and found.is_flat and leaf.size > 2 * pages.MIN_PIECE_BYTES:
            locations = [*pages.scanned_locations(span, disk)]
        else:
            locations = [pages.Location(0, *span, False)]
        chunk = _PagedChunk(found, leaf, rows, pages.join_pages(locations, span, rows))
        is_plain = leaf.codec == _UNCOMPRESSED and leaf.is_plain and found.is_flat
        are_long = leaf.size >= MIN_RANGED_BYTES * rows
        chunk.has_plain_values = bool(is_plain and are_long and (is_binary(kind) or is_text(kind)))
        return chunk

    def stored_bytes(self, group: int, column: ColumnPath) -> int:
        return sum(self._footer.leaf(group, leaf).size for leaf in self._column(column).leaves)

    def _column(self, column: ColumnPath) -> _Column:
        if column not in self._columns:
            nodes, field = [self._footer.root.child(column[0])], self.schema.field(column[0])
            if column[1:]:
                nodes.append(nodes[0].child(column[1]))
                inner = field.type.field(column[1])
                # pyarrow cannot put more than 2 GB of plain binary into a struct.
                inner = inner.with_type(pa.large_binary()) if is_binary(inner.type) else inner
                field = field.with_type(pa.struct([inner]))
            repetitions = [each.repetition for each in (*nodes[:-1], *nodes[-1].walk())]
            self._columns[column] = _Column(
                nodes[-1].leaves,
                schema_fields(nodes, field, self._footer.created_by),
                is_flat=REPEATED not in repetitions,
                max_level=repetitions.count(OPTIONAL),
                is_field=len(column) > 1,
            )
        return self._columns[column]


class _WholeChunk(Chunk):
    """All of a column's leaves as one piece, since their pages end at different rows."""

    def __init__(self, column: _Column, leaves: list[LeafChunk], rows: int) -> None:
        self._column, self._leaves, self._rows = column, leaves, rows

    def spans(self, piece: int) -> list[Span]:
        return [(leaf.start, leaf.size) for leaf in self._leaves]

    def decode(self, piece: int, parts: Sequence[Any]) -> pa.Array:
        pairs = zip(self._leaves, parts, strict=True)
        leaves = [LeafPages(leaf, [part], leaf.values) for leaf, part in pairs]
        return self._column.decode(leaves, self._rows)


class _PagedChunk(Chunk):
    """A column with one leaf, in pieces of whole pages."""

    def __init__(
        self, column: _Column, leaf: LeafChunk, rows: int, pieces: list[pages.Location]
    ) -> None:
        self._column, self._leaf, self._rows = column, leaf, rows
        self._pieces = np.array(pieces, np.int64)
        self.first_rows = [each.first_row for each in pieces]

    def spans(self, piece: int) -> list[Span]:
        _, start, size, needs_dictionary = self._pieces[piece].tolist()
        dictionary = self._leaf.start, int(self._pieces[0, 1]) - self._leaf.start
        if not (needs_dictionary and dictionary[1]):
            return [(start, size)]
        return [dictionary, (start, size)] if piece else [(dictionary[0], dictionary[1] + size)]

    def decode(self, piece: int, parts: Sequence[Any]) -> pa.Array:
        rows = values = self._rows_of(piece)
        if not self._column.is_flat:
            data = parts[-1]
            found = pages.pages_in((0, len(data)), lambda at, size: data[at : at + size])
            values = sum(page.values for page in found if page.kind != pages.DICTIONARY_PAGE)
        return self._column.decode([LeafPages(self._leaf, parts, values)], rows)

    def locate(self, piece: int, read: ReadAt) -> ValueSpans:
        found = chain.from_iterable(pages.pages_in(span, read) for span in self.spans(piece))
        return locate_values(found, self._column.max_level, self._rows_of(piece), read)

    def _rows_of(self, piece: int) -> int:
        is_last = piece + 1 == len(self.first_rows)
        return (self._rows if is_last else self.first_rows[piece + 1]) - self.first_rows[piece]
