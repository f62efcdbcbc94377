"""Converts an image file to its record in a pack: a tiled JPEG, raw pixels, or the file itself."""

import contextlib
import io
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedrate.media import jit
from feedrate.media.image import decoding, pillow
from feedrate.media.image.jpeg import decoder, huffman, tiles
from feedrate.media.image.jpeg.header import read_header
from feedrate.media.image.lazy import PixelArray
from feedrate.media.packer import PackedFile, Packer

_QUALITY = 90


class PackedImage(NamedTuple):
    """An image's record, and what the pack's index needs to know about it."""

    data: bytes
    source_size: tuple[int, int]
    """The width and height before any shrinking."""
    orientation: int


@dataclass(frozen=True)
class ImagePacker(Packer):
    """An image's index is its width and height before any shrinking, and its orientation."""

    max_side: int | None = None
    raw: bool = False

    def prepare(self) -> None:
        """Load the kernels that packing ordinary JPEGs needs."""
        kernels = decoder.KERNELS if self.raw else (huffman.fill_lookups, tiles.rewrite)
        jit.load(huffman.unstuff, *kernels)

    def encode(self, file: bytes) -> PackedFile:
        data, size, orientation = encode(file, self.max_side, raw=self.raw)
        totals = {"tiled": data.startswith(decoding.TILED_MAGIC)}
        return PackedFile(data, np.array([*size, orientation], np.int64), totals)


def encode(file: bytes, max_side: int | None = None, *, raw: bool = False) -> PackedImage:
    """Make an image's record. The whole file is read, so a bad one fails before training."""
    file = decoding.to_image_file(file)
    parsed = read_header(file)
    if parsed and parsed.is_ordinary and max(parsed.height, parsed.width) <= (max_side or math.inf):
        with pillow.opened(file) as image:
            orientation = pillow.orientation_of(image)
        data = _raw(_pixels(file), orientation) if raw else _tiled(file, orientation)
        if not data:
            _pixels(file)  # The file is stored as it is, if it can be read.
        return PackedImage(data or file, image.size, orientation)
    image = pillow.decode(file)
    orientation, (width, height) = pillow.orientation_of(image), image.size
    if max_side and max(width, height) > max_side:
        image = image.resize(_shrunk(image.size, max_side), Image.Resampling.LANCZOS)
        if not raw:
            file = _saved(image, orientation, as_jpeg=file.startswith(b"\xff\xd8"))
    data = _raw(np.asarray(image), orientation) if raw else _tiled(file, orientation)
    return PackedImage(data or file, (width, height), orientation)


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


def _pixels(file: bytes) -> PixelArray:
    image = decoding.open_image(file)
    return image.patch(0, 0, image.height, image.width)[0]


def _raw(pixels: PixelArray, orientation: int) -> bytes:
    return (
        decoding.RAW_HEADER.pack(decoding.RAW_MAGIC, orientation, *pixels.shape[:2]) + pixels.data
    )


def _tiled(file: bytes, orientation: int) -> bytes:
    """Return the tiled record, which is empty unless it gives exactly the file's pixels."""
    if not (parsed := read_header(file)) or not (tiled := tiles.tile(file, parsed)):
        return b""
    record = decoding.TILED_HEADER.pack(decoding.TILED_MAGIC, orientation, tiled[0]) + tiled[1]
    if parsed.is_ordinary:  # A sound header and the same coefficients make the same pixels.
        return record
    with contextlib.suppress(pillow.ImageDecodeError):
        if np.array_equal(_pixels(record), np.asarray(pillow.decode(file))):
            return record
    return b""
