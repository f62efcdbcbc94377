"""Turns targets into tensors: vectors, boxes, masks and keypoints."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedrate.catalog.targets import Detections, Size
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError
from feedrate.media.image import pillow


def as_tensors(target: Any) -> Any:
    return torch.from_numpy(target) if isinstance(target, np.ndarray) else target


def read_objects(targets: Detections, row: int, size: Size | None) -> dict[str, Any]:
    target = targets.in_pixels(row, size) if size else targets[row]
    if (points := target.get("keypoints")) is not None:
        target["keypoints"] = np.ascontiguousarray(points[..., :2])
        target["visibility"] = points[..., 2].astype(np.int64)
    if (shapes := target.pop("segmentation", None)) is not None:
        assert size
        target["masks"] = np.zeros((len(shapes), size[1], size[0]), np.uint8)
        try:
            for mask, shape in zip(target["masks"], shapes, strict=True):
                mask[:] = _rasterise(shape, targets.stated_size(row) or size, size)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            place = targets.catalog.locate(row)
            raise InputError(f"a segmentation of {place} is damaged: {error}.") from None
    return {name: as_tensors(value) for name, value in target.items()}


def read_mask(reader: SampleReader, row: int, size: Size | None) -> torch.Tensor:
    """Return a mask's stored levels or palette indices, with channels first if it has several."""
    # A `FileDataset` needs torchvision and Numba only for this.
    from torchvision.tv_tensors import Mask

    from feedrate.media.image.masks import decode_mask

    try:
        (file,) = reader.read([row])
        levels = decode_mask(file)
    except OSError as error:
        why = f"cannot read the mask {reader.catalog.locate(row)!r}: {error.strerror}"
        raise type(error)(error.errno, why) from None
    except pillow.ImageDecodeError as cause:
        raise InputError(
            f"cannot decode the mask {reader.catalog.locate(row)!r}: {cause}."
        ) from None
    height, width = levels.shape[-2:]
    if size and size != (width, height):
        raise InputError(
            f"the mask {reader.catalog.locate(row)!r} has {width} x {height} pixels, "
            f"and its image {size[0]} x {size[1]}."
        )
    mask: torch.Tensor = torch.from_numpy(levels).as_subclass(Mask)
    return mask


def wrap_for_v2(target: dict[str, Any], size: Size) -> None:
    """Give boxes, masks and keypoints the types by which torchvision's v2 transforms move them."""
    from torchvision import tv_tensors

    canvas = size[::-1]
    target["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=canvas)
    if "masks" in target:
        target["masks"] = tv_tensors.Mask(target["masks"])
    if "keypoints" in target:
        if not hasattr(tv_tensors, "KeyPoints"):
            raise InputError("keypoints=True needs torchvision 0.23 or later, which can move them.")
        target["keypoints"] = tv_tensors.KeyPoints(target["keypoints"], canvas_size=canvas)


def fits(target: Any, size: Size | None) -> bool:
    """Return False if a target's boxes or mask are known to belong to an image of another size."""
    from torchvision.tv_tensors import Mask

    if isinstance(target, Mask):
        canvas = target.shape[-2:]
    else:
        canvas = getattr(target.get("boxes"), "canvas_size", None) if type(target) is dict else None
    return not (size and canvas) or tuple(canvas) == size[::-1]


def misaligned_targets_error(step: str) -> InputError:
    return InputError(
        f"transform= holds {step}, which would move the image and leave its boxes or its mask "
        "behind. Pass torchvision's v2 steps as transforms=, which gets both."
    )


def _rasterise(shape: Any, frame: Size, size: Size) -> NDArray[np.uint8] | int:
    """Rasterise polygons or run lengths with COCO's own code, so that evaluations agree."""
    from pycocotools import mask as coco

    width, height = frame
    if isinstance(shape, dict):
        if shape["size"] != [height, width]:
            raise ValueError(f"its size is {shape['size']}, and not [{height}, {width}]")
        is_compressed = isinstance(shape["counts"], str)
        runs = shape if is_compressed else coco.frPyObjects(shape, height, width)
    else:
        # Its memory grows with a polygon's outline, so no point may lie far outside.
        reach = 4 * max(frame)
        points = (
            np.clip(np.nan_to_num(np.array(each, float)), -reach, reach) for each in shape or ()
        )
        if not (polygons := [each.tolist() for each in points if len(each) >= 6]):
            return 0
        runs = coco.merge(coco.frPyObjects(polygons, height, width))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of NumPy 2.
        mask: NDArray[np.uint8] = coco.decode(runs)
    if frame == size:
        return mask
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
