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
    shrunk_by: tuple[float, float] = (1.0, 1.0)
    """The new width and height, as shares of the old."""


def encode(file: bytes, max_side: int | None = None, *, raw: bool = False) -> Record:
    """Decodes all of the file, so a bad one raises `BadImage` now and not in training."""
    file = decoding.as_file(file)
    image = pillow.decode(file)
    orientation, (width, height) = pillow.orientation_of(image), image.size
    if max_side and max(width, height) > max_side:
        size = [max(round(side * max_side / max(width, height)), 1) for side in (width, height)]
        image = image.resize((size[0], size[1]), Image.Resampling.LANCZOS)
        if not raw:
            file = _saved(image, orientation, as_jpeg=file.startswith(b"\xff\xd8"))
            image = pillow.decode(file)
    if raw:
        start = decoding.RAW_START.pack(decoding.RAW, orientation, image.height, image.width)
        data = start + image.tobytes()
    else:
        data = _tiled(file, image, orientation) or file
    return Record(data, (image.width / width, image.height / height))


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
