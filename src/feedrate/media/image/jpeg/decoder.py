"""Decodes a region of an ordinary JPEG, or many small ones, to exactly libjpeg-turbo's pixels.

The library can only decode from a file's start, in whole rows, and for 32 x 32 pixels its setting
up costs as much as its decoding. This decoder reads only the runs that a region needs (see
`huffman`), and makes pixels only there. It raises ValueError or IndexError at any sign of damage,
and the caller then turns to the library.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.jpeg import header, huffman, simd
from feedrate.media.image.jpeg.header import Header, Window
from feedrate.media.jit import BYTES, kernel

_MIN_WIDTH = 8  # libjpeg does not filter the chroma of the narrowest images.
_FLAT = types.uint8[::1]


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
    """Decode a region whose left is even, from runs that cover `mcus_under` it."""
    return _decode(parsed, scan, runs, mcus_under(parsed, region), region, 1)[0]  # type: ignore[no-any-return]


def decode_files(parsed: Header, files: Sequence[bytes]) -> NDArray[np.uint8]:
    """Decode files that have the same header and no restarts to N x H x W x 3.

    They are read as one tall image, in which each file's end marker closes a run.
    """
    down, across = parsed.mcus()
    joined = b"".join([file[parsed.scan_offset :] for file in files])
    scan, runs, end = huffman.split_scans(joined, 0, len(files) * down * across, down * across)
    is_one_each = end == len(joined) and all(file.endswith(b"\xff\xd9") for file in files)
    if parsed.restart_interval or not is_one_each:
        raise ValueError
    mcus, whole = Window(0, 0, len(files) * down, across), Window(0, 0, parsed.height, parsed.width)
    return _decode(parsed, scan, runs, mcus, whole, len(files))


def _decode(
    parsed: Header, scan: Any, runs: Any, mcus: Window, region: Window, images: int
) -> NDArray[np.uint8]:
    coding = parsed.coding
    assert coding
    # Each component has a plane of one size, of which halved chroma fills a corner. Vectors reach
    # past a row's ends, so the planes and the pixels have some slack.
    stride = (mcus.right - mcus.left) * coding.mcu_width
    rows = (mcus.bottom - mcus.top) * coding.mcu_height
    planes = np.empty(3 * rows * stride + 2 * simd.STEP, np.uint8)
    if len(coding.blocks) == 1:
        planes[rows * stride :] = 128
    read_planes(
        scan,
        runs,
        huffman.lookups(coding.huffman),
        coding.blocks,
        coding.quantisation,
        np.zeros(huffman.COEFFICIENTS, np.int16),
        parsed.mcus()[1],
        *mcus,
        planes,
        rows * stride,
        stride,
    )
    y, x = mcus.top * coding.mcu_height, mcus.left * coding.mcu_width
    is_tall, is_wide = coding.mcu_height // 16, coding.mcu_width // 16
    height, width = region.bottom - region.top, region.right - region.left
    out = np.empty(3 * (images * height * width + simd.STEP), np.uint8)
    write_pixels(
        planes,
        rows,
        stride,
        rows // images,
        *(region.top - y, region.left - x, region.bottom - y, region.right - x),
        parsed.height - 1 - y >> is_tall,
        parsed.width - 1 - x >> is_wide,
        is_tall,
        is_wide,
        out,
    )
    return out[: -3 * simd.STEP].reshape(images, height, width, 3)


@kernel(
    types.void(
        *(BYTES, huffman.ROWS, huffman.LOOKUPS, huffman.ROWS, types.uint8[:, ::1]),
        *(types.int16[::1], *[types.int64] * 5, _FLAT, types.int64, types.int64),
    ),
    _nrt=False,
)
def read_planes(
    scan: Any,
    runs: Any,
    lookups: Any,
    blocks: Any,
    quantisation: Any,
    coefficients: Any,
    across: int,
    top: int,
    left: int,
    bottom: int,
    right: int,
    planes: Any,
    plane_size: int,
    stride: int,
) -> None:
    """Write the samples of a window of MCUs. Those beside it are read only to get past them."""
    for number in range(len(runs)):
        run = runs[number]
        bit, mcu, end = run[huffman.FIRST_BIT], run[huffman.FIRST_MCU], run[huffman.END_MCU]
        while top * across + left < end and mcu < end and mcu < (bottom - 1) * across + right:
            row, column = mcu // across - top, mcu % across - left
            is_inside = row >= 0 and 0 <= column < right - left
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
                    y = row * block[header.DOWN] + block[header.Y]
                    x = column * block[header.ACROSS] + block[header.X]
                    at = component * plane_size + y * stride + x
                    if simd.write_block(coefficients, quantisation[component], planes, at, stride):
                        raise ValueError
            mcu += 1


@kernel(types.void(_FLAT, *[types.int64] * 11, _FLAT), _nrt=False)
def write_pixels(
    planes: Any,
    rows: int,
    stride: int,
    image_rows: int,
    top: int,
    left: int,
    bottom: int,
    right: int,
    last_row: int,
    last_column: int,
    is_tall: int,
    is_wide: int,
    out: Any,
) -> None:
    """Convert a region of each image in the planes. The last row and column are the chroma's."""
    shape, at, start = (rows * stride, last_column, is_wide, is_tall), 0, 0
    while start < rows:
        blue = rows + (start >> is_tall)
        for y in range(top, bottom):
            near = y >> is_tall
            far = near + is_tall * (2 * (y & 1) - 1)
            far = far if 0 <= far <= last_row else near
            luma, near, far = (start + y) * stride, (blue + near) * stride, (blue + far) * stride
            x = left
            while x < right:
                simd.write_rgb(planes, luma, near, far, x, shape, out, at + 3 * (x - left))
                x += simd.STEP
            at += 3 * (right - left)
        start += image_rows


KERNELS = huffman.fill_lookups, read_planes, write_pixels
