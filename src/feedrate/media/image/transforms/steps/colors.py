"""torchvision's colour steps, and its blur."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms.v2 import functional as functional_v2

from feedrate.media.image.kernels import blur, color
from feedrate.media.image.transforms import adjustments
from feedrate.media.image.transforms.adjustments import arithmetic_of
from feedrate.media.image.transforms.deferred import call_on
from feedrate.media.image.transforms.pending import Form, PendingImage
from feedrate.media.image.transforms.steps.base import FusedStep, draw, in_both_versions, is_v2
from feedrate.media.jit import Kernel

_JITTERS = (adjustments.brightness, adjustments.contrast, adjustments.saturation, adjustments.hue)


def _jitter(transform: Any, image: PendingImage) -> None:
    order, arithmetic = torch.randperm(len(_JITTERS)).tolist(), arithmetic_of(image)
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    amounts = [None if each is None else draw.uniform(each[0], each[1]) for each in ranges]
    for at in order:
        if (amount := amounts[at]) is not None:
            _JITTERS[at](image, amount, arithmetic)


def _grey(transform: Any, image: PendingImage) -> None:
    adjustments.saturation(image, 0.0, arithmetic_of(image))


def _random_grey(transform: Any, image: PendingImage) -> None:
    if draw.happens(transform.p):
        _grey(transform, image)


def _blur(transform: Any, image: PendingImage) -> None:
    sigma, (width, height) = draw.uniform(*transform.sigma[:2]), transform.kernel_size
    if width // 2 >= image.width or height // 2 >= image.height:  # For torchvision's own error.
        call_on(image, lambda value: functional_v2.gaussian_blur(value, [width, height], sigma))
        return
    down = blur.gaussian_weights(height, sigma)
    across = down if width == height else blur.gaussian_weights(width, sigma)
    image.filter(lambda pixels: blur.gaussian(pixels, down, across))


def _by_chance(
    adjust: Callable[[Any, PendingImage], None],
    kernels: tuple[Kernel, ...] = adjustments.TABLE_KERNELS,
    accepts: Callable[[Any, Form], object] = lambda transform, form: True,
) -> FusedStep:
    def apply(transform: Any, image: PendingImage) -> None:
        # v1 compares this draw in double precision.
        if draw.happens(transform.p) if is_v2(transform) else draw.uniform() < transform.p:
            adjust(transform, image)

    return FusedStep(apply, accepts=accepts, kernels=kernels)


def _is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


STEPS = in_both_versions(
    {
        "ColorJitter": FusedStep(
            _jitter, kernels=adjustments.BLEND_KERNELS + adjustments.HUE_KERNELS
        ),
        "Grayscale": FusedStep(
            _grey,
            accepts=lambda step, _: step.num_output_channels == 3,
            kernels=(color.blend_with_grey,),
        ),
        "RandomGrayscale": FusedStep(_random_grey, kernels=(color.blend_with_grey,)),
        "GaussianBlur": FusedStep(_blur, kernels=(blur.gaussian,)),
        "RandomInvert": _by_chance(lambda _, image: adjustments.invert(image)),
        "RandomEqualize": _by_chance(lambda _, image: adjustments.equalize(image)),
        "RandomAutocontrast": _by_chance(
            lambda _, image: adjustments.autocontrast(image, arithmetic_of(image))
        ),
        "RandomSolarize": _by_chance(
            lambda step, image: adjustments.solarize(image, step.threshold),
            accepts=lambda step, form: _is_number(step.threshold, 0, 255 + (form == "pillow")),
        ),
        "RandomPosterize": _by_chance(
            lambda step, image: adjustments.posterize(image, step.bits),
            accepts=lambda step, _: type(step.bits) is int and 1 <= step.bits <= 8,
        ),
        "RandomAdjustSharpness": _by_chance(
            lambda step, image: adjustments.sharpness(
                image, step.sharpness_factor, arithmetic_of(image)
            ),
            adjustments.SHARPNESS_KERNELS,
            accepts=lambda step, _: _is_number(step.sharpness_factor, 0, 1e6),
        ),
    }
)
