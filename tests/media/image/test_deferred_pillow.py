import copy
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision import transforms as v1

from feedrate.media.image.decoding import open_image
from feedrate.media.image.encoding import encode
from feedrate.media.image.jpeg import decoder
from feedrate.media.image.lazy import LossyOptions
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.media.image.transforms.steps import split_into_steps
from pictures import by_pillow, picture, saved

(EXIF := Image.Exif())[274] = 6
FILE = saved(picture(200, 150), exif=EXIF)


def run(transform, file=FILE):
    return Pipeline(list(split_into_steps(transform)), LossyOptions(), False).run(
        open_image(file), 0
    )[0]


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
    "nothing": lambda image: image,
}


@pytest.mark.parametrize("file", [FILE, encode(FILE).data], ids=["plain", "packed"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_sees_what_pillow_would_give_it(step, file):
    theirs = step(by_pillow(FILE))
    ours = run(step, file)
    assert np.array_equal(ours, theirs)
    tensor = run(v1.Compose([step, v1.PILToTensor()]), file)
    assert np.array_equal(tensor.permute(1, 2, 0), theirs)


def test_a_users_crop_decodes_only_its_own_tiles(monkeypatch):
    record, decoded, decode = encode(FILE).data, [], decoder.decode_region
    monkeypatch.setattr(
        decoder, "decode_region", lambda *a, **k: decoded.append(decode(*a, **k)) or decoded[-1]
    )
    run(v1.Compose([lambda image: image.crop((70, 70, 90, 90)), v1.ToTensor()]), record)
    assert [each.size < 3 * 200 * 150 / 10 for each in decoded] == [True]
