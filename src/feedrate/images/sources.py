"""Images whose pixels are made only when asked for, and only where."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedrate.images.resampling import resample

Array = NDArray[np.uint8]
Patch = tuple[Array, int, int]
"""Contiguous rows, columns and RGB; and the top and left at which they lie in the whole."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Shortcuts(NamedTuple):
    """What is faster, and gives other pixels."""

    scaled_decoding: bool = False
    antialias: bool = True


class Source:
    height: int
    width: int
    is_encoded = False
    """Whether a part costs less than the whole, and no two who ask share any pixels."""

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        """At least that region."""
        raise NotImplementedError

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, most: float
    ) -> tuple[Patch, int]:
        """The same, made smaller by a factor of up to `most` if that is cheaper; and the factor."""
        return self.patch(top, left, bottom, right), 1

    def original(self) -> Image.Image | None:
        """All of it with its metadata, if it has any."""
        return None


class Pixels(Source):
    def __init__(self, array: Array) -> None:
        self._array = array
        self.height, self.width, _ = array.shape

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        if self._array.flags.c_contiguous:
            return self._array, 0, 0
        return np.ascontiguousarray(self._array[top:bottom, left:right]), top, left


class Picture(Source):
    """An RGB image of Pillow's."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.width, self.height = image.size

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        whole = (right - left, bottom - top) == self._image.size
        part = self._image if whole else self._image.crop((left, top, right, bottom))
        return np.asarray(part), top, left

    def original(self) -> Image.Image:
        return self._image


class Resized(Source):
    def __init__(
        self, inner: Source, box: Box, height: int, width: int, cubic: bool, shortcuts: Shortcuts
    ) -> None:
        self._inner, self._box, self._cubic, self._shortcuts = inner, box, cubic, shortcuts
        self.height, self.width = height, width

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        box, (scaled_decoding, antialias) = self._box, self._shortcuts
        if self._cubic:
            top, left, bottom, right = 0, 0, self.height, self.width
        low, high = _inputs(box.top, box.height, self.height, top, bottom)
        begin, end = _inputs(box.left, box.width, self.width, left, right)
        most = min(box.height / self.height, box.width / self.width) if scaled_decoding else 1
        (pixels, y, x), factor = self._inner.reduced_patch(low, begin, high, end, most)
        down = ((box.top - y) / factor, box.height / factor, self.height, top, bottom - top)
        across = ((box.left - x) / factor, box.width / factor, self.width, left, right - left)
        if self._cubic:
            return _bicubic(pixels, down, across), 0, 0
        return resample(pixels, down, across, antialias), top, left


def _inputs(start: int, length: int, size: int, first: int, end: int) -> tuple[int, int]:
    step = length / size
    low, high = (first + 0.5) * step - max(step, 1), (end - 0.5) * step + max(step, 1)
    return start + max(math.floor(low), 0), start + min(math.ceil(high), length)


def _bicubic(pixels: Array, *axes: tuple[float, float, int, int, int]) -> Array:
    """By Pillow. It clips overshoot between two passes, whose order depends on its version."""
    rows, columns = (slice(round(start), round(start + length)) for start, length, *_ in axes)
    image = Image.fromarray(pixels[rows, columns])
    return np.asarray(image.resize((axes[1][2], axes[0][2]), Image.Resampling.BICUBIC))


class Padded(Source):
    def __init__(
        self, inner: Source, box: Box, margins: tuple[int, int, int, int], mode: str, fill: Any
    ) -> None:
        """The margins are the left, top, right and bottom ones."""
        self._inner, self._box, self._mode, self._fill = inner, box, mode, fill
        self._left, self._top, right, bottom = margins
        self.height, self.width = box.height + self._top + bottom, box.width + self._left + right

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        y, x, height, width = self._box
        pixels, low, begin = self._inner.patch(y, x, y + height, x + width)
        pixels = pixels[y - low : y - low + height, x - begin : x - begin + width]
        if self._mode == "constant":
            whole = np.full((self.height, self.width, 3), self._fill, np.uint8)
            whole[self._top : self._top + height, self._left : self._left + width] = pixels
            return whole, 0, 0
        rows = self._folded(np.arange(top - self._top, bottom - self._top), height)
        columns = self._folded(np.arange(left - self._left, right - self._left), width)
        return pixels.take(rows, 0).take(columns, 1), top, left

    def _folded(self, places: Any, length: int) -> Any:
        if self._mode == "edge" or length == 1:
            return places.clip(0, length - 1)
        # "symmetric" repeats the pixel at the edge, and "reflect" does not.
        repeats = self._mode == "symmetric"
        period = 2 * length if repeats else 2 * length - 2
        places %= period
        return np.minimum(places, period - repeats - places)
