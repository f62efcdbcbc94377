"""torchvision's crops, resizes and flips."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import functional as functional_v1
from torchvision.transforms.v2 import functional as functional_v2

from feedrate.media.image.kernels import resample
from feedrate.media.image.kernels.augment_batch import CROP, FLIP_COLUMNS, FLIP_ROWS, MAX_ATTEMPTS
from feedrate.media.image.lazy import Box
from feedrate.media.image.transforms.deferred import call_on, to_color
from feedrate.media.image.transforms.pending import Form, PendingImage
from feedrate.media.image.transforms.steps.base import (
    BatchedOp,
    FusedStep,
    Params,
    draw,
    fill_of,
    in_both_versions,
    interpolation_of,
    is_v2,
    single,
    size_proxy,
)


def draw_sides(transform: Any, pixels: int) -> tuple[int, int]:
    """Draw a box's area and aspect ratio from a step's ranges. Return two sides of that ratio."""
    area = pixels * draw.uniform(transform.scale[0], transform.scale[1])
    aspect = draw.log_uniform(*log_aspects(transform))
    return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))


def log_aspects(transform: Any) -> Sequence[float]:
    logarithms = transform._log_ratio.tolist() if is_v2(transform) else _logs(*transform.ratio)
    return logarithms[:2]


@functools.lru_cache(64)
def _logs(*values: float) -> list[float]:
    return torch.tensor(values, device="cpu").log().tolist()


def _draw_crop(transform: Any, height: int, width: int) -> Box:
    for _ in range(MAX_ATTEMPTS):
        columns, rows = draw_sides(transform, height * width)
        if 0 < rows <= height and 0 < columns <= width:
            return Box(
                draw.below(height - rows + 1), draw.below(width - columns + 1), rows, columns
            )
    # None fitted, so it takes the largest crop of the centre whose aspect is allowed.
    rows = min(height, round(width / min(transform.ratio)))
    columns = min(width, round(height * max(transform.ratio)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _random_resized_crop(transform: Any, image: PendingImage) -> Params:
    box = _draw_crop(transform, image.height, image.width)
    if box.height and box.width:
        image.crop(*box)
        _resize_to(transform, image, *transform.size)
    else:  # A thin image can give an empty box, of which Pillow makes black.
        functional = functional_v2 if is_v2(transform) else functional_v1
        options = *box, transform.size, transform.interpolation
        call_on(image, lambda value: functional.resized_crop(value, *options))
    return box._asdict()


def _resize(transform: Any, image: PendingImage) -> Params:
    size, longest, sides = _sides(transform.size), transform.max_size, (image.height, image.width)
    if len(size) == 1:
        short, long = size[0], int(size[0] * max(sides) / min(sides))
        if longest is not None and long > longest:
            short, long = int(longest * short / long), longest
        size = (long, short) if image.width <= image.height else (short, long)
    _resize_to(transform, image, *size)
    return {}


def _random_resize(transform: Any, image: PendingImage) -> Params:
    params: dict[str, Any] = transform.make_params([size_proxy(image)])
    _resize_to(transform, image, *params["size"])
    return params


def _resize_to(transform: Any, image: PendingImage, height: int, width: int) -> None:
    if min(height, width) < 1:
        raise ValueError(f"cannot resize an image to {height} x {width} pixels")
    image.resize(height, width, cubic=interpolation_of(transform) == "bicubic")


def _resized_mask(mask: NDArray[Any], params: dict[str, Any], image: PendingImage) -> NDArray[Any]:
    """Take the nearest pixels of the cropped box, or of the whole mask, as torch does."""
    top, left = params.get("top", 0), params.get("left", 0)
    rows = _nearest_inputs(params.get("height", mask.shape[-2]), image.height)
    columns = _nearest_inputs(params.get("width", mask.shape[-1]), image.width)
    picked: NDArray[Any] = mask.take(top + rows, -2).take(left + columns, -1)
    return picked


@functools.lru_cache(1024)
def _nearest_inputs(length: int, size: int) -> NDArray[np.int64]:
    positions = np.arange(size, dtype=np.float32) * (np.float32(length) / np.float32(size))
    inputs: NDArray[np.int64] = positions.astype(np.int64).clip(0, length - 1)
    return inputs


def _has_known_filter(transform: Any, form: Form) -> bool:
    is_antialiased = form == "pillow" or transform.antialias
    return is_antialiased and interpolation_of(transform) in ("bilinear", "bicubic")


def _can_crop_and_resize(transform: Any, form: Form) -> bool:
    return _has_known_filter(transform, form) and _is_size(transform.size)


def _can_resize(transform: Any, form: Form) -> bool:
    size, longest = _sides(transform.size), transform.max_size
    is_valid = longest is None or (len(size) == 1 and longest > size[0])
    return _has_known_filter(transform, form) and _is_size((*size, *size)[:2]) and is_valid


def _sides(size: Any) -> Sequence[int]:
    return [size] if isinstance(size, int) else size or ()


def _is_size(size: Sequence[Any]) -> bool:
    return len(size) == 2 and type(size[0]) is type(size[1]) is int and min(size) > 0


def _center_crop(transform: Any, image: PendingImage) -> Params:
    height, width = transform.size
    rows, columns = max(height - image.height, 0), max(width - image.width, 0)
    image.pad((columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
    image.crop(round((image.height - height) / 2), round((image.width - width) / 2), height, width)
    return {}


def _random_crop(transform: Any, image: PendingImage) -> Params:
    options = transform.padding_mode, to_color(fill_of(transform, image)) or (0, 0, 0)
    if is_v2(transform):
        params: dict[str, Any] = transform.make_params([size_proxy(image)])
        image.pad(params["padding"], *options)
        image.crop(params["top"], params["left"], params["height"], params["width"])
        return params
    height, width = transform.size
    image.pad((_margins(transform) * 4)[:4], *options)
    if transform.pad_if_needed:
        rows, columns = max(height - image.height, 0), max(width - image.width, 0)
        image.pad((columns, rows, columns, rows), *options)
    image.crop(*transform.get_params(size_proxy(image), transform.size))
    return {}


def _margins(transform: Any) -> list[Any]:
    return list(np.ravel(transform.padding or 0).tolist())


def _can_pad(transform: Any, form: Form) -> bool:
    margins = _margins(transform)
    fills = transform._fill.values() if is_v2(transform) else [transform.fill]
    return (
        len(margins) in (1, 2, 4)
        and all(type(each) is int and each >= 0 for each in margins)
        and transform.padding_mode in ("constant", "edge", "reflect", "symmetric")
        and all(map(to_color, fills))
        and _is_size(transform.size)
    )


def _batched_crop(transform: Any) -> BatchedOp | None:
    left, top, right, bottom = (_margins(transform) * 4)[:4]
    if is_v2(transform):
        top, right = right, top  # v2 keeps its margins in another order.
    if (left, top) != (right, bottom) or isinstance(transform.fill, dict):
        return None
    padding = top, left, transform.padding_mode, to_color(transform.fill)
    return BatchedOp(CROP, (*transform.size, not is_v2(transform)), padding)


def _flip(*, rows: bool) -> FusedStep:
    def apply(transform: Any, image: PendingImage) -> Params:
        if not draw.happens(transform.p):
            return None
        image.flip(rows=rows)
        return {}

    kind = FLIP_ROWS if rows else FLIP_COLUMNS
    return FusedStep(
        apply,
        batched_op=lambda transform: BatchedOp(kind, (single(transform.p),)),
        move_mask=lambda mask, *_: np.flip(mask, -2 if rows else -1).copy(),
    )


_resizing = functools.partial(FusedStep, kernels=resample.KERNELS, move_mask=_resized_mask)

STEPS = {
    "v2.RandomShortestSize": _resizing(_random_resize, accepts=_has_known_filter),
    "v2.ScaleJitter": _resizing(_random_resize, accepts=_has_known_filter),
} | in_both_versions(
    {
        "RandomResizedCrop": _resizing(_random_resized_crop, accepts=_can_crop_and_resize),
        "Resize": _resizing(_resize, accepts=_can_resize),
        "CenterCrop": FusedStep(_center_crop, accepts=lambda step, _: _is_size(step.size)),
        "RandomCrop": FusedStep(_random_crop, accepts=_can_pad, batched_op=_batched_crop),
        "RandomHorizontalFlip": _flip(rows=False),
        "RandomVerticalFlip": _flip(rows=True),
    }
)
