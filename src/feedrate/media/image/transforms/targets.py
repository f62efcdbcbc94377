"""Moves masks, boxes and keypoints along with an image that a fused v2 step has moved."""

from collections.abc import Iterator
from typing import Any

import torch
from torchvision import tv_tensors

from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.steps.base import FusedStep

_PASSED_THROUGH = (int, float, str, bool, type(None), torch.Tensor)  # v2 leaves these unchanged.
_MOVED = tuple(
    getattr(tv_tensors, name)
    for name in ("BoundingBoxes", "Mask", "KeyPoints")
    if hasattr(tv_tensors, name)  # torchvision 0.23 added KeyPoints.
)
_LEVELS = (torch.uint8, torch.int32, torch.int64, torch.float32)


def flattened(value: Any) -> Iterator[Any]:
    if type(value) not in (dict, list, tuple):
        yield value
        return
    for each in value.values() if type(value) is dict else value:
        yield from flattened(each)


def can_follow(target: Any, step: FusedStep, image: PendingImage) -> bool:
    """Return whether each part of a target can be moved apart from its image, or stays as it is."""
    for part in flattened(target):
        if type(part) in _MOVED:
            canvas = part.shape[-2:] if type(part) is tv_tensors.Mask else part.canvas_size
            if not step.takes_targets or tuple(canvas) != (image.height, image.width):
                return False
        elif type(part) not in _PASSED_THROUGH:
            return False
    return True


def moved(
    target: Any, transform: Any, step: FusedStep, params: dict[str, Any], image: PendingImage
) -> Any:
    """Return the target after the step that has made `image` with `params`."""

    def move(part: Any) -> Any:
        if type(part) is dict:
            return {name: move(each) for name, each in part.items()}
        if type(part) in (list, tuple):
            return type(part)(map(move, part))
        if type(part) is tv_tensors.Mask and step.move_mask:
            plain = part.as_subclass(torch.Tensor)
            if plain.is_cpu and plain.dtype in _LEVELS and not plain.requires_grad:
                levels = step.move_mask(plain.numpy(), params, image)
                return torch.from_numpy(levels).as_subclass(tv_tensors.Mask)
        return transform.transform(part, params) if type(part) in _MOVED else part

    return move(target)
