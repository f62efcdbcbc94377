"""Which file, row group and piece holds each row of a table."""

import contextlib
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedrate.catalog.columnar.base import Chunk, ColumnPath, Damaged, TableFile
from feedrate.catalog.columnar.reading import FileReader
from feedrate.catalog.texts import Integers, offsets_of
from feedrate.errors import InputError
from feedrate.storage.base import ByteRange
from feedrate.storage.per_process import per_process

_SIGNS_OF_DAMAGE = (
    *(Damaged, pa.ArrowException, struct.error),
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError),
)


class Piece(NamedTuple):
    """The least that can be decoded of a column."""

    column: ColumnPath
    group: int
    """The row group's number in the whole table."""
    number: int
    """Its number in the chunk, or `WHOLE`."""


WHOLE = -1


class Layout:
    """Numbers the rows and the row groups of several files, from the first file to the last."""

    def __init__(self, reader: FileReader, files: Sequence[TableFile]) -> None:
        self.reader, self.files = reader, files
        groups = [
            (number, inner, rows)
            for number, file in enumerate(files)
            for inner, rows in enumerate(file.group_rows)
            if rows
        ]
        self.file_of_group, self._inner, sizes = np.array(groups, np.int64).reshape(-1, 3).T
        self.group_starts = offsets_of(sizes)
        """The first row of each row group, and then the number of rows."""
        self.file_starts = offsets_of(sum(file.group_rows) for file in files)

    def __len__(self) -> int:
        return int(self.group_starts[-1])

    def groups_of(self, rows: Sequence[int] | Integers) -> Integers:
        return self.group_starts.searchsorted(rows, side="right") - 1

    def files_of(self, rows: Sequence[int] | Integers) -> Integers:
        return self.file_starts.searchsorted(rows, side="right") - 1

    def file(self, group: int) -> TableFile:
        return self.files[int(self.file_of_group[group])]

    def place(self, row: int) -> str:
        (number,) = self.files_of([row])
        path = self.reader.storage.locate(self.files[number].key)
        return f"{path}, row {row - self.file_starts[number]}"

    def pieces_of(self, column: ColumnPath, rows: Sequence[int]) -> dict[Piece, list[int]]:
        """Sort some rows into the pieces that hold them."""
        first_rows = per_process(self, f"first rows of {column}", dict[int, Sequence[int]])
        groups, found = self.groups_of(rows), dict[tuple[int, int], list[int]]()
        starts = self.group_starts[groups].tolist()
        for row, group, start in zip(rows, groups.tolist(), starts, strict=True):
            if group not in first_rows:
                with self.naming(row, column):
                    first_rows[group] = self.chunk(Piece(column, group, 0)).first_rows
            number = bisect_right(first_rows[group], row - start) - 1
            found.setdefault((group, number), []).append(row)
        return {Piece(column, *place): own for place, own in found.items()}

    def chunk(self, piece: Piece) -> Chunk:
        column, group, number = piece
        chunks, key = self._chunks(), (column, group, number == WHOLE)
        if key not in chunks:
            file, inner = self.file(group), int(self._inner[group])
            with self.reader.opened(file.key) as read:
                disk = None if self.reader.remote else read
                chunks[key] = file.chunk(inner, column, whole=number == WHOLE, disk=disk)
        return chunks[key]

    def rows_of(self, piece: Piece) -> range:
        start, end = self.group_starts[piece.group : piece.group + 2].tolist()
        firsts, number = self.chunk(piece).first_rows, max(piece.number, 0)
        is_last = number + 1 == len(firsts)
        return range(start + firsts[number], end if is_last else start + firsts[number + 1])

    def ranges_of(self, piece: Piece) -> list[ByteRange]:
        key = self.file(piece.group).key
        return [(key, *span) for span in self.chunk(piece).spans(max(piece.number, 0))]

    def row_bytes(self, column: ColumnPath) -> float:
        """Estimate a column's stored bytes for each row, from the first row group."""
        with self.naming(0, column):
            size = self.file(0).stored_bytes(int(self._inner[0]), column)
        return size / int(self.group_starts[1])

    @contextlib.contextmanager
    def naming(self, row: int | Callable[[], int], column: ColumnPath) -> Iterator[None]:
        """Add the file, the row and the column to any failure in the block."""

        def place() -> str:
            return self.place(row() if callable(row) else row)

        try:
            with naming_damage(lambda: f"the column {column[0]!r} of {place()}"):
                yield
        except OSError as error:
            raise type(error)(error.errno, error.strerror, place()) from None

    def _chunks(self) -> dict[tuple[ColumnPath, int, bool], Chunk]:
        return per_process(self, "chunks", dict)


@contextlib.contextmanager
def naming_damage(what: Callable[[], str]) -> Iterator[None]:
    """Turn what a parser raises in the block into an `InputError` that names a file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, *_SIGNS_OF_DAMAGE) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow's own OSError has no number.
            raise
        has_words = isinstance(error, Damaged | pa.ArrowException | OSError)
        cause = " ".join(str(error).split()).rstrip(".")[:300] if has_words else "it is malformed"
        raise InputError(
            f"cannot read {what()}: {cause}. Copy the file again, or write it anew."
        ) from None
