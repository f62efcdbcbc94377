"""Rewrites a sequential JPEG as tiles, with every coefficient as it was. See `splicing`."""

from typing import Any

import numpy as np
from numba import types

from feedrate.images import bits, markers
from feedrate.images.jit import BYTES, helper, kernel
from feedrate.images.splicing import DC_BITS, ENTRY_BITS, LENGTH_BITS

_SMALLEST_SIDE = 97  # A crop of less would spare little.
_TILE_WIDTHS = (32, 48, 64)
_INDEX_SHARE = 0.045  # Of the file. Wider tiles keep the index of a lean one below this.
_JFIF, _ADOBE, _RESTART_INTERVAL, _SCAN = 0xE0, 0xEE, 0xDD, 0xDA


def tile(file: bytes) -> tuple[int, bytes] | None:
    """The MCUs in a tile, and the header, index and scan. None if the file cannot be tiled."""
    data = np.frombuffer(file, np.uint8)
    layout = markers.read_layout(data)
    height, width = int(layout[markers.HEIGHT]), int(layout[markers.WIDTH])
    if layout[markers.KIND] < markers.RESTARTS or max(height, width) < _SMALLEST_SIDE:
        return None
    mcu_width, rows = int(layout[markers.MCU_WIDTH]), -(-height // int(layout[markers.MCU_HEIGHT]))
    for wanted in _TILE_WIDTHS:
        tile_mcus = max(wanted // mcu_width, 1)
        tiles = rows * -(-width // (tile_mcus * mcu_width))
        if tiles * ENTRY_BITS / 8 <= _INDEX_SHARE * len(file):
            break
    try:
        body = _rewrite(data, layout, tile_mcus, tiles)
    except (IndexError, ValueError):
        return None
    return tile_mcus, _header(file) + body.tobytes() + bytes(bits.SLACK)


def _header(file: bytes) -> bytes:
    """Without metadata, but for what tells the colour space, and with our own DC table."""
    kept, at = [file[:2]], 2
    while True:
        marker, end = file[at + 1], at + 2 + int.from_bytes(file[at + 2 : at + 4])
        segment, at = bytearray(file[at:end]), end
        if marker == _SCAN:
            segment[6:-3:2] = (selectors & 15 for selectors in segment[6:-3:2])
            return b"".join([*kept, b"\xff\xc4\x00\x1f\x00", bits.DC_TABLE, segment])
        if marker in (_JFIF, _ADOBE) or (marker < _JFIF and marker != _RESTART_INTERVAL):
            kept.append(bytes(segment))


@helper(boundscheck=True)
def _unstuffed(data: Any, at: int) -> Any:
    """The scan, without its stuffed zeros and its restart markers."""
    scan, count = np.zeros(len(data) - at + bits.SLACK, np.uint8), 0
    while data[at] != 0xFF or data[at + 1] == 0 or 0xD0 <= data[at + 1] <= 0xD7:
        if data[at] != 0xFF or data[at + 1] == 0:
            scan[count] = data[at]
            count += 1
        at += 2 if data[at] == 0xFF else 1
    return scan[: count + bits.SLACK]


@kernel(types.uint8[::1](BYTES, types.int64[::1], types.int64, types.int64), boundscheck=True)
def _rewrite(data: Any, layout: Any, tile_mcus: int, tiles: int) -> Any:
    scan, bit = _unstuffed(data, layout[markers.SCAN_AT]), 0
    across = -(-layout[markers.WIDTH] // layout[markers.MCU_WIDTH])
    down = -(-layout[markers.HEIGHT] // layout[markers.MCU_HEIGHT])
    index = np.zeros(ENTRY_BITS * tiles // 8 + bits.SLACK, np.uint8)
    out = np.zeros(2 * len(scan) + bits.SLACK, np.uint8)
    indexed = written = tile_start = 0
    theirs, ours = np.zeros(3, np.int64), np.zeros(3, np.int64)
    for mcu in range(across * down):
        if layout[markers.INTERVAL] and mcu % layout[markers.INTERVAL] == 0:
            bit += -bit % 8
            theirs[0] = theirs[1] = theirs[2] = 0
        for number in range(layout[markers.COMPONENTS]):
            blocks, dc_table, ac_table = markers.component(layout, number)
            for _ in range(blocks):
                difference, start = bits.read_dc(scan, bit, data, dc_table)
                theirs[number] += difference
                if not (dc_table and ac_table and -1024 <= theirs[number] < 1024):
                    raise ValueError
                written = bits.write_dc(out, written, theirs[number] - ours[number])
                ours[number] = theirs[number]
                bit = bits.skip_ac(scan, start, data, ac_table)
                written = bits.copy(scan, start, bit, out, written)
        if (mcu % across + 1) % tile_mcus == 0 or mcu % across + 1 == across:
            entry, tile_start = written - tile_start, written
            if entry >> LENGTH_BITS:
                raise ValueError
            for dc in ours:
                entry = entry << DC_BITS | int(dc) & ((1 << DC_BITS) - 1)
            indexed = bits.put(index, indexed, np.uint64(entry << (64 - ENTRY_BITS)), ENTRY_BITS)
    whole = np.zeros((indexed + written + 7) // 8 + bits.SLACK, np.uint8)
    end = bits.copy(out, 0, written, whole, bits.copy(index, 0, indexed, whole, 0))
    return whole[: bits.put(whole, end, np.uint64(0), -end % 8) // 8]
