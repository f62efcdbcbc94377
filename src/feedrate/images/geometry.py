"""torchvision's crops, resizes, flips and erasing, as changes to a view.

Each function takes a transform, and gives its action and its move, or None for options that are not
fused. Random values are drawn in torchvision's order and precision, as property tests make sure.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import v2

from feedrate.images.sources import Box
from feedrate.images.view import View

Action = Callable[[View], dict[str, Any] | None]
"""It returns what a v2 transform needs to move boxes the same way, or None if nothing moved."""

CROP, FLIP_ROWS, FLIP_COLUMNS, ERASE = range(4)
TRIES = 10


class Move(NamedTuple):
    """An action in numbers, for `together` to take on a whole batch."""

    kind: int
    numbers: tuple[Any, ...]
    padding: tuple[Any, ...] = ()


Fused = tuple[Action, Move | None]

_CUBIC = {"bilinear": False, "bicubic": True, 2: False, 3: True}
_POINT = torch.empty((), device="cpu")


def random_resized_crop(transform: Any) -> Fused | None:
    if (cubic := _is_cubic(transform)) is None:
        return None

    draw = _Crops(transform.scale, transform.ratio).draw

    def act(view: View) -> dict[str, Any]:
        view.crop(*(box := draw(view.height, view.width)))
        view.resize(*transform.size, cubic=cubic)
        return box._asdict()

    return (act, None) if len(transform.size) == 2 else None


class _Crops:
    """Draws a box by its area and aspect, into tensors that are used again: thrice as fast."""

    def __init__(self, areas: Any, aspects: Any) -> None:
        self.areas, self._aspects = areas[:2], aspects
        self.logarithms = _logarithms(*aspects)[:2]
        self._real = torch.empty(1, device="cpu")
        self._whole = torch.empty(1, dtype=torch.int64, device="cpu")

    def draw(self, height: int, width: int) -> Box:
        for _ in range(TRIES):
            columns, rows = self._sides(height * width)
            if 0 < rows <= height and 0 < columns <= width:
                return Box(self._up_to(height - rows), self._up_to(width - columns), rows, columns)
        # None fitted, so it takes the largest crop of the centre whose aspect is allowed.
        rows = min(height, round(width / min(self._aspects)))
        columns = min(width, round(height * max(self._aspects)))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def draw_hole(self, height: int, width: int) -> Box | None:
        for _ in range(TRIES):
            rows, columns = self._sides(height * width)
            if rows < height and columns < width:
                return Box(self._up_to(height - rows), self._up_to(width - columns), rows, columns)
        return None

    def unit(self) -> float:
        return self._real.uniform_().item()

    def _sides(self, pixels: int) -> tuple[int, int]:
        area = pixels * self._real.uniform_(*self.areas).item()
        aspect = self._real.uniform_(*self.logarithms).exp_().item()
        return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))

    def _up_to(self, most: int) -> int:
        return int(self._whole.random_(0, most + 1).item())


@functools.lru_cache(64)
def _logarithms(*values: float) -> list[float]:
    return torch.tensor(values, device="cpu").log().tolist()


def resize(transform: Any) -> Fused | None:
    size, longest = transform.size, transform.max_size
    size = [size] if isinstance(size, int) else size
    if (cubic := _is_cubic(transform)) is None or not size:
        return None
    if longest is not None and (len(size) > 1 or longest <= size[0]):  # torchvision refuses these.
        return None

    def act(view: View) -> dict[str, Any]:
        if len(size) == 2:
            view.resize(*size, cubic=cubic)
            return {}
        short, long = size[0], int(size[0] * max(_size(view)) / min(_size(view)))
        if longest is not None and long > longest:
            short, long = int(longest * short / long), longest
        view.resize(*((long, short) if view.width <= view.height else (short, long)), cubic=cubic)
        return {}

    return act, None


def centre_crop(transform: Any) -> Fused | None:
    def act(view: View) -> dict[str, Any]:
        height, width = transform.size
        rows, columns = max(height - view.height, 0), max(width - view.width, 0)
        view.pad((columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        view.crop(round((view.height - height) / 2), round((view.width - width) / 2), height, width)
        return {}

    return (act, None) if _are_sides(transform.size) else None


def random_crop(transform: Any) -> Fused | None:
    margins = np.ravel(transform.padding or 0).tolist()
    fill = np.ravel(transform.fill).tolist()
    if not all(type(each) is int and each >= 0 for each in margins + fill) or max(fill) > 255:
        return None
    if len(margins) == 3 or len(margins) > 4 or len(fill) not in (1, 3):
        return None
    if transform.padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        return None
    how = transform.padding_mode, fill if len(fill) > 1 else fill[0]

    def act_v1(view: View) -> dict[str, Any]:
        height, width = transform.size
        view.pad((margins * 4)[:4], *how)
        if transform.pad_if_needed:
            rows, columns = max(height - view.height, 0), max(width - view.width, 0)
            view.pad((columns, rows, columns, rows), *how)
        view.crop(*transform.get_params(_stand_in(view), transform.size))
        return {}

    def act_v2(view: View) -> dict[str, Any]:
        drawn: dict[str, Any] = transform.make_params([_stand_in(view)])
        view.pad(drawn["padding"], *how)
        view.crop(drawn["top"], drawn["left"], drawn["height"], drawn["width"])
        return drawn

    left, top, right, bottom = (margins * 4)[:4]
    if not (is_v1 := not isinstance(transform, v2.Transform)):
        top, right = right, top  # v2 keeps its margins in another order.
    move = Move(CROP, (*transform.size, is_v1), (top, left, *how))
    even = (left, top) == (right, bottom) and _are_sides(transform.size)
    return act_v1 if is_v1 else act_v2, move if even else None


def flip(transform: Any, *, rows: bool) -> Fused:
    chance = float(np.float32(transform.p))  # torchvision compares in single precision.
    draw = torch.empty(1, device="cpu").uniform_

    def act(view: View) -> dict[str, Any] | None:
        if draw().item() >= chance:
            return None
        view.flip(rows=rows)
        return {}

    return act, Move(FLIP_ROWS if rows else FLIP_COLUMNS, (chance,))


def erase(transform: Any) -> Fused | None:
    if transform.value is None or isinstance(transform.value, str):  # It fills with noise.
        return None
    fill = np.array(transform.value, np.float32).ravel()
    if len(fill) not in (1, 3) or min(transform.ratio) <= 0:
        return None
    chance, dice = float(np.float32(transform.p)), _Crops(transform.scale, transform.ratio)

    def act(view: View) -> None:
        if dice.unit() < chance and (box := dice.draw_hole(view.height, view.width)):
            view.hole = box, fill

    return act, Move(ERASE, (chance, *dice.areas, *dice.logarithms, *(fill.tolist() * 3)[:3]))


def _are_sides(size: Any) -> bool:
    return all(type(side) is int and side > 0 for side in size)


def _is_cubic(transform: Any) -> bool | None:
    return _CUBIC.get(getattr(transform.interpolation, "value", transform.interpolation))


def _size(view: View) -> tuple[int, int]:
    return view.height, view.width


def _stand_in(view: View) -> torch.Tensor:
    """It has the image's size, which is all that a draw looks at."""
    return _POINT.expand(3, view.height, view.width)
