"""Parses a JPEG's header, up to its first scan, into a *layout*: an array that kernels can read."""

from typing import Any

import numpy as np
from numba import types

from feedrate.media.jit import BYTES, helper, kernel

UNSUPPORTED, MULTI_SCAN, RESTARTS, SINGLE_SCAN = range(4)
"""The kinds of JPEG, from the least to the most that can be done with them.

UNSUPPORTED is left to Pillow: CMYK, 12 bits, arithmetic coding, damage, or no JPEG at all.
MULTI_SCAN must be decoded whole. RESTARTS is one sequential scan with restart markers, and
SINGLE_SCAN is one without.
"""

# The indices of a layout. Three values for each component follow: see `component`.
(
    KIND,
    HEIGHT,
    WIDTH,
    FRAME_OFFSET,
    SCAN_OFFSET,
    RESTART_INTERVAL,
    MCU_HEIGHT,
    MCU_WIDTH,
    COMPONENTS,
) = range(9)


@helper(boundscheck=True)
def read_uint16(data: Any, at: int) -> Any:
    return np.int64(data[at]) << 8 | np.int64(data[at + 1])


@helper(boundscheck=True)
def component(layout: Any, number: int) -> Any:
    """Return a component's blocks per MCU, and the offsets of its DC and AC tables, or 0."""
    at = COMPONENTS + 1 + 3 * number
    return layout[at], layout[at + 1], layout[at + 2]


@helper(boundscheck=True)
def _read_scan(data: Any, body: int, end: int, tables: Any, layout: Any) -> None:
    frame, count = layout[FRAME_OFFSET], layout[COMPONENTS]
    layout[KIND], layout[SCAN_OFFSET] = MULTI_SCAN, end
    if data[frame - 3] == 0xC2 or end - body != 4 + 2 * count or data[body] != count:
        return
    for number in range(count):
        sampling, selectors = data[frame + 7 + 3 * number], data[body + 2 + 2 * number]
        across, down = (sampling >> 4, sampling & 15) if count > 1 else (1, 1)
        if data[body + 1 + 2 * number] != data[frame + 6 + 3 * number] or across * down == 0:
            return
        layout[MCU_WIDTH] = max(layout[MCU_WIDTH], 8 * across)
        layout[MCU_HEIGHT] = max(layout[MCU_HEIGHT], 8 * down)
        at = COMPONENTS + 1 + 3 * number
        layout[at] = across * down
        layout[at + 1], layout[at + 2] = tables[selectors >> 4 & 3], tables[4 + (selectors & 3)]
    layout[KIND] = RESTARTS if layout[RESTART_INTERVAL] else SINGLE_SCAN


@kernel(types.int64[::1](BYTES), boundscheck=True)
def read_layout(data: Any) -> Any:
    """Parse a header. The layout's KIND is UNSUPPORTED if it cannot be understood."""
    layout, tables = np.zeros(COMPONENTS + 10, np.int64), np.zeros(8, np.int64)
    if len(data) < 4 or read_uint16(data, 0) != 0xFFD8:
        return layout
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, body, end = data[at + 1], at + 4, at + 2 + read_uint16(data, at + 2)
        if end < body or end > len(data) or not 0xC0 <= marker < 0xFF or 0xD0 <= marker < 0xDA:
            break
        if marker == 0xDA:
            if layout[FRAME_OFFSET]:
                _read_scan(data, body, end, tables, layout)
            break
        if marker == 0xC4:
            while body + 17 <= end:
                tables[(data[body] >> 2 & 4) + (data[body] & 3)] = body + 1
                symbols = 0
                for length in range(1, 17):
                    symbols += data[body + length]
                body += 17 + symbols
        elif marker == 0xDD and end - body == 2:
            layout[RESTART_INTERVAL] = read_uint16(data, body)
        elif marker <= 0xCF:
            count = data[body + 5] if end - body > 5 else 0
            usual = marker <= 0xC2 and (count == 1 or count == 3) and end - body == 6 + 3 * count
            if layout[FRAME_OFFSET] or not usual or data[body] != 8:
                break
            layout[HEIGHT], layout[WIDTH] = read_uint16(data, body + 1), read_uint16(data, body + 3)
            layout[FRAME_OFFSET], layout[COMPONENTS] = body, count
        at = end
    return layout
