"""Reads pieces of columns from a disk or a store, and decodes them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from feedrate.catalog.columnar.base import Damaged
from feedrate.catalog.columnar.layout import Layout, Piece
from feedrate.catalog.columnar.reading import result_of, when_done
from feedrate.storage.per_process import per_process
from feedrate.storage.read_ahead import ReadAheadBuffer


class PieceReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._reader = layout, layout.reader

    def decode(self, pieces: Mapping[Piece, int]) -> Iterator[tuple[Piece, pa.Array]]:
        """Yield each piece with its values. `pieces` has the row to name if it cannot be read."""
        layout = self._layout
        if self._reader.remote:
            contents = self._ahead().use([*pieces], partial(self.request, now=True))
        else:
            contents = map(self._from_disk, pieces)
        for piece, row in pieces.items():
            with layout.naming(row, piece.column):
                array = layout.chunk(piece).decode(max(piece.number, 0), result_of(next(contents)))
                if len(array) != len(layout.rows_of(piece)):
                    raise Damaged("its pages hold another number of rows than its footer says")
            yield piece, array

    def request(self, pieces: Sequence[Piece], *, now: bool) -> None:
        """Start to fetch pieces from a store, once for all the workers that need them."""

        def size_of(piece: Piece) -> int:
            return sum(size for _, _, size in self._layout.ranges_of(piece))

        def start(new: list[Piece]) -> Iterator[Any]:
            for ranges in map(self._layout.ranges_of, new):
                yield when_done(self._reader.fetch(ranges, urgent=now, shared=True), list)

        self._ahead().request(pieces, size_of, start, now=now)

    def _from_disk(self, piece: Piece) -> list[Any]:
        ranges = self._layout.ranges_of(piece)
        if not self._layout.chunk(piece).is_mapped:
            return [*map(result_of, self._reader.fetch(ranges))]
        self._reader.check([ranges[0][0]])
        return [self._reader.view(*each) for each in ranges]

    def _ahead(self) -> ReadAheadBuffer[Piece]:
        return per_process(self, "ahead", ReadAheadBuffer[Piece])
