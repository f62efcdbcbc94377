"""The last pass over an image, which crops, flips and normalises it into its row of the batch."""

from typing import Any

import numpy as np
from numba import types

from feedrate.media.jit import PIXELS, helper, kernel

_OPTIONS = (*[types.int64] * 4, *[types.boolean] * 3, types.float32[::1])


@helper(_nrt=False)
def _check_window(pixels: Any, top: int, left: int, height: int, width: int, out: Any) -> None:
    inside = top + height <= pixels.shape[0] and left + width <= pixels.shape[1]
    if min(top, left, height, width) < 0 or not inside or len(out) != 3 * height * width:
        raise IndexError


@helper(_nrt=False)
def _planar_row(line: Any, red: Any, green: Any, blue: Any, flip: bool, affine: Any) -> None:
    r, g, b, dr, dg, db = affine[0], affine[1], affine[2], affine[3], affine[4], affine[5]
    last = np.uint64(len(red) - 1)
    if flip:
        for x in range(len(red)):
            red[last - np.uint64(x)] = np.float32(line[3 * x]) * r + dr
            green[last - np.uint64(x)] = np.float32(line[3 * x + 1]) * g + dg
            blue[last - np.uint64(x)] = np.float32(line[3 * x + 2]) * b + db
    else:
        for x in range(len(red)):
            red[x] = np.float32(line[3 * x]) * r + dr
            green[x] = np.float32(line[3 * x + 1]) * g + dg
            blue[x] = np.float32(line[3 * x + 2]) * b + db


@helper(_nrt=False)
def _interleaved_row(line: Any, out: Any, flip: bool, affine: Any) -> None:
    r, g, b, dr, dg, db = affine[0], affine[1], affine[2], affine[3], affine[4], affine[5]
    width = len(line) // 3
    for x in range(width):
        at = np.uint64(3 * (width - 1 - x if flip else x))
        out[3 * x] = np.float32(line[at]) * r + dr
        out[3 * x + 1] = np.float32(line[at + np.uint64(1)]) * g + dg
        out[3 * x + 2] = np.float32(line[at + np.uint64(2)]) * b + db


@kernel(*(types.void(PIXELS, *_OPTIONS, kind[::1]) for kind in (types.float32, types.uint8)))
def write_image(
    pixels: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    flip_rows: bool,
    flip_columns: bool,
    channels_last: bool,
    affine: Any,
    out: Any,
) -> None:
    """Write a window of `pixels` to the flat array `out`.

    `affine` holds a factor for each channel, followed by an offset for each. The product is rounded
    before the sum, so a level has one value on any processor and in any part of a loop.
    """
    _check_window(pixels, top, left, height, width, out)
    source, plane = pixels.reshape(pixels.shape[0], 3 * pixels.shape[1]), height * width
    for y in range(height):
        line = source[top + (height - 1 - y if flip_rows else y), 3 * left : 3 * (left + width)]
        at, end = y * width, (y + 1) * width
        if channels_last:
            _interleaved_row(line, out[3 * at : 3 * end], flip_columns, affine)
        else:
            green, blue = out[plane + at : plane + end], out[2 * plane + at : 2 * plane + end]
            _planar_row(line, out[at:end], green, blue, flip_columns, affine)


@kernel(
    *(
        types.void(PIXELS, *_OPTIONS[:-1], kind[:, ::1], kind[::1])
        for kind in (types.float32, types.uint8)
    )
)
def write_looked_up(
    pixels: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    flip_rows: bool,
    flip_columns: bool,
    channels_last: bool,
    table: Any,
    out: Any,
) -> None:
    """Do as `write_image` does, but take each value from a `table` of 3 channels by 256 levels."""
    _check_window(pixels, top, left, height, width, out)
    levels, index = pixels.reshape(pixels.size), np.uint64
    step, plane = (3, 1) if channels_last else (1, height * width)
    for y in range(height):
        first = (top + (height - 1 - y if flip_rows else y)) * pixels.shape[1] + left
        for x in range(width):
            at, to = 3 * (first + (width - 1 - x if flip_columns else x)), (y * width + x) * step
            for channel in range(3):
                out[index(to + channel * plane)] = table[channel, levels[index(at + channel)]]


@kernel(types.void(PIXELS, types.float32[:, ::1], types.float32[:, :, ::1]))
def look_up_levels(levels: Any, table: Any, out: Any) -> None:
    """Look up `levels`, of any number x 3 channels x any length, in a `table` of 3 by 256."""
    count, channels, length = levels.shape
    if channels != 3 or table.shape != (3, 256) or out.shape != levels.shape:
        raise IndexError
    if length == 1:
        for at in range(count):
            for channel in range(3):
                out[at, channel, 0] = table[channel, levels[at, channel, 0]]
        return
    for at in range(count):
        for channel in range(3):
            run, values, floats = levels[at, channel], table[channel], out[at, channel]
            for x in range(length):
                floats[x] = values[run[x]]
