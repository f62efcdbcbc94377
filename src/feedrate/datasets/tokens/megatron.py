"""Megatron's `.idx` file, which says where the documents in a `.bin` file start.

After the header come three little-endian arrays: each sequence's number of tokens (int32), its
offset in bytes (int64), and each document's first sequence (int64), which ends with the number of
sequences. The header's 34 bytes leave them unaligned, and an index can have a billion entries, so
it is searched where it lies.
"""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.errors import InputError
from feedrate.media.jit import BYTES, helper, kernel
from feedrate.media.text.sequences import COUNT, FILE, FLAGS, PLACE, START, TABLE, Pieces
from feedrate.storage.base import ByteRange

HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class DocumentIndex:
    """The header of an index file."""

    key: str
    name: str
    """Its path or URL, for messages."""
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def parse(cls, key: str, name: str, head: bytes, size: int) -> "DocumentIndex":
        if len(head) < HEADER.size or not head.startswith(_MAGIC):
            raise InputError(f"{name} is not an index in Megatron's format, or is cut short.")
        _, version, code, sequences, entries = HEADER.unpack_from(head)
        if version != _VERSION or code not in _DTYPES:
            raise InputError(
                f"{name} has version {version} and the type code {code}. feedrate reads version "
                f"{_VERSION}, with tokens that are whole numbers."
            )
        index = cls(key, name, np.dtype(_DTYPES[code]), sequences, entries - 1)
        # A multimodal index has one more byte for each sequence.
        if not entries or size not in (index.size_bytes, index.size_bytes + sequences):
            raise index.damaged(f"it has {size:,} bytes, and its header says {index.size_bytes:,}")
        return index

    @property
    def size_bytes(self) -> int:
        return self._documents_at + 8 * (self.documents + 1)

    @property
    def _offsets_at(self) -> int:
        return HEADER.size + 4 * self.sequences

    @property
    def _documents_at(self) -> int:
        return HEADER.size + 12 * self.sequences

    @property
    def last_sequence(self) -> tuple[ByteRange, ByteRange]:
        """The ranges that hold the last sequence's number of tokens, and its offset."""
        return (self.key, self._offsets_at - 4, 4), (self.key, self._documents_at - 8, 8)

    def data_bytes(self, count: bytes, offset: bytes) -> int:
        """Return the size that the `.bin` file must have, given the bytes at `last_sequence`."""
        last = int.from_bytes(count, "little") * self.dtype.itemsize
        return int.from_bytes(offset, "little") + last if self.sequences else 0

    def starts(self, content: NDArray[np.uint8], first: int, stop: int) -> NDArray[np.int64]:
        """Return the first token of some documents. Those that are empty may be left out."""
        offsets = np.frombuffer(content, "<i8", self.sequences, self._offsets_at)
        firsts = np.frombuffer(content, "<i8", self.documents, self._documents_at)[first:stop]
        if (wrong := np.flatnonzero((firsts < 0) | (firsts > self.sequences))).size:
            raise self.damaged(f"document {first + wrong[0]:,} has no sequence")
        return np.asarray(offsets[firsts[firsts < self.sequences]] // self.dtype.itemsize)

    def flag_starts(
        self, content: NDArray[np.uint8], file: int, pieces: Pieces, flags: NDArray[np.uint8]
    ) -> None:
        """Flag the places in a batch at which a document of this file starts."""
        layout = self._offsets_at, self._documents_at, self.documents, self.dtype.itemsize
        if (wrong := flag_starts(content, *layout, file, pieces, flags)) >= 0:
            raise self.damaged(f"document {wrong:,} does not follow the one before it")

    def damaged(self, why: str) -> InputError:
        return InputError(f"{self.name} is damaged: {why}. Copy or write the file again.")


def index_bytes(sizes: NDArray[np.int64], dtype: np.dtype[Any]) -> bytes:
    """Return the index of documents with those numbers of tokens, each of them one sequence."""
    code = next(code for code, each in _DTYPES.items() if dtype == each)
    header = HEADER.pack(_MAGIC, _VERSION, code, len(sizes), len(sizes) + 1)
    offsets, firsts = (sizes.cumsum() - sizes) * dtype.itemsize, np.arange(len(sizes) + 1)
    arrays = sizes.astype("<i4"), offsets.astype("<i8"), firsts.astype("<i8")
    return header + b"".join(each.tobytes() for each in arrays)


@helper()
def _number_at(content: Any, offset: int) -> int:
    number = np.int64(0)
    for byte in range(8):
        number |= np.int64(content[np.uint64(offset + byte)]) << (8 * byte)
    return number  # type: ignore[return-value]


@helper()
def _offset_of(content: Any, offsets_at: int, documents_at: int, document: int) -> int:
    """Return where a document starts in bytes: far away if it is empty and last, -1 if damaged."""
    sequence, count = _number_at(content, documents_at + 8 * document), documents_at - offsets_at
    if not 0 <= sequence < count // 8:
        return 2**62 if sequence == count // 8 else -1
    return int(_number_at(content, offsets_at + 8 * sequence))


@kernel((BYTES, *[types.int64] * 5, TABLE, FLAGS))
def flag_starts(
    content: Any,
    offsets_at: int,
    documents_at: int,
    documents: int,
    width: int,
    file: int,
    pieces: Any,
    flags: Any,
) -> int:
    """Return the number of a damaged document, or -1."""
    for piece in pieces:
        if piece[FILE] != file:
            continue
        begin, end = piece[START] * width, (piece[START] + piece[COUNT]) * width
        low, high = 0, documents
        while low < high:
            middle = (low + high) // 2
            offset = _offset_of(content, offsets_at, documents_at, middle)
            if offset < 0:
                return middle
            low, high = (middle + 1, high) if offset < begin else (low, middle)
        before = begin
        for document in range(low, documents):
            offset = _offset_of(content, offsets_at, documents_at, document)
            if offset < before:
                return document
            if offset >= end:
                break
            flags[piece[PLACE] + (offset - begin) // width], before = 1, offset
    return -1
