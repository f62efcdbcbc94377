"""torchvision's rotations and affine warps.

torchvision itself works out each matrix. For a Pillow image it then calls `transform`, which is our
kernel. For a tensor it samples a grid of floats, whose rounding no kernel could repeat on every
machine. So it warps an image of indices instead, and the pixels are gathered by those.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as functional_v2

from feedrate.media.image.kernels import warp
from feedrate.media.image.transforms.deferred import call_on, to_color
from feedrate.media.image.transforms.pending import Form, PendingImage
from feedrate.media.image.transforms.steps.base import (
    FusedStep,
    Params,
    fill_of,
    interpolation_of,
    size_proxy,
    through_pillow,
)

_MAX_GATHERED_PIXELS = 2**20  # Floats hold such indices exactly, and the cache stays small.


def apply_warp(
    image: PendingImage, transform: Any, function: Callable[..., Any], **arguments: Any
) -> None:
    """Call torchvision's `rotate` or `affine` with a step's interpolation and fill."""
    fill = fill_of(transform, image)
    is_small = image.height * image.width <= _MAX_GATHERED_PIXELS
    is_gathered = image.form != "pillow" and is_small and interpolation_of(transform) == "nearest"
    if is_gathered and (background := to_color(fill)):
        frozen = {name: _hashable(value) for name, value in arguments.items()}
        indices = _source_indices(function, image.height, image.width, **frozen)
        image.warp(lambda pixels: warp.gather(pixels, indices, background), *indices.shape)
    else:
        arguments |= {"interpolation": transform.interpolation, "fill": fill}
        call_on(image, functools.partial(function, **arguments))


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(16)  # RandAugment has ten warps.
def _source_indices(
    function: Callable[..., Any], height: int, width: int, **arguments: Any
) -> NDArray[np.int32]:
    """Return the index of the pixel that each output takes, or -1 if it takes none."""
    numbers = torch.arange(1.0, height * width + 1).view(1, height, width)
    warped = function(numbers, interpolation=InterpolationMode.NEAREST, **arguments)
    return warped[0].numpy().astype(np.int32) - 1  # type: ignore[no-any-return]


def _rotation_v2(transform: Any, image: PendingImage) -> Params:
    params: dict[str, Any] = transform.make_params([size_proxy(image)])
    options = {"expand": transform.expand, "center": transform.center}
    apply_warp(image, transform, functional_v2.rotate, **params, **options)
    return params


def _affine_v2(transform: Any, image: PendingImage) -> Params:
    params: dict[str, Any] = transform.make_params([size_proxy(image)])
    apply_warp(image, transform, functional_v2.affine, **params, center=transform.center)
    return params


def _has_kernel(transform: Any, form: Form) -> bool:
    return form == "pillow" or interpolation_of(transform) == "nearest"


STEPS = {
    "v1.RandomRotation": through_pillow(*warp.KERNELS),
    "v1.RandomAffine": through_pillow(*warp.KERNELS),
    "v2.RandomRotation": FusedStep(_rotation_v2, accepts=_has_kernel, kernels=warp.KERNELS),
    "v2.RandomAffine": FusedStep(_affine_v2, accepts=_has_kernel, kernels=warp.KERNELS),
}
