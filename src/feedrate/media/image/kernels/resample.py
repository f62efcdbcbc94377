"""Resamples an image one axis at a time, with whole-number weights, as Pillow and torch do.

Rows are blended by a plain vector loop. Columns go through the same loop, 16 rows at a time, which
are transposed before and after it.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.kernels.simd import LANES, transpose, weighted_sum
from feedrate.media.jit import PIXELS, helper, kernel

PILLOW_BITS = 22


class Taps(NamedTuple):
    """How each output along one axis is made from a run of inputs."""

    starts: NDArray[np.int64]
    """The first input of each output. They never decrease."""
    weights: NDArray[np.int32]
    bits: int
    """The weights of one output add up to about `2**bits`."""

    @property
    def span(self) -> tuple[int, int]:
        """The range of the inputs that are read."""
        return int(self.starts[0]), int(self.starts[-1]) + self.weights.shape[1]

    def outputs(self, first: int, end: int, origin: int) -> "Taps":
        """Return the taps of some outputs, for inputs that begin at `origin`."""
        return Taps(self.starts[first:end] + origin, self.weights[first:end], self.bits)


@functools.lru_cache(1024)
def resize_taps(
    start: float, length: float, size: int, *, cubic: bool, antialias: bool, like_torch: bool
) -> Taps:
    """Return the taps that resize `length` inputs to `size`. They begin at `start`, below 1."""
    return Taps(*_resize_weights(start, length, size, cubic, antialias, like_torch))


def resample(
    pixels: NDArray[np.uint8], top: int, left: int, down: Taps, across: Taps, *, rows_first: bool
) -> NDArray[np.uint8]:
    """Resample both axes. `pixels[0, 0]` is input `(top, left)`, and need cover only the spans.

    A result that would be narrower than 16 pixels has further columns, of no meaning.
    """
    if pixels.shape[1] < LANES:
        pixels = np.pad(pixels, ((0, 0), (0, LANES - pixels.shape[1]), (0, 0)))
    if rows_first:
        first, end = across.span
        first = min(first, left + pixels.shape[1] - LANES)
        pixels = blend_rows(pixels, top, *down, first - left, max(end - first, LANES))
        return blend_columns(pixels, first, *across, 0, len(pixels))  # type: ignore[no-any-return]
    first, end = down.span
    pixels = blend_columns(pixels, left, *across, first - top, end - first)
    return blend_rows(pixels, first, *down, 0, pixels.shape[1])  # type: ignore[no-any-return]


@helper(_nrt=False)
def _filter(distance: float, cubic: bool) -> float:
    if not cubic:
        return 1 - distance if distance < 1 else 0.0
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * -0.5 if distance < 2 else 0.0


_TAPS = (types.int64[::1], types.int32[:, ::1], types.int64)


@kernel(types.Tuple(_TAPS)(types.float64, types.float64, types.int64, *[types.boolean] * 3))
def _resize_weights(
    start: float, length: float, size: int, cubic: bool, antialias: bool, like_torch: bool
) -> Any:
    count, step = math.ceil(start + length), length / size
    stretch = step if antialias and step > 1 else 1.0
    reach, shrink = stretch * (1 + cubic), 1 / stretch
    taps = min(math.ceil(2 * reach), count)
    starts, shares = np.empty(size, np.int64), np.empty((size, taps), np.float64)
    largest = 0.0
    for out in range(size):
        centre = start + (out + 0.5) * step
        first, total = min(max(int(centre - reach + 0.5), 0), count - taps), 0.0
        starts[out] = first
        for tap in range(taps):
            shares[out, tap] = _filter(abs((first + tap - centre + 0.5) * shrink), cubic)
            total += shares[out, tap]
        for tap in range(taps):
            shares[out, tap] /= total
            largest = shares[out, tap] if shares[out, tap] > largest else largest
    bits = PILLOW_BITS
    while like_torch and largest * (1 << bits) + 0.5 >= 1 << 15:  # torch's weights are int16.
        bits -= 1
    weights = np.empty((size, taps), np.int32)
    for out in range(size):
        for tap in range(taps):
            share = shares[out, tap] * (1 << bits)
            weights[out, tap] = share - 0.5 if share < 0 else share + 0.5
    return starts, weights, bits


_PASS = types.uint8[:, :, ::1](PIXELS, types.int64, *_TAPS, types.int64, types.int64)


@kernel(_PASS)
def blend_rows(
    pixels: Any, top: int, starts: Any, weights: Any, bits: int, left: int, width: int
) -> Any:
    """Blend the rows of `width` columns from `left` on. `pixels` begins at input `top`."""
    height, stride, taps = len(pixels), 3 * pixels.shape[1], weights.shape[1]
    fits = 0 <= left <= pixels.shape[1] - width and width >= LANES
    if not fits or starts[0] < top or starts[-1] + taps > top + height:
        raise IndexError
    out = np.empty((len(starts), width, 3), np.uint8)
    for y in range(len(starts)):
        at, row_weights = (starts[y] - top) * stride + 3 * left, weights[y]
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            weighted_sum(
                pixels, at + 3 * x, stride, row_weights, taps, bits, out, 3 * (y * width + x)
            )
    return out


@kernel(_PASS)
def blend_columns(
    pixels: Any, left: int, starts: Any, weights: Any, bits: int, top: int, height: int
) -> Any:
    """Blend the columns of `height` rows from `top` on. `pixels` begins at input `left`."""
    stride, taps, width = 3 * pixels.shape[1], weights.shape[1], max(len(starts), LANES)
    begin, end = 3 * (starts[0] - left), 3 * (starts[-1] - left + taps)
    if not 0 <= top <= len(pixels) - height or begin < 0 or end > stride or stride < LANES:
        raise IndexError
    out = np.empty((height, width, 3), np.uint8)
    strips, offsets = (
        np.empty((stride + 3 * width, LANES), np.uint8),
        np.empty((3, LANES), np.int64),
    )
    rows, out_rows, strip_rows, done = offsets[0], offsets[1], offsets[2], LANES * stride
    for y in range(0, height, LANES):
        for lane in range(LANES):
            row = min(y + lane, height - 1)
            rows[lane], out_rows[lane] = (top + row) * stride, 3 * width * row
            strip_rows[lane] = LANES * lane
        for byte in range(begin, end, LANES):
            at = min(byte, stride - LANES)
            transpose(pixels, at, rows, strips, LANES * at, strip_rows)
        for x in range(len(starts)):
            at, to = 3 * LANES * (starts[x] - left), done + 3 * LANES * x
            weighted_sum(strips, at, 3 * LANES, weights[x], taps, bits, strips, to)
        for byte in range(0, 3 * width, LANES):
            at = min(byte, 3 * width - LANES)
            transpose(strips, done + LANES * at, strip_rows, out, at, out_rows)
    return out


KERNELS = (_resize_weights, blend_rows, blend_columns)
