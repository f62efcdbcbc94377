"""The pages of a Parquet column: their headers, and how they are joined into pieces."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from feedrate.catalog.columnar.base import Damaged, ReadAt, Span
from feedrate.catalog.columnar.parquet.thrift import Struct, ThriftReader

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE = 0, 3
DICTIONARY_ENCODINGS = (2, 8)
MIN_PIECE_BYTES = 64_000
"""Decoding a piece has a fixed cost of about this many bytes."""

_DETAILS = {DATA_PAGE: 5, DICTIONARY_PAGE: 7, DATA_PAGE_V2: 8}
_FIRST_LOOK = 256  # A header is longer only if it quotes the least and the greatest value.


class Page(NamedTuple):
    kind: int
    start: int
    body: int
    """The offset after the header."""
    end: int
    details: Struct
    """The part of the header that belongs to this kind of page."""

    @property
    def values(self) -> int:
        """The number of values, with the nulls."""
        return int(self.details[1])

    @property
    def encoding(self) -> int:
        return int(self.details[4 if self.kind == DATA_PAGE_V2 else 2])


class Location(NamedTuple):
    """Where some neighbouring data pages lie."""

    first_row: int
    start: int
    size: int
    needs_dictionary: int


def pages_in(span: Span, read: ReadAt) -> Iterator[Page]:
    """Yield the dictionary and data pages of a span, and read only their headers."""
    start, end = span[0], sum(span)
    while start < end:
        header, body = _header(start, end, read)
        if not body <= body + header[3] <= end:
            raise Damaged("a page runs past the end of its column")
        if header[1] in _DETAILS:
            yield Page(header[1], start, body, body + header[3], header[_DETAILS[header[1]]])
        start = body + header[3]


def scanned_locations(span: Span, read: ReadAt) -> Iterator[Location]:
    """Locate the data pages of a column that has one value for each row."""
    row = 0
    for page in pages_in(span, read):
        if page.kind != DICTIONARY_PAGE:
            is_coded = page.encoding in DICTIONARY_ENCODINGS
            yield Location(row, page.start, page.end - page.start, is_coded)
            row += page.values


def indexed_locations(offset_index: bytes, dictionary_pages: int) -> Iterator[Location]:
    for number, page in enumerate(ThriftReader(offset_index).struct()[1]):
        yield Location(page[3], page[1], page[2], number < dictionary_pages)


def join_pages(pages: Iterable[Location], chunk: Span, rows: int) -> list[Location]:
    """Join small pages. A piece that needs the dictionary is made at least as large as that."""
    pieces: list[Location] = []
    for page in pages:
        last = pieces[-1] if pieces else Location(0, chunk[0], 0, False)
        follows = last.start + last.size <= page.start < page.start + page.size <= sum(chunk)
        if not (follows and last.first_row <= page.first_row <= (rows if pieces else 0)):
            raise Damaged("its pages are out of order")
        dictionary = pieces[0].start - chunk[0] if last.needs_dictionary else 0
        is_small = last.size < MIN_PIECE_BYTES or (page.needs_dictionary and last.size < dictionary)
        if pieces and (is_small or page.first_row in (last.first_row, rows)):
            size = page.start + page.size - last.start
            needs = last.needs_dictionary or page.needs_dictionary
            pieces[-1] = Location(last.first_row, last.start, size, needs)
        else:
            pieces.append(page)
    if not pieces:
        raise Damaged("a column has no pages")
    return pieces


def _header(start: int, end: int, read: ReadAt) -> tuple[Struct, int]:
    size = _FIRST_LOOK
    while True:
        reader = ThriftReader(bytes(read(start, min(size, end - start))))
        try:
            return reader.struct(), start + reader.position
        except IndexError:
            if size >= end - start:
                raise Damaged("a page's header is cut short") from None
            size *= 64
