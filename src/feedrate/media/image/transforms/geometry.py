"""torchvision's crops, resizes, flips and erasing, as edits to a `PendingImage`.

Each public function takes a transform and returns its `FusedOp`, or None if its options cannot be
fused. Random values are drawn in torchvision's order and precision, which property tests check.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import v2

from feedrate.media.image.kernels.augment_batch import (
    CROP,
    ERASE,
    FLIP_COLUMNS,
    FLIP_ROWS,
    MAX_ATTEMPTS,
)
from feedrate.media.image.lazy import Box
from feedrate.media.image.transforms.pending import PendingImage

ApplyFn = Callable[[PendingImage], dict[str, Any] | None]
"""Edits an image. It returns v2's parameters for moving boxes alike, or None if nothing moved."""


class BatchedOp(NamedTuple):
    """An operation as numbers, in the form that `kernels.augment_batch` takes."""

    kind: int
    numbers: tuple[Any, ...]
    padding: tuple[Any, ...] = ()


FusedOp = tuple[ApplyFn, BatchedOp | None]
"""A transform for one image, and for a whole batch if the batch kernel can do it."""

_CUBIC = {"bilinear": False, "bicubic": True, 2: False, 3: True}
_POINT = torch.empty((), device="cpu")


def random_resized_crop(transform: Any) -> FusedOp | None:
    if (cubic := _is_cubic(transform)) is None:
        return None

    draw = _BoxSampler(transform.scale, transform.ratio).draw

    def apply(pending: PendingImage) -> dict[str, Any]:
        pending.crop(*(box := draw(pending.height, pending.width)))
        pending.resize(*transform.size, cubic=cubic)
        return box._asdict()

    return (apply, None) if len(transform.size) == 2 else None


class _BoxSampler:
    """Draws boxes by area and aspect ratio. Reusing its tensors makes that three times as fast."""

    def __init__(self, areas: Any, aspects: Any) -> None:
        self.areas, self._aspects = areas[:2], aspects
        self.log_aspects = _logarithms(*aspects)[:2]
        self._float = torch.empty(1, device="cpu")
        self._int = torch.empty(1, dtype=torch.int64, device="cpu")

    def draw(self, height: int, width: int) -> Box:
        for _ in range(MAX_ATTEMPTS):
            columns, rows = self._sides(height * width)
            if 0 < rows <= height and 0 < columns <= width:
                return Box(
                    self._randint(height - rows), self._randint(width - columns), rows, columns
                )
        # None fitted, so it takes the largest crop of the centre whose aspect is allowed.
        rows = min(height, round(width / min(self._aspects)))
        columns = min(width, round(height * max(self._aspects)))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def draw_erased(self, height: int, width: int) -> Box | None:
        for _ in range(MAX_ATTEMPTS):
            rows, columns = self._sides(height * width)
            if rows < height and columns < width:
                return Box(
                    self._randint(height - rows), self._randint(width - columns), rows, columns
                )
        return None

    def uniform(self) -> float:
        return self._float.uniform_().item()

    def _sides(self, pixels: int) -> tuple[int, int]:
        area = pixels * self._float.uniform_(*self.areas).item()
        aspect = self._float.uniform_(*self.log_aspects).exp_().item()
        return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))

    def _randint(self, high: int) -> int:
        return int(self._int.random_(0, high + 1).item())


@functools.lru_cache(64)
def _logarithms(*values: float) -> list[float]:
    return torch.tensor(values, device="cpu").log().tolist()


def resize(transform: Any) -> FusedOp | None:
    size, longest = transform.size, transform.max_size
    size = [size] if isinstance(size, int) else size
    if (cubic := _is_cubic(transform)) is None or not size:
        return None
    if longest is not None and (len(size) > 1 or longest <= size[0]):  # torchvision refuses these.
        return None

    def apply(pending: PendingImage) -> dict[str, Any]:
        if len(size) == 2:
            pending.resize(*size, cubic=cubic)
            return {}
        short, long = size[0], int(size[0] * max(_size(pending)) / min(_size(pending)))
        if longest is not None and long > longest:
            short, long = int(longest * short / long), longest
        pending.resize(
            *((long, short) if pending.width <= pending.height else (short, long)), cubic=cubic
        )
        return {}

    return apply, None


def center_crop(transform: Any) -> FusedOp | None:
    def apply(pending: PendingImage) -> dict[str, Any]:
        height, width = transform.size
        rows, columns = max(height - pending.height, 0), max(width - pending.width, 0)
        pending.pad((columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        pending.crop(
            round((pending.height - height) / 2), round((pending.width - width) / 2), height, width
        )
        return {}

    return (apply, None) if _is_valid_size(transform.size) else None


def random_crop(transform: Any) -> FusedOp | None:
    margins = np.ravel(transform.padding or 0).tolist()
    fill = np.ravel(transform.fill).tolist()
    if not all(type(each) is int and each >= 0 for each in margins + fill) or max(fill) > 255:
        return None
    if len(margins) == 3 or len(margins) > 4 or len(fill) not in (1, 3):
        return None
    if transform.padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        return None
    pad_options = transform.padding_mode, fill if len(fill) > 1 else fill[0]

    def apply_v1(pending: PendingImage) -> dict[str, Any]:
        height, width = transform.size
        pending.pad((margins * 4)[:4], *pad_options)
        if transform.pad_if_needed:
            rows, columns = max(height - pending.height, 0), max(width - pending.width, 0)
            pending.pad((columns, rows, columns, rows), *pad_options)
        pending.crop(*transform.get_params(_size_proxy(pending), transform.size))
        return {}

    def apply_v2(pending: PendingImage) -> dict[str, Any]:
        params: dict[str, Any] = transform.make_params([_size_proxy(pending)])
        pending.pad(params["padding"], *pad_options)
        pending.crop(params["top"], params["left"], params["height"], params["width"])
        return params

    left, top, right, bottom = (margins * 4)[:4]
    if not (is_v1 := not isinstance(transform, v2.Transform)):
        top, right = right, top  # v2 keeps its margins in another order.
    batched_op = BatchedOp(CROP, (*transform.size, is_v1), (top, left, *pad_options))
    even = (left, top) == (right, bottom) and _is_valid_size(transform.size)
    return apply_v1 if is_v1 else apply_v2, batched_op if even else None


def flip(transform: Any, *, rows: bool) -> FusedOp:
    probability = float(np.float32(transform.p))  # torchvision compares in single precision.
    draw = torch.empty(1, device="cpu").uniform_

    def apply(pending: PendingImage) -> dict[str, Any] | None:
        if draw().item() >= probability:
            return None
        pending.flip(rows=rows)
        return {}

    return apply, BatchedOp(FLIP_ROWS if rows else FLIP_COLUMNS, (probability,))


def erase(transform: Any) -> FusedOp | None:
    if transform.value is None or isinstance(transform.value, str):  # It fills with noise.
        return None
    fill = np.array(transform.value, np.float32).ravel()
    if len(fill) not in (1, 3) or min(transform.ratio) <= 0:
        return None
    probability, sampler = (
        float(np.float32(transform.p)),
        _BoxSampler(transform.scale, transform.ratio),
    )

    def apply(pending: PendingImage) -> None:
        if sampler.uniform() < probability and (
            box := sampler.draw_erased(pending.height, pending.width)
        ):
            pending.erased = box, fill

    return apply, BatchedOp(
        ERASE, (probability, *sampler.areas, *sampler.log_aspects, *(fill.tolist() * 3)[:3])
    )


def _is_valid_size(size: Any) -> bool:
    return all(type(side) is int and side > 0 for side in size)


def _is_cubic(transform: Any) -> bool | None:
    return _CUBIC.get(getattr(transform.interpolation, "value", transform.interpolation))


def _size(pending: PendingImage) -> tuple[int, int]:
    return pending.height, pending.width


def _size_proxy(pending: PendingImage) -> torch.Tensor:
    """Return a tensor of the image's size, for torchvision to draw parameters for."""
    return _POINT.expand(3, pending.height, pending.width)
