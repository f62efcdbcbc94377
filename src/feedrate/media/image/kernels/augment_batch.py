"""Crops, flips, normalises and erases a whole batch of small images in one call.

The kernel draws nothing itself. It is given the next 32-bit words of torch's generator, and uses
them in the order in which torchvision would, so it makes the same random choices.
"""

import math
from typing import Any

from numba import types

from feedrate.media.image.kernels.write_image import write_image
from feedrate.media.jit import helper, kernel

CROP, FLIP_ROWS, FLIP_COLUMNS, ERASE = range(4)
"""The kinds of operation. Each is a row of `ops`, in which its parameters follow its kind:

CROP: height, width, and whether it is v1's, which draws both offsets if either has a choice.
FLIP_ROWS, FLIP_COLUMNS: the probability.
ERASE: the probability, the range of the area, the range of the log aspect, and three fill values.
"""
MAX_ATTEMPTS = 10
"""How often torchvision draws a random box before it gives up."""


@helper()
def to_uniform(word: int) -> float:
    """Convert a word to the float32 in [0, 1) that `torch.rand` makes of it."""
    return (word & 0xFFFFFF) / 2**24


@helper()
def _erase(op: Any, words: Any, at: int, planes: Any) -> int:
    """Erase a random box. Return the next word's index, or -1 if torch might round differently."""
    _, height, width = planes.shape
    for _ in range(MAX_ATTEMPTS):
        area = height * width * (op[2] + to_uniform(words[at]) * (op[3] - op[2]))
        aspect = math.exp(op[4] + to_uniform(words[at + 1]) * (op[5] - op[4]))
        down, across, at = math.sqrt(area * aspect), math.sqrt(area / aspect), at + 2
        if min(abs(down % 1 - 0.5) / (down + 1), abs(across % 1 - 0.5) / (across + 1)) < 2e-6:
            return -1
        rows, columns = round(down), round(across)
        if rows < height and columns < width:
            top, left = words[at] % (height - rows + 1), words[at + 1] % (width - columns + 1)
            for plane in range(3):
                for y in range(top, top + rows):
                    for x in range(left, left + columns):
                        planes[plane, y, x] = op[6 + plane]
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
def augment_batch(
    images: Any,
    ops: Any,
    words: Any,
    height: int,
    width: int,
    channels_last: bool,
    affine: Any,
    out: Any,
) -> int:
    """Apply `ops` to each image, and write it to its row of `out`. Erasing must be the last op.

    Return how many words were used, or -1 if the result might differ from torchvision's.
    """
    at, spare_rows, spare_columns = 0, images.shape[1] - height, images.shape[2] - width
    for index in range(len(images)):
        top = left = 0
        flip_rows = flip_columns = erases = False
        for op in ops:
            if op[0] == CROP:
                both = op[3] and (spare_rows or spare_columns)
                if both or spare_rows:
                    top, at = words[at] % (spare_rows + 1), at + 1
                if both or spare_columns:
                    left, at = words[at] % (spare_columns + 1), at + 1
                top = spare_rows - top if flip_rows else top
                left = spare_columns - left if flip_columns else left
            else:
                happens, at = to_uniform(words[at]) < op[1], at + 1
                flip_rows ^= happens and op[0] == FLIP_ROWS
                flip_columns ^= happens and op[0] == FLIP_COLUMNS
                erases = happens and op[0] == ERASE
        row, flips = out[index], (flip_rows, flip_columns)
        write_image(images[index], top, left, height, width, *flips, channels_last, affine, row)
        if erases and channels_last:
            at = _erase(ops[-1], words, at, row.reshape(height, width, 3).transpose(2, 0, 1))
        elif erases:
            at = _erase(ops[-1], words, at, row.reshape(3, height, width))
        if at < 0:
            break
    return at
