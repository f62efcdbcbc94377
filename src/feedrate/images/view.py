"""An image on its way through fused steps: a source, and all that is yet to be done to it."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from feedrate.images.deferred import Deferred
from feedrate.images.sources import Box, Padded, Picture, Pixels, Resized, Shortcuts, Source
from feedrate.images.writing import write

Form = Literal["pillow", "bytes", "floats", "normalised", "erased"]
"""What torchvision would have at this point: a Pillow image, or a tensor of uint8 or float32."""

UNCHANGED = np.array([1, 1, 1, 0, 0, 0], np.float32)


class View:
    """The window lies in the source as it is stored. Flips come last."""

    form: Form = "pillow"
    affine: NDArray[np.float32] = UNCHANGED
    is_wrapped = False
    """Whether the tensor is a `tv_tensors.Image`."""
    flip_rows = flip_columns = False
    top = left = 0
    hole: tuple[Box, NDArray[np.float32]] | None = None
    """What is erased in the end, and each channel's value there."""

    def __init__(self, source: Source, shortcuts: Shortcuts) -> None:
        self.source, self.height, self.width = source, source.height, source.width
        self._shortcuts = shortcuts

    @classmethod
    def of(cls, value: Any, shortcuts: Shortcuts) -> "View | None":
        """What a step that is not ours returned, if fused ones can go on from it."""
        if isinstance(value, Deferred) and value.view:
            return copy.copy(value.view)
        if isinstance(value, Image.Image):
            return (
                cls(Picture(value), shortcuts) if value.mode == "RGB" and all(value.size) else None
            )
        if type(value) not in (torch.Tensor, tv_tensors.Image) or value.dtype != torch.uint8:
            return None
        if value.ndim != 3 or len(value) != 3 or not value.is_cpu or not value.numel():
            return None
        view = cls(Pixels(value.numpy().transpose(1, 2, 0)), shortcuts)
        view.form, view.is_wrapped = "bytes", type(value) is tv_tensors.Image
        return view

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.affine is UNCHANGED else torch.float32

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.top += self.height - top - height if self.flip_rows else top
        self.left += self.width - left - width if self.flip_columns else left
        self.height, self.width = height, width

    def flip(self, *, rows: bool) -> None:
        self.flip_rows ^= rows
        self.flip_columns ^= not rows

    def resize(self, height: int, width: int, *, cubic: bool) -> None:
        if min(height, width) < 1:
            raise ValueError(f"cannot resize an image to {height} x {width} pixels")
        if (height, width) != (self.height, self.width):
            self._look_at(Resized(self.source, self._box(), height, width, cubic, self._shortcuts))

    def pad(self, margins: Sequence[int], mode: str = "constant", fill: Any = 0) -> None:
        left, top, right, bottom = margins
        if self.flip_columns:
            left, right = right, left
        if self.flip_rows:
            top, bottom = bottom, top
        if left or top or right or bottom:
            self._look_at(Padded(self.source, self._box(), (left, top, right, bottom), mode, fill))

    def write(self, out: NDArray[Any], channels_last: bool) -> None:
        """Into a flat array of `dtype`."""
        top, left, height, width = self.top, self.left, self.height, self.width
        pixels, y, x = self.source.patch(top, left, top + height, left + width)
        flips = self.flip_rows, self.flip_columns
        write(pixels, top - y, left - x, height, width, *flips, channels_last, self.affine, out)
        if self.hole:
            (y, x, rows, columns), fill = self.hole
            planes = out.reshape(3, height, width).transpose(1, 2, 0)
            image = out.reshape(height, width, 3) if channels_last else planes
            image[y : y + rows, x : x + columns] = fill

    def value(self, channels_last: bool) -> Any:
        """What torchvision's own steps would have returned."""
        if self.form == "pillow":
            return self.picture()
        if self.affine is not UNCHANGED and not channels_last:
            planes = np.empty((3, self.height, self.width), np.float32)
            self.write(planes.reshape(-1), channels_last)
            return self.wrap(torch.from_numpy(planes))
        rows = self._rows()
        rows = rows if rows.flags.c_contiguous and rows.flags.writeable else rows.copy()
        return self.wrap(torch.from_numpy(rows.transpose(2, 0, 1)))

    def picture(self) -> Image.Image:
        whole = (self.height, self.width) == (self.source.height, self.source.width)
        untouched = whole and not (self.flip_rows or self.flip_columns)
        return (untouched and self.source.original()) or Image.fromarray(self._rows())

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image) if self.is_wrapped else tensor

    def _rows(self) -> NDArray[Any]:
        top, left, height, width = self._box()
        if self.affine is UNCHANGED and not (self.flip_rows or self.flip_columns):
            pixels, y, x = self.source.patch(top, left, top + height, left + width)
            return pixels[top - y :, left - x :][:height, :width]
        rows = np.empty((height, width, 3), np.uint8 if self.affine is UNCHANGED else np.float32)
        self.write(rows.reshape(-1), channels_last=True)
        return rows

    def _box(self) -> Box:
        return Box(self.top, self.left, self.height, self.width)

    def _look_at(self, source: Source) -> None:
        self.source, self.height, self.width = source, source.height, source.width
        self.top = self.left = 0
