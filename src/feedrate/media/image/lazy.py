"""Lazy images, which make pixels only for the region that is asked for.

A resize, a padding or a filter wraps one lazy image in another. A request for a region runs back
through that chain, and each link asks the one before it for no more than it needs. The first link
is often an encoded file, from `decoding`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from packaging.version import Version
from PIL import Image

from feedrate.media.image.kernels import warp
from feedrate.media.image.kernels.resample import Taps, resample, resize_taps

PixelArray = NDArray[np.uint8]
Patch = tuple[PixelArray, int, int]
"""Contiguous pixels (height x width x RGB), and their top and left in the whole image."""

_PILLOW = Version(PIL.__version__).release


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

    def metadata(self) -> dict[Any, Any]:
        """Return what Pillow's `info` would hold."""
        return dict(original.info) if (original := self.original()) else {}

    def expect(self, box: Box) -> None:
        """Note that pixels of this box will be asked for."""

    def reserved(self, box: Box) -> contextlib.AbstractContextManager[None]:
        """Note that, within the block, any parts of this box may be asked for without notice."""
        return contextlib.nullcontext()


class ArrayImage(LazyImage):
    """Pixels in an array of height x width x RGB."""

    def __init__(self, array: PixelArray) -> None:
        self._array = array
        self.height, self.width, _ = array.shape

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        if self._array.flags.c_contiguous:
            return self._array, 0, 0
        # For a tensor's planes, this is several times as fast as one copy of the whole.
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        for channel in range(3):
            pixels[..., channel] = self._array[top:bottom, left:right, channel]
        return pixels, top, left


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


class CachedImage(LazyImage):
    """Makes another image's pixels once, however many crops of it there are."""

    def __init__(self, inner: LazyImage) -> None:
        self.inner, self.height, self.width = inner, inner.height, inner.width
        self._expected: list[Box] = []
        self._reserved: list[Box] = []
        self._patch: Patch | None = None
        self._region = (0, 0, 0, 0)

    def expect(self, box: Box) -> None:
        self._expected.append(box)

    @contextlib.contextmanager
    def reserved(self, box: Box) -> Iterator[None]:
        self._reserved.append(box)
        try:
            yield
        finally:
            self._reserved.pop()

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        low, begin, high, end = self._region
        if self._patch and low <= top and begin <= left and bottom <= high and right <= end:
            return self._patch
        boxes = [Box(0, 0, self.height, self.width)] if self._patch else self._other_readers()
        for y, x, height, width in boxes:
            top, left = min(top, y), min(left, x)
            bottom, right = max(bottom, y + height), max(right, x + width)
        self._patch = self.inner.patch(top, left, bottom, right)
        self._region = top, left, bottom, right
        return self._patch

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, max_factor: float
    ) -> tuple[Patch, int]:
        if self._patch or self._other_readers():
            return self.patch(top, left, bottom, right), 1
        return self.inner.reduced_patch(top, left, bottom, right, max_factor)

    def _other_readers(self) -> list[Box]:
        """Return the boxes to make too. A lone reader's request is closer than its own box."""
        return self._reserved + (self._expected if len(self._expected) > 1 else [])

    def metadata(self) -> dict[Any, Any]:
        return self.inner.metadata()


class FilteredImage(LazyImage):
    """An image that a function makes, all at once."""

    def __init__(self, height: int, width: int, make: Callable[[], PixelArray]) -> None:
        self.height, self.width, self._make = height, width, make
        self._pixels: PixelArray | None = None

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        if self._pixels is None:
            self._pixels = self._make()
        return self._pixels, 0, 0


class ResizeMethod(NamedTuple):
    cubic: bool
    like_torch: bool
    """Whether to round as torch does for a uint8 tensor, and not as Pillow does."""
    lossy: LossyOptions


class ResizedImage(LazyImage):
    """A box of another image, resized."""

    def __init__(
        self, inner: LazyImage, box: Box, height: int, width: int, method: ResizeMethod
    ) -> None:
        self._inner, self._box, self._method = inner, box, method
        self.height, self.width = height, width

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        (y, x, height, width), factor, patch = self._box, 1, None
        max_factor = min(height / self.height, width / self.width)
        if self._method.lossy.scaled_decoding and max_factor >= 2:
            (pixels, low, begin), factor = self._inner.reduced_patch(
                y, x, y + height, x + width, max_factor
            )
            patch, y, x = (pixels, 0, 0), y - low, x - begin
        down = self._taps(y / factor, height / factor, self.height, top, bottom)
        across = self._taps(x / factor, width / factor, self.width, left, right)
        (low, high), (begin, end) = down.span, across.span
        patch = patch or self._inner.patch(low, begin, high, end)
        return resample(*patch, down, across, rows_first=self._is_rows_first()), top, left

    def _taps(self, start: float, length: float, size: int, first: int, end: int) -> Taps:
        cubic, like_torch, lossy = self._method
        antialias = cubic or lossy.antialias
        origin, part = divmod(start, 1)
        taps = resize_taps(
            part, length, size, cubic=cubic, antialias=antialias, like_torch=like_torch
        )
        return taps.outputs(first, end, int(origin))

    def _is_rows_first(self) -> bool:
        """Choose the order of the two passes as the library does, since it rounds between them."""
        _, _, height, width = self._box
        if self._method.like_torch or height <= self.height or _PILLOW < (12, 2):
            return False
        if _PILLOW < (13,):
            return height > 100 * width
        return height - self.height > 2 * (width - self.width)


class PaddedImage(LazyImage):
    """A box of another image, with margins on the left, top, right and bottom."""

    def __init__(
        self,
        inner: LazyImage,
        box: Box,
        margins: tuple[int, int, int, int],
        mode: str,
        fill: warp.Color,
    ) -> None:
        self._inner, self._box, self._mode, self._fill = inner, box, mode, fill
        self._left, self._top, right, bottom = margins
        self.height, self.width = box.height + self._top + bottom, box.width + self._left + right

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        y, x, height, width = self._box
        rows = y + self._source_indices(np.arange(top - self._top, bottom - self._top), height)
        columns = x + self._source_indices(np.arange(left - self._left, right - self._left), width)
        region = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
        pixels, y, x = self._inner.patch(*map(int, region))
        if self._mode != "constant":
            return warp.select(pixels, rows - y, columns - x, self._fill), top, left
        padded = np.empty((len(rows), len(columns), 3), np.uint8)
        padded[:] = np.full((len(columns), 3), self._fill, np.uint8)  # Whole rows copy quickly.
        inside = padded[
            max(self._top - top, 0) : max(self._top + height - top, 0),
            max(self._left - left, 0) : max(self._left + width - left, 0),
        ]
        inside[:] = pixels[rows[0] - y :, columns[0] - x :][: len(inside), : inside.shape[1]]
        return padded, top, left

    def _source_indices(self, indices: Any, length: int) -> Any:
        if self._mode in ("edge", "constant") or length == 1:
            return indices.clip(0, length - 1)
        # "symmetric" repeats the pixel at the edge, and "reflect" does not.
        repeats = self._mode == "symmetric"
        period = 2 * length if repeats else 2 * length - 2
        indices %= period
        return np.minimum(indices, period - repeats - indices)
