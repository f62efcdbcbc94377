"""Pillow has the last word on what a file holds, and on what is wrong with it."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 100_000_000
_PILLOWS_DEFAULT = 1024**3 // 4 // 3
ORIENTATION = ExifTags.Base.Orientation


class BadImage(Exception):
    """Its text is the cause. Whoever knows the sample's name adds that."""


def most_pixels() -> float:
    """Ours, until the user changes `Image.MAX_IMAGE_PIXELS`. Pillow refuses at twice that."""
    if Image.MAX_IMAGE_PIXELS == _PILLOWS_DEFAULT:
        return MAX_PIXELS
    return math.inf if Image.MAX_IMAGE_PIXELS is None else 2 * Image.MAX_IMAGE_PIXELS


def check_size(height: int, width: int) -> None:
    if height * width > most_pixels():
        raise BadImage(_too_large())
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
        return image if image.mode == "RGB" else _in_eight_bits(image).convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """`convert` clips deeper levels to white. Pillow keeps the high byte of 16-bit colour, too."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    levels = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        scaled = Image.fromarray((levels >> 8).astype(np.uint8))
        scaled.info = {"exif": image.getexif().tobytes()}
        return scaled
    if levels.min() < 0 or levels.max() > 255 or (image.mode == "F" and 0 < levels.max() <= 1):
        raise ValueError(
            f"its levels run from {levels.min():g} to {levels.max():g}, and its format does not "
            "say which is white. Scale them in a loader= of your own"
        )
    return image


def size_of(file: bytes, *, upright: bool = False) -> tuple[int, int]:
    """The width and height, from the header alone."""
    with opened(file) as image:
        is_turned = upright and orientation_of(image) > 4
        return (image.height, image.width) if is_turned else image.size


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


def _too_large() -> str:
    return f"it has more than {most_pixels():,} pixels. PIL.Image.MAX_IMAGE_PIXELS lifts that limit"


def _cause(error: Exception, file: bytes) -> str:
    if not file:
        return "the file is empty"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a known format"
    if isinstance(error, Image.DecompressionBombError):
        return _too_large()
    if "truncated" in str(error).lower():
        return f"the file ends after {len(file):,} bytes"
    return str(error).rstrip(".") or type(error).__name__
