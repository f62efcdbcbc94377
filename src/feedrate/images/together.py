"""Takes a batch of tiny images of one size through each step together.

Python's cost for each sample would otherwise be twice that of decoding it. This serves pipelines
whose steps are all fused and resize nothing. Its batches and its draws are those of `pipeline`.

Each of torchvision's draws takes one 32-bit word from torch's generator, so a kernel can follow
them from a copy of the words to come.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import types

from feedrate.images.batch import Allocate, allocate_images
from feedrate.images.decoding import decode_alike
from feedrate.images.geometry import CROP, ERASE, FLIP_COLUMNS, FLIP_ROWS, TRIES, Move
from feedrate.images.jit import helper, kernel
from feedrate.images.pipeline import Pipeline
from feedrate.images.sources import Array, Pixels
from feedrate.images.view import Form, View
from feedrate.images.writing import write

_NOTHING = Pixels(np.zeros((1, 1, 3), np.uint8))
_MOST_WORDS = 3 + 2 * TRIES  # For one move.


@dataclass(frozen=True)
class Together:
    moves: Sequence[Move]
    view: View
    """It has been through the steps that draw nothing."""
    channels_last: bool

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Together | None":
        view, moves = View(_NOTHING, pipeline.shortcuts), []
        for step in pipeline.steps:
            form: Form | None = step.forms.get(view.form)
            if form is None or step.joint or (step.moves_pixels and not step.move):
                return None
            if step.move:
                moves.append(step.move)
            else:
                step.act(view)
            view.form = form
        if view.form == "pillow" or sum(move.kind == CROP for move in moves) > 1:
            return None
        return cls(moves, view, pipeline.channels_last) if _words_are_followed() else None

    def run(self, files: Sequence[bytes], allocate: Allocate) -> torch.Tensor | None:
        """None if these must go one by one. Then nothing has been drawn."""
        if (images := decode_alike(files)) is None:
            return None
        size = images.shape[1:3]
        for move in self.moves:
            if move.kind == CROP:
                images, size = _padded(images, *move.padding), move.numbers[:2]
        if size[0] > images.shape[1] or size[1] > images.shape[2]:
            return None
        batch, flat = allocate_images(
            allocate, len(files), (size[0], size[1], self.view.dtype), self.channels_last
        )
        table = np.array([(move.kind, *move.numbers, *[0] * 8)[:9] for move in self.moves], float)
        words = _next_words(torch.default_generator, self._most_words() * len(files))
        options = self.channels_last, self.view.affine
        used = _run(images, table.reshape(-1, 9), words, *size, *options, flat)
        if used < 0:
            return None
        torch.empty(used, dtype=torch.float32, device="cpu").uniform_()
        return batch

    def _most_words(self) -> int:
        return sum(_MOST_WORDS if move.kind == ERASE else 2 for move in self.moves)


def _padded(images: Array, rows: int, columns: int, mode: Any, fill: Any) -> Array:
    if mode != "constant":
        return np.pad(images, ((0, 0), (rows, rows), (columns, columns), (0, 0)), mode)
    count, height, width, _ = images.shape
    padded = np.empty((count, height + 2 * rows, width + 2 * columns, 3), np.uint8)
    padded[:] = np.full(padded.shape[1:], fill, np.uint8)
    padded[:, rows : rows + height, columns : columns + width] = images
    return padded


def _next_words(generator: torch.Generator, count: int) -> Any:
    copy = torch.Generator().set_state(generator.get_state())
    pairs = torch.empty(count // 2 + 1, dtype=torch.int64, device="cpu")
    pairs.random_(-(2**63), None, generator=copy)
    return pairs.numpy().astype(">u8").view(">u4").astype(np.int64)


@functools.cache
def _words_are_followed() -> bool:
    """torch does not promise how it draws, so make sure."""
    generator = torch.Generator().manual_seed(0)
    words = _next_words(generator, 102)
    single: dict[str, Any] = {"generator": generator, "device": "cpu"}
    real, whole = float(torch.rand(1, **single)), int(torch.randint(7, (1,), **single))
    torch.empty(99, device="cpu").uniform_(generator=generator)
    drawn = real, whole, int(torch.randint(1001, (), **single))
    return drawn == (_unit.py_func(words[0]), words[1] % 7, words[101] % 1001)  # type: ignore[attr-defined]


@helper()
def _unit(word: int) -> float:
    return (word & 0xFFFFFF) / 2**24


@helper()
def _erase(move: Any, words: Any, at: int, planes: Any) -> int:
    """Returns the next word's place. -1 if torch's rounding errors could lead to another size."""
    _, height, width = planes.shape
    for _ in range(TRIES):
        area = height * width * (move[2] + _unit(words[at]) * (move[3] - move[2]))
        aspect = math.exp(move[4] + _unit(words[at + 1]) * (move[5] - move[4]))
        down, across, at = math.sqrt(area * aspect), math.sqrt(area / aspect), at + 2
        if min(abs(down % 1 - 0.5) / (down + 1), abs(across % 1 - 0.5) / (across + 1)) < 2e-6:
            return -1
        rows, columns = round(down), round(across)
        if rows < height and columns < width:
            top, left = words[at] % (height - rows + 1), words[at + 1] % (width - columns + 1)
            for plane in range(3):
                for y in range(top, top + rows):
                    for x in range(left, left + columns):
                        planes[plane, y, x] = move[6 + plane]
            return at + 2
    return at


_IMAGES = types.Array(types.uint8, 4, "C", readonly=True)
_OPTIONS = (types.float64[:, ::1], types.int64[::1], types.int64, types.int64, types.boolean)


@kernel(
    *(
        types.int64(_IMAGES, *_OPTIONS, types.float32[::1], kind[:, ::1])
        for kind in (types.float32, types.uint8)
    )
)
def _run(
    images: Any,
    moves: Any,
    words: Any,
    height: int,
    width: int,
    channels_last: bool,
    affine: Any,
    out: Any,
) -> int:
    """Returns how many words it has used, or -1. Erasing, if there is any, is the last move."""
    at, spare_rows, spare_columns = 0, images.shape[1] - height, images.shape[2] - width
    for index in range(len(images)):
        top = left = 0
        flip_rows = flip_columns = erases = False
        for move in moves:
            if move[0] == CROP:
                both = move[3] and (spare_rows or spare_columns)
                if both or spare_rows:
                    top, at = words[at] % (spare_rows + 1), at + 1
                if both or spare_columns:
                    left, at = words[at] % (spare_columns + 1), at + 1
                top = spare_rows - top if flip_rows else top
                left = spare_columns - left if flip_columns else left
            else:
                happens, at = _unit(words[at]) < move[1], at + 1
                flip_rows ^= happens and move[0] == FLIP_ROWS
                flip_columns ^= happens and move[0] == FLIP_COLUMNS
                erases = happens and move[0] == ERASE
        row, flips = out[index], (flip_rows, flip_columns)
        write(images[index], top, left, height, width, *flips, channels_last, affine, row)
        if erases and channels_last:
            at = _erase(moves[-1], words, at, row.reshape(height, width, 3).transpose(2, 0, 1))
        elif erases:
            at = _erase(moves[-1], words, at, row.reshape(3, height, width))
        if at < 0:
            break
    return at
