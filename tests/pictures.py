"""Seeded images for the tests of decoding, and the pixels that they should give."""

import io
import random

import numpy as np
import torch
from PIL import Image

import feedrate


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


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def next_draws():
    return torch.rand(2).tolist(), random.random(), np.random.random()


def run_both(transform, file, seed=0, *, stored=None, targets=(), **options):
    """Return our result and the library's, after checking that both drew the same numbers."""
    seed_all(seed)
    if isinstance(transform, list):
        theirs = [view(by_pillow(file)) for view in transform]
    else:
        theirs = transform(by_pillow(file), *targets)
    draws = next_draws()
    seed_all(seed)
    ours = feedrate.fuse(transform, **options)(stored or file, *targets)
    assert next_draws() == draws
    return ours, theirs


def level_difference(ours, theirs):
    assert type(ours) is type(theirs)
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours).astype(float) - np.asarray(theirs))


def assert_same(ours, theirs):
    """Levels must be equal. Floats may differ by their rounding."""
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        assert level_difference(ours, theirs).max() < 1e-5
