"""Runs a whole batch of small images of one size through decoding and transforms in two calls.

Python's overhead for each sample would otherwise be twice the cost of decoding it. This serves
pipelines whose steps are all fused and resize nothing, and gives exactly what `Pipeline` gives.

Each of torchvision's draws takes one 32-bit word from torch's generator. The kernel replays them
from a copy of the coming words, and the generator is then advanced by as many as it used.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedrate.media.image.compact import CompactImages
from feedrate.media.image.decoding import decode_batch
from feedrate.media.image.kernels.augment_batch import (
    CROP,
    ERASE,
    MAX_ATTEMPTS,
    augment_batch,
    to_uniform,
)
from feedrate.media.image.lazy import ArrayImage, PixelArray
from feedrate.media.image.transforms.batch_writer import allocate_images
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.media.image.transforms.steps.base import BatchedOp
from feedrate.media.image.transforms.structure import leaves, views_of
from feedrate.protocols.joining import Allocate

_ONE_PIXEL = ArrayImage(np.zeros((1, 1, 3), np.uint8))
_MAX_WORDS_TO_ERASE = 3 + 2 * MAX_ATTEMPTS


@dataclass(frozen=True)
class BatchedPipeline:
    """A `Pipeline` in the form that the batch kernel takes."""

    ops: Sequence[BatchedOp]
    pending: PendingImage
    """A dummy image that has been through the steps that draw nothing, for its dtype and scale."""
    channels_last: bool

    @classmethod
    def of(cls, pipeline: Pipeline) -> "BatchedPipeline | None":
        """Convert a pipeline. Return None if the batch kernel cannot run one of its steps."""
        if pipeline.joint is not None or views_of(pipeline.transform):
            return None
        pending, ops = PendingImage(_ONE_PIXEL, pipeline.lossy), []
        for transform, step in leaves(pipeline.transform, always=True):
            if not (step and (form := step.form_after(transform, pending.form))):
                return None
            if op := step.batched_op(transform):
                ops.append(op)
            elif not step.is_conversion or step.apply(transform, pending) is NotImplemented:
                return None
            pending.form = form
        kinds = [op.kind for op in ops]
        if pending.form == "pillow" or kinds.count(CROP) > 1 or kinds.count(ERASE) > 1:
            return None
        return cls(ops, pending, pipeline.channels_last) if _can_replay_torch_rng() else None

    def run(
        self, files: Sequence[bytes], allocate: Allocate, compact: bool = False
    ) -> torch.Tensor | CompactImages | None:
        """Return the batch, or None, with nothing drawn, if these files must go one by one."""
        if (images := decode_batch(files)) is None:
            return None
        size = images.shape[1:3]
        for op in self.ops:
            if op.kind == CROP:
                images, size = _padded(images, *op.padding), op.numbers[:2]
        if size[0] > images.shape[1] or size[1] > images.shape[2]:
            return None
        # Erasing so small an image on a device takes longer than copying its floats does.
        compact &= self.pending.dtype is torch.float32 and all(op.kind != ERASE for op in self.ops)
        written = self.pending.levels() if compact else self.pending
        batch, flat = allocate_images(
            allocate, len(files), (size[0], size[1], written.dtype), self.channels_last
        )
        table = np.array([(op.kind, *op.numbers, *[0] * 8)[:9] for op in self.ops], float)
        words = _peek_rng_words(torch.default_generator, self._max_words_per_image() * len(files))
        options = self.channels_last, written.affine
        used = augment_batch(images, table.reshape(-1, 9), words, *size, *options, flat)
        if used < 0:
            return None
        torch.empty(used, dtype=torch.float32, device="cpu").uniform_()
        return CompactImages.of(batch, self.pending.affine) if compact else batch

    def _max_words_per_image(self) -> int:
        return sum(_MAX_WORDS_TO_ERASE if op.kind == ERASE else 2 for op in self.ops)


def _padded(images: PixelArray, rows: int, columns: int, mode: Any, fill: Any) -> PixelArray:
    if mode != "constant":
        return np.pad(images, ((0, 0), (rows, rows), (columns, columns), (0, 0)), mode)
    count, height, width, _ = images.shape
    padded = np.empty((count, height + 2 * rows, width + 2 * columns, 3), np.uint8)
    padded[:] = np.full(padded.shape[1:], fill, np.uint8)
    padded[:, rows : rows + height, columns : columns + width] = images
    return padded


def _peek_rng_words(generator: torch.Generator, count: int) -> Any:
    """Return at least `count` of the generator's next 32-bit words, without advancing it."""
    copy = torch.Generator().set_state(generator.get_state())
    pairs = torch.empty(count // 2 + 1, dtype=torch.int64, device="cpu")
    pairs.random_(-(2**63), None, generator=copy)
    return pairs.numpy().astype(">u8").view(">u4").astype(np.int64)


@functools.cache
def _can_replay_torch_rng() -> bool:
    """Check that torch draws as the kernel assumes, since torch does not promise it."""
    generator = torch.Generator().manual_seed(0)
    words = _peek_rng_words(generator, 102)
    single: dict[str, Any] = {"generator": generator, "device": "cpu"}
    real, whole = float(torch.rand(1, **single)), int(torch.randint(7, (1,), **single))
    torch.empty(99, device="cpu").uniform_(generator=generator)
    drawn = real, whole, int(torch.randint(1001, (), **single))
    return drawn == (to_uniform.py_func(words[0]), words[1] % 7, words[101] % 1001)  # type: ignore[attr-defined]
