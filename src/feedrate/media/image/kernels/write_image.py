"""The last pass over an image, which crops, flips and normalises it into its row of the batch."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from feedrate.media.jit import PIXELS, helper, kernel

_OPTIONS = (*[types.int64] * 4, *[types.boolean] * 3, types.float32[::1])


@helper(_nrt=False)
def _check_window(pixels: Any, top: int, left: int, height: int, width: int, out: Any) -> None:
    inside = top + height <= pixels.shape[0] and left + width <= pixels.shape[1]
    if min(top, left, height, width) < 0 or not inside or len(out) != 3 * height * width:
        raise IndexError


@intrinsic  # type: ignore[untyped-decorator]
def _scaled(_: Any, level: Any, factor: Any, offset: Any, out: Any) -> Any:
    """Return a level as an item of `out`. A byte stays as it is.

    The product is rounded before the sum, so a level has one value on any processor and in any
    part of a loop.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        level, factor, offset, _ = arguments
        if out.dtype == types.uint8:
            return level
        return builder.fadd(builder.fmul(builder.uitofp(level, factor.type), factor), offset)

    return out.dtype(types.uint8, types.float32, types.float32, out), generate


@helper(_nrt=False)
def _planar_row(line: Any, red: Any, green: Any, blue: Any, flip: bool, affine: Any) -> None:
    r, g, b, dr, dg, db = affine[0], affine[1], affine[2], affine[3], affine[4], affine[5]
    if flip:  # It reads backwards, since writing backwards to a batch takes twice as long.
        for x in range(len(red)):
            at = np.uint64(3 * (len(red) - 1 - x))
            red[x] = _scaled(line[at], r, dr, red)
            green[x] = _scaled(line[at + np.uint64(1)], g, dg, green)
            blue[x] = _scaled(line[at + np.uint64(2)], b, db, blue)
    else:
        for x in range(len(red)):
            red[x] = _scaled(line[3 * x], r, dr, red)
            green[x] = _scaled(line[3 * x + 1], g, dg, green)
            blue[x] = _scaled(line[3 * x + 2], b, db, blue)


@helper(_nrt=False)
def _interleaved_row(line: Any, out: Any, flip: bool, affine: Any) -> None:
    r, g, b, dr, dg, db = affine[0], affine[1], affine[2], affine[3], affine[4], affine[5]
    width = len(line) // 3
    for x in range(width):
        at = np.uint64(3 * (width - 1 - x if flip else x))
        out[3 * x] = _scaled(line[at], r, dr, out)
        out[3 * x + 1] = _scaled(line[at + np.uint64(1)], g, dg, out)
        out[3 * x + 2] = _scaled(line[at + np.uint64(2)], b, db, out)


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

    `affine` holds a factor for each channel, followed by an offset for each. It applies only
    if `out` holds floats.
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


@kernel(types.void(PIXELS, types.float32[::1], types.float32[:, :, ::1]))
def scale_levels(levels: Any, affine: Any, out: Any) -> None:
    """Scale `levels`, of any number x 3 channels x any length, as `write_image` would have."""
    count, channels, length = levels.shape
    if channels != 3 or len(affine) != 6 or out.shape != levels.shape:
        raise IndexError
    if length == 1:
        _interleaved_row(levels.reshape(levels.size), out.reshape(out.size), False, affine)
        return
    for at in range(count):
        for channel in range(3):
            run, floats = levels[at, channel], out[at, channel]
            factor, offset = affine[channel], affine[3 + channel]
            for x in range(length):
                floats[x] = _scaled(run[x], factor, offset, floats)
