"""timm's transforms. timm's own code makes every draw, and we replace only the work on pixels."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from feedrate.media.image.kernels import resample
from feedrate.media.image.kernels.color import PILLOW
from feedrate.media.image.lazy import Box
from feedrate.media.image.transforms import adjustments
from feedrate.media.image.transforms.deferred import DeferredPillowImage, call_on
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.steps import policies, tensors
from feedrate.media.image.transforms.steps.base import ON_PILLOW, FusedStep, through_pillow

# The other operations reach our kernels through Pillow's methods.
_OPERATIONS: dict[str, Callable[..., None]] = {
    "auto_contrast": lambda image: adjustments.autocontrast(image, PILLOW),
    "equalize": adjustments.equalize,
    "brightness": lambda image, factor: adjustments.brightness(image, factor, PILLOW),
    "contrast": lambda image, factor: adjustments.contrast(image, factor, PILLOW),
    "color": lambda image, factor: adjustments.saturation(image, factor, PILLOW),
    "sharpness": lambda image, factor: adjustments.sharpness(image, factor, PILLOW),
    "desaturate": lambda image, factor: adjustments.saturation(
        image, min(max(1 - factor, 0.0), 1.0), PILLOW
    ),
}


def _run_operation(operation: Any, image: Image.Image) -> Any:
    """Run an `AugmentOp`, with our function in the place of its own where we have one."""
    function = getattr(operation, "aug_fn", None)
    is_timms = getattr(function, "__module__", None) == "timm.data.auto_augment"
    adjust = _OPERATIONS.get(function.__name__) if function and is_timms else None
    if not (adjust and isinstance(image, DeferredPillowImage)):
        return operation(image)

    def fused(image: DeferredPillowImage, *amounts: float, **_: Any) -> Image.Image:
        return image.edited(lambda pending: adjust(pending, *amounts))

    stand_in = copy.copy(operation)
    stand_in.aug_fn = fused
    return stand_in(image)


def _fused(operations: list[Any]) -> list[Any]:
    return [functools.partial(_run_operation, each) for each in operations]


def _policy(transform: Any, image: PendingImage) -> None:
    stand_in = copy.copy(transform)
    if hasattr(transform, "policy"):
        stand_in.policy = [*map(_fused, transform.policy)]
    else:
        stand_in.ops = _fused(transform.ops)
    call_on(image, stand_in)


def _has_own_operations(transform: Any, form: object) -> bool:
    """Return whether all operations are timm's, which are known to return an RGB image."""
    groups = transform.policy if hasattr(transform, "policy") else [transform.ops]
    module = type(transform).__module__
    return all(type(each).__module__ == module for group in groups for each in group)


class _ErasedBoxes:
    """Stands for the tensor that timm erases in place, and notes what is written to it."""

    dtype = torch.float32

    def __init__(self, image: PendingImage) -> None:
        self._image = image

    def size(self) -> tuple[int, int, int]:
        return 3, self._image.height, self._image.width

    def __setitem__(self, region: tuple[slice, slice, slice], values: torch.Tensor) -> None:
        _, rows, columns = region
        box = Box(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)
        self._image.erased += ((box, values.numpy()),)


def _erase(transform: Any, image: PendingImage) -> None:
    transform(_ErasedBoxes(image))


_POLICY = FusedStep(_policy, ON_PILLOW, _has_own_operations, policies.KERNELS + resample.KERNELS)

STEPS = {
    "timm.RandomResizedCropAndInterpolation": through_pillow(*resample.KERNELS),
    "timm.ResizeKeepRatio": through_pillow(*resample.KERNELS),
    "timm.CenterCropOrPad": through_pillow(),
    "timm.RandomCropOrPad": through_pillow(),
    "timm.RandAugment": _POLICY,
    "timm.AutoAugment": _POLICY,
    "timm.AugMixAugment": _POLICY,
    "timm.MaybeToTensor": tensors.TO_FLOATS,
    "timm.MaybePILToTensor": tensors.TO_BYTES,
    "timm.RandomErasing": FusedStep(
        _erase, tensors.BEFORE_ERASING, lambda step, _: str(step.device) == "cpu"
    ),
}
