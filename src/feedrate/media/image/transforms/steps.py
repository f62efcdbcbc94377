"""Splits a transform into steps, and recognises those of torchvision that can be fused.

Only exact types are recognised, since a subclass may do anything.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedrate.media.image.transforms import geometry
from feedrate.media.image.transforms.geometry import ApplyFn, BatchedOp, FusedOp
from feedrate.media.image.transforms.pending import Form, PendingImage

_MAX_DEPTH = 32
_GEOMETRIC = re.compile(
    "crop|resize|flip|pad|rotat|affine|perspective|elastic|zoom|scalejitter|shortestsize|aug", re.I
)
_CONTAINERS = (list, tuple, torch.nn.Sequential, torch.nn.ModuleList)
_TO_UNIT = np.array([1 / 255] * 3 + [0] * 3, np.float32)


class TransformStep(NamedTuple):
    """One transform of a `Compose`, and how to fuse it."""

    original: Callable[..., Any]
    forms: Mapping[Form, Form] = {}
    """Maps each form of input for which the step can be fused to the form of its output."""
    apply: ApplyFn = lambda _: None
    joint: bool = False
    """Whether the step takes the target too."""
    moves_pixels: bool = False
    batched_op: BatchedOp | None = None


def split_into_steps(
    transform: Any, *, joint: bool = False, depth: int = 0
) -> Iterator[TransformStep]:
    """Flatten nested `Compose`s into steps. With `joint`, only v2's transforms are recognised."""
    kind = type(transform)
    if transform is None:
        return
    if depth < _MAX_DEPTH and (kind is v2.Compose or (kind is v1.Compose and not joint)):
        for each in transform.transforms:
            yield from split_into_steps(each, joint=joint, depth=depth + 1)
        return
    recognise = _RECOGNISERS.get(kind) if isinstance(transform, v2.Transform) or not joint else None
    step = (recognise and recognise(transform)) or TransformStep(transform)
    yield step._replace(joint=True) if joint else step


def find_geometric_step(transform: Any, depth: int = 0) -> str | None:
    """Return the name of a torchvision step that moves pixels, at any depth of `transform`."""
    transform = getattr(transform, "lambd", getattr(transform, "func", transform))
    is_function = inspect.isfunction(transform)
    for kind in [transform] if is_function else type(transform).__mro__:
        if kind.__module__.startswith("torchvision") and _GEOMETRIC.search(kind.__name__):
            return str((transform if is_function else type(transform)).__name__)
    inner = getattr(transform, "transforms", transform)
    if depth == _MAX_DEPTH or not isinstance(inner, _CONTAINERS):
        return None
    return next(filter(None, (find_geometric_step(each, depth + 1) for each in inner)), None)


def _geometric(fuse: Callable[[Any], FusedOp | None], transform: Any) -> TransformStep | None:
    if not (fused := fuse(transform)):
        return None
    # On a tensor, only v2 resizes as Pillow does, and only with antialiasing.
    like_pillow = isinstance(transform, v2.Transform) and getattr(transform, "antialias", True)
    forms: tuple[Form, ...] = ("pillow", "uint8") if like_pillow else ("pillow",)
    same = {form: form for form in forms}
    return TransformStep(transform, same, fused[0], moves_pixels=True, batched_op=fused[1])


def _erasing(transform: Any) -> TransformStep | None:
    forms: dict[Form, Form] = {"float32": "erased", "normalised": "erased"}
    fused = geometry.erase(transform)
    return fused and TransformStep(
        transform, forms, fused[0], moves_pixels=True, batched_op=fused[1]
    )


def _to_unit(pending: PendingImage) -> None:
    pending.affine = _TO_UNIT


def _to_tensor(transform: Any) -> TransformStep | None:
    single = torch.get_default_dtype() == torch.float32
    return TransformStep(transform, {"pillow": "float32"}, _to_unit) if single else None


def _to_dtype(transform: Any) -> TransformStep | None:
    if transform.dtype is torch.uint8:
        return TransformStep(transform, {"uint8": "uint8"})
    if transform.dtype is torch.float32 and getattr(transform, "scale", True):
        return TransformStep(transform, {"uint8": "float32", "float32": "float32"}, _to_unit)
    return None


def _to_image(transform: Any) -> TransformStep:
    def apply(pending: PendingImage) -> None:
        pending.is_tv_tensor = True

    return TransformStep(
        transform, {"pillow": "uint8", "uint8": "uint8", "float32": "float32"}, apply
    )


def _to_pure_tensor(transform: Any) -> TransformStep:
    def apply(pending: PendingImage) -> dict[str, Any]:
        pending.is_tv_tensor = False
        return {}

    forms: tuple[Form, ...] = ("uint8", "float32", "normalised", "erased")
    return TransformStep(transform, {form: form for form in forms}, apply)


def _normalise(transform: Any) -> TransformStep | None:
    try:
        mean, std = (
            [float(value) for value in each] * (3 if len(each) == 1 else 1)
            for each in (transform.mean, transform.std)
        )
        offsets = [-m / s for m, s in zip(mean, std, strict=True)]
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    affine = np.array([1 / (255 * each) for each in std] + offsets, np.float32)

    def apply(pending: PendingImage) -> None:
        pending.affine = affine

    return TransformStep(transform, {"float32": "normalised"}, apply) if len(affine) == 6 else None


_GEOMETRIC_OPS: dict[str, Callable[[Any], FusedOp | None]] = {
    "RandomResizedCrop": geometry.random_resized_crop,
    "Resize": geometry.resize,
    "CenterCrop": geometry.center_crop,
    "RandomCrop": geometry.random_crop,
    "RandomHorizontalFlip": functools.partial(geometry.flip, rows=False),
    "RandomVerticalFlip": functools.partial(geometry.flip, rows=True),
}
_BY_NAME: dict[str, Callable[[Any], TransformStep | None]] = {
    **{name: functools.partial(_geometric, fuse) for name, fuse in _GEOMETRIC_OPS.items()},
    "ToTensor": _to_tensor,
    "PILToTensor": lambda transform: TransformStep(transform, {"pillow": "uint8"}),
    "ToImage": _to_image,
    "ToPureTensor": _to_pure_tensor,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalise,
    "RandomErasing": _erasing,
}
_RECOGNISERS = {
    getattr(version, name): recognise
    for version in (v1, v2)
    for name, recognise in _BY_NAME.items()
    if hasattr(version, name)
}
