"""A batch of normalised images or clips, kept as uint8: a quarter of the bytes.

A level's float is the same on any device, since each multiplies and adds in two steps, and rounds
between them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.media.image.kernels.write_image import scale_levels
from feedrate.media.image.lazy import Box
from feedrate.protocols.compact import Allocate, Compact


class _Erasure(NamedTuple):
    row: int
    box: Box
    shape: tuple[int, ...]
    """The shape of its values, which broadcast to the box."""


@dataclass(frozen=True, eq=False)
class CompactImages(Compact):
    levels: torch.Tensor
    """uint8, of batch x ... x 3 x height x width, in any layout that has no gaps."""
    affine: torch.Tensor
    """A float32 factor for each of the 3 channels, followed by an offset for each."""
    erasures: tuple[_Erasure, ...]
    erased_values: torch.Tensor
    """The values of one erasure after another, so that they take one copy."""

    @classmethod
    def of(
        cls,
        levels: torch.Tensor,
        affine: NDArray[np.float32],
        erased: Iterable[tuple[int, Box, NDArray[np.float32]]] = (),
    ) -> Self:
        """`erased` has the row, the box and the values of each erasure, in their order."""
        erasures, flat = [], [np.empty(0, np.float32)]
        for row, box, values in erased:
            erasures.append(_Erasure(row, box, values.shape))
            flat.append(values.ravel())
        joined = torch.from_numpy(np.concatenate(flat, dtype=np.float32))
        return cls(levels, torch.from_numpy(affine), tuple(erasures), joined)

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
            scale_levels(runs.numpy(), self.affine.numpy(), floats.numpy())
        else:
            factors, offsets = self.affine.view(2, 3, 1)
            torch.mul(runs, factors, out=floats).add_(offsets)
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
        affine = pieces[0].affine
        if not all(torch.equal(each.affine, affine) for each in pieces):
            return None
        starts = accumulate((len(each.levels) for each in pieces), initial=0)
        erasures = tuple(
            erasure._replace(row=start + erasure.row)
            for each, start in zip(pieces, starts, strict=False)
            for erasure in each.erasures
        )
        levels = concatenate([each.levels for each in pieces])
        return cls(levels, affine, erasures, torch.cat([each.erased_values for each in pieces]))
