"""Decodes images with Pillow, which is the reference for both pixels and errors."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from feedrate.errors import DecodeError

MAX_PIXELS = 100_000_000
_PILLOWS_DEFAULT = 1024**3 // 4 // 3
ORIENTATION = ExifTags.Base.Orientation


class ImageDecodeError(DecodeError):
    """An image cannot be decoded."""


def pixel_limit() -> float:
    """Return the most pixels that an image may have.

    That is `MAX_PIXELS` until the user changes `Image.MAX_IMAGE_PIXELS`. Then it is the size at
    which Pillow refuses an image, which is twice that setting.
    """
    if Image.MAX_IMAGE_PIXELS == _PILLOWS_DEFAULT:
        return MAX_PIXELS
    return math.inf if Image.MAX_IMAGE_PIXELS is None else 2 * Image.MAX_IMAGE_PIXELS


def check_size(height: int, width: int) -> None:
    if height * width > pixel_limit():
        raise ImageDecodeError(_too_large())
    if not height or not width:
        raise ImageDecodeError("it has no pixels")


@contextmanager
def opened(file: bytes) -> Iterator[Image.Image]:
    """Open an image without decoding it. Any error in the block becomes an `ImageDecodeError`."""
    try:
        image = Image.open(io.BytesIO(file))
        check_size(image.height, image.width)
        yield image
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise ImageDecodeError(_cause(error, file)) from None


def decode(file: bytes) -> Image.Image:
    """Decode a whole file to RGB."""
    with opened(file) as image:
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    image.load()
    return image if image.mode == "RGB" else _in_eight_bits(image).convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit levels to 8 bits, since `convert` would clip them to white."""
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
            "say which is white. Scale them yourself, as in a loader= of your own"
        )
    return image


def size_of(file: bytes, *, upright: bool = False) -> tuple[int, int]:
    """Read the width and height from the header."""
    with opened(file) as image:
        is_turned = upright and orientation_of(image) > 4
        return (image.height, image.width) if is_turned else image.size


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. It is 1 if it is missing or invalid."""
    try:
        value = image.getexif().get(ORIENTATION, 1)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1
    return int(value) if value in range(1, 9) else 1


def exif_with(orientation: int) -> bytes:
    """Make an EXIF block that holds only an orientation."""
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif.tobytes()


def _too_large() -> str:
    return f"it has more than {pixel_limit():,} pixels. PIL.Image.MAX_IMAGE_PIXELS lifts that limit"


def _cause(error: Exception, file: bytes) -> str:
    if not file:
        return "the file is empty"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a known format"
    if isinstance(error, Image.DecompressionBombError):
        return _too_large()
    # Pillow raises a plain OSError for a truncated file, so only its text tells.
    if "truncated" in str(error).lower():
        return f"the file ends after {len(file):,} bytes"
    return str(error).rstrip(".") or type(error).__name__
