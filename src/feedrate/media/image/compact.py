"""A batch of normalised images or clips, kept as uint8: a quarter of the bytes.

Each level's float is looked up in a table that the sender made. Arithmetic would not do, since
processors differ in whether they round between a multiplication and an addition.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.media.image.kernels.write_image import look_up_levels
from feedrate.media.image.lazy import Box
from feedrate.protocols.compact import Allocate, Compact

_LEVELS_AT_ONCE = 2**23  # Each needs an index of 4 bytes on the device.


class _Erasure(NamedTuple):
    row: int
    box: Box
    shape: tuple[int, ...]
    """The shape of its values, which broadcast to the box."""


@dataclass(frozen=True, eq=False)
class CompactImages(Compact):
    levels: torch.Tensor
    """uint8, of batch x ... x 3 x height x width, in any layout that has no gaps."""
    table: torch.Tensor
    """The float32 of each of the 3 channels' 256 levels."""
    erasures: tuple[_Erasure, ...]
    erased_values: torch.Tensor
    """The values of one erasure after another, so that they take one copy."""

    @classmethod
    def of(
        cls,
        levels: torch.Tensor,
        table: NDArray[np.float32],
        erased: Iterable[tuple[int, Box, NDArray[np.float32]]] = (),
    ) -> Self:
        """`erased` has the row, the box and the values of each erasure, in their order."""
        erasures, flat = [], [np.empty(0, np.float32)]
        for row, box, values in erased:
            erasures.append(_Erasure(row, box, values.shape))
            flat.append(values.ravel())
        joined = torch.from_numpy(np.concatenate(flat, dtype=np.float32))
        return cls(levels, torch.from_numpy(table), tuple(erasures), joined)

    def expand(self, allocate: Allocate | None = None) -> torch.Tensor:
        levels = self.levels
        outer_first = sorted(range(levels.ndim), key=levels.stride, reverse=True)
        # The memory is runs of levels, which belong to each channel in turn.
        runs = levels.permute(outer_first).view(-1, 3, levels.stride(-3))
        if allocate and levels.is_cpu:
            floats = allocate(runs.shape, torch.float32)
        else:
            floats = runs.new_empty(runs.shape, dtype=torch.float32)
        if levels.is_cpu:
            look_up_levels(runs.numpy(), self.table.numpy(), floats.numpy())
        else:
            _look_up_on_device(runs, self.table, floats)
        images = floats.as_strided(levels.shape, levels.stride()).detach()
        each_values = self.erased_values.split([math.prod(each.shape) for each in self.erasures])
        for (row, (y, x, rows, columns), shape), values in zip(
            self.erasures, each_values, strict=True
        ):
            images[row, ..., y : y + rows, x : x + columns] = values.view(shape)
        return images

    @classmethod
    def join(
        cls, pieces: Sequence[Self], concatenate: Callable[[Sequence[torch.Tensor]], torch.Tensor]
    ) -> Self | None:
        table = pieces[0].table
        if not all(torch.equal(each.table, table) for each in pieces):
            return None
        starts = accumulate((len(each.levels) for each in pieces), initial=0)
        erasures = tuple(
            erasure._replace(row=start + erasure.row)
            for each, start in zip(pieces, starts, strict=False)
            for erasure in each.erasures
        )
        levels = concatenate([each.levels for each in pieces])
        return cls(levels, table, erasures, torch.cat([each.erased_values for each in pieces]))


def _look_up_on_device(runs: torch.Tensor, table: torch.Tensor, floats: torch.Tensor) -> None:
    # Made there, since a copy from pageable memory may make the host wait for the device.
    offsets = torch.arange(0, 768, 256, out=runs.new_empty(3, dtype=torch.int32)).view(3, 1)
    count = max(_LEVELS_AT_ONCE // runs[0].numel(), 1)
    for some, out in zip(runs.split(count), floats.split(count), strict=True):
        torch.index_select(table.view(-1), 0, (some + offsets).view(-1), out=out.view(-1))
