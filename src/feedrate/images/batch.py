"""A batch that images are written into as they are finished."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors

from feedrate.images.view import View

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
Kind = tuple[int, int, torch.dtype]
"""An image's height, width and type."""


class Batch:
    """The first image sets the shape. A row is written once, since a step may keep what it gets."""

    def __init__(self, size: int, allocate: Allocate, channels_last: bool) -> None:
        self._size, self._allocate, self._channels_last = size, allocate, channels_last
        self._images: list[Any] = []
        self._kind: Kind | None = None
        self._rows: Sequence[torch.Tensor] = ()
        self._written = -1

    def write(self, view: View) -> torch.Tensor | None:
        """The next image's row, with the view in it. None if it does not fit there."""
        kind, place = (view.height, view.width, view.dtype), len(self._images)
        if self._kind is None:
            self._begin(kind)
        if kind != self._kind or place == self._written:
            return None
        view.write(self._flat[place], self._channels_last)
        self._written = place
        return self._rows[place]

    def add(self, image: Any) -> None:
        self._images.append(image)

    def finish(self) -> Any:
        if self._rows and all(map(_is_row, self._images, self._rows)):
            return self._whole
        batch = default_collate(self._images)
        if self._channels_last and isinstance(batch, torch.Tensor) and batch.ndim == 4:
            return batch.contiguous(memory_format=torch.channels_last)
        return batch

    def _begin(self, kind: Kind) -> None:
        self._kind = kind
        self._whole, self._flat = allocate_images(
            self._allocate, self._size, kind, self._channels_last
        )
        self._rows = self._whole.unbind()


def allocate_images(
    allocate: Allocate, count: int, kind: Kind, channels_last: bool
) -> tuple[torch.Tensor, Any]:
    """The batch, and its memory as an array with a flat row for each image."""
    height, width, dtype = kind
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
