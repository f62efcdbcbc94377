"""Affine warps with Pillow's coordinates, and gathering pixels by index.

The kernels move a pixel as four bytes. So their output has a spare byte at its end, and so has
their input, after one more pixel that holds the fill colour.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.kernels.simd import copy_pixel, interpolate
from feedrate.media.jit import BYTES, helper, kernel

Color = tuple[int, int, int]
NEAREST, BILINEAR, BICUBIC = 1, 2, 4
"""The interpolations, as the number of pixels that each reads along an axis."""
MAX_COORDINATE = 2**15
"""Pillow's nearest warp has 16 bits for whole pixels, and takes another path past them."""

_FRACTION_BITS = 16


def warp(
    pixels: NDArray[np.uint8],
    size: tuple[int, int],
    matrix: Sequence[float],
    interpolation: int,
    fill: Color,
) -> NDArray[np.uint8]:
    """Make an image of `size` rows and columns. `matrix` maps its x and y to those of `pixels`."""
    if interpolation != NEAREST:
        out = _interpolated(*_source(pixels, fill), *size, tuple(matrix), interpolation == BICUBIC)
        return _as_image(out, size)
    a, b, c, d, e, f = matrix
    if b == d == 0:
        return select(pixels, _stepped(f, e, size[0]), _stepped(c, a, size[1]), fill)
    by_row, by_column = (np.empty((2, length), np.int64) for length in size)
    for axis, (across, down, shift) in enumerate([(d, e, f), (a, b, c)]):
        start = _to_fixed(shift + across * 0.5 + down * 0.5)
        by_row[axis] = start + _to_fixed(down) * np.arange(size[0])
        by_column[axis] = _to_fixed(across) * np.arange(size[1])
    return _as_image(nearest(*_source(pixels, fill), by_row, by_column), size)


def select(
    pixels: NDArray[np.uint8], rows: NDArray[np.int64], columns: NDArray[np.int64], fill: Color
) -> NDArray[np.uint8]:
    """Take those rows and columns, with `fill` for any that lies outside."""
    by_row, by_column = np.zeros((2, len(rows)), np.int64), np.zeros((2, len(columns)), np.int64)
    by_row[0], by_column[1] = rows << _FRACTION_BITS, columns << _FRACTION_BITS
    return _as_image(nearest(*_source(pixels, fill), by_row, by_column), (len(rows), len(columns)))


def gather(pixels: NDArray[np.uint8], indices: NDArray[np.int32], fill: Color) -> NDArray[np.uint8]:
    """Take each output from the pixel with that row-major index, or `fill` where there is none."""
    return _as_image(_gathered(_source(pixels, fill)[0], indices.ravel()), indices.shape)


def _source(pixels: NDArray[np.uint8], fill: Color) -> tuple[NDArray[np.uint8], int, int]:
    height, width, _ = pixels.shape
    return np.concatenate([pixels.ravel(), np.array([*fill, 0], np.uint8)]), height, width


def _as_image(out: NDArray[np.uint8], size: tuple[int, ...]) -> NDArray[np.uint8]:
    return out[:-1].reshape(*size, 3)


def _to_fixed(value: float) -> int:
    return math.floor(value * (1 << _FRACTION_BITS) + 0.5)


def _stepped(shift: float, step: float, count: int) -> NDArray[np.int64]:
    """Return the input of each output of an axis that is only scaled, by Pillow's running sum."""
    steps = np.full(count, step)
    steps[0] = shift + step * 0.5
    inputs: NDArray[np.int64] = np.floor(steps.cumsum()).astype(np.int64)
    return inputs


@kernel(types.uint8[::1](BYTES, types.uint64, types.uint64, *[types.int64[:, ::1]] * 2))
def nearest(levels: Any, height: int, width: int, by_row: Any, by_column: Any) -> Any:
    """Take each output from the fixed-point y and x that are the sums of its row's and column's."""
    rows, columns = by_row.shape[1], by_column.shape[1]
    out = np.empty(3 * rows * columns + 1, np.uint8)
    for row in range(rows):
        row_y, row_x = by_row[0, row], by_row[1, row]
        for column in range(columns):
            y = np.uint64((row_y + by_column[0, column]) >> _FRACTION_BITS)
            x = np.uint64((row_x + by_column[1, column]) >> _FRACTION_BITS)
            index = np.int64(y * width + x if y < height and x < width else height * width)
            copy_pixel(levels, 3 * index, out, 3 * (row * columns + column))
    return out


@kernel(types.uint8[::1](BYTES, types.Array(types.int32, 1, "C", readonly=True)))
def _gathered(levels: Any, indices: Any) -> Any:
    out, fill = np.empty(3 * len(indices) + 1, np.uint8), len(levels) // 3 - 1
    for at in range(len(indices)):
        copy_pixel(levels, 3 * (indices[at] if 0 <= indices[at] < fill else fill), out, 3 * at)
    return out


@helper(_nrt=False, forceinline=True)
def _neighbours(position: float, size: int, stride: int) -> Any:
    """Return the offsets of four pixels around a position, and how far past the second it is."""
    below = np.floor(position - 0.5)
    at, last = int(below), size - 1
    a, b, c, d = max(at - 1, 0), max(at, 0), min(at + 1, last), min(at + 2, last)
    return (a * stride, b * stride, c * stride, d * stride), position - 0.5 - below


@kernel(
    types.uint8[::1](BYTES, *[types.int64] * 4, types.UniTuple(types.float64, 6), types.boolean)
)
def _interpolated(
    levels: Any, height: int, width: int, rows: int, columns: int, matrix: Any, cubic: bool
) -> Any:
    a, b, c, d, e, f = matrix
    out = np.empty(3 * rows * columns + 1, np.uint8)
    for row in range(rows):
        for column in range(columns):
            to = 3 * (row * columns + column)
            x = a * (column + 0.5) + b * (row + 0.5) + c
            y = d * (column + 0.5) + e * (row + 0.5) + f
            if not (0 <= x < width and 0 <= y < height):
                copy_pixel(levels, 3 * height * width, out, to)
                continue
            ys, down = _neighbours(y, height, 3 * width)
            xs, across = _neighbours(x, width, 3)
            if not cubic:
                interpolate(levels, ys[1:3], xs[1:3], (down, across), out, to)
            elif down == 0:  # A shear or a shift along one axis leaves the other's pixels in line.
                interpolate(levels, ys[1:2], xs, (down, across), out, to)
            elif across == 0:
                interpolate(levels, ys, xs[1:2], (down, across), out, to)
            else:
                interpolate(levels, ys, xs, (down, across), out, to)
    return out


KERNELS = (nearest, _gathered, _interpolated)
