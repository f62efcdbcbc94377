"""Decodes a mask's file to its stored levels or palette indices.

The commonest kind, a PNG of one 8-bit channel, is read here. It compresses so well that undoing its
rows' filters, and setting up, would be most of Pillow's time. Any other kind goes to Pillow.
"""

import struct
import zlib
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image import pillow
from feedrate.media.jit import BYTES, kernel

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">II5s"), struct.Struct(">I4s")
_KINDS = (b"\x08\0\0\0\0", b"\x08\3\0\0\0")  # Grey and palette, not interlaced.
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


def decode_mask(file: bytes) -> NDArray[Any]:
    """Return bytes, int32 or float32, with the channels first if there are several."""
    if (plain := _read_plain_png(file)) is not None:
        return plain
    with pillow.opened(file) as image:
        levels = np.asarray(image)
    if levels.dtype == bool:  # Pillow's true is 255.
        levels = levels.view(np.uint8) > 0
    wide = np.float32 if levels.dtype.kind == "f" else np.int32
    levels = levels.astype(np.uint8 if levels.itemsize == 1 else wide)
    return levels if levels.ndim == 2 else levels.transpose(2, 0, 1)


def _read_plain_png(file: bytes) -> NDArray[np.uint8] | None:
    """Return None to leave the file, or the explaining of its damage, to Pillow."""
    if not file.startswith(_START):
        return None
    try:
        width, height, kind = _HEADER.unpack_from(file, len(_START))
        if kind not in _KINDS:
            return None
        pillow.check_size(height, width)
        # The chunks have checksums, so zlib's own, and its header, are passed over.
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), height * (1 + width)
        rows = inflater.decompress(_image_data(file)[2:], size + 1)
        if len(rows) != size or not inflater.eof:
            return None
        return unfilter(np.frombuffer(rows, np.uint8), height, width)  # type: ignore[no-any-return]
    except (struct.error, zlib.error, ValueError):
        return None


def _image_data(file: bytes) -> bytes:
    """Join the data chunks, and check that every chunk is whole."""
    parts, at, name = [], 8, b""
    while name != b"IEND":
        length, name = _CHUNK.unpack_from(file, at)
        end = at + _CHUNK.size + length
        if zlib.crc32(file[at + 4 : end]).to_bytes(4) != file[end : end + 4]:
            raise ValueError
        if name == b"IDAT":
            parts.append(file[end - length : end])
        at = end + 4
    return b"".join(parts)


@kernel(types.uint8[:, ::1](BYTES, types.int64, types.int64))
def unfilter(rows: Any, height: int, width: int) -> Any:
    """Add each byte's prediction back. A row's first byte says which of five it has."""
    levels = np.zeros((height + 1, width), np.uint8)  # A row of zeros lies above the first.
    for y in range(height):
        start = y * (1 + width)
        kind, row, above, out = rows[start], rows[start + 1 :], levels[y], levels[y + 1]
        if kind > _PAETH:
            raise ValueError
        if kind in (_NONE, _UP):
            for x in range(width):
                out[x] = row[x] + (above[x] if kind == _UP else 0)
            continue
        left = corner = np.int64(0)
        for x in range(width):
            up = np.int64(above[x])
            if kind == _AVERAGE:
                left = (left + up) >> 1
            elif kind == _PAETH and up != corner:  # Otherwise the left is the nearest.
                to_left, to_up = abs(up - corner), abs(left - corner)
                to_corner = abs(left + up - 2 * corner)
                if to_left > to_up or to_left > to_corner:
                    left = up if to_up <= to_corner else corner
            out[x] = left = (left + row[x]) & 255
            corner = up
    return levels[1:]
