"""Calls an albumentations pipeline with an image, and with the mask or the objects that it has.

Its steps are OpenCV's, and run as they are. It is never imported here.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors
from torchvision.ops import box_convert

from feedrate.errors import InputError
from feedrate.media.image.transforms.targets import flattened

_BOX_FORMATS = {
    "pascal_voc": ("xyxy", False),
    "coco": ("xywh", False),
    "albumentations": ("xyxy", True),
    "yolo": ("cxcywh", True),
}
"""Each format's name in torchvision, and whether it is relative to the image's size."""


def is_albumentations(transform: Any) -> bool:
    kind: type = type(transform)
    return _is_albumentations(kind)


@functools.lru_cache(256)
def _is_albumentations(kind: type) -> bool:
    return any(base.__module__.startswith("albumentations.") for base in kind.__mro__)


def moving_step(transform: Any) -> str | None:
    """Return the name of a step in a pipeline that would move a mask or a box too."""
    if any(base.__name__ == "DualTransform" for base in type(transform).__mro__):
        return type(transform).__name__
    return next(filter(None, map(moving_step, getattr(transform, "transforms", ()))), None)


def check_boxes_follow(transform: Any) -> None:
    if not _takes_boxes(transform) and (step := moving_step(transform)):
        raise InputError(
            f"{step} would move the image and leave its boxes behind. Give the albumentations "
            'pipeline bbox_params=BboxParams("pascal_voc").'
        )


def _takes_boxes(transform: Any) -> bool:
    return "bboxes" in getattr(transform, "processors", ())


def call(transform: Any, image: NDArray[np.uint8], target: Any, *others: Any) -> tuple[Any, ...]:
    """Return the image as the pipeline gives it, and the targets in the form in which they came."""
    has_boxes = type(target) is dict and type(target.get("boxes")) is tv_tensors.BoundingBoxes
    is_mask = isinstance(target, tv_tensors.Mask)
    if has_boxes:
        check_boxes_follow(transform)
    left_alone = flattened(others if has_boxes or is_mask else [target, *others])
    if any(map(_may_have_places, left_alone)) and (step := moving_step(transform)):
        raise InputError(
            f"{step} would move the image and leave this target behind. Pass one v2 Mask, or one "
            'dict with BoundingBoxes as "boxes". Or use keywords: image=, mask=, bboxes=.'
        )
    if is_mask:
        return *_call_with_mask(transform, image, target), *others
    if has_boxes and _takes_boxes(transform):
        return *_call_with_objects(transform, image, target), *others
    return transform(image=image)["image"], target, *others


def _may_have_places(part: Any) -> bool:
    """Return False for what can only be labels: numbers, strings and vectors."""
    return isinstance(part, Image.Image) or getattr(part, "ndim", 0) > 1


def _call_with_mask(transform: Any, image: NDArray[np.uint8], mask: Any) -> tuple[Any, Any]:
    has_channels = mask.ndim == 3
    result = transform(image=image, mask=(mask.permute(1, 2, 0) if has_channels else mask).numpy())
    mask = _tensor(result["mask"])
    is_last = has_channels and mask.shape[:2] == _size_of(result["image"])
    return result["image"], tv_tensors.Mask(mask.permute(2, 0, 1) if is_last else mask)


def _call_with_objects(
    transform: Any, image: NDArray[np.uint8], target: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    params = transform.processors["bboxes"].params
    kind, is_relative = _BOX_FORMATS[params.format]

    def scale(picture: Any) -> torch.Tensor:
        return torch.tensor(_size_of(picture)[::-1] * 2 if is_relative else (1,))

    given = target["boxes"].format.value.lower()
    boxes = box_convert(target["boxes"].as_subclass(torch.Tensor), given, kind) / scale(image)
    inputs: dict[str, Any] = {"image": image, "bboxes": _numbered(boxes.numpy())}
    inputs |= {name: target["labels"].tolist() for name in params.label_fields or ()}
    if len(target.get("masks", ())):
        inputs["masks"] = target["masks"].numpy()
    if "keypoints" in target:
        inputs["keypoints"] = _numbered(_flat_keypoints(transform, target["keypoints"]))
    result = transform(**inputs)

    size, moved = _size_of(result["image"]), dict(target)
    if "masks" in target:
        masks = [*map(_tensor, result.get("masks", ()))]
        moved["masks"] = torch.stack(masks) if masks else torch.zeros(0, *size, dtype=torch.uint8)
    if "keypoints" in target:
        everywhere = torch.ones(target["keypoints"].shape[:-1], dtype=torch.int64)
        moved |= _placed_keypoints(result["keypoints"], target.get("visibility", everywhere))
    rows = _tensor(result["bboxes"]).reshape(-1, 5).float()
    for name, column in moved.items():
        if isinstance(column, torch.Tensor) and column.shape[:1] == boxes.shape[:1]:
            moved[name] = column[rows[:, 4].long()]
    moved["boxes"] = box_convert(rows[:, :4] * scale(result["image"]), kind, given)
    moved["boxes"] = tv_tensors.BoundingBoxes(moved["boxes"], format=given, canvas_size=size)
    if "masks" in moved:
        moved["masks"] = tv_tensors.Mask(moved["masks"])
    if "keypoints" in moved:
        moved["keypoints"] = tv_tensors.KeyPoints(moved["keypoints"], canvas_size=size)
    return result["image"], moved


def _numbered(rows: NDArray[Any]) -> NDArray[np.float32]:
    """Add a column of row numbers. albumentations carries it along, and may drop any row."""
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def _flat_keypoints(transform: Any, keypoints: torch.Tensor) -> NDArray[Any]:
    params = getattr(transform.processors.get("keypoints"), "params", None)
    if params is None or params.format != "xy" or params.label_fields:
        raise InputError(
            "these samples have keypoints, so the albumentations pipeline needs "
            'keypoint_params=KeypointParams("xy"), with no label_fields.'
        )
    return keypoints.numpy().reshape(-1, 2)


def _placed_keypoints(rows: Any, visibility: torch.Tensor) -> dict[str, torch.Tensor]:
    """Put each point back in its object's row. One that was dropped is (0, 0), and not visible."""
    rows = _tensor(rows).reshape(-1, 3).float()
    kept = rows[:, 2].long()
    points, visible = torch.zeros(visibility.numel(), 2), torch.zeros_like(visibility).flatten()
    points[kept], visible[kept] = rows[:, :2], visibility.flatten()[kept]
    return {
        "keypoints": points.view(*visibility.shape, 2),
        "visibility": visible.view_as(visibility),
    }


def _size_of(image: Any) -> tuple[int, int]:
    """Return the height and width of an array, or of the tensor that `ToTensorV2` makes of one."""
    height, width = image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2]
    return height, width


def _tensor(values: Any) -> torch.Tensor:
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
