"""Finds each value in uncompressed pages of byte arrays, without reading the values themselves.

A plain page holds its definition levels, which mark the nulls, and then each value after its
length. A page of a dictionary-encoded column holds numbers of the values in a dictionary page.
"""

from collections.abc import Iterable

import numpy as np

from feedrate.catalog.columnar.base import NULL_SIZE, Damaged, ReadAt, ValueSpans
from feedrate.catalog.columnar.parquet.pages import (
    DATA_PAGE_V2,
    DICTIONARY_ENCODINGS,
    DICTIONARY_PAGE,
    PLAIN,
    RLE,
    Page,
)
from feedrate.catalog.columnar.parquet.thrift import ThriftReader
from feedrate.catalog.texts import Integers


def locate_values(pages: Iterable[Page], max_level: int, rows: int, read: ReadAt) -> ValueSpans:
    """Locate the values of some rows. `max_level` is the definition level of one that is there."""
    spans, row = np.full((rows, 2), (0, NULL_SIZE), np.int64), 0
    dictionary = np.empty((0, 2), np.int64)
    for page in pages:
        if page.kind == DICTIONARY_PAGE:
            dictionary = _follow_lengths(page.body, page.end, page.values, read)
            continue
        if not 0 <= page.values <= rows - row:
            raise Damaged("its pages hold more rows than its footer says")
        present, start = _present_rows(page, max_level, read)
        if page.encoding == PLAIN:
            spans[row + present] = _follow_lengths(start, page.end, len(present), read)
        elif page.encoding not in DICTIONARY_ENCODINGS:
            raise Damaged("a page has an encoding that its footer does not list")
        elif len(present):
            data = bytes(read(start, page.end - start))
            spans[row + present] = dictionary[_decode_runs(data[1:], data[0], len(present))]
        row += page.values
    if row != rows:
        raise Damaged("its pages hold fewer rows than its footer says")
    return ValueSpans(spans[:, 0], spans[:, 1])


def _present_rows(page: Page, max_level: int, read: ReadAt) -> tuple[Integers, int]:
    """Return the rows of a page that are not null, and the offset of their values."""
    start, size = page.body, 0
    if page.kind == DATA_PAGE_V2:
        start, size = start + page.details[6], page.details[5]
    elif max_level:
        if page.details[3] != RLE:
            raise Damaged("its nulls are marked in a way that Parquet has withdrawn")
        start, size = start + 4, int.from_bytes(read(start, 4), "little")
    if not page.body <= start <= start + size <= page.end:
        raise Damaged("a page's levels run past its end")
    if not max_level:
        return np.arange(page.values), start + size
    levels = _decode_runs(bytes(read(start, size)), max_level.bit_length(), page.values)
    return np.flatnonzero(levels == max_level), start + size


def _follow_lengths(start: int, end: int, count: int, read: ReadAt) -> Integers:
    spans = []
    for _ in range(count):
        size = int.from_bytes(read(start, 4), "little") if start + 4 <= end else 0
        spans.append((start + 4, size))
        if (start := start + 4 + size) > end:
            raise Damaged("a value runs past the end of its page")
    if end - start > 8:  # fastparquet pads a page with this many bytes.
        raise Damaged("the lengths of a page's values do not add up")
    return np.array(spans, np.int64).reshape(-1, 2)


def _decode_runs(data: bytes, width: int, count: int) -> Integers:
    """Decode numbers of `width` bits from Parquet's mixture of repeated and bit-packed runs."""
    if width > 32:
        raise Damaged("a page's numbers are too wide")
    reader, numbers, done = ThriftReader(data), np.zeros(count, np.int64), 0
    while done < count and width:
        length, is_packed = divmod(reader.varint(), 2)
        size = length * width if is_packed else (width + 7) // 8
        run = data[reader.position : reader.position + size]
        length = min(8 * length if is_packed else length, count - done)
        if is_packed:
            bits = np.unpackbits(np.frombuffer(run, np.uint8), bitorder="little")[: length * width]
            numbers[done : done + length] = bits.reshape(length, width) @ (1 << np.arange(width))
        else:
            numbers[done : done + length] = int.from_bytes(run, "little")
        reader.position, done = reader.position + size, done + length
    return numbers
