"""Runs a clip through its transform. Each fused step draws once, and edits every frame alike."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision.transforms import v2

from feedrate.media.image.kernels.warp import Color
from feedrate.media.image.lazy import LazyImage, LossyOptions, PixelArray
from feedrate.media.image.transforms.batch_writer import BatchWriter, ImageSpec
from feedrate.media.image.transforms.pending import IDENTITY, Filter, Form, PendingImage
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.media.image.transforms.steps.base import Container, FusedStep
from feedrate.media.image.transforms.structure import leaves, name_of
from feedrate.protocols.joining import Allocate


class PendingClip(PendingImage):
    """Stands for a uint8 tensor of time x 3 x height x width, and edits each of its frames.

    It can be written only once. It lets go of each frame in turn, so that the decoder reuses a few
    buffers, which stay in the processor's cache.
    """

    form: Form = "uint8"

    def __init__(self, frames: Iterable[LazyImage]) -> None:
        self._frames = [PendingImage(frame, LossyOptions()) for frame in frames]
        self.length, self.source = len(self._frames), LazyImage()
        self.for_each_frame(lambda frame: setattr(frame, "form", self.form))

    def for_each_frame(self, edit: Callable[[PendingImage], None]) -> None:
        for frame in self._frames:
            edit(frame)
        self.height, self.width = self._frames[0].height, self._frames[0].width

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.for_each_frame(lambda frame: frame.crop(top, left, height, width))

    def flip(self, *, rows: bool) -> None:
        self.for_each_frame(lambda frame: frame.flip(rows=rows))

    def resize(self, height: int, width: int, *, cubic: bool) -> None:
        self.for_each_frame(lambda frame: frame.resize(height, width, cubic=cubic))

    def pad(self, margins: Sequence[int], mode: str = "constant", fill: Color = (0, 0, 0)) -> None:
        self.for_each_frame(lambda frame: frame.pad(margins, mode, fill))

    def look_up(self, table: PixelArray) -> None:
        self.for_each_frame(lambda frame: frame.look_up(table))

    def filter(self, function: Filter) -> None:
        self.for_each_frame(lambda frame: frame.filter(function))

    def warp(self, function: Filter, height: int, width: int) -> None:
        self.for_each_frame(lambda frame: frame.warp(function, height, width))

    def write(self, out: NDArray[Any], channels_last: bool) -> None:
        self._frames.reverse()
        for row in out.reshape(self.length, -1):
            frame = self._frames.pop()
            frame.affine, frame.erased = self.affine, self.erased
            frame.write(row, channels_last)

    def materialize(self, channels_last: bool) -> torch.Tensor:
        dtype = np.uint8 if self.affine is IDENTITY else np.float32
        out = np.empty((self.length, 3, self.height, self.width), dtype)
        self.write(out, channels_last=False)
        return self.wrap(torch.from_numpy(out))


class ClipPipeline(Pipeline):
    """Fuses the steps that treat each frame of a clip as they would an image."""

    def find(self, transform: Any, joint: bool) -> FusedStep | Container | None:
        return super().find(transform, joint) if _is_per_frame(transform) else None


def describe_stages(transform: Any) -> list[str]:
    """List the fused and the unfused stages. Nothing is fused after a step that is not."""
    fused, rest, form = ["decode"], list[str](), PendingClip.form
    for each, step in leaves(transform):
        if not rest and step and _is_per_frame(each) and (after := step.form_after(each, form)):
            fused.append(name_of(each))
            form = after
        else:
            rest.append(name_of(each))
    return [f"fused: {', '.join(fused)}", *[f"as it is: {', '.join(rest)}"] * bool(rest)]


def _is_per_frame(transform: Any) -> bool:
    """AugMix, and other libraries' steps, take a clip for a batch, and draw for each frame."""
    is_torchvisions = type(transform).__module__.startswith("torchvision.")
    return is_torchvisions and not isinstance(transform, v2.AugMix)


class ClipWriter(BatchWriter):
    """Writes `size` clips of `length` frames into one tensor."""

    def __init__(self, size: int, length: int, allocate: Allocate, compact: bool = False) -> None:
        super().__init__(size, allocate, channels_last=False, compact=compact)
        self._length = length

    def write(self, pending: PendingImage) -> torch.Tensor | None:
        return super().write(pending) if isinstance(pending, PendingClip) else None

    def finish_in_groups(self, count: int) -> Any:
        """Return the batch of samples that are each `count` clips."""
        if isinstance(batch := self.finish(), torch.Tensor):
            return batch.unflatten(0, (-1, count))
        groups = (self._images[at : at + count] for at in range(0, self._size, count))
        return default_collate(list(map(default_collate, groups)))

    def _allocate_rows(self, spec: ImageSpec) -> None:
        height, width, dtype = self._spec = spec
        self._tensor = self._allocate((self._size, self._length, 3, height, width), dtype)
        self._flat, self._rows = self._tensor.numpy().reshape(self._size, -1), self._tensor.unbind()
