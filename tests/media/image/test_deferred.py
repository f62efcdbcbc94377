import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedrate
from feedrate.media.image import decoding
from feedrate.media.image.encoding import encode
from pictures import assert_same, by_pillow, picture, run_both, saved

(EXIF := Image.Exif())[274] = 6
FILE = saved(picture(200, 150), exif=EXIF)
PNG = saved(by_pillow(FILE), "PNG", exif=EXIF)


def run(transform, file=FILE):
    return feedrate.fuse(transform)(file)


def drawn_on(image):
    part = image.crop((0, 0, 50, 50))
    ImageDraw.Draw(image).line((0, 0, 90, 90), "red")
    image.paste(part, (20, 0))
    return image.crop((5, 5, 100, 100))


def shrunk(image):
    image.thumbnail((40, 40))
    return image


STEPS = {
    "crop and flips": lambda image: image.crop((9.6, 5, 120, 90)).transpose(0).transpose(1),
    "flip and crop": lambda image: ImageOps.mirror(image).crop((9, 5, 120, 90)),
    "crop past the edge": lambda image: image.crop((-5, 100, 50, 170)),
    "turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "exif": ImageOps.exif_transpose,
    "filter": lambda image: image.filter(ImageFilter.SHARPEN),
    "copy": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "save": lambda image: by_pillow(saved(image, "PNG")),
    "array": lambda image: Image.fromarray(np.array(image)[::2]),
    "draw": drawn_on,
    "thumbnail": shrunk,
    "pixel access": lambda image: Image.new("RGB", (2, 2), image.load()[3, 4]),
    "a copy that is drawn on": lambda image: (drawn_on(image.copy()), image)[1],
    "convert": lambda image: image.convert("RGB").convert("L").convert("RGB"),
    "tables": lambda image: ImageOps.equalize(ImageOps.autocontrast(ImageOps.solarize(image), 5)),
    "a table past 255": lambda image: image.point([*range(-50, 462, 2)] * 3),
    "a table of floats": lambda image: image.point([level / 2 for level in range(256)] * 3),
    "resize": lambda image: image.resize((31, 400)).resize([20, 20], Image.Resampling.BILINEAR),
    "resize a box": lambda image: image.resize((31, 40), box=(1.5, 2, 90, 90)),
    "lanczos": lambda image: image.resize((31, 40), Image.Resampling.LANCZOS),
    "a named fill": lambda image: image.rotate(9, fillcolor="red").rotate(9, fillcolor=300),
    "a far warp": lambda image: image.transform((9, 9), 0, (1e4, 1, -4e4, 0.1, 1, 0)),
    "a fill by type": lambda image: v2.Pad(3, {Image.Image: 200, "others": 0})(image),
    "equality": lambda image: Image.new(
        "RGB", (1, 1), int(image == image.transpose(2).transpose(4))
    ),
    "exif after a resize": lambda image: ImageOps.exif_transpose(image.resize((30, 20))),
    "nothing": lambda image: image,
}


@pytest.mark.parametrize("file", [FILE, encode(FILE).data, PNG], ids=["plain", "packed", "png"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_sees_what_pillow_would_give_it(step, file):
    theirs = step(by_pillow(FILE))
    ours = run(step, file)
    assert np.array_equal(ours, theirs)
    tensor = run(v1.Compose([step, v1.PILToTensor()]), file)
    assert np.array_equal(tensor.permute(1, 2, 0), theirs)


def test_what_a_step_notes_on_its_image_reaches_the_next():
    def note(image):
        image.side = 30
        return image

    def note_in_info(image):
        image.info["angle"] = image.side
        return image

    steps = [note, note_in_info, v1.Resize(20), lambda image: image.rotate(image.info["angle"])]
    assert_same(*run_both(v1.Compose(steps), FILE))


sides = st.tuples(st.integers(1, 60), st.integers(1, 60))
entries = st.sampled_from([0, 1, 0.5, -0.25]) | st.floats(-2, 2)
shifts = st.integers(-20, 20) | st.floats(-20, 20)


@given(sides, sides, st.tuples(*[entries, entries, shifts] * 2), st.sampled_from([0, 2, 3]))
def test_a_warp_has_pillows_pixels(size, out_size, matrix, resample):
    def warp(image):
        return ImageOps.flip(image).transform(out_size, 0, matrix, resample, fillcolor=(1, 2, 3))

    assert_same(*run_both(warp, saved(picture(*size))))


@given(sides, st.floats(0, 2.5) | st.integers(0, 10))
def test_a_blur_has_pillows_pixels(size, radius):
    blur = ImageFilter.GaussianBlur(radius)
    assert_same(*run_both(lambda image: image.filter(blur), saved(picture(*size))))


@pytest.fixture
def decoded(monkeypatch):
    """The number of pixels of each decode."""
    sizes, decode = [], decoding._EncodedJpeg.reduced_patch

    def counted(*arguments):
        patch, factor = decode(*arguments)
        sizes.append(patch[0].size // 3)
        return patch, factor

    monkeypatch.setattr(decoding._EncodedJpeg, "reduced_patch", counted)
    return sizes


RECORD = encode(FILE).data
VIEW = v1.Compose([v1.RandomResizedCrop(20, (0.05, 0.3)), v1.RandomEqualize(), v1.ToTensor()])


def corner(left):
    return v1.Compose([lambda image: image.crop((left, 70, left + 20, 90)), v1.ToTensor()])


def small_crop():
    return v1.Compose([v1.CenterCrop(20), v1.ColorJitter(0.4, 0.4), v1.ToTensor()])


@pytest.mark.parametrize(
    "transform",
    [corner(70), [small_crop(), small_crop()], v1.Compose([v1.CenterCrop(20), np.array])],
    ids=["a user's crop", "views", "a user's step after a crop"],
)
def test_a_crop_decodes_only_its_own_tiles(transform, decoded):
    run(transform, RECORD)
    assert [each < 200 * 150 / 8 for each in decoded] == [True]


@pytest.mark.parametrize("stored", [FILE, RECORD], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "transform",
    [
        [VIEW] * 6,
        [corner(0), VIEW, corner(150)],
        lambda image: [VIEW(image) for _ in range(6)],
        lambda image: [VIEW(image), image.filter(ImageFilter.SHARPEN).copy()],
        v1.Compose([v1.FiveCrop(20), lambda crops: [*map(v1.ToTensor(), crops)]]),
    ],
    ids=["a list", "a list of the user's", "a function", "mixed", "FiveCrop"],
)
def test_many_crops_take_one_decode(transform, stored, decoded):
    for seed in range(4):
        assert_same(*run_both(transform, FILE, seed, stored=stored))
    assert len(decoded) == 4
