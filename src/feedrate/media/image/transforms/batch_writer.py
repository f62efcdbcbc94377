"""Writes images straight into the tensor of their batch, so that collating copies nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision import tv_tensors

from feedrate.media.image.compact import CompactImages
from feedrate.media.image.lazy import Box
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.protocols.joining import Allocate

ImageSpec = tuple[int, int, torch.dtype]
"""An image's height, width and dtype."""


class _Scaling(NamedTuple):
    affine: NDArray[np.float32]
    erased: tuple[tuple[Box, NDArray[np.float32]], ...]


class BatchWriter:
    """Collects the images of one batch. The first image that is written sets the shape.

    A row is written only once, since a transform may keep the tensor that it was given. With
    `compact`, the batch is `CompactImages` if all its images are floats of one scale, and no
    unfused step has asked for those floats.
    """

    def __init__(
        self, size: int, allocate: Allocate, channels_last: bool, compact: bool = False
    ) -> None:
        self._size, self._allocate, self._channels_last = size, allocate, channels_last
        self._compact = compact
        self._images: list[Any] = []
        self._spec: ImageSpec | None = None
        self._rows: Sequence[torch.Tensor] = ()
        self._written = -1
        self._unscaled: dict[int, _Scaling] = {}
        """What is still to be done to each row that was written as uint8 in place of floats."""

    def write(self, pending: PendingImage) -> torch.Tensor | None:
        """Write the next image into its row, and return the row. Return None if it does not fit."""
        spec, index = (pending.height, pending.width, pending.dtype), len(self._images)
        if self._spec is None:
            self._allocate_rows(spec)
        if spec != self._spec or index == self._written:
            return None
        pending.write(self._flat[index], self._channels_last)
        self._written = index
        return self._rows[index]

    def write_finished(self, pending: PendingImage) -> torch.Tensor | None:
        """Do as `write` does, for an image whose values nobody will look at before `add`."""
        defers = self._compact and pending.dtype is torch.float32
        if not defers or (row := self.write(pending.levels())) is None:
            return self.write(pending)
        self._unscaled[len(self._images)] = _Scaling(pending.affine, pending.erased)
        return row

    def add(self, image: Any) -> None:
        """Record the next finished image, which may or may not be its row."""
        self._images.append(image)

    def finish(self) -> Any:
        """Return the batch. It is collated as usual unless every image is still in its row."""
        scalings = list(self._unscaled.values())
        if len(scalings) == self._size and len({each.affine.tobytes() for each in scalings}) == 1:
            return _compact_images(self._tensor, scalings)
        for index, scaling in self._unscaled.items():
            self._images[index] = _compact_images(self._rows[index][None], [scaling]).expand()[0]
        if self._rows and all(map(_is_row, self._images, self._rows)):
            return self._tensor
        batch = default_collate(self._images)
        if self._channels_last and isinstance(batch, torch.Tensor) and batch.ndim == 4:
            return batch.contiguous(memory_format=torch.channels_last)
        return batch

    def _allocate_rows(self, spec: ImageSpec) -> None:
        self._spec = spec
        self._tensor, self._flat = allocate_images(
            self._allocate, self._size, spec, self._channels_last
        )
        self._rows = self._tensor.unbind()


def allocate_images(
    allocate: Allocate, count: int, spec: ImageSpec, channels_last: bool
) -> tuple[torch.Tensor, Any]:
    """Allocate a batch. Return it, and its memory as an array with a flat row for each image."""
    height, width, dtype = spec
    memory = allocate(
        (count, height, width, 3) if channels_last else (count, 3, height, width), dtype
    )
    batch = memory.permute(0, 3, 1, 2).detach() if channels_last else memory
    return batch, memory.numpy().reshape(count, -1)


def _compact_images(levels: torch.Tensor, scalings: Sequence[_Scaling]) -> CompactImages:
    erased = [(row, *each) for row, scaling in enumerate(scalings) for each in scaling.erased]
    return CompactImages.of(levels, scalings[0].affine, erased)


def _is_row(image: Any, row: torch.Tensor) -> bool:
    if image is row:
        return True
    plain = type(image) in (torch.Tensor, tv_tensors.Image)
    return plain and image.dtype == row.dtype and row.is_set_to(image)
