"""Our own decoder and the tiling, by themselves: here no library takes over when they refuse."""

import random

import numpy as np
import pytest

from feedrate.media.image import decoding, pillow
from feedrate.media.image.decoding import TILED_MAGIC, open_image, to_image_file
from feedrate.media.image.encoding import encode
from feedrate.media.image.jpeg import decoder, huffman
from feedrate.media.image.jpeg.header import Window, read_header
from pictures import by_pillow, picture, region, saved

ROUNDS = 400
KINDS = [
    {"quality": 100, "subsampling": 0},
    {"quality": 90, "subsampling": 1, "optimize": True},
    {"quality": 75, "subsampling": 2},
    {"quality": 30, "subsampling": 2, "optimize": True, "restart_marker_blocks": 2},
    {"quality": 1, "subsampling": 0, "restart_marker_rows": 1},
]


def decoded(file, window=None):
    parsed = read_header(file)
    if not parsed or not decoder.can_decode(parsed) or parsed.height * parsed.width > 10**6:
        raise ValueError
    window = window or Window(0, 0, parsed.height, parsed.width)
    return decoder.decode_region(parsed, *huffman.read_runs(file, parsed), window)


def any_window(rng, height, width):
    (top, bottom), (left, right) = (sorted(rng.sample(range(n + 1), 2)) for n in (height, width))
    return Window(top, left & ~1, bottom, right)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_size_and_region_has_pillows_pixels(kind, mode):
    rng = random.Random(0)
    for width in range(8, 52):
        height = rng.randrange(1, 52)
        file = saved(picture(width, height, width).convert(mode), **kind)
        expected = np.asarray(by_pillow(file))
        assert np.array_equal(decoded(file), expected)
        for _ in range(10):
            top, left, bottom, right = window = any_window(rng, height, width)
            assert np.array_equal(decoded(file, window), expected[top:bottom, left:right])


def damaged(file, rng):
    """Change, drop or add a few bytes, in the header as often as in the scan."""
    data = bytearray(file)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = rng.randrange(rng.choice([read_header(file).scan_offset, len(data)]))
        byte = rng.choice([0, 1, 0x11, 0xD0, 255, data[at] ^ 1 << rng.randrange(8)])
        data[at : at + rng.choice([1, 1, 1, 1, 0, 2])] = [byte]
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_or_has_pillows_pixels(kind, monkeypatch):
    monkeypatch.setattr(pillow, "MAX_PIXELS", 10**6)
    monkeypatch.setattr(decoding._JpegImage, "_min_pixels", 0)
    rng, sound, read, tiled = random.Random(1), saved(picture(100, 20), **kind), 0, 0
    for _ in range(ROUNDS):
        file = damaged(sound, rng)
        try:
            expected = np.asarray(pillow.decode(file))
        except pillow.ImageDecodeError:
            for raw in (False, True):
                with pytest.raises(pillow.ImageDecodeError):
                    encode(file, raw=raw)
            continue
        assert encode(file, raw=True).data.endswith(expected.tobytes())
        top, left, bottom, right = window = any_window(rng, *expected.shape[:2])
        if (record := encode(file).data).startswith(TILED_MAGIC):
            assert np.array_equal(by_pillow(to_image_file(record)), expected)
            assert np.array_equal(
                region(open_image(record), *window), expected[top:bottom, left:right]
            )
            tiled += 1
        else:
            assert record == file
        try:
            pixels = decoded(file, window)
        except (ValueError, IndexError):
            continue
        assert np.array_equal(pixels, expected[top:bottom, left:right])
        read += 1
    assert ROUNDS / 10 < tiled < ROUNDS * 0.9
    assert ROUNDS / 10 < read < ROUNDS * 0.9


def test_coefficients_that_would_overflow_are_left_to_the_library():
    file = saved(picture(100, 100), quality=100, subsampling=0)
    at = file.index(b"\xff\xdb") + 5
    file = file[:at] + b"\xff" * 64 + file[at + 64 :]
    with pytest.raises(ValueError):  # noqa: PT011
        decoded(file)
    for each in (file, encode(file).data):
        assert np.array_equal(region(open_image(each), 0, 0, 100, 100), by_pillow(file))
