"""The three blurs of the transforms: torchvision's Gaussian, Pillow's, and sharpening's own."""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.kernels.resample import Taps, blend_columns, blend_rows
from feedrate.media.jit import PIXELS, helper, kernel

_IMAGE = types.uint8[:, :, ::1]
_REACH = 5.5  # Past so many standard deviations, a weight is below a float's precision.
_BOX_BITS, _BOX_PASSES = 24, 3


def gaussian_weights(size: int, sigma: float) -> NDArray[np.float32]:
    """Return the weights of a Gaussian kernel of `size` taps, from its middle outwards."""
    reach = min(size // 2, int(_REACH * sigma))
    weights = [math.exp(-0.5 * (distance / sigma) ** 2) for distance in range(reach + 1)]
    return np.array(weights, np.float32) / np.float32(2 * sum(weights) - 1)


@helper(_nrt=False)
def _add_pair(total: Any, before: Any, after: Any, weight: float) -> None:
    for x in range(len(total)):
        total[x] += weight * (np.float32(before[x]) + np.float32(after[x]))


@kernel(_IMAGE(PIXELS, types.float32[::1], types.float32[::1]))
def gaussian(pixels: Any, down: Any, across: Any) -> Any:
    """Blur with two `gaussian_weights`, and reflect the image at its edges."""
    height, width, reach = len(pixels), pixels.shape[1], len(across) - 1
    if len(down) > height or reach >= width:
        raise IndexError
    length, margin = 3 * width, 3 * reach
    rows, out = pixels.reshape(height, length), np.empty((height, length), np.uint8)
    padded, total = np.empty(length + 2 * margin, np.float32), np.empty(length, np.float32)
    line = padded[margin : margin + length]
    for y in range(height):
        row, out_row = rows[y], out[y]
        for x in range(length):
            line[x] = down[0] * np.float32(row[x])
        for tap in range(1, len(down)):
            below = height - 1 - abs(height - 1 - y - tap)
            _add_pair(line, rows[abs(y - tap)], rows[below], down[tap])
        for step in range(3, margin + 1, 3):
            for channel in range(3):
                padded[margin - step + channel] = line[step + channel]
                padded[margin + length - 3 + step + channel] = line[length - 3 - step + channel]
        for x in range(length):
            total[x] = across[0] * line[x] + np.float32(0.5)
        for tap in range(1, reach + 1):
            _add_pair(total, padded[margin - 3 * tap :], padded[margin + 3 * tap :], across[tap])
        for x in range(length):
            out_row[x] = np.int32(total[x])
    return out.reshape(height, width, 3)


def box_gaussian(pixels: NDArray[np.uint8], sigma: float) -> NDArray[np.uint8]:
    """Blur as Pillow does: with three passes of an extended box along each axis."""
    height, width, _ = pixels.shape
    box = _box_weights(sigma)
    down, across = _clamped_taps(box, height), _clamped_taps(box, width)
    for _ in range(_BOX_PASSES):
        pixels = blend_columns(pixels, 0, *across, 0, height)
    for _ in range(_BOX_PASSES):
        pixels = blend_rows(pixels, 0, *down, 0, width)
    return pixels


def _box_weights(sigma: float) -> list[int]:
    """Return the extended box (Gwosdek et al., 2011) for a deviation, in Pillow's precision."""
    single = np.float32
    variance = single(sigma) * single(sigma) / single(_BOX_PASSES)
    whole = single((float(single(math.sqrt(12 * float(variance) + 1))) - 1) // 2)
    one, two = single(1), single(2)
    excess = (two * whole + one) * (whole * (whole + one) - single(3) * variance)
    radius = whole + excess / (single(6) * (variance - (whole + one) * (whole + one)))
    count, inner = 2 * int(radius) + 1, int(single(1 << _BOX_BITS) / (radius * two + one))
    outer = ((1 << _BOX_BITS) - count * inner) // 2
    return [outer, *[inner] * count, outer]


def _clamped_taps(weights: list[int], size: int) -> Taps:
    """Centre `weights` on each of `size` pixels. The pixel at an edge stands for those past it."""
    taps, firsts = min(len(weights), size), np.arange(size) - len(weights) // 2
    starts = np.maximum(np.minimum(firsts, size - taps), 0)
    sums = np.cumsum([0, *weights], dtype=np.int32)
    sums_before = sums.take((starts - firsts)[:, None] + np.arange(taps + 1), mode="clip")
    sums_before[:, 0], sums_before[:, -1] = 0, sums[-1]
    return Taps(starts, sums_before[:, 1:] - sums_before[:, :-1], _BOX_BITS)


@kernel(_IMAGE(PIXELS))
def smooth(pixels: Any) -> Any:
    """Average each inner pixel, counted five times, with its eight neighbours."""
    height, length = len(pixels), 3 * pixels.shape[1]
    smoothed, sums = pixels.copy(), np.empty(length, np.int16)
    rows, out = pixels.reshape(height, length), smoothed.reshape(height, length)
    for y in range(1, height - 1):
        above, row, below, out_row = rows[y - 1], rows[y], rows[y + 1], out[y]
        for x in range(length):
            sums[x] = above[x] + row[x] + below[x]
        for x in range(length - 6):
            total = np.int16(sums[x] + sums[x + 3] + sums[x + 6] + 4 * np.int16(row[x + 3]))
            out_row[x + 3] = np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5))
    return smoothed
