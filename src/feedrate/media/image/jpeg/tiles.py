"""Tiled JPEGs: `tile` indexes a JPEG without loss, and `splice` cuts a region out of it.

Entropy decoding is most of a JPEG's cost, and a decoder cannot skip to the middle of a scan. A tile
is a run of MCUs in one row, whose place in the scan is known from an index. Only DC values tie a
tile to the one before it, as differences. So tiles can be joined bit by bit, once the first DC of
each component is coded again. Restart markers would do that too, but they cannot end a row of any
width, and they turn off libjpeg-turbo's fast path.

docs/explanation/formats.md has the format.
"""

from typing import Any

import numpy as np
from numba import types

from feedrate.media.image.jpeg import bitstream, header
from feedrate.media.jit import BYTES, helper, kernel

ENTRY_BITS, LENGTH_BITS, DC_BITS = 48, 15, 11
"""An index entry holds a tile's length in bits, then each component's last DC value."""
_SMALLEST_SIDE = 97  # In a smaller image, a crop skips too little.
_TILE_WIDTHS = (32, 48, 64)
_INDEX_SHARE = 0.045  # Tiles are widened until the index is at most this share of the file.
_JFIF, _ADOBE, _RESTART_INTERVAL, _SCAN = 0xE0, 0xEE, 0xDD, 0xDA


def tile(file: bytes) -> tuple[int, bytes] | None:
    """Return the MCUs in a tile, and the header, index and scan. None means unsuitable."""
    data = np.frombuffer(file, np.uint8)
    layout = header.read_layout(data)
    height, width = int(layout[header.HEIGHT]), int(layout[header.WIDTH])
    if layout[header.KIND] < header.RESTARTS or max(height, width) < _SMALLEST_SIDE:
        return None
    mcu_width, rows = int(layout[header.MCU_WIDTH]), -(-height // int(layout[header.MCU_HEIGHT]))
    for wanted in _TILE_WIDTHS:
        tile_mcus = max(wanted // mcu_width, 1)
        tiles = rows * -(-width // (tile_mcus * mcu_width))
        if tiles * ENTRY_BITS / 8 <= _INDEX_SHARE * len(file):
            break
    try:
        body = _rewrite(data, layout, tile_mcus, tiles)
    except (IndexError, ValueError):
        return None
    return tile_mcus, _header(file) + body.tobytes() + bytes(bitstream.PADDING_BYTES)


def _header(file: bytes) -> bytes:
    """Copy the header with our own DC table, and with no metadata but the colour space."""
    kept, at = [file[:2]], 2
    while True:
        marker, end = file[at + 1], at + 2 + int.from_bytes(file[at + 2 : at + 4])
        segment, at = bytearray(file[at:end]), end
        if marker == _SCAN:
            segment[6:-3:2] = (selectors & 15 for selectors in segment[6:-3:2])
            return b"".join([*kept, b"\xff\xc4\x00\x1f\x00", bitstream.DC_TABLE, segment])
        if marker in (_JFIF, _ADOBE) or (marker < _JFIF and marker != _RESTART_INTERVAL):
            kept.append(bytes(segment))


@helper(boundscheck=True)
def _unstuffed(data: Any, at: int) -> Any:
    """Return the scan without its stuffed zeros and restart markers."""
    scan, count = np.zeros(len(data) - at + bitstream.PADDING_BYTES, np.uint8), 0
    while data[at] != 0xFF or data[at + 1] == 0 or 0xD0 <= data[at + 1] <= 0xD7:
        if data[at] != 0xFF or data[at + 1] == 0:
            scan[count] = data[at]
            count += 1
        at += 2 if data[at] == 0xFF else 1
    return scan[: count + bitstream.PADDING_BYTES]


@kernel(types.uint8[::1](BYTES, types.int64[::1], types.int64, types.int64), boundscheck=True)
def _rewrite(data: Any, layout: Any, tile_mcus: int, tiles: int) -> Any:
    """Return the index, followed by the scan with its DC values coded by `DC_TABLE`."""
    scan, bit = _unstuffed(data, layout[header.SCAN_OFFSET]), 0
    across = -(-layout[header.WIDTH] // layout[header.MCU_WIDTH])
    down = -(-layout[header.HEIGHT] // layout[header.MCU_HEIGHT])
    index = np.zeros(ENTRY_BITS * tiles // 8 + bitstream.PADDING_BYTES, np.uint8)
    out = np.zeros(2 * len(scan) + bitstream.PADDING_BYTES, np.uint8)
    indexed = written = tile_start = 0
    source_dc, written_dc = np.zeros(3, np.int64), np.zeros(3, np.int64)
    for mcu in range(across * down):
        if layout[header.RESTART_INTERVAL] and mcu % layout[header.RESTART_INTERVAL] == 0:
            bit += -bit % 8
            source_dc[0] = source_dc[1] = source_dc[2] = 0
        for number in range(layout[header.COMPONENTS]):
            blocks, dc_table, ac_table = header.component(layout, number)
            for _ in range(blocks):
                difference, start = bitstream.read_dc(scan, bit, data, dc_table)
                source_dc[number] += difference
                if not (dc_table and ac_table and -1024 <= source_dc[number] < 1024):
                    raise ValueError
                written = bitstream.write_dc(out, written, source_dc[number] - written_dc[number])
                written_dc[number] = source_dc[number]
                bit = bitstream.skip_ac(scan, start, data, ac_table)
                written = bitstream.copy(scan, start, bit, out, written)
        if (mcu % across + 1) % tile_mcus == 0 or mcu % across + 1 == across:
            entry, tile_start = written - tile_start, written
            if entry >> LENGTH_BITS:
                raise ValueError
            for dc in written_dc:
                entry = entry << DC_BITS | int(dc) & ((1 << DC_BITS) - 1)
            indexed = bitstream.put(
                index, indexed, np.uint64(entry << (64 - ENTRY_BITS)), ENTRY_BITS
            )
    whole = np.zeros((indexed + written + 7) // 8 + bitstream.PADDING_BYTES, np.uint8)
    end = bitstream.copy(out, 0, written, whole, bitstream.copy(index, 0, indexed, whole, 0))
    return whole[: bitstream.put(whole, end, np.uint64(0), -end % 8) // 8]


@helper(_nrt=False)
def _length(index: Any, tile: int) -> Any:
    return np.int64(bitstream.peek(index, ENTRY_BITS * tile) >> np.uint64(64 - LENGTH_BITS))


@helper(_nrt=False)
def _dc_before(index: Any, tile: int, number: int) -> Any:
    if tile == 0:
        return 0
    word = bitstream.peek(index, ENTRY_BITS * (tile - 1) + LENGTH_BITS + DC_BITS * number)
    return np.int64(word) >> (64 - DC_BITS)


@kernel(
    types.uint8[::1](BYTES, types.int64[::1], *[types.int64] * 5),
    boundscheck=True,
)
def splice(
    data: Any, layout: Any, tile_mcus: int, top: int, left: int, bottom: int, right: int
) -> Any:
    """Join the tiles under a region into an ordinary JPEG.

    `data` is the header, the index and the scan. `top` and `left` must be a corner of a tile.
    """
    tile_height, tile_width = layout[header.MCU_HEIGHT], tile_mcus * layout[header.MCU_WIDTH]
    across, down = -(-layout[header.WIDTH] // tile_width), -(-layout[header.HEIGHT] // tile_height)
    file_header, index = data[: layout[header.SCAN_OFFSET]], data[layout[header.SCAN_OFFSET] :]
    first, last = left // tile_width, -(-right // tile_width)
    scan, written = np.empty(len(data) + 16 * down + bitstream.PADDING_BYTES, np.uint8), 0
    carried = np.zeros(3, np.int64)
    tile, end = 0, ENTRY_BITS * across * down
    for row in range(top // tile_height, -(-bottom // tile_height)):
        bit = end
        while tile < row * across + last:
            end += _length(index, tile)
            tile += 1
            if tile == row * across + first:
                bit = end
        for number in range(layout[header.COMPONENTS]):
            blocks, dc_table, ac_table = header.component(layout, number)
            difference, start = bitstream.read_dc(index, bit, file_header, dc_table)
            dc = _dc_before(index, row * across + first, number) + difference
            written = bitstream.write_dc(scan, written, dc - carried[number])
            carried[number] = _dc_before(index, tile, number)
            bit = end
            if number + 1 < layout[header.COMPONENTS]:
                bit = bitstream.skip_ac(index, start, file_header, ac_table)
                for _ in range(blocks - 1):
                    bit = bitstream.read_dc(index, bit, file_header, dc_table)[1]
                    bit = bitstream.skip_ac(index, bit, file_header, ac_table)
            written = bitstream.copy(index, start, bit, scan, written)
    count = bitstream.put(scan, written, ~np.uint64(0), -written % 8) // 8

    jpeg = np.empty(len(file_header) + 2 * count + 2 * bitstream.PADDING_BYTES, np.uint8)
    bitstream.copy(data, 0, 8 * len(file_header), jpeg, 0)
    for at, size in ((1, bottom - top), (3, min(last * tile_width, layout[header.WIDTH]) - left)):
        jpeg[layout[header.FRAME_OFFSET] + at], jpeg[layout[header.FRAME_OFFSET] + at + 1] = (
            size >> 8,
            size & 255,
        )
    end = bitstream.stuff(scan, count, jpeg, len(file_header))
    jpeg[end], jpeg[end + 1] = 0xFF, 0xD9
    return jpeg[: end + 2]
