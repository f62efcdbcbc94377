"""Converts an image file to its record in a pack: a tiled JPEG, raw pixels, or the file itself."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedrate.media.image import decoding, pillow
from feedrate.media.image.jpeg import huffman, tiles
from feedrate.media.image.jpeg.header import read_header

KERNELS = huffman.fill_lookups, huffman.unstuff, tiles.rewrite
"""The kernels that tiling needs."""

_QUALITY = 90


class PackedImage(NamedTuple):
    """An image's record, and what the pack's index needs to know about it."""

    data: bytes
    source_size: tuple[int, int]
    """The width and height before any shrinking."""
    orientation: int


def encode(file: bytes, max_side: int | None = None, *, raw: bool = False) -> PackedImage:
    """Make an image's record. The whole file is read, so a bad one fails before training."""
    file = decoding.to_image_file(file)
    if (parsed := read_header(file)) and parsed.is_ordinary and not raw:
        pillow.check_size(parsed.height, parsed.width)
        fits = not max_side or max(parsed.height, parsed.width) <= max_side
        # A sound header and the same coefficients make the same pixels, so none are decoded.
        if fits and (tiled := tiles.tile(file, parsed)):
            with pillow.opened(file) as image:
                orientation = pillow.orientation_of(image)
            return PackedImage(_record(tiled, orientation), image.size, orientation)
    image = pillow.decode(file)
    orientation, (width, height) = pillow.orientation_of(image), image.size
    if max_side and max(width, height) > max_side:
        image = image.resize(_shrunk(image.size, max_side), Image.Resampling.LANCZOS)
        if not raw:
            file = _saved(image, orientation, as_jpeg=file.startswith(b"\xff\xd8"))
    if raw:
        start = decoding.RAW_HEADER.pack(decoding.RAW_MAGIC, orientation, image.height, image.width)
        data = start + image.tobytes()
    else:
        data = _tiled(file, orientation) or file
    return PackedImage(data, (width, height), orientation)


def encode_mask(file: bytes, image_size: tuple[int, int], max_side: int | None) -> bytes:
    """Return a mask's file, shrunk as its image is. Nearest-neighbour keeps classes unblended."""
    with pillow.opened(file) as mask:
        mask.load()
        if mask.size != image_size:
            raise ValueError("its size is not that of its image")
        if not max_side or max(mask.size) <= max_side:
            return file
        buffer, kind = io.BytesIO(), "TIFF" if mask.mode in ("I", "F") else "PNG"
        mask.resize(_shrunk(mask.size, max_side), Image.Resampling.NEAREST).save(buffer, kind)
        return buffer.getvalue()


def _shrunk(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    width, height = (max(round(side * max_side / max(size)), 1) for side in size)
    return width, height


def _saved(image: Image.Image, orientation: int, *, as_jpeg: bool) -> bytes:
    buffer = io.BytesIO()
    exif = pillow.exif_with(orientation) if orientation != 1 else b""
    image.info.clear()
    image.save(buffer, "JPEG" if as_jpeg else "PNG", quality=_QUALITY, optimize=as_jpeg, exif=exif)
    return buffer.getvalue()


def _record(tiled: tuple[int, bytes], orientation: int) -> bytes:
    return decoding.TILED_HEADER.pack(decoding.TILED_MAGIC, orientation, tiled[0]) + tiled[1]


def _tiled(file: bytes, orientation: int) -> bytes | None:
    """Return the tiled record, or None. Of an unusual JPEG, the pixels are compared."""
    if not (parsed := read_header(file)) or not (tiled := tiles.tile(file, parsed)):
        return None
    record = _record(tiled, orientation)
    if parsed.is_ordinary:
        return record
    with contextlib.suppress(pillow.ImageDecodeError):
        pixels, _, _ = decoding.open_image(record).patch(0, 0, parsed.height, parsed.width)
        if np.array_equal(pixels, np.asarray(pillow.decode(file))):
            return record
    return None
