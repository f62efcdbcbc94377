"""Recognises the steps of a torchvision transform. A subclass may do anything, so it is not one."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedrate.images import geometry
from feedrate.images.geometry import Action, Fused, Move
from feedrate.images.view import Form, View

_MAX_DEPTH = 32
_GEOMETRIC = re.compile(
    "crop|resize|flip|pad|rotat|affine|perspective|elastic|zoom|scalejitter|shortestsize|aug", re.I
)
_CONTAINERS = (list, tuple, torch.nn.Sequential, torch.nn.ModuleList)
_TO_UNIT = np.array([1 / 255] * 3 + [0] * 3, np.float32)


class Step(NamedTuple):
    original: Callable[..., Any]
    forms: Mapping[Form, Form] = {}
    """The forms in which it can be fused, and what it makes of each."""
    act: Action = lambda _: None
    joint: bool = False
    """Whether it takes the target too."""
    moves_pixels: bool = False
    move: Move | None = None


def steps_of(transform: Any, *, joint: bool = False, depth: int = 0) -> Iterator[Step]:
    """Only a v2 transform can take an image and a target together."""
    kind = type(transform)
    if transform is None:
        return
    if depth < _MAX_DEPTH and (kind is v2.Compose or (kind is v1.Compose and not joint)):
        for each in transform.transforms:
            yield from steps_of(each, joint=joint, depth=depth + 1)
        return
    recognise = _RECOGNISERS.get(kind) if isinstance(transform, v2.Transform) or not joint else None
    step = (recognise and recognise(transform)) or Step(transform)
    yield step._replace(joint=True) if joint else step


def geometric_step(transform: Any, depth: int = 0) -> str | None:
    """The name of a step of torchvision's that moves pixels, however deep it lies."""
    transform = getattr(transform, "lambd", getattr(transform, "func", transform))
    is_function = inspect.isfunction(transform)
    for kind in [transform] if is_function else type(transform).__mro__:
        if kind.__module__.startswith("torchvision") and _GEOMETRIC.search(kind.__name__):
            return str((transform if is_function else type(transform)).__name__)
    inner = getattr(transform, "transforms", transform)
    if depth == _MAX_DEPTH or not isinstance(inner, _CONTAINERS):
        return None
    return next(filter(None, (geometric_step(each, depth + 1) for each in inner)), None)


def _moving(fuse: Callable[[Any], Fused | None], transform: Any) -> Step | None:
    if not (fused := fuse(transform)):
        return None
    # On a tensor, only v2 resizes as Pillow does, and only with antialiasing.
    like_pillow = isinstance(transform, v2.Transform) and getattr(transform, "antialias", True)
    forms: tuple[Form, ...] = ("pillow", "bytes") if like_pillow else ("pillow",)
    same = {form: form for form in forms}
    return Step(transform, same, fused[0], moves_pixels=True, move=fused[1])


def _erasing(transform: Any) -> Step | None:
    forms: dict[Form, Form] = {"floats": "erased", "normalised": "erased"}
    fused = geometry.erase(transform)
    return fused and Step(transform, forms, fused[0], moves_pixels=True, move=fused[1])


def _to_unit(view: View) -> None:
    view.affine = _TO_UNIT


def _to_tensor(transform: Any) -> Step | None:
    single = torch.get_default_dtype() == torch.float32
    return Step(transform, {"pillow": "floats"}, _to_unit) if single else None


def _to_dtype(transform: Any) -> Step | None:
    if transform.dtype is torch.uint8:
        return Step(transform, {"bytes": "bytes"})
    if transform.dtype is torch.float32 and getattr(transform, "scale", True):
        return Step(transform, {"bytes": "floats", "floats": "floats"}, _to_unit)
    return None


def _to_image(transform: Any) -> Step:
    def act(view: View) -> None:
        view.is_wrapped = True

    return Step(transform, {"pillow": "bytes", "bytes": "bytes", "floats": "floats"}, act)


def _to_pure_tensor(transform: Any) -> Step:
    def act(view: View) -> dict[str, Any]:
        view.is_wrapped = False
        return {}

    forms: tuple[Form, ...] = ("bytes", "floats", "normalised", "erased")
    return Step(transform, {form: form for form in forms}, act)


def _normalise(transform: Any) -> Step | None:
    try:
        mean, std = (
            [float(value) for value in each] * (3 if len(each) == 1 else 1)
            for each in (transform.mean, transform.std)
        )
        offsets = [-m / s for m, s in zip(mean, std, strict=True)]
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    affine = np.array([1 / (255 * each) for each in std] + offsets, np.float32)

    def act(view: View) -> None:
        view.affine = affine

    return Step(transform, {"floats": "normalised"}, act) if len(affine) == 6 else None


_MOVES: dict[str, Callable[[Any], Fused | None]] = {
    "RandomResizedCrop": geometry.random_resized_crop,
    "Resize": geometry.resize,
    "CenterCrop": geometry.centre_crop,
    "RandomCrop": geometry.random_crop,
    "RandomHorizontalFlip": functools.partial(geometry.flip, rows=False),
    "RandomVerticalFlip": functools.partial(geometry.flip, rows=True),
}
_BY_NAME: dict[str, Callable[[Any], Step | None]] = {
    **{name: functools.partial(_moving, action_of) for name, action_of in _MOVES.items()},
    "ToTensor": _to_tensor,
    "PILToTensor": lambda transform: Step(transform, {"pillow": "bytes"}),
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
