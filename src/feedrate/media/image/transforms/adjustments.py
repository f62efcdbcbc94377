"""The colour operations that jitter and the augmentation policies are made of.

Each edits a `PendingImage`. `arithmetic` is one of `kernels.color`'s: the same operation rounds
differently in Pillow, and on tensors in v1 and in v2.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import functional as functional_v1
from torchvision.transforms.v2 import functional as functional_v2

from feedrate.media.image.kernels import blur, color
from feedrate.media.image.kernels.color import PILLOW, SHARPNESS_V2, TENSOR_V1, TENSOR_V2
from feedrate.media.image.kernels.write_image import write_looked_up
from feedrate.media.image.lazy import PixelArray
from feedrate.media.image.transforms.pending import PendingImage

BLEND_KERNELS = (color.mean_luma, color.blend_with_grey, color.blend_with_level)
HUE_KERNELS = (color.shift_hue_as_pillow, color.shift_hue_as_v2)
TABLE_KERNELS = (write_looked_up, color.histogram)
SHARPNESS_KERNELS = (blur.smooth, color.blend_images)

_LEVELS = np.arange(256, dtype=np.uint8)


def arithmetic_of(image: PendingImage) -> int:
    """Return the arithmetic of a step on this image. Only v2's steps are fused on a tensor."""
    return PILLOW if image.form == "pillow" else TENSOR_V2


def brightness(image: PendingImage, factor: float, arithmetic: int) -> None:
    image.filter(lambda pixels: color.blend_with_level(pixels, 0.0, factor, arithmetic))


def contrast(image: PendingImage, factor: float, arithmetic: int) -> None:
    def adjust(pixels: PixelArray) -> PixelArray:
        mean = color.mean_luma(pixels, arithmetic)
        mean = int(mean + 0.5) if arithmetic == PILLOW else mean
        return color.blend_with_level(pixels, mean, factor, arithmetic)  # type: ignore[no-any-return]

    image.filter(adjust)


def saturation(image: PendingImage, factor: float, arithmetic: int) -> None:
    image.filter(lambda pixels: color.blend_with_grey(pixels, factor, arithmetic))


def sharpness(image: PendingImage, factor: float, arithmetic: int) -> None:
    blending = SHARPNESS_V2 if arithmetic == TENSOR_V2 else arithmetic
    if min(image.height, image.width) > 2:
        image.filter(
            lambda pixels: color.blend_images(pixels, blur.smooth(pixels), factor, blending)
        )


def hue(image: PendingImage, turns: float, arithmetic: int) -> None:
    if arithmetic == PILLOW:
        image.filter(lambda pixels: color.shift_hue_as_pillow(pixels, int(turns * 255)))
    else:
        image.filter(lambda pixels: color.shift_hue_as_v2(pixels, turns))


def invert(image: PendingImage) -> None:
    image.look_up(~_LEVELS)


def solarize(image: PendingImage, threshold: float) -> None:
    image.look_up(np.where(np.float64(threshold) > _LEVELS, _LEVELS, ~_LEVELS))


def posterize(image: PendingImage, bits: int) -> None:
    image.look_up(_LEVELS & np.uint8(0xFF00 >> bits & 0xFF))


def autocontrast(image: PendingImage, arithmetic: int) -> None:
    """Stretch each channel, so that its levels run from 0 to 255."""
    image.for_each_frame(lambda frame: _stretch(frame, arithmetic))


def _stretch(image: PendingImage, arithmetic: int) -> None:
    is_used = color.histogram(image.pixels()) > 0
    low, high = is_used.argmax(1)[:, None], 255 - is_used[:, ::-1].argmax(1)[:, None]
    table: NDArray[np.generic]
    if arithmetic == PILLOW:
        scale = 255 / np.maximum(high - low, 1)
        table = np.where(high > low, _LEVELS * scale - low * scale, _LEVELS).clip(0, 255)
    else:  # An image with each level from the lowest to the highest becomes the table.
        functional = functional_v1 if arithmetic == TENSOR_V1 else functional_v2
        ramp = np.clip(_LEVELS, low, high).astype(np.uint8)[:, None]
        table = functional.autocontrast(torch.from_numpy(ramp)).numpy()
    image.look_up(table.astype(np.uint8))


def equalize(image: PendingImage) -> None:
    """Spread each channel's levels evenly. The pixels of its highest level do not count."""
    image.for_each_frame(_spread)


def _spread(image: PendingImage) -> None:
    counts = color.histogram(image.pixels())
    below = counts.cumsum(1) - counts
    step = np.where(counts > 0, below, 0).max(1, keepdims=True) // 255
    table = np.where(step > 0, (below + step // 2) // np.maximum(step, 1), _LEVELS)
    image.look_up(np.minimum(table, 255).astype(np.uint8))
