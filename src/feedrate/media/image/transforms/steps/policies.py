"""torchvision's RandAugment, TrivialAugmentWide, AutoAugment and AugMix.

They share their operations, and differ in how they draw them. So do v1 and v2.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import functional as functional_v1
from torchvision.transforms.v2 import functional as functional_v2

from feedrate.media.image.kernels import warp
from feedrate.media.image.kernels.color import TENSOR_V1
from feedrate.media.image.lazy import PixelArray
from feedrate.media.image.transforms import adjustments
from feedrate.media.image.transforms.adjustments import arithmetic_of
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.steps.base import (
    FusedStep,
    draw,
    in_both_versions,
    is_v2,
    single,
)
from feedrate.media.image.transforms.steps.warps import apply_warp

KERNELS = (
    *adjustments.BLEND_KERNELS,
    *adjustments.TABLE_KERNELS,
    *adjustments.SHARPNESS_KERNELS,
    *warp.KERNELS,
)
_BLENDS = {
    "Brightness": adjustments.brightness,
    "Color": adjustments.saturation,
    "Contrast": adjustments.contrast,
    "Sharpness": adjustments.sharpness,
}
_POLICY_BINS = 10  # AutoAugment and AugMix have so many magnitudes.


class _Operation(NamedTuple):
    name: str
    magnitudes: list[float] | None
    is_signed: bool


def _operations(transform: Any, bins: int, image: PendingImage) -> dict[str, _Operation]:
    """Return a policy's operations by name, in the order in which it numbers them."""
    kind: type = type(transform)
    all_ops = getattr(transform, "all_ops", True)
    if not is_v2(transform):
        return _read_v1(kind, all_ops, bins, image.height, image.width)
    makers = transform._AUGMENTATION_SPACE if all_ops else transform._PARTIAL_AUGMENTATION_SPACE
    return _read_v2(tuple(makers.items()), bins, image.height, image.width)


@functools.lru_cache(256)
def _read_v1(kind: Any, all_ops: bool, bins: int, *size: int) -> dict[str, _Operation]:
    policy = kind() if all_ops else kind(all_ops=False)
    sizes = [] if kind.__name__ == "TrivialAugmentWide" else [size]
    return _as_operations(policy._augmentation_space(bins, *sizes))


@functools.lru_cache(256)
def _read_v2(makers: Any, bins: int, *size: int) -> dict[str, _Operation]:
    return _as_operations({name: (make(bins, *size), sign) for name, (make, sign) in makers})


def _as_operations(space: dict[str, Any]) -> dict[str, _Operation]:
    return {
        name: _Operation(name, None if row is None or not row.ndim else row.tolist(), is_signed)
        for name, (row, is_signed) in space.items()
    }


def _apply(transform: Any, image: PendingImage, name: str, magnitude: float) -> None:
    on_v1_tensor = image.form != "pillow" and not is_v2(transform)  # Only AugMix makes one.
    arithmetic = TENSOR_V1 if on_v1_tensor else arithmetic_of(image)
    functional = functional_v2 if is_v2(transform) else functional_v1
    if name in _BLENDS:
        _BLENDS[name](image, 1 + magnitude, arithmetic)
    elif name == "Posterize":
        adjustments.posterize(image, int(magnitude))
    elif name == "Solarize":
        threshold = 255 * magnitude if is_v2(transform) else magnitude
        adjustments.solarize(image, threshold if image.form == "pillow" else single(threshold))
    elif name == "AutoContrast":
        adjustments.autocontrast(image, arithmetic)
    elif name == "Equalize":
        adjustments.equalize(image)
    elif name == "Invert":
        adjustments.invert(image)
    elif name == "Rotate":
        apply_warp(image, transform, functional.rotate, angle=magnitude)
    elif name != "Identity":
        apply_warp(image, transform, functional.affine, **_affine_arguments(name, magnitude))


def _affine_arguments(name: str, magnitude: float) -> dict[str, Any]:
    """Return the arguments for a shear from the top left corner, or a shift, along one axis."""
    order = 1 if name.endswith("X") else -1
    unchanged = {"angle": 0.0, "scale": 1.0, "translate": [0, 0], "shear": [0.0, 0.0]}
    if name.startswith("Translate"):
        return unchanged | {"translate": [int(magnitude), 0][::order]}
    degrees = math.degrees(math.atan(magnitude))
    return unchanged | {"shear": [degrees, 0.0][::order], "center": [0, 0]}


def _apply_any(
    transform: Any, image: PendingImage, bins: int, *, level: int | None = None, levels: int = 0
) -> None:
    """Draw an operation, one of the lowest `levels` magnitudes unless it is given, and a sign."""
    operations = list(_operations(transform, bins, image).values())
    name, magnitudes, is_signed = operations[draw.below(len(operations))]
    magnitude = magnitudes[draw.below(levels) if level is None else level] if magnitudes else 0.0
    is_negative = is_signed and (draw.uniform() <= 0.5 if is_v2(transform) else draw.below(2))
    _apply(transform, image, name, -magnitude if is_negative else magnitude)


def _rand_augment(transform: Any, image: PendingImage) -> None:
    for _ in range(transform.num_ops):
        _apply_any(transform, image, transform.num_magnitude_bins, level=transform.magnitude)


def _trivial_augment(transform: Any, image: PendingImage) -> None:
    _apply_any(transform, image, transform.num_magnitude_bins, levels=transform.num_magnitude_bins)


def _auto_augment(transform: Any, image: PendingImage) -> None:
    operations = _operations(transform, _POLICY_BINS, image)
    if is_new := is_v2(transform):
        policy = transform._policies[draw.below(len(transform._policies))]
    else:  # v1 draws for both operations first.
        number, chances, signs = transform.get_params(len(transform.policies))
        policy, chances, signs = transform.policies[number], chances.tolist(), signs.tolist()
    for at, (name, probability, level) in enumerate(policy):
        if (draw.uniform() if is_new else chances[at]) <= single(probability):
            _, magnitudes, is_signed = operations[name]
            magnitude = magnitudes[level] if magnitudes else 0.0
            is_negative = is_signed and (draw.uniform() <= 0.5 if is_new else not signs[at])
            _apply(transform, image, name, -magnitude if is_negative else magnitude)


def _aug_mix(transform: Any, image: PendingImage) -> None:
    """Mix the image with chains of operations, which run on a tensor even for a Pillow image."""
    kept, mixed = transform._sample_dirichlet(torch.full((1, 2), float(transform.alpha)))[0].numpy()
    alphas = torch.full((1, transform.mixture_width), float(transform.alpha))
    shares = transform._sample_dirichlet(alphas)[0].numpy() * mixed
    image.filter(lambda pixels: pixels)  # So that the chains share what comes before them.
    chains = [image.copy() for _ in shares]
    for chain in chains:
        chain.form = "uint8"
        for _ in range(transform.chain_depth if transform.chain_depth > 0 else 1 + draw.below(3)):
            _apply_any(transform, chain, _POLICY_BINS, levels=transform.severity)

    def mix(pixels: PixelArray) -> PixelArray:
        total: NDArray[np.float32] = np.multiply(pixels, kept, dtype=np.float32)
        for share, chain in zip(shares, chains, strict=True):
            total += np.multiply(chain.pixels(), share, dtype=np.float32)
        return total.astype(np.uint8)

    image.warp(mix, image.height, image.width)


STEPS = in_both_versions(
    {
        name: FusedStep(apply, kernels=KERNELS, takes_targets=False)
        for name, apply in {
            "RandAugment": _rand_augment,
            "TrivialAugmentWide": _trivial_augment,
            "AutoAugment": _auto_augment,
            "AugMix": _aug_mix,
        }.items()
    }
)
