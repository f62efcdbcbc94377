"""What one process keeps of the columns that it has decoded."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa

from feedrate.catalog.rows import Values
from feedrate.catalog.texts import Integers
from feedrate.units import format_bytes

_BYTES_PER_ENTRY = 2000
_WASTEFUL_BYTES = 300_000  # Decoding this much for each row takes about as long as a photo does.


class DecodedPieces:
    """Decoded pieces up to a limit in bytes. The least recently used go first, but one stays."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._pieces = OrderedDict[Hashable, tuple[pa.Array, int]]()
        self._held = self._evicted = self._rows_served = 0
        self._has_warned = False

    def get(self, key: Hashable, rows: int = 0) -> pa.Array | None:
        """Return a piece if it is held. `rows` of it are about to be used."""
        with self._lock:
            self._rows_served += rows
            if key not in self._pieces:
                return None
            self._pieces.move_to_end(key)
            return self._pieces[key][0]

    def put(self, key: Hashable, array: pa.Array, size: int) -> None:
        with self._lock:
            if key not in self._pieces:
                self._pieces[key] = array, size + _BYTES_PER_ENTRY
                self._held += size + _BYTES_PER_ENTRY
            while self._held > self._limit and len(self._pieces) > 1:
                _, (_, freed) = self._pieces.popitem(last=False)
                self._held, self._evicted = self._held - freed, self._evicted + freed
            self._warn_of_waste()

    def _warn_of_waste(self) -> None:
        each = self._evicted / max(self._rows_served, 1)
        if not self._has_warned and self._evicted > 4 * self._limit and each > _WASTEFUL_BYTES:
            self._has_warned = True
            logging.getLogger("feedrate").warning(
                "Each row makes this process decode about %s, since compressed pages are "
                "decoded whole. Use sampler=dataset.block_shuffle(), or a larger buffer_size.",
                format_bytes(each),
            )


class NumberColumn:
    """A whole column of numbers in one array, filled a row group at a time.

    A batch is then one gather, however many row groups it touches. The pages of the array take no
    memory until their row groups are read.
    """

    def __init__(self, dtype: Any, group_starts: Integers) -> None:
        self._starts, rows = group_starts, int(group_starts[-1])
        self._numbers, self._is_null = np.zeros(rows, dtype), np.zeros(rows, bool)
        self.size_bytes, self.is_full = self._numbers.nbytes, False
        self.is_filled, self._has_nulls = np.zeros(len(group_starts) - 1, bool), False

    def fill(self, group: int, array: pa.Array) -> None:
        rows = slice(self._starts[group], self._starts[group + 1])
        self._numbers[rows] = numbers_of(array)
        if array.null_count:
            self._is_null[rows] = numbers_of(array.is_null())
            self._has_nulls = True
        self.is_filled[group] = True
        self.is_full = bool(self.is_filled.all())

    def take(self, rows: Integers) -> Values:
        numbers = self._numbers[rows]
        if self._has_nulls and (is_null := self._is_null[rows]).any():
            pairs = zip(numbers.tolist(), is_null.tolist(), strict=True)
            return [None if null else number for number, null in pairs]
        return numbers


def dtype_of(kind: pa.DataType) -> Any:
    return np.dtype({"float": "float32"}.get(str(kind), str(kind)))


def numbers_of(array: pa.Array) -> Any:
    """View an array's numbers, which are arbitrary where it is null. `to_numpy` imports pandas."""
    dtype, data, end = dtype_of(array.type), array.buffers()[1] or b"", array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return bits[array.offset : end].view(bool)
    return np.frombuffer(data, dtype, end)[array.offset :]
