"""Lazy images, which make pixels only for the region that is asked for.

A resize or a padding wraps one lazy image in another. A request for a region runs back through that
chain, and each link asks the one before it for no more than it needs. The first link is often an
encoded file, from `decoding`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedrate.media.image.kernels.resize import resample

PixelArray = NDArray[np.uint8]
Patch = tuple[PixelArray, int, int]
"""Contiguous pixels (height x width x RGB), and their top and left in the whole image."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class LossyOptions(NamedTuple):
    """The opt-in speed-ups that change pixels. The defaults change none."""

    scaled_decoding: bool = False
    antialias: bool = True


class LazyImage:
    """An RGB image of known size, whose pixels may not exist yet."""

    height: int
    width: int
    is_encoded = False
    """Whether pixels are decoded on request: a part then costs less, and no memory is shared."""

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        """Return pixels that cover at least this region."""
        raise NotImplementedError

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, max_factor: float
    ) -> tuple[Patch, int]:
        """Return a patch shrunk by up to `max_factor` if that is cheaper, and the factor used."""
        return self.patch(top, left, bottom, right), 1

    def original(self) -> Image.Image | None:
        """Return the whole image with its metadata, or None if it has none."""
        return None


class ArrayImage(LazyImage):
    """Pixels in an array of height x width x RGB."""

    def __init__(self, array: PixelArray) -> None:
        self._array = array
        self.height, self.width, _ = array.shape

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        if self._array.flags.c_contiguous:
            return self._array, 0, 0
        return np.ascontiguousarray(self._array[top:bottom, left:right]), top, left


class PillowImage(LazyImage):
    """A decoded Pillow image in RGB."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.width, self.height = image.size

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        whole = (right - left, bottom - top) == self._image.size
        part = self._image if whole else self._image.crop((left, top, right, bottom))
        return np.asarray(part), top, left

    def original(self) -> Image.Image:
        return self._image


class ResizedImage(LazyImage):
    """A box of another image, resized."""

    def __init__(
        self, inner: LazyImage, box: Box, height: int, width: int, cubic: bool, lossy: LossyOptions
    ) -> None:
        self._inner, self._box, self._cubic, self._lossy = inner, box, cubic, lossy
        self.height, self.width = height, width

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        box, (scaled_decoding, antialias) = self._box, self._lossy
        if self._cubic:
            top, left, bottom, right = 0, 0, self.height, self.width
        low, high = _input_range(box.top, box.height, self.height, top, bottom)
        begin, end = _input_range(box.left, box.width, self.width, left, right)
        max_factor = min(box.height / self.height, box.width / self.width) if scaled_decoding else 1
        (pixels, y, x), factor = self._inner.reduced_patch(low, begin, high, end, max_factor)
        down = ((box.top - y) / factor, box.height / factor, self.height, top, bottom - top)
        across = ((box.left - x) / factor, box.width / factor, self.width, left, right - left)
        if self._cubic:
            return _bicubic(pixels, down, across), 0, 0
        return resample(pixels, down, across, antialias), top, left


def _input_range(start: int, length: int, size: int, first: int, end: int) -> tuple[int, int]:
    """Return the input pixels that outputs `first` to `end` depend on, along one axis."""
    step = length / size
    low, high = (first + 0.5) * step - max(step, 1), (end - 0.5) * step + max(step, 1)
    return start + max(math.floor(low), 0), start + min(math.ceil(high), length)


def _bicubic(pixels: PixelArray, *axes: tuple[float, float, int, int, int]) -> PixelArray:
    """Resize with Pillow, since its clipping between the two passes depends on its version."""
    rows, columns = (slice(round(start), round(start + length)) for start, length, *_ in axes)
    image = Image.fromarray(pixels[rows, columns])
    return np.asarray(image.resize((axes[1][2], axes[0][2]), Image.Resampling.BICUBIC))


class PaddedImage(LazyImage):
    """A box of another image, with margins on the left, top, right and bottom."""

    def __init__(
        self, inner: LazyImage, box: Box, margins: tuple[int, int, int, int], mode: str, fill: Any
    ) -> None:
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
        rows = self._source_indices(np.arange(top - self._top, bottom - self._top), height)
        columns = self._source_indices(np.arange(left - self._left, right - self._left), width)
        return pixels.take(rows, 0).take(columns, 1), top, left

    def _source_indices(self, indices: Any, length: int) -> Any:
        if self._mode == "edge" or length == 1:
            return indices.clip(0, length - 1)
        # "symmetric" repeats the pixel at the edge, and "reflect" does not.
        repeats = self._mode == "symmetric"
        period = 2 * length if repeats else 2 * length - 2
        indices %= period
        return np.minimum(indices, period - repeats - indices)
