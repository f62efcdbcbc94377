"""Writes images straight into the tensor of their batch, so that collating copies nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors

from feedrate.media.image.transforms.pending import PendingImage
from feedrate.protocols.joining import Allocate

ImageSpec = tuple[int, int, torch.dtype]
"""An image's height, width and dtype."""


class BatchWriter:
    """Collects the images of one batch. The first image that is written sets the shape.

    A row is written only once, since a transform may keep the tensor that it was given.
    """

    def __init__(self, size: int, allocate: Allocate, channels_last: bool) -> None:
        self._size, self._allocate, self._channels_last = size, allocate, channels_last
        self._images: list[Any] = []
        self._spec: ImageSpec | None = None
        self._rows: Sequence[torch.Tensor] = ()
        self._written = -1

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

    def add(self, image: Any) -> None:
        """Record the next finished image, which may or may not be its row."""
        self._images.append(image)

    def finish(self) -> Any:
        """Return the batch. It is collated as usual unless every image is still in its row."""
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


def _is_row(image: Any, row: torch.Tensor) -> bool:
    if image is row:
        return True
    plain = type(image) in (torch.Tensor, tv_tensors.Image)
    return plain and image.dtype == row.dtype and row.is_set_to(image)
