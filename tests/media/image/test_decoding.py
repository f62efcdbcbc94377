import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from feedrate.media.image import decoding, pillow
from feedrate.media.image.decoding import open_image, to_image_file
from feedrate.media.image.encoding import encode
from feedrate.media.image.jpeg import huffman
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.jit import Kernel
from pictures import by_pillow, picture, region, saved, whole

jpeg_options = st.fixed_dictionaries(
    {
        "quality": st.sampled_from([5, 75, 100]),
        "subsampling": st.sampled_from([0, 1, 2]),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 0, 1, 7]),
    }
)


@settings(max_examples=150)
@given(st.integers(1, 140), st.integers(97, 140), st.booleans(), jpeg_options, st.randoms())
def test_any_region_of_a_jpeg_or_its_tiles_has_pillows_pixels(short, long, grey, options, rng):
    width, height = rng.sample([short, long], 2)
    options["optimize"] &= options["quality"] < 100  # Pillow's buffer would be too small.
    file = saved(picture(width, height, long).convert("L" if grey else "RGB"), **options)
    record, expected = encode(file).data, np.asarray(by_pillow(file))
    assert record.startswith(decoding.TILED_MAGIC)
    assert np.array_equal(by_pillow(to_image_file(record)), expected)
    for _ in range(6):
        (top, bottom), (left, right) = (
            sorted(rng.sample(range(n + 1), 2)) for n in (height, width)
        )
        for each in (file, record):
            got = region(open_image(each), top, left, bottom, right)
            assert np.array_equal(got, expected[top:bottom, left:right])


def test_a_region_is_all_that_is_decoded():
    file = saved(picture(320, 240), quality=95, subsampling=0)
    for each in (file, encode(file).data):
        pixels, top, left = open_image(each).patch(100, 71, 120, 90)
        assert (pixels.shape, top, left) == ((20, 20, 3), 100, 70)


def test_the_library_decodes_little_more_than_a_region():
    file = saved(picture(320, 240), quality=95, subsampling=0, keep_rgb=True)
    assert open_image(file).patch(100, 70, 120, 90)[0].shape == (121, 320, 3)
    pixels, top, left = open_image(encode(file).data).patch(100, 70, 120, 90)
    assert (pixels.shape, top, left) == ((24, 32, 3), 96, 64)


def test_an_ordinary_jpeg_is_tiled_without_decoding_it(monkeypatch):
    monkeypatch.delattr(pillow, "decode")
    monkeypatch.delattr(decoding, "open_image")
    record = encode(saved(picture(130, 110), exif=pillow.exif_with(6)))
    assert (record.data[:4], *record[1:]) == (decoding.TILED_MAGIC, (130, 110), 6)


def test_kernels_for_names_all_that_reading_a_file_runs(monkeypatch):
    file, called, call = saved(picture(200, 150)), set(), Kernel.__call__
    forms = [file, encode(file).data, encode(file, raw=True).data, saved(picture(9, 9), "PNG")]
    monkeypatch.setattr(Kernel, "__call__", lambda *given: called.add(given[0]) or call(*given))
    for each in forms:
        called.clear()
        huffman.lookups.cache_clear()
        whole(open_image(each))
        assert called == set(decoding.kernels_for(each))


ODD = {
    "progressive": lambda image: saved(image, progressive=True),
    "CMYK": lambda image: saved(image.convert("CMYK")),
    "RGB JPEG": lambda image: saved(image, keep_rgb=True),
    "bytes after the end": lambda image: saved(image) + b"\xff\xd8 trailer",
    "fill bytes": lambda image: b"\xff\xd8\xff" + saved(image)[2:],
    "stray bytes in the header": lambda image: saved(image).replace(b"\xff\xdb", b"ab\xff\xdb", 1),
    "palette": lambda image: saved(image.convert("P"), "PNG"),
    "alpha": lambda image: saved(image.convert("RGBA"), "PNG"),
    "GIF": lambda image: saved(image, "GIF"),
    "WebP": lambda image: saved(image, "WEBP"),
    "tiny": lambda image: saved(image.resize((1, 1))),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_file_gives_pillows_pixels_in_every_form(kind):
    file = ODD[kind](picture(130, 110))
    expected = np.asarray(by_pillow(file))
    for each in (file, encode(file).data, encode(file, raw=True).data):
        assert np.array_equal(whole(open_image(each)), expected)
        assert np.array_equal(region(open_image(each), 0, 0, 1, 1), expected[:1, :1])
        assert np.array_equal(by_pillow(to_image_file(each)), expected)


@pytest.mark.parametrize("form", [None, {}, {"raw": True}, {"max_side": 100}])
def test_an_image_is_turned_only_on_request(form):
    file = saved(picture(200, 100), exif=pillow.exif_with(6))
    stored = file if form is None else encode(file, **form).data
    as_it_is, upright = open_image(stored), open_image(stored, upright=True)
    assert as_it_is.width == 2 * as_it_is.height
    assert np.array_equal(whole(upright), np.rot90(whole(as_it_is), -1))
    assert np.array_equal(ImageOps.exif_transpose(as_it_is.original()), whole(upright))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: b"", "the file is empty"),
        (lambda file: file[:3000], "the file ends after 3,000 bytes"),
        (lambda file: b"<html>" + file, "not an image"),
    ],
)
def test_a_bad_file_is_refused_even_if_the_crop_misses_the_fault(damage, cause):
    with pytest.raises(ImageDecodeError, match=cause):
        open_image(damage(saved(picture(100, 200)))).patch(0, 0, 1, 1)


def test_an_image_past_the_pixel_limit_is_refused_unread():
    jpeg = saved(picture(64, 48)).replace(b"\x08\x00\x30\x00\x40", b"\x08\xff\x00\xff\x00")
    for file in (jpeg, b"P6 60000 60000 255\n"):
        with pytest.raises(ImageDecodeError, match="more than 100,000,000 pixels"):
            open_image(file)


@pytest.mark.parametrize("limit", [None, 2**32])
def test_lifting_pillows_pixel_limit_lifts_ours(limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    jpeg = saved(picture(64, 48)).replace(b"\x08\x00\x30\x00\x40", b"\x08\xff\x00\xff\x00")
    assert open_image(jpeg).height == 0xFF00


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(kind):
    file = saved(Image.fromarray(np.array([[0, 300, 0x8000, 0xFFFF]], np.uint16)), kind)
    for data in (file, encode(file, raw=True).data):
        assert whole(open_image(data))[0, :, 0].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("levels", [np.int32([[0, 70_000]]), np.float32([[0, 0.5]])])
def test_levels_of_no_stated_range_are_not_clipped(levels):
    with pytest.raises(ImageDecodeError, match="does not say which is white"):
        open_image(saved(Image.fromarray(levels), "TIFF"))


def mutations(data, count):
    rng = random.Random(len(data))
    for _ in range(count):
        damaged = bytearray(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
        for _ in range(rng.choice([1, 2, 20]) if damaged else 0):
            at = rng.randrange(min(len(damaged), rng.choice([20, 700, 10**6])))
            damaged[at] = rng.choice([0, 1, 255, rng.randrange(256)])
        yield bytes(damaged)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "restart_marker_blocks": 3}])
def test_no_damage_crashes_a_parser_or_a_kernel(options, monkeypatch):
    monkeypatch.setattr(pillow, "MAX_PIXELS", 10**6)
    file, outcomes = saved(picture(100, 40), **options), set()
    for data in (file, encode(file).data, encode(file, raw=True).data):
        for damaged in mutations(data, 700):
            try:
                source = open_image(damaged)
                height, width = source.height, source.width
                assert region(source, height // 2, width // 2, height, width).size
                outcomes.add("read")
            except ImageDecodeError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_jpeg_is_packed_with_pillows_pixels_or_not_at_all(monkeypatch):
    monkeypatch.setattr(pillow, "MAX_PIXELS", 10**6)
    packed = 0
    for damaged in mutations(saved(picture(100, 40), restart_marker_blocks=5), 700):
        with contextlib.suppress(ImageDecodeError):
            assert np.array_equal(whole(open_image(encode(damaged).data)), by_pillow(damaged))
            packed += 1
    assert packed > 50


def test_shrinking_keeps_the_shape_and_leaves_small_images_alone():
    file = saved(picture(300, 150))
    assert encode(file, 300) == encode(file)
    record = encode(file, 100)
    assert (whole(open_image(record.data)).shape, record.source_size) == (
        (50, 100, 3),
        (300, 150),
    )
    lossless = whole(open_image(encode(saved(picture(300, 150), "PNG"), 100).data))
    assert np.array_equal(lossless, picture(300, 150).resize((100, 50), Image.Resampling.LANCZOS))
