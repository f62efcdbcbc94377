"""Gets one column's values for any rows, in the cheapest of three ways.

- A column of numbers is kept whole, and gathered from.
- A value that lies uncompressed is read by its range.
- Any other value comes from its decoded piece, which stays in a bounded cache.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedrate.catalog.columnar.base import ColumnPath, column_paths, is_number, type_at
from feedrate.catalog.columnar.layout import WHOLE, Layout, Piece
from feedrate.catalog.columnar.memory import DecodedPieces, NumberColumn, dtype_of
from feedrate.catalog.columnar.pieces import PieceReader
from feedrate.catalog.columnar.ranged import Cell, RangedValues
from feedrate.catalog.rows import Values
from feedrate.catalog.texts import Integers
from feedrate.storage.per_process import per_process

BUFFER_BYTES = 512_000_000


class ColumnReader:
    def __init__(self, layout: Layout) -> None:
        self.buffer_bytes = BUFFER_BYTES
        """The most that each process keeps of decoded pieces, and the most of whole columns."""
        paths = [path for field in layout.files[0].schema for path in column_paths(field)]
        self._layout, self._pieces = layout, PieceReader(layout)
        self._ranged = RangedValues(layout, paths)

    def take(self, column: ColumnPath, rows: Sequence[int]) -> Values:
        if numbers := self._numbers(column):
            at = np.asarray(rows, np.int64)
            for piece, array in self._pieces.decode(self._unfilled(column, numbers, at)):
                numbers.fill(piece.group, array)
            return numbers.take(at)
        cells, by_piece = self._plan(column, rows)
        values: dict[int, Any] = {}
        if cells:
            values.update(zip((cell.row for cell in cells), self._ranged.take(cells), strict=True))
        decoded, missing = self._decoded(), dict[Piece, int]()
        for piece, own in by_piece.items():
            if (array := decoded.get(piece, len(own))) is None:
                missing[piece] = own[0]
            else:
                self._pick(piece, array, own, values)
        for piece, array in self._pieces.decode(missing):
            is_view = self._layout.chunk(piece).is_view
            decoded.put(piece, array, 0 if is_view else array.get_total_buffer_size())
            self._pick(piece, array, by_piece[piece], values)
        return [values[row] for row in rows]

    def read_ahead(self, column: ColumnPath, rows: Sequence[int], *, now: bool) -> None:
        """Request from a store what some rows need."""
        if numbers := self._numbers(column):
            pieces = [*self._unfilled(column, numbers, np.asarray(rows, np.int64))]
        else:
            cells, by_piece = self._plan(column, rows)
            self._ranged.request(cells, now=now)
            pieces = [piece for piece in by_piece if self._decoded().get(piece) is None]
        self._pieces.request(pieces, now=now)

    def scan(self, column: ColumnPath) -> Iterator[pa.Array]:
        """Yield a column's row groups in order, and keep none."""
        starts = self._layout.group_starts[:-1].tolist()
        pieces = {Piece(column, group, WHOLE): start for group, start in enumerate(starts)}
        return (array for _, array in self._pieces.decode(pieces))

    def _plan(
        self, column: ColumnPath, rows: Sequence[int]
    ) -> tuple[list[Cell], dict[Piece, list[int]]]:
        """Return the cells to read by range, and the pieces to decode with their rows."""
        by_piece, cells = self._layout.pieces_of(column, list(dict.fromkeys(rows))), list[Cell]()
        if column in self._ranged.first_slots:
            for piece in [each for each in by_piece if self._layout.chunk(each).has_plain_values]:
                cells += [Cell(piece, row) for row in by_piece.pop(piece)]
        return cells, by_piece

    def _pick(self, piece: Piece, array: pa.Array, rows: list[int], values: dict[int, Any]) -> None:
        layout, row = self._layout, rows[0]
        first = layout.rows_of(piece).start
        try:
            if layout.chunk(piece).is_view:  # Touching the map of a file that has shrunk crashes.
                layout.reader.check([layout.file(piece.group).key])
            for row in rows:
                values[row] = array[row - first].as_py()
        except Exception:
            with layout.naming(row, piece.column):
                raise

    def _unfilled(
        self, column: ColumnPath, numbers: NumberColumn, rows: Integers
    ) -> dict[Piece, int]:
        """Return the row groups that some rows still need, each with one of those rows."""
        if numbers.is_full:
            return {}
        groups = self._layout.groups_of(rows)
        missing = ~numbers.is_filled[groups]
        pairs = dict(zip(groups[missing].tolist(), rows[missing].tolist(), strict=True))
        return {Piece(column, group, WHOLE): row for group, row in pairs.items()}

    def _numbers(self, column: ColumnPath) -> NumberColumn | None:
        """Return the whole column, if it holds numbers and there is room for it."""
        layout, kept = self._layout, per_process(self, "numbers", dict[ColumnPath, Any])
        if column not in kept:
            kind, *others = {type_at(file.schema, column) for file in layout.files}
            room = self.buffer_bytes - sum(each.size_bytes for each in [*kept.values()] if each)
            fits = is_number(kind) and not others and len(layout) * dtype_of(kind).itemsize <= room
            kept.setdefault(column, fits and NumberColumn(dtype_of(kind), layout.group_starts))
        return kept[column] or None

    def _decoded(self) -> DecodedPieces:
        return per_process(self, "decoded", lambda: DecodedPieces(self.buffer_bytes))
