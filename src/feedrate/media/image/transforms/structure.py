"""What can be told about a transform without running it."""

import inspect
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch

from feedrate.errors import InputError
from feedrate.media.image.kernels import resample
from feedrate.media.image.kernels.write_image import write_image
from feedrate.media.image.transforms import albumentations
from feedrate.media.image.transforms.pending import Form
from feedrate.media.image.transforms.steps import registry
from feedrate.media.image.transforms.steps.base import Container, FusedStep, is_v2
from feedrate.media.jit import Kernel

MAX_DEPTH = 32
"""Transforms that are nested deeper run as they are."""

_GEOMETRIC = re.compile(
    "crop|resize|flip|pad|rotat|affine|perspective|elastic|zoom|scalejitter|shortestsize|aug", re.I
)
_HOLDERS = ("transforms", "transform", "lambd", "func")  # The attributes that wrappers use.
_SEQUENCES = (list, tuple, torch.nn.Sequential, torch.nn.ModuleList)


def check_transform(transform: Any) -> None:
    """Refuse anything but a callable, or a list of callables."""
    views = transform if isinstance(transform, list | tuple) else [transform]
    if not views:
        raise InputError("transform is an empty list. It needs a transform for each view.")
    for each in views:
        if not callable(each):
            hint = " Put the steps of one view in a Compose." if views is transform else ""
            raise InputError(
                "transform must be callable, or a list with a callable for each view, "
                f"not a {type(each).__name__}.{hint}"
            )
    for before, after in pairwise(map(registry.find, views)):
        converts = isinstance(after, FusedStep) and after.is_conversion
        if converts and isinstance(before, FusedStep) and before is not after:
            raise InputError(
                "transform is a list, which makes a view with each entry, but these look like the "
                "steps of one view. Put the steps in a Compose."
            )


def views_of(transform: Any) -> Sequence[Any] | None:
    """Return the transform of each view, or None if there is only one image."""
    if isinstance(transform, list | tuple):
        return transform
    step = registry.find(transform)
    return list(step.steps(transform)) if isinstance(step, Container) and step.makes_views else None


def find_step(transform: Any, *, joint: bool) -> FusedStep | Container | None:
    """Return a transform's fused form. One that also gets a target must be v2's."""
    step = registry.find(transform) if is_v2(transform) or not joint else None
    return None if isinstance(step, Container) and step.makes_views else step


def leaves(
    transform: Any, *, joint: bool = False, depth: int = 0, always: bool = False
) -> Iterator[tuple[Any, FusedStep | None]]:
    """Yield each step inside the containers, with its fused form if it has one.

    With `always`, a container that draws which steps to run counts as one step that has none.
    """
    step = find_step(transform, joint=joint) if depth < MAX_DEPTH else None
    if isinstance(step, Container) and not (always and step.choose):
        for each in step.steps(transform):
            yield from leaves(each, joint=joint, depth=depth + 1, always=always)
    elif transform is not None:
        yield transform, step if isinstance(step, FusedStep) else None


def kernels_of(transform: Any) -> set[Kernel]:
    """Return the kernels that a transform needs. A step that we do not know will likely resize."""
    kernels = {write_image}
    for view in views_of(transform) or [transform]:
        for _, step in leaves(view):
            kernels.update(step.kernels if step else resample.KERNELS)
    return kernels


def describe(joint: Any, transform: Any) -> list[str]:
    """List the fused and the unfused stages, assuming that no step changes the kind of image."""
    views = views_of(transform)
    shared = [*leaves(joint, joint=True), *leaves(None if views else transform)]
    lines, form = _stages(shared, "pillow", first=[(True, "decode")])
    for stages, equal in groupby(_stages([*leaves(view)], form)[0] for view in views or ()):
        count = len(list(equal))
        lines.append(f"{count} view{'s' * (count > 1)}, {'; '.join(stages)}")
    return lines


def _stages(
    steps: list[tuple[Any, FusedStep | None]], form: Form, first: Sequence[tuple[bool, str]] = ()
) -> tuple[list[str], Form]:
    named = list(first)
    for transform, step in steps:
        after = step and step.form_after(transform, form)
        named.append((bool(after), name_of(transform)))
        form = after or ("normalised" if form == "float32" else form)
    return [
        f"{'fused' if is_fused else 'as it is'}: {', '.join(name for _, name in stage)}"
        for is_fused, stage in groupby(named, key=lambda each: each[0])
    ], form


def name_of(transform: Any) -> str:
    if albumentations.is_albumentations(transform):
        return f"albumentations' {type(transform).__name__}"
    return str(getattr(transform, "__name__", type(transform).__name__))


def find_geometric_step(transform: Any, depth: int = 0) -> str | None:
    """Return the name of a library's step that moves pixels, at any depth of `transform`."""
    if albumentations.is_albumentations(transform):
        return albumentations.moving_step(transform)
    is_function = inspect.isfunction(transform)
    for kind in [transform] if is_function else type(transform).__mro__:
        is_from_library = str(kind.__module__).startswith(("torchvision", "timm."))
        if is_from_library and _GEOMETRIC.search(kind.__name__):
            return name_of(transform)
    if depth == MAX_DEPTH:
        return None
    held = (getattr(transform, name, None) for name in _HOLDERS)
    inner = transform if isinstance(transform, _SEQUENCES) else filter(_is_steps, held)
    return next(filter(None, (find_geometric_step(each, depth + 1) for each in inner)), None)


def _is_steps(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) or (callable(value) and not inspect.ismethod(value))
