"""From an image file to its record in a pack."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedrate.images import decoding, pillow
from feedrate.images.tiling import tile

_QUALITY = 90


class Record(NamedTuple):
    data: bytes
    source_size: tuple[int, int]
    """The width and height before any shrinking."""
    orientation: int


def encode(file: bytes, max_side: int | None = None, *, raw: bool = False) -> Record:
    """Decodes all of the file, so a bad one raises `BadImage` now and not in training."""
    file = decoding.as_file(file)
    image = pillow.decode(file)
    orientation, (width, height) = pillow.orientation_of(image), image.size
    if max_side and max(width, height) > max_side:
        image = image.resize(_shrunk(image.size, max_side), Image.Resampling.LANCZOS)
        if not raw:
            file = _saved(image, orientation, as_jpeg=file.startswith(b"\xff\xd8"))
            image = pillow.decode(file)
    if raw:
        start = decoding.RAW_START.pack(decoding.RAW, orientation, image.height, image.width)
        data = start + image.tobytes()
    else:
        data = _tiled(file, image, orientation) or file
    return Record(data, (width, height), orientation)


def encode_mask(file: bytes, image_size: tuple[int, int], max_side: int | None) -> bytes:
    """The file as it is, unless its image is shrunk. No class is then blended with another."""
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


def _tiled(file: bytes, image: Image.Image, orientation: int) -> bytes | None:
    """Only if the tiles give the very pixels that the file does."""
    if not (tiles := tile(file)):
        return None
    record = decoding.TILED_START.pack(decoding.TILED, orientation, tiles[0]) + tiles[1]
    with contextlib.suppress(pillow.BadImage):
        pixels, _, _ = decoding.open_image(record).patch(0, 0, image.height, image.width)
        if np.array_equal(pixels, np.asarray(image)):
            return record
    return None
