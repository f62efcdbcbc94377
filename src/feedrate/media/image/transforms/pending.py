"""An image between fused steps: a lazy image, and the operations that are still to be applied.

Fused steps only edit a `PendingImage`. Any other step gets it as a `DeferredPillowImage`, which
decodes when the step first looks at pixels. A user's step that only crops and flips therefore still
leaves the rest of a JPEG undecoded.
"""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from feedrate.media.image.kernels.write_image import write_image
from feedrate.media.image.lazy import (
    ArrayImage,
    Box,
    LazyImage,
    LossyOptions,
    PaddedImage,
    PillowImage,
    ResizedImage,
)

Form = Literal["pillow", "uint8", "float32", "normalised", "erased"]
"""What torchvision would hold at this point: a Pillow image, or a tensor at one of four stages."""

IDENTITY = np.array([1, 1, 1, 0, 0, 0], np.float32)
"""The affine map that changes nothing: a factor for each channel, then an offset for each."""


class PendingImage:
    """A window of a lazy image, to be flipped, scaled by `affine` and erased, in that order.

    `top` and `left` are in the coordinates of the unflipped source.
    """

    form: Form = "pillow"
    affine: NDArray[np.float32] = IDENTITY
    is_tv_tensor = False
    """Whether the tensor is a `tv_tensors.Image`."""
    flip_rows = flip_columns = False
    top = left = 0
    erased: tuple[Box, NDArray[np.float32]] | None = None
    """The box to erase, and the fill value of each channel."""

    def __init__(self, source: LazyImage, lossy: LossyOptions) -> None:
        self.source, self.height, self.width = source, source.height, source.width
        self._lossy = lossy

    @classmethod
    def of(cls, value: Any, lossy: LossyOptions) -> "PendingImage | None":
        """Wrap an unfused step's result, or return None if fused steps cannot continue from it."""
        if isinstance(value, DeferredPillowImage) and value.pending:
            return copy.copy(value.pending)
        if isinstance(value, Image.Image):
            return (
                cls(PillowImage(value), lossy) if value.mode == "RGB" and all(value.size) else None
            )
        if type(value) not in (torch.Tensor, tv_tensors.Image) or value.dtype != torch.uint8:
            return None
        if value.ndim != 3 or len(value) != 3 or not value.is_cpu or not value.numel():
            return None
        pending = cls(ArrayImage(value.numpy().transpose(1, 2, 0)), lossy)
        pending.form, pending.is_tv_tensor = "uint8", type(value) is tv_tensors.Image
        return pending

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.affine is IDENTITY else torch.float32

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
            self._replace_source(
                ResizedImage(self.source, self._box(), height, width, cubic, self._lossy)
            )

    def pad(self, margins: Sequence[int], mode: str = "constant", fill: Any = 0) -> None:
        left, top, right, bottom = margins
        if self.flip_columns:
            left, right = right, left
        if self.flip_rows:
            top, bottom = bottom, top
        if left or top or right or bottom:
            self._replace_source(
                PaddedImage(self.source, self._box(), (left, top, right, bottom), mode, fill)
            )

    def write(self, out: NDArray[Any], channels_last: bool) -> None:
        """Apply everything that is pending, into a flat array of `dtype`."""
        top, left, height, width = self.top, self.left, self.height, self.width
        pixels, y, x = self.source.patch(top, left, top + height, left + width)
        flips = self.flip_rows, self.flip_columns
        write_image(
            pixels, top - y, left - x, height, width, *flips, channels_last, self.affine, out
        )
        if self.erased:
            (y, x, rows, columns), fill = self.erased
            planes = out.reshape(3, height, width).transpose(1, 2, 0)
            image = out.reshape(height, width, 3) if channels_last else planes
            image[y : y + rows, x : x + columns] = fill

    def materialize(self, channels_last: bool) -> Any:
        """Return what torchvision's own steps would have returned."""
        if self.form == "pillow":
            return self.to_pillow()
        if self.affine is not IDENTITY and not channels_last:
            planes = np.empty((3, self.height, self.width), np.float32)
            self.write(planes.reshape(-1), channels_last)
            return self.wrap(torch.from_numpy(planes))
        rows = self._rows()
        rows = rows if rows.flags.c_contiguous and rows.flags.writeable else rows.copy()
        return self.wrap(torch.from_numpy(rows.transpose(2, 0, 1)))

    def to_pillow(self) -> Image.Image:
        whole = (self.height, self.width) == (self.source.height, self.source.width)
        untouched = whole and not (self.flip_rows or self.flip_columns)
        return (untouched and self.source.original()) or Image.fromarray(self._rows())

    def wrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image) if self.is_tv_tensor else tensor

    def _rows(self) -> NDArray[Any]:
        top, left, height, width = self._box()
        if self.affine is IDENTITY and not (self.flip_rows or self.flip_columns):
            pixels, y, x = self.source.patch(top, left, top + height, left + width)
            return pixels[top - y :, left - x :][:height, :width]
        rows = np.empty((height, width, 3), np.uint8 if self.affine is IDENTITY else np.float32)
        self.write(rows.reshape(-1), channels_last=True)
        return rows

    def _box(self) -> Box:
        return Box(self.top, self.left, self.height, self.width)

    def _replace_source(self, source: LazyImage) -> None:
        self.source, self.height, self.width = source, source.height, source.width
        self.top = self.left = 0


class DeferredPillowImage(Image.Image):
    """A Pillow image that is decoded on first use. Pillow reaches all pixels through `im`."""

    pending: "PendingImage | None" = None
    """The image that this one stands for, until it is decoded."""
    _info: dict[Any, Any]

    @classmethod
    def of(cls, pending: PendingImage) -> "DeferredPillowImage":
        image = cls()
        image._mode, image._size, image.pending = "RGB", (pending.width, pending.height), pending
        return image

    @property
    def info(self) -> dict[Any, Any]:
        self._decode()
        return self._info

    @info.setter
    def info(self, value: dict[Any, Any]) -> None:
        self._decode()
        self._info = value

    @property
    def im(self) -> Any:
        self._decode()
        return self._im

    @im.setter
    def im(self, value: Any) -> None:
        self._im, self.pending = value, None

    def crop(self, box: Any = None) -> Image.Image:
        if self.pending and box is not None:
            left, top, right, bottom = (round(float(edge)) for edge in box)
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                pending = copy.copy(self.pending)
                pending.crop(top, left, bottom - top, right - left)
                return DeferredPillowImage.of(pending)
        return super().crop(box)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        rows = method == Image.Transpose.FLIP_TOP_BOTTOM
        if not (self.pending and (rows or method == Image.Transpose.FLIP_LEFT_RIGHT)):
            return super().transpose(method)
        pending = copy.copy(self.pending)
        pending.flip(rows=rows)
        return DeferredPillowImage.of(pending)

    def _decode(self) -> None:
        if self.pending:
            image = self.pending.to_pillow()
            self.im, self._info, self.readonly = image.im, image.info, image.readonly
