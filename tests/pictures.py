"""Seeded images for the tests of decoding, and the pixels that they should give."""

import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Sharp, saturated blotches under a little noise, which show any slip of a pixel."""
    rng = np.random.default_rng(seed)
    blotches = rng.choice([0, 90, 255], (height // 3 + 1, width // 3 + 1, 3))
    pixels = blotches.repeat(3, 0).repeat(3, 1)[:height, :width] + rng.integers(
        -9, 9, (height, width, 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def by_pillow(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def region(source, top, left, bottom, right):
    pixels, y, x = source.patch(top, left, bottom, right)
    return pixels[top - y : bottom - y, left - x : right - x]


def whole(source):
    return region(source, 0, 0, source.height, source.width)
