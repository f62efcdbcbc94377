"""An image between fused steps: a lazy image, and the operations that are still to be applied.

Fused steps only edit a `PendingImage`. Nothing is decoded until its pixels are written, so the
decoder learns how little it has to make.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from feedrate.media.image.kernels.warp import Color
from feedrate.media.image.kernels.write_image import write_image, write_looked_up
from feedrate.media.image.lazy import (
    Box,
    CachedImage,
    FilteredImage,
    LazyImage,
    LossyOptions,
    PaddedImage,
    PillowImage,
    PixelArray,
    ResizedImage,
    ResizeMethod,
)

Form = Literal["pillow", "uint8", "float32", "normalised", "erased"]
"""What torchvision would hold at this point: a Pillow image, or a tensor at one of four stages."""
Filter = Callable[[PixelArray], PixelArray]
"""Makes new pixels from a whole image's, which it must not change."""

IDENTITY = np.array([1, 1, 1, 0, 0, 0], np.float32)
"""The affine map that changes nothing: a factor for each channel, then an offset for each."""
_MAX_DEPTH = 32  # A longer chain of lazy images is computed in parts, to spare Python's stack.


class PendingImage:
    """A window of a lazy image, to be flipped, looked up, scaled and erased, in that order.

    `top` and `left` are in the coordinates of the unflipped source.
    """

    form: Form = "pillow"
    table: PixelArray | None = None
    """The new value of each of the 256 levels of each channel."""
    affine: NDArray[np.float32] = IDENTITY
    is_tv_tensor = False
    """Whether the tensor is a `tv_tensors.Image`."""
    flip_rows = flip_columns = False
    top = left = _depth = 0
    erased: tuple[tuple[Box, NDArray[np.float32]], ...] = ()
    """The boxes to erase, each with values that broadcast to channels x height x width."""

    def __init__(self, source: LazyImage, lossy: LossyOptions) -> None:
        self.source, self.height, self.width = source, source.height, source.width
        self.lossy, self._origin = lossy, source

    def copy(self) -> "PendingImage":
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def replace_with(self, other: "PendingImage") -> None:
        self.__dict__ = other.__dict__.copy()

    @property
    def box(self) -> Box:
        return Box(self.top, self.left, self.height, self.width)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.affine is IDENTITY else torch.float32

    def for_each_frame(self, edit: Callable[["PendingImage"], None]) -> None:
        """Make an edit that reads the pixels. A video's clip makes it to each of its frames."""
        edit(self)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.top += self.height - top - height if self.flip_rows else top
        self.left += self.width - left - width if self.flip_columns else left
        self.height, self.width = height, width

    def flip(self, *, rows: bool) -> None:
        self.flip_rows ^= rows
        self.flip_columns ^= not rows

    def resize(self, height: int, width: int, *, cubic: bool) -> None:
        """Resize to a positive size."""
        if (height, width) != (self.height, self.width):
            self._apply_table()
            method = ResizeMethod(cubic, self.form != "pillow", self.lossy)
            self._wrap(CachedImage(ResizedImage(self.source, self.box, height, width, method)))

    def pad(self, margins: Sequence[int], mode: str = "constant", fill: Color = (0, 0, 0)) -> None:
        left, top, right, bottom = margins
        if self.flip_columns:
            left, right = right, left
        if self.flip_rows:
            top, bottom = bottom, top
        if left or top or right or bottom:
            self._apply_table()
            self._wrap(PaddedImage(self.source, self.box, (left, top, right, bottom), mode, fill))

    def look_up(self, table: PixelArray) -> None:
        """Replace each level by its entry in one table of 256, or in its channel's own."""
        table = table.reshape(-1, 256)
        if self.table is not None:
            self.table = np.take_along_axis(table, self.table, 1)
        else:
            self.table = table.repeat(3 // len(table), 0)

    def filter(self, function: Filter) -> None:
        """Apply a function that keeps the size, and gives the same before a flip as after it."""
        flips, self.flip_rows, self.flip_columns = (self.flip_rows, self.flip_columns), False, False
        self.warp(function, self.height, self.width)
        self.flip_rows, self.flip_columns = flips

    def warp(self, function: Filter, height: int, width: int) -> None:
        """Apply any function that gives an image of this size."""
        before = self.copy()
        self.table, self.flip_rows, self.flip_columns = None, False, False
        self._wrap(FilteredImage(height, width, lambda: function(before.pixels())))

    def pixels(self) -> PixelArray:
        """Return the levels as they are now, which the caller must not change."""
        top, left, height, width = self.box
        if self.table is None and not (self.flip_rows or self.flip_columns):
            pixels, y, x = self.source.patch(top, left, top + height, left + width)
            return np.ascontiguousarray(pixels[top - y :, left - x :][:height, :width])
        pixels = np.empty((height, width, 3), np.uint8)
        self.write(pixels.reshape(-1), channels_last=True)
        return pixels

    def levels(self) -> "PendingImage":
        """Return the image as it is before it is scaled and erased."""
        twin = self.copy()
        twin.affine, twin.erased = IDENTITY, ()
        return twin

    def write(self, out: NDArray[Any], channels_last: bool) -> None:
        """Apply everything that is pending, into a flat array of `dtype`."""
        top, left, height, width, affine = self.top, self.left, self.height, self.width, self.affine
        pixels, y, x = self.source.patch(top, left, top + height, left + width)
        window = pixels, top - y, left - x, height, width, self.flip_rows, self.flip_columns
        if self.table is None:
            write_image(*window, channels_last, affine, out)
        elif affine is IDENTITY:
            write_looked_up(*window, channels_last, self.table, out)
        else:
            table = self.table * affine[:3, None] + affine[3:, None]
            write_looked_up(*window, channels_last, table, out)
        for (y, x, rows, columns), values in self.erased:
            self._planes(out, channels_last)[:, y : y + rows, x : x + columns] = values

    def materialize(self, channels_last: bool) -> Any:
        """Return what torchvision's own steps would have returned."""
        if self.form == "pillow":
            return self.to_pillow()
        is_bytes = self.affine is IDENTITY
        out = np.empty(3 * self.height * self.width, np.uint8 if is_bytes else np.float32)
        self.write(out, channels_last := channels_last or is_bytes)
        return self.wrap(torch.from_numpy(self._planes(out, channels_last)))

    @property
    def pillow_source(self) -> Image.Image | None:
        """The Pillow image of which this is only a crop, perhaps flipped, if there is one."""
        inner = self.source.inner if isinstance(self.source, CachedImage) else self.source
        return inner.original() if isinstance(inner, PillowImage) and self.table is None else None

    def to_pillow(self) -> Image.Image:
        """Return a new Pillow image, with the `info` of the one that the steps began with."""
        if (whole := self.pillow_source) is None:
            image = Image.fromarray(self.pixels())
            image.info = self._origin.metadata()
            return image
        top, left, height, width = self.box  # Pillow's own crop and flips spare two conversions.
        image = whole.crop((left, top, left + width, top + height))
        if self.flip_rows:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip_columns else image

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image) if self.is_tv_tensor else tensor

    def _planes(self, flat: NDArray[Any], channels_last: bool) -> NDArray[Any]:
        if channels_last:
            return flat.reshape(self.height, self.width, 3).transpose(2, 0, 1)
        return flat.reshape(3, self.height, self.width)

    def _apply_table(self) -> None:
        if self.table is not None:
            self.filter(lambda pixels: pixels)

    def _wrap(self, source: LazyImage) -> None:
        """Go on with a lazy image that reads the present window."""
        self.source.expect(self.box)
        self.source, self.height, self.width = source, source.height, source.width
        self.top = self.left = 0
        self._depth += 1
        if self._depth % _MAX_DEPTH == 0:
            source.patch(0, 0, self.height, self.width)
