"""Joins the tiles under a crop into a small, ordinary JPEG.

Entropy decoding is most of a JPEG's cost, and a decoder cannot skip to the middle of a scan. A tile
is a run of MCUs in one row, whose place in the scan is known from an index. Only DC values tie a
tile to the one before it, as differences. So tiles can be joined bit by bit, once the first DC of
each component is coded again. Restart markers would do that too, but they cannot end a row of any
width, and they turn off libjpeg-turbo's fast path. docs/packs.md has the format.
"""

from typing import Any

import numpy as np
from numba import types

from feedrate.images import bits
from feedrate.images.jit import BYTES, helper, kernel
from feedrate.images.markers import (
    COMPONENTS,
    FRAME_AT,
    HEIGHT,
    MCU_HEIGHT,
    MCU_WIDTH,
    SCAN_AT,
    WIDTH,
    component,
)

ENTRY_BITS, LENGTH_BITS, DC_BITS = 48, 15, 11


@helper(_nrt=False)
def _length(index: Any, tile: int) -> Any:
    return np.int64(bits.peek(index, ENTRY_BITS * tile) >> np.uint64(64 - LENGTH_BITS))


@helper(_nrt=False)
def _dc_before(index: Any, tile: int, number: int) -> Any:
    if tile == 0:
        return 0
    word = bits.peek(index, ENTRY_BITS * (tile - 1) + LENGTH_BITS + DC_BITS * number)
    return np.int64(word) >> (64 - DC_BITS)


@kernel(
    types.uint8[::1](BYTES, types.int64[::1], *[types.int64] * 5),
    boundscheck=True,
)
def splice(
    data: Any, layout: Any, tile_mcus: int, top: int, left: int, bottom: int, right: int
) -> Any:
    """`data` is the header, the index and the scan. The region begins at a corner of a tile."""
    tile_height, tile_width = layout[MCU_HEIGHT], tile_mcus * layout[MCU_WIDTH]
    across, down = -(-layout[WIDTH] // tile_width), -(-layout[HEIGHT] // tile_height)
    header, index = data[: layout[SCAN_AT]], data[layout[SCAN_AT] :]
    first, last = left // tile_width, -(-right // tile_width)
    scan, written = np.empty(len(data) + 16 * down + bits.SLACK, np.uint8), 0
    carried = np.zeros(3, np.int64)
    tile, end = 0, ENTRY_BITS * across * down
    for row in range(top // tile_height, -(-bottom // tile_height)):
        bit = end
        while tile < row * across + last:
            end += _length(index, tile)
            tile += 1
            if tile == row * across + first:
                bit = end
        for number in range(layout[COMPONENTS]):
            blocks, dc_table, ac_table = component(layout, number)
            difference, start = bits.read_dc(index, bit, header, dc_table)
            dc = _dc_before(index, row * across + first, number) + difference
            written = bits.write_dc(scan, written, dc - carried[number])
            carried[number] = _dc_before(index, tile, number)
            bit = end
            if number + 1 < layout[COMPONENTS]:
                bit = bits.skip_ac(index, start, header, ac_table)
                for _ in range(blocks - 1):
                    bit = bits.read_dc(index, bit, header, dc_table)[1]
                    bit = bits.skip_ac(index, bit, header, ac_table)
            written = bits.copy(index, start, bit, scan, written)
    count = bits.put(scan, written, ~np.uint64(0), -written % 8) // 8

    jpeg = np.empty(len(header) + 2 * count + 2 * bits.SLACK, np.uint8)
    bits.copy(data, 0, 8 * len(header), jpeg, 0)
    for at, size in ((1, bottom - top), (3, min(last * tile_width, layout[WIDTH]) - left)):
        jpeg[layout[FRAME_AT] + at], jpeg[layout[FRAME_AT] + at + 1] = size >> 8, size & 255
    end = bits.stuff(scan, count, jpeg, len(header))
    jpeg[end], jpeg[end + 1] = 0xFF, 0xD9
    return jpeg[: end + 2]
