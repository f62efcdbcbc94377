"""Pillow has the last word on what a file holds, and on what is wrong with it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 100_000_000
ORIENTATION = ExifTags.Base.Orientation


class BadImage(Exception):
    """Its text is the cause. Whoever knows the sample's name adds that."""


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadImage(f"it has more than {MAX_PIXELS:,} pixels")
    if not height or not width:
        raise BadImage("it has no pixels")


@contextmanager
def opened(file: bytes) -> Iterator[Image.Image]:
    """The image, not yet decoded. Whatever fails in the block is put down to the file."""
    try:
        image = Image.open(io.BytesIO(file))
        check_size(image.height, image.width)
        yield image
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadImage(_cause(error, file)) from None


def decode(file: bytes) -> Image.Image:
    with opened(file) as image:
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def orientation_of(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ORIENTATION, 1)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1
    return int(value) if value in range(1, 9) else 1


def exif_with(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif.tobytes()


def _cause(error: Exception, file: bytes) -> str:
    if not file:
        return "the file is empty"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a known format"
    if isinstance(error, Image.DecompressionBombError) and Image.MAX_IMAGE_PIXELS:
        return f"it has more than {min(MAX_PIXELS, 2 * Image.MAX_IMAGE_PIXELS):,} pixels"
    if "truncated" in str(error).lower():
        return f"the file ends after {len(file):,} bytes"
    return str(error).rstrip(".") or type(error).__name__
