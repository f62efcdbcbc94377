"""torchvision's conversions to a tensor, and what follows them: normalising and erasing."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from feedrate.media.image.kernels.augment_batch import ERASE, MAX_ATTEMPTS
from feedrate.media.image.lazy import Box
from feedrate.media.image.transforms.pending import Form, PendingImage
from feedrate.media.image.transforms.steps.base import (
    BatchedOp,
    FusedStep,
    Params,
    draw,
    in_both_versions,
    single,
)
from feedrate.media.image.transforms.steps.crops import draw_sides, log_aspects

_TO_UNIT = np.array([1 / 255] * 3 + [0] * 3, np.float32)
_ON_TENSORS: dict[Form, Form] = {
    each: each for each in ("uint8", "float32", "normalised", "erased")
}
BEFORE_ERASING: dict[Form, Form] = {"float32": "erased", "normalised": "erased", "erased": "erased"}


def _to_unit(transform: Any, image: PendingImage) -> None:
    image.affine = _TO_UNIT


def _to_dtype(transform: Any, image: PendingImage) -> Any:
    if isinstance(transform.dtype, dict) and not image.is_tv_tensor:
        return NotImplemented
    if image.form == "uint8" and _image_dtype(transform) is torch.float32:
        _to_unit(transform, image)
    return {}


def _image_dtype(transform: Any) -> Any:
    dtypes = transform.dtype
    return dtypes.get(tv_tensors.Image, dtypes.get("others")) if type(dtypes) is dict else dtypes


def _dtype_forms(transform: Any) -> dict[Form, Form]:
    dtype, is_scaled = _image_dtype(transform), getattr(transform, "scale", True)
    if dtype is torch.float32 and is_scaled:
        return _ON_TENSORS | {"uint8": "float32"}
    return {"uint8": "uint8"} if dtype is torch.uint8 else {}


def _mark_tv_tensor(transform: Any, image: PendingImage) -> None:
    image.is_tv_tensor = True


def _mark_pure_tensor(transform: Any, image: PendingImage) -> Params:
    image.is_tv_tensor = False
    return {}


def _normalise(transform: Any, image: PendingImage) -> None:
    affine = _normalising_map(transform)
    assert affine is not None
    image.affine = affine


def _normalising_map(transform: Any) -> NDArray[np.float32] | None:
    try:
        return _map_of(_numbers(transform.mean), _numbers(transform.std))
    except (TypeError, ValueError, ZeroDivisionError):  # torchvision explains those.
        return None


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(values.tolist() if isinstance(values, torch.Tensor) else map(float, values))


@functools.lru_cache(64)
def _map_of(means: tuple[float, ...], stds: tuple[float, ...]) -> NDArray[np.float32] | None:
    means, stds = (each * 3 if len(each) == 1 else each for each in (means, stds))
    offsets = [-mean / std for mean, std in zip(means, stds, strict=True)]
    factors = [1 / (255 * std) for std in stds]
    return np.array(factors + offsets, np.float32) if len(stds) == 3 else None


def _erase(transform: Any, image: PendingImage) -> None:
    if not draw.happens(transform.p):
        return
    for _ in range(MAX_ATTEMPTS):
        rows, columns = draw_sides(transform, image.height * image.width)
        if rows < image.height and columns < image.width:
            values = _erasing_values(transform)
            values = torch.empty(3, rows, columns).normal_().numpy() if values is None else values
            top, left = draw.below(image.height - rows + 1), draw.below(image.width - columns + 1)
            image.erased += ((Box(top, left, rows, columns), values),)
            return


def _erasing_values(transform: Any) -> NDArray[np.float32] | None:
    """Return the value for all channels, or for each. None stands for noise."""
    is_noise = transform.value is None or isinstance(transform.value, str)
    return None if is_noise else np.array(transform.value, np.float32).reshape(-1, 1, 1)


def _can_erase(transform: Any, form: Form) -> bool:
    values = _erasing_values(transform)
    return min(transform.ratio) > 0 and (values is None or len(values) in (1, 3))


def _batched_erase(transform: Any) -> BatchedOp | None:
    if (values := _erasing_values(transform)) is None:
        return None
    ranges = *transform.scale[:2], *log_aspects(transform)
    return BatchedOp(ERASE, (single(transform.p), *ranges, *(values.ravel().tolist() * 3)[:3]))


TO_FLOATS = FusedStep(_to_unit, {"pillow": "float32"}, is_conversion=True)
TO_BYTES = FusedStep(lambda transform, image: None, {"pillow": "uint8"}, is_conversion=True)
_TO_DTYPE = FusedStep(_to_dtype, _dtype_forms, is_conversion=True)

STEPS = in_both_versions(
    {
        "ToTensor": TO_FLOATS,
        "PILToTensor": TO_BYTES,
        "ToImage": FusedStep(
            _mark_tv_tensor, {**_ON_TENSORS, "pillow": "uint8"}, is_conversion=True
        ),
        "ToPureTensor": FusedStep(_mark_pure_tensor, _ON_TENSORS, is_conversion=True),
        "ToDtype": _TO_DTYPE,
        "ConvertImageDtype": _TO_DTYPE,
        "Normalize": FusedStep(
            _normalise,
            {"float32": "normalised"},
            lambda step, _: _normalising_map(step) is not None,
            is_conversion=True,
        ),
        "RandomErasing": FusedStep(_erase, BEFORE_ERASING, _can_erase, batched_op=_batched_erase),
    }
)
