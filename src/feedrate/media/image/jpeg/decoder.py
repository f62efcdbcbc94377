"""Decodes a region of an ordinary JPEG, or many small ones, to exactly libjpeg-turbo's pixels.

The library can only decode from a file's start, in whole rows, and for 32 x 32 pixels its setting
up costs as much as its decoding. This decoder reads only the runs that a region needs (see
`huffman`), and makes pixels only there. It raises ValueError or IndexError at any sign of damage,
and the caller then turns to the library.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.jpeg import header, huffman, simd
from feedrate.media.image.jpeg.header import Header, Window
from feedrate.media.image.jpeg.simd import PLANE_ROWS
from feedrate.media.jit import BYTES, kernel

_MIN_WIDTH = 8  # libjpeg does not filter the chroma of the narrowest images.


def can_decode(parsed: Header) -> bool:
    return parsed.is_ordinary and parsed.width >= _MIN_WIDTH


def mcus_under(parsed: Header, region: Window) -> Window:
    """Return the MCUs that a region's pixels depend on. Halved chroma is blended with the next."""
    assert parsed.coding
    top, left, bottom, right = region
    if not (0 <= top < bottom <= parsed.height and 0 <= left < right <= parsed.width):
        raise ValueError
    height, width = parsed.coding.mcu_height, parsed.coding.mcu_width
    return Window(
        max(top - (height > 8), 0) // height,
        max(left - (width > 8), 0) // width,
        -(-min(bottom + (height > 8), parsed.height) // height),
        -(-min(right + (width > 8), parsed.width) // width),
    )


def decode_region(parsed: Header, scan: Any, runs: Any, region: Window) -> NDArray[np.uint8]:
    """Decode a region whose left is even, from runs that cover `mcus_under` it once."""
    out = _decode(parsed, scan, runs, region, 1)
    return out.reshape(region.bottom - region.top, region.right - region.left, 3)


def decode_files(parsed: Header, files: Sequence[bytes]) -> NDArray[np.uint8]:
    """Decode files that have the same header and no restarts to N x H x W x 3. Each is a run."""
    joined = b"".join([file[parsed.scan_offset :] for file in files])
    scan, runs, end = huffman.split_scans(joined, 0, len(files))
    is_one_each = end == len(joined) and all(file.endswith(b"\xff\xd9") for file in files)
    if parsed.restart_interval or not is_one_each or (runs[:, huffman.MARKER] != header.END).any():
        raise ValueError
    runs[:, huffman.END_MCU] = math.prod(parsed.mcus())
    out = _decode(parsed, scan, runs, Window(0, 0, parsed.height, parsed.width), len(files))
    return out.reshape(len(files), parsed.height, parsed.width, 3)


def _decode(parsed: Header, scan: Any, runs: Any, region: Window, images: int) -> NDArray[np.uint8]:
    coding, mcus = parsed.coding, mcus_under(parsed, region)
    assert coding
    y, x = mcus.top * coding.mcu_height, mcus.left * coding.mcu_width
    is_tall, is_wide = coding.mcu_height // 16, coding.mcu_width // 16
    last_row, last_column = (parsed.height - 1 - y) >> is_tall, (parsed.width - 1 - x) >> is_wide
    _, across = parsed.mcus()
    first, last = mcus.top * across + mcus.left, (mcus.bottom - 1) * across + mcus.right - 1
    # Vectors reach past the ends of rows, so the planes and the pixels have some slack.
    stride = (mcus.right - mcus.left) * coding.mcu_width + simd.STEP
    planes = np.full(3 * PLANE_ROWS * stride, 128, np.uint8)  # Grey leaves the chroma as it is.
    size = 3 * images * (region.bottom - region.top) * (region.right - region.left)
    out = np.empty(size + 3 * simd.STEP, np.uint8)
    decode_runs(
        scan,
        runs,
        huffman.lookups(coding.huffman),
        coding.blocks,
        coding.quantisation,
        (across, first, last, mcus.top, mcus.left, mcus.right - mcus.left),
        (region.top - y, region.left - x, region.bottom - y, region.right - x),
        (stride, is_wide, last_column, is_tall, last_row),
        np.empty(huffman.COEFFICIENTS, np.int16),
        planes,
        out,
    )
    return out[:size]


@kernel(
    types.void(
        *(BYTES, huffman.ROWS, huffman.LOOKUPS, huffman.ROWS, types.uint8[:, ::1]),
        *(types.UniTuple(types.int64, count) for count in (6, 4, 5)),
        *(types.int16[::1], types.uint8[::1], types.uint8[::1]),
    ),
    _nrt=False,
)
def decode_runs(
    scan: Any,
    runs: Any,
    lookups: Any,
    blocks: Any,
    quantisation: Any,
    mcus: Any,
    region: Any,
    layout: Any,
    coefficients: Any,
    planes: Any,
    out: Any,
) -> None:
    """Decode a window of MCUs into the planes, and each finished row from there into pixels.

    `region` and `layout` (see `simd.write_rgb`) count from the window's corner. Conditions are
    joined with `&`, which compiles faster than `and`.
    """
    across, first, last, top_mcu, left_mcu, columns = mcus
    top, left, bottom, right = region
    stride, _, _, is_tall, last_chroma_row = layout
    written, ring = 0, PLANE_ROWS - 1
    for number in range(len(runs)):
        run = runs[number]
        bit, mcu, end = run[huffman.FIRST_BIT], run[huffman.FIRST_MCU], run[huffman.END_MCU]
        while (first < end) & (mcu < end) & (mcu <= last):
            row, column = mcu // across - top_mcu, mcu % across - left_mcu
            is_inside = (row >= 0) & (column >= 0) & (column < columns)
            for index in range(len(blocks)):
                block = blocks[index]
                component = block[header.COMPONENT]
                simd.clear_block(coefficients)
                _, bit, is_valid = huffman.read_block(
                    scan, bit, lookups, block, coefficients, is_inside
                )
                coefficients[0] = dc = run[huffman.DCS + component] + coefficients[0]
                run[huffman.DCS + component] = dc
                if not is_valid or bit > run[huffman.END_BIT]:
                    raise ValueError
                if is_inside:
                    y = (row * block[header.DOWN] + block[header.Y]) & ring
                    x = column * block[header.ACROSS] + block[header.X]
                    at = (component * PLANE_ROWS + y) * stride + x
                    if simd.write_block(coefficients, quantisation[component], planes, at, stride):
                        raise ValueError
            if is_inside and column + 1 == columns:
                # At 4:2:0, an MCU's last row of pixels waits for the chroma below it.
                y = (8 * row << is_tall) - is_tall
                end_y = bottom if mcu == last else y + (8 << is_tall)
                y = y if y > top else top
                while y < end_y:
                    near = y >> is_tall
                    far = near + is_tall * (2 * (y & 1) - 1)
                    far = far if (far >= 0) & (far <= last_chroma_row) else near
                    luma, x = (y & ring) * stride, left
                    near = (PLANE_ROWS + (near & ring)) * stride
                    far = (PLANE_ROWS + (far & ring)) * stride
                    while x < right:
                        at = written + 3 * (x - left)
                        simd.write_rgb(planes, luma, near, far, x, layout, out, at)
                        x += simd.STEP
                    y, written = y + 1, written + 3 * (right - left)
            mcu += 1


KERNELS = huffman.fill_lookups, decode_runs
