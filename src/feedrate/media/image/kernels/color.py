"""Greys, blends, hue shifts and histograms, each with the arithmetic of one library."""

from typing import Any

import numpy as np
from numba import types

from feedrate.media.image.kernels.simd import multiply_add
from feedrate.media.jit import PIXELS, helper, kernel

PILLOW, TENSOR_V1, TENSOR_V2, SHARPNESS_V2 = range(4)
"""Whose arithmetic to repeat: Pillow's, or that of torchvision's v1 or v2 on a uint8 tensor.

v2 blends in another order when it sharpens.
"""

_IMAGE = types.uint8[:, :, ::1]
_F = np.float32


@helper(_nrt=False, forceinline=True)
def _to_level(value: Any) -> Any:
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@helper(_nrt=False, forceinline=True)
def _luma(levels: Any, at: int, arithmetic: int) -> Any:
    r, g, b = _F(levels[at]), _F(levels[at + 1]), _F(levels[at + 2])
    if arithmetic == PILLOW:  # Its sums are whole numbers below 2**24, so floats hold them.
        return np.int32((r * _F(19595) + g * _F(38470) + b * _F(7471) + _F(2**15)) * _F(2**-16))
    if arithmetic == TENSOR_V1:
        return np.int32(r * _F(0.2989) + g * _F(0.587) + b * _F(0.114))
    return np.int32(multiply_add(b, _F(0.114), multiply_add(g, _F(0.587), r * _F(0.2989))))


@kernel(types.float64(PIXELS, types.int64))
def mean_luma(pixels: Any, arithmetic: int) -> Any:
    levels, total = pixels.reshape(pixels.size), 0
    for x in range(len(levels) // 3):
        total += _luma(levels, 3 * x, arithmetic)
    return total / (len(levels) // 3)


@helper(_nrt=False, forceinline=True)
def _blend(level: Any, other: Any, factor: float, arithmetic: int) -> Any:
    share, rest = _F(factor), _F(1 - factor)
    if arithmetic == PILLOW:
        value = other + share * (level - other)
    elif arithmetic == TENSOR_V1:
        value = share * level + rest * other
    elif arithmetic == TENSOR_V2:
        value = multiply_add(other, rest, share * level)
    else:
        value = multiply_add(other - level, rest, level)
    return _to_level(value)


@kernel(_IMAGE(PIXELS, PIXELS, types.float64, types.int64))
def blend_images(pixels: Any, other: Any, factor: float, arithmetic: int) -> Any:
    """Return `factor * pixels + (1 - factor) * other`, clipped and rounded down."""
    blended = np.empty(pixels.shape, np.uint8)
    levels, others = pixels.reshape(pixels.size), other.reshape(pixels.size)
    out = blended.reshape(pixels.size)
    for x in range(len(out)):
        out[x] = _blend(_F(levels[x]), _F(others[x]), factor, arithmetic)
    return blended


@kernel(_IMAGE(PIXELS, types.float32, types.float64, types.int64))
def blend_with_level(pixels: Any, other: float, factor: float, arithmetic: int) -> Any:
    """Do as `blend_images` does, with an image that has the level `other` everywhere."""
    blended = np.empty(pixels.shape, np.uint8)
    levels, out = pixels.reshape(pixels.size), blended.reshape(pixels.size)
    for x in range(len(out)):
        out[x] = _blend(_F(levels[x]), other, factor, arithmetic)
    return blended


@helper(_nrt=False, forceinline=True)
def _blend_with_grey(levels: Any, factor: float, arithmetic: int, out: Any) -> None:
    for x in range(len(levels) // 3):
        luma = _F(_luma(levels, 3 * x, arithmetic))
        for channel in range(3):
            out[3 * x + channel] = _blend(_F(levels[3 * x + channel]), luma, factor, arithmetic)


@kernel(_IMAGE(PIXELS, types.float64, types.int64))
def blend_with_grey(pixels: Any, factor: float, arithmetic: int) -> Any:
    """Do as `blend_images` does, with each pixel's own luma. A factor of 0 gives the grey image."""
    blended = np.empty(pixels.shape, np.uint8)
    levels, out = pixels.reshape(pixels.size), blended.reshape(pixels.size)
    if arithmetic == TENSOR_V2:  # LLVM vectorises this case only in a loop of its own.
        _blend_with_grey(levels, factor, TENSOR_V2, out)
    else:
        _blend_with_grey(levels, factor, arithmetic, out)
    return blended


@helper(_nrt=False, forceinline=True)
def _extremes(r: Any, g: Any, b: Any) -> Any:
    high, low = (r, g) if r > g else (g, r)
    return b if b > high else high, b if b < low else low


@helper(_nrt=False, forceinline=True)
def _hue_parts(r: Any, g: Any, b: Any, high: Any, low: Any) -> Any:
    """Return the hue of the highest channel in sixths of a turn, and whether the pixel's is above.

    The third value is how far the middle channel lies from the highest towards the lowest.
    """
    base, before, after = (
        (_F(0), b, g) if r == high else (_F(2), r, b) if g == high else (_F(4), g, r)
    )
    rises = before == low
    return (
        base,
        rises,
        (high - (after if rises else before)) / (high - low if high > low else _F(1)),
    )


@helper(_nrt=False, forceinline=True)
def _write_sector(out: Any, at: int, sector: Any, high: Any, middle: Any, low: Any) -> None:
    """Write the three levels in the order that a sixth of the hue circle has. 6 is 0 again."""
    for channel, peak in enumerate((_F(0), _F(2), _F(4))):
        away = abs(sector + _F(0.5) - peak)
        level = (
            high
            if away < _F(1) or away > _F(5)
            else middle
            if away < _F(2) or away > _F(4)
            else low
        )
        out[at + channel] = np.int32(level)


@kernel(_IMAGE(PIXELS, types.int64))
def shift_hue_as_pillow(pixels: Any, shift: int) -> Any:
    """Convert to 8-bit HSV, add `shift` to the hue modulo 256, and convert back."""
    shifted = np.empty(pixels.shape, np.uint8)
    levels, out = pixels.reshape(pixels.size), shifted.reshape(pixels.size)
    for x in range(len(levels) // 3):
        r, g, b = _F(levels[3 * x]), _F(levels[3 * x + 1]), _F(levels[3 * x + 2])
        high, low = _extremes(r, g, b)
        base, rises, share = _hue_parts(r, g, b, high, low)
        sixths = base + _F(1) - share if rises else base - _F(1) + share
        turn = _F(sixths * (1 / 6) + (1.0 if sixths < 0 else 0.0))
        hue = _F(np.int32(np.int32(turn * 255.0) + shift) & 255) * _F(6)
        saturation = _F(np.int32((high - low) / (high if high > 0 else _F(1)) * _F(255)))
        sector = np.floor((hue + _F(0.5)) * _F(1 / 255))
        is_odd = sector == _F(1) or sector == _F(3) or sector == _F(5)
        part = hue - sector * _F(255) if is_odd else (sector + _F(1)) * _F(255) - hue
        # Pillow has doubles here. These floats round alike, for each of the 2**24 colours.
        middle = high - np.floor(high * (saturation * part) * _F(1 / 255**2) + _F(0.5))
        lowest = high - np.floor(high * saturation * _F(1 / 255) + _F(0.5))
        _write_sector(out, 3 * x, sector, high, middle, lowest)
    return shifted


@kernel(_IMAGE(PIXELS, types.float32))
def shift_hue_as_v2(pixels: Any, shift: float) -> Any:
    """Convert to HSV in floats, add `shift` turns to the hue, and convert back."""
    shifted = np.empty(pixels.shape, np.uint8)
    levels, out = pixels.reshape(pixels.size), shifted.reshape(pixels.size)
    one, unit, white = _F(1), _F(1 / 255), _F(255.999)
    for x in range(len(levels) // 3):
        r, g, b = _F(levels[3 * x]), _F(levels[3 * x + 1]), _F(levels[3 * x + 2])
        r, g, b = r * unit, g * unit, b * unit
        high, low = _extremes(r, g, b)
        base, rises, share = _hue_parts(r, g, b, high, low)
        turn = (base + one - share if rises else base + share - one) * _F(1 / 6) + one
        turn = (turn - one if turn >= one else turn) + shift
        turn = turn + one if turn < 0 else turn - one if turn >= one else turn
        saturation, sector = (high - low) / (high if high > 0 else one), np.floor(turn * _F(6))
        drop = saturation * (turn * _F(6) - sector)
        is_odd = sector == _F(1) or sector == _F(3) or sector == _F(5)
        middle = (one - drop if is_odd else drop + (one - saturation)) * high
        lowest = (one - saturation) * high
        _write_sector(out, 3 * x, sector, high * white, middle * white, lowest * white)
    return shifted


@kernel(types.int64[:, ::1](PIXELS))
def histogram(pixels: Any) -> Any:
    """Count each channel's 256 levels."""
    counts, levels = np.zeros((3, 256), np.int64), pixels.reshape(pixels.size)
    for x in range(len(levels) // 3):
        for channel in range(3):
            counts[channel, levels[3 * x + channel]] += 1
    return counts
