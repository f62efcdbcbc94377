"""Reads values that lie uncompressed, each by its own byte range.

The ranges are found when first needed, and then shared by all workers. On a disk, the lengths in a
page give them. In a store, the first row that needs a page fetches all of it.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from feedrate.catalog.columnar.base import (
    NULL_SIZE,
    ColumnPath,
    Damaged,
    ReadAt,
    Span,
    ValueSpans,
    is_text,
    type_at,
)
from feedrate.catalog.columnar.layout import Layout, Piece
from feedrate.catalog.columnar.reading import result_of, when_done
from feedrate.catalog.columnar.value_index import ValueIndex
from feedrate.storage.base import ByteRange
from feedrate.storage.per_process import per_process
from feedrate.storage.read_ahead import ReadAheadBuffer


class Cell(NamedTuple):
    piece: Piece
    row: int


class _LocatedPiece(NamedTuple):
    first_row: int
    spans: ValueSpans
    read: ReadAt

    def span(self, row: int) -> Span:
        return self.spans.of(row - self.first_row)

    def value(self, row: int) -> bytes | None:
        offset, size = self.span(row)
        return None if size == NULL_SIZE else self.read(offset, size)


class RangedValues:
    """The values of the chunks that have `has_plain_values`, in some `columns`."""

    def __init__(self, layout: Layout, columns: Sequence[ColumnPath]) -> None:
        self._layout, self._reader, self._index = layout, layout.reader, ValueIndex()
        self.first_slots = {column: at * len(layout) for at, column in enumerate(columns)}

    def take(self, cells: Sequence[Cell]) -> list[Any]:
        """Return the values of distinct cells of one column."""
        layout, values, column = self._layout, list[Any](), cells[0].piece.column
        are_text = is_text(type_at(layout.file(cells[0].piece.group).schema, column))
        if self._reader.remote:
            contents = self._ahead().use(cells, partial(self.request, now=True))
        else:
            contents = iter(self._from_disk(cells))
        with layout.naming(lambda: cells[len(values)].row, column):
            for value in map(result_of, contents):
                values.append(value.decode() if are_text and value is not None else value)
        return values

    def request(self, cells: Sequence[Cell], *, now: bool) -> None:
        """Start to fetch cells from a store."""
        layout, in_flight = self._layout, self._in_flight()
        known: dict[Cell, Span | None] = {}
        charged: set[Piece] = set()

        def size_of(cell: Cell) -> int:
            (known[cell],) = self._known_spans([cell])
            if span := known[cell]:
                return max(span[1], 0)
            size = sum(size for _, _, size in layout.ranges_of(cell.piece))
            if cell.piece in charged or cell.piece in in_flight:
                return size // len(layout.rows_of(cell.piece))
            charged.add(cell.piece)
            return size

        def start(new: list[Cell]) -> list[Any]:
            contents, by_range = dict[Cell, Any](), dict[Cell, ByteRange]()
            for cell in new:
                ranges = layout.ranges_of(cell.piece)
                if (span := known[cell]) is None:
                    contents[cell] = self._from_its_piece(cell, ranges, now)
                elif span[1] == NULL_SIZE:
                    contents[cell] = None
                elif (held := self._reader.read_shared(ranges, *span)) is not None:
                    contents[cell] = held
                else:
                    by_range[cell] = ranges[0][0], *span
            fetched = self._reader.fetch([*by_range.values()], urgent=now)
            contents.update(zip(by_range, fetched, strict=True))
            return [contents[cell] for cell in new]

        self._ahead().request(cells, size_of, start, now=now)

    def _from_disk(self, cells: Sequence[Cell]) -> list[Any]:
        layout, ranges = self._layout, list[ByteRange]()
        located: dict[Piece, _LocatedPiece] = {}
        for (piece, row), span in zip(cells, self._known_spans(cells), strict=True):
            key = layout.file(piece.group).key
            if span is None and piece not in located:
                with layout.naming(row, piece.column), self._reader.opened(key) as read:
                    located[piece] = self._locate(piece, read)
            ranges.append((key, *(span or located[piece].span(row))))
        try:
            contents = iter(self._reader.fetch([each for each in ranges if each[2] != NULL_SIZE]))
        except OSError:
            if cells[1:]:  # Find the one to name.
                return [self._from_disk([cell])[0] for cell in cells]
            with layout.naming(cells[0].row, cells[0].piece.column):
                raise
        return [None if size == NULL_SIZE else next(contents) for _, _, size in ranges]

    def _from_its_piece(self, cell: Cell, ranges: list[ByteRange], urgent: bool) -> Future[Any]:
        """Fetch the piece of a value that nobody has located, unless it is on its way."""
        in_flight, piece = self._in_flight(), cell.piece
        if (located := in_flight.get(piece)) is None:
            located = in_flight[piece] = when_done(
                self._reader.fetch(ranges, urgent=urgent, shared=True),
                lambda parts: self._locate(piece, partial(_read_within, ranges, parts)),
            )
            located.add_done_callback(lambda _: in_flight.pop(piece, None))
        return when_done([located], lambda done: done[0].value(cell.row))

    def _known_spans(self, cells: Sequence[Cell]) -> list[Span | None]:
        return self._index.get([self.first_slots[piece.column] + row for piece, row in cells])

    def _locate(self, piece: Piece, read: ReadAt) -> _LocatedPiece:
        spans = self._layout.chunk(piece).locate(piece.number, read)
        first_row = self._layout.rows_of(piece).start
        self._index.put(self.first_slots[piece.column] + first_row, spans)
        return _LocatedPiece(first_row, spans, read)

    def _ahead(self) -> ReadAheadBuffer[Cell]:
        return per_process(self, "ahead", ReadAheadBuffer[Cell])

    def _in_flight(self) -> dict[Piece, Future[_LocatedPiece]]:
        return per_process(self, "in flight", dict)


def _read_within(ranges: list[ByteRange], parts: list[bytes], offset: int, size: int) -> bytes:
    for (_, start, length), part in zip(ranges, parts, strict=True):
        if start <= offset and offset + size <= start + length:
            return part[offset - start : offset - start + size]
    raise Damaged("a value lies outside its page")
