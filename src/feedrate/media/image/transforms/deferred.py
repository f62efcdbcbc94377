"""Lets code that knows only Pillow work on a `PendingImage`.

Such code gets a `DeferredPillowImage`. Its crops, flips, resizes, warps, blurs and look-up tables
are our kernels, and Pillow builds `rotate` and most of `ImageOps` on those. Any other use turns it
into real pixels first.
"""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import tv_tensors

from feedrate.media.image.kernels import blur, color, warp
from feedrate.media.image.kernels.simd import LANES
from feedrate.media.image.lazy import ArrayImage, LossyOptions, PillowImage
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.unfused import not_counted

_INTERPOLATIONS = {
    Image.Resampling.NEAREST: warp.NEAREST,
    Image.Resampling.BILINEAR: warp.BILINEAR,
    Image.Resampling.BICUBIC: warp.BICUBIC,
}
_MAX_BLUR_RADIUS = 8  # Pillow's running sums cost the same at any radius, and win past this one.


def to_pending(value: Any, lossy: LossyOptions) -> PendingImage | None:
    """Wrap what a step returned, or return None if fused steps cannot continue from it."""
    if isinstance(value, DeferredPillowImage):
        return value.pending.copy()
    if isinstance(value, Image.Image):
        is_usable = value.mode == "RGB" and all(value.size)
        return PendingImage(PillowImage(value), lossy) if is_usable else None
    if type(value) not in (torch.Tensor, tv_tensors.Image) or value.dtype != torch.uint8:
        return None
    if value.ndim != 3 or len(value) != 3 or not value.is_cpu or not value.numel():
        return None
    pending = PendingImage(ArrayImage(value.numpy().transpose(1, 2, 0)), lossy)
    pending.form, pending.is_tv_tensor = "uint8", type(value) is tv_tensors.Image
    return pending


def call_on(pending: PendingImage, function: Callable[[Any], Any]) -> None:
    """Apply a library's own function, which returns an RGB image of the kind that it is given."""
    pending.for_each_frame(lambda frame: _call_on_one(frame, function))


def _call_on_one(pending: PendingImage, function: Callable[[Any], Any]) -> None:
    is_pillow = pending.form == "pillow"
    value = DeferredPillowImage.of(pending.copy()) if is_pillow else pending.materialize(False)
    if (result := to_pending(function(value), pending.lossy)) is None:
        raise ValueError("a step has left the image without pixels")
    pending.replace_with(result)


def to_color(fill: Any) -> warp.Color | None:
    """Return one or three whole numbers from 0 to 255 as a colour, and otherwise None."""
    levels = list(fill) if isinstance(fill, list | tuple) else [0 if fill is None else fill]
    are_levels = all(type(each) in (int, float) and each in range(256) for each in levels)
    if len(levels) not in (1, 3) or not are_levels:
        return None
    red, green, blue = map(int, (levels * 3)[:3])
    return red, green, blue


def _computing(name: str) -> Any:
    """Return a property that computes a deferred image, and is then its ordinary attribute."""
    return property(
        lambda image: getattr(image.computed(), name),
        lambda image, value: setattr(image.computed(), name, value),
    )


class _LooksUpAsImage(type):
    """Makes a class equal to `Image` as a key, since v2 looks a step's `fill` up by exact type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Image.Image

    def __hash__(cls) -> int:
        return hash(Image.Image)


class DeferredPillowImage(Image.Image, metaclass=_LooksUpAsImage):
    """A Pillow image that turns into an ordinary one when its pixels are first used.

    Pillow reaches all pixels through `im`.
    """

    pending: PendingImage

    @classmethod
    def of(cls, pending: PendingImage) -> "DeferredPillowImage":
        image: Any = Image.Image()
        image._mode, image._size, image.pending = "RGB", (pending.width, pending.height), pending
        image.__class__ = cls
        return image  # type: ignore[no-any-return]

    im = _computing("im")
    info = _computing("info")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        with not_counted():
            pixels = self.pending.pixels()
        return {"version": 3, "shape": pixels.shape, "typestr": "|u1", "data": pixels.tobytes()}

    def __eq__(self, other: object) -> bool:
        return self.computed() == other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def load(self) -> Any:
        return self.computed().load()

    def copy(self) -> Image.Image:
        return DeferredPillowImage.of(self.pending.copy())

    def convert(self, mode: str | None = None, *args: Any, **options: Any) -> Image.Image:
        is_same = mode == "RGB" and not (args or options)
        return self.copy() if is_same else self.computed().convert(mode, *args, **options)

    def crop(self, box: Any = None) -> Image.Image:
        if box is not None:
            left, top, right, bottom = (round(float(edge)) for edge in box)
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                return self.edited(lambda image: image.crop(top, left, bottom - top, right - left))
        return self.computed().crop(box)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        rows = method == Image.Transpose.FLIP_TOP_BOTTOM
        if rows or method == Image.Transpose.FLIP_LEFT_RIGHT:
            return self.edited(lambda image: image.flip(rows=rows))
        return self.computed().transpose(method)

    def resize(self, size: Any, resample: Any = None, *args: Any, **options: Any) -> Image.Image:
        cubic = resample in (None, Image.Resampling.BICUBIC)
        is_known = (cubic or resample == Image.Resampling.BILINEAR) and not (args or options)
        if is_known and _is_size(size):
            return self.edited(lambda image: image.resize(size[1], size[0], cubic=cubic))
        return self.computed().resize(size, resample, *args, **options)

    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = Image.Resampling.NEAREST,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        is_tuple = type(fillcolor) is tuple and [*map(type, fillcolor)] == [int] * 3
        background = to_color(fillcolor) if is_tuple or fillcolor is None else None
        is_known = background and method == Image.Transform.AFFINE and resample in _INTERPOLATIONS
        # For the nearest pixel, Pillow is as fast as we are, if it has the pixels already.
        is_worth = resample != Image.Resampling.NEAREST or self.pending.pillow_source is None
        if not (is_known and is_worth and _is_size(size) and _stays_in_range(data, size)):
            return self.computed().transform(size, method, data, resample, fill, fillcolor)
        assert background
        shape = size[1], size[0]
        options = shape, [*map(float, data)], _INTERPOLATIONS[resample], background
        return self.edited(lambda image: image.warp(lambda each: warp.warp(each, *options), *shape))

    def filter(self, filter: Any) -> Image.Image:
        radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
        is_known = isinstance(radius, int | float) and 0 < radius <= _MAX_BLUR_RADIUS
        if not (is_known and self.width >= LANES):
            return self.computed().filter(filter)
        sigma = float(filter.radius)
        return self.edited(lambda image: image.filter(lambda each: blur.box_gaussian(each, sigma)))

    def point(self, lut: Any, mode: str | None = None) -> Image.Image:
        table = np.array(lut if type(lut) is list and mode is None else ())
        if table.shape != (768,) or table.dtype.kind != "i":
            return self.computed().point(lut, mode)
        return self.edited(lambda image: image.look_up(table.clip(0, 255).astype(np.uint8)))

    def histogram(self, mask: Any = None, extrema: Any = None) -> list[int]:
        if mask is not None:
            return self.computed().histogram(mask, extrema)
        with not_counted():
            return list(color.histogram(self.pending.pixels()).ravel().tolist())

    def edited(self, edit: Callable[[PendingImage], None]) -> "DeferredPillowImage":
        edit(pending := self.pending.copy())
        return DeferredPillowImage.of(pending)

    def computed(self) -> Image.Image:
        """Make the pixels, and turn this very object into an ordinary image."""
        with not_counted():
            image = self.pending.to_pillow()
        plain: Any = self
        del plain.pending
        plain.__class__ = Image.Image
        plain.im, plain.info, plain.readonly = image.im, image.info, image.readonly
        return self


def _is_size(size: Any) -> bool:
    return isinstance(size, list | tuple) and [*map(type, size)] == [int, int] and min(size) > 0


def _stays_in_range(matrix: Sequence[float] | None, size: Sequence[int]) -> bool:
    if matrix is None or len(matrix) != 6:
        return False
    reach = (abs(x) * size[0] + abs(y) * size[1] + abs(at) for x, y, at in (matrix[:3], matrix[3:]))
    return all(each + 1 < warp.MAX_COORDINATE for each in reach)
