"""The values that a search may give to each setting."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from feedrate.errors import InputError
from feedrate.measure.timing import Settings

Axes = Mapping[str, Iterable[Any]]
Space = Axes | Sequence[Axes]
"""Each setting's values. A list of such grids covers settings that depend on one another."""

MAX_POINTS = 100_000
_MOST_RACED = 2000


def checked_space(space: Space) -> list[dict[str, list[Any]]]:
    grids = [space] if isinstance(space, Mapping) else space
    example = 'such as {"threads": [1, 2, 4]}'
    if not (isinstance(grids, Sequence) and grids and all(isinstance(g, Mapping) for g in grids)):
        raise InputError(f"space must map each setting to its values, {example}: {space!r}")
    checked = []
    for grid in grids:
        axes = {}
        for name, values in grid.items():
            listed = not isinstance(values, str | bytes) and hasattr(values, "__len__")
            if not (isinstance(name, str) and listed and 0 < len(values) <= MAX_POINTS):  # type: ignore[arg-type]
                raise InputError(f"space needs a list of values for {name!r}, {example}.")
            axes[name] = values.tolist() if hasattr(values, "tolist") else list(values)
        checked.append(axes)
    if sum(prod(map(len, axes.values())) for axes in checked) > MAX_POINTS:
        raise InputError(f"space has more than {MAX_POINTS:,} points. List fewer values.")
    return checked


def points_of(space: Space) -> list[Settings]:
    """Every point of a space, or a seeded sample of a very large one."""
    points = [
        dict(zip(axes, values, strict=True))
        for axes in checked_space(space)
        for values in product(*axes.values())
    ]
    if len(points) > _MOST_RACED:
        points = random.Random(0).sample(points, _MOST_RACED)
    return distinct(points)


def distinct(points: Iterable[Settings]) -> list[Settings]:
    return list({key_of(point): point for point in points}.values())


def key_of(settings: Settings) -> str:
    """A key that is equal for equal settings, whose values need not be hashable."""
    return repr(sorted(settings.items()))
