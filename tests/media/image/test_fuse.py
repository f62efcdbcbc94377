import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedrate
from feedrate.errors import InputError
from pictures import assert_same, by_pillow, picture, saved, seed_all
from support import write_classes, write_coco

BIG = v1.Compose([v1.RandomResizedCrop(40), v1.RandomHorizontalFlip(), v1.ToTensor()])
SMALL = v2.Compose([v2.RandomResizedCrop(16), v2.ColorJitter(0.4), v2.PILToTensor()])


def loaded(path):
    (image := Image.open(path)).load()
    return image


def drafted(path):
    (image := Image.open(path)).draft("RGB", (20, 20))
    return image


def read_once(path):
    (file := io.BytesIO(path.read_bytes())).read()
    return file


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG")],
)
@pytest.mark.parametrize(
    "give",
    [
        str,
        lambda path: path,
        lambda path: path.read_bytes(),
        read_once,
        Image.open,
        loaded,
        drafted,
    ],
)
def test_any_source_gives_what_pillow_and_the_transform_give(tmp_path, mode, kind, give):
    (path := tmp_path / "image").write_bytes(saved(picture(90, 70).convert(mode), kind))
    seed_all(0)
    expected = BIG((drafted if give is drafted else Image.open)(path).convert("RGB"))
    seed_all(0)
    assert_same(pickle.loads(pickle.dumps(feedrate.fuse(BIG)))(give(path)), expected)


def test_the_callers_image_is_never_changed():
    def blacken(image):
        image.paste(0, (0, 0, 9, 9))
        return image

    image = picture(30, 30)
    first, second = feedrate.fuse([blacken, v1.PILToTensor()])(image)
    assert first.getpixel((0, 0)) == (0, 0, 0)
    assert np.array_equal(second.permute(1, 2, 0), picture(30, 30))
    assert image == picture(30, 30)


def test_views_share_no_memory():
    first, second = feedrate.fuse([v1.PILToTensor()] * 2)(saved(picture(30, 30)))
    first.zero_()
    assert second.any()


def test_a_change_to_the_transform_takes_effect():
    fused = feedrate.fuse(transform := v1.Compose([v1.CenterCrop(9), v1.ToTensor()]))
    assert fused(saved(picture(30, 30))).shape == (3, 9, 9)
    transform.transforms[0].size = (5, 6)
    assert fused(saved(picture(30, 30))).shape == (3, 5, 6)


def test_exif_is_followed_on_request():
    (exif := Image.Exif())[274] = 6
    file = saved(picture(30, 20), exif=exif)
    for source in (file, Image.open(io.BytesIO(file)), by_pillow(file)):
        assert feedrate.fuse(v1.ToTensor(), exif_transpose=True)(source).shape == (3, 30, 20)


def test_a_damaged_file_is_named_in_an_error_that_pillows_users_catch(tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(saved(picture(90, 70))[:900])
    for transform in (BIG, v1.FiveCrop(9), [BIG, SMALL]):
        for source in (path, Image.open(path)):
            with pytest.raises(OSError, match=r"cut\.jpg': the file ends after 900 bytes"):
                feedrate.fuse(transform)(source)


def test_an_image_that_pillow_cannot_decode_is_named_too(tmp_path):
    (path := tmp_path / "cut.png").write_bytes(saved(picture(90, 70), "PNG")[:900])
    with pytest.raises(OSError, match=r"cut\.png': image file is truncated"):
        feedrate.fuse(BIG)(Image.open(path))


@pytest.mark.parametrize("first", [v2.RandomHorizontalFlip(), v2.RandomCrop(20, 4), v2.Resize(20)])
def test_a_tensor_of_planes_is_taken_as_it_is(first):
    steps, tensor = v2.Compose([first, v2.ColorJitter(0.4)]), torch.randint(256, (3, 30, 40)).byte()
    seed_all(0)
    expected = steps(tensor)
    seed_all(0)
    assert_same(feedrate.fuse(steps)(tensor), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: feedrate.fuse("crop"), "must be callable"),
        (lambda: feedrate.fuse([]), "empty list"),
        (lambda: feedrate.fuse([[BIG], SMALL]), "not a list"),
        (lambda: feedrate.fuse(BIG.transforms), "Put the steps in a Compose"),
        (lambda: feedrate.fuse(feedrate.fuse(BIG), antialias=False), "fused already"),
        (lambda: feedrate.fuse(BIG)(7), "not a int"),
        (lambda: feedrate.fuse(BIG)(io.StringIO("text")), "open as text"),
        (lambda: feedrate.fuse(BIG)(image=b""), "only an albumentations pipeline"),
        (lambda: feedrate.fuse([BIG])(b"", 3), "takes only the image"),
        (lambda: feedrate.fuse(BIG)(b""), "the file is empty"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_first_use_draws_no_random_number():
    program = (
        "import random, feedrate; random.seed(0); feedrate.fuse(id); drawn = random.random()\n"
        "assert drawn == random.Random(0).random()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("last", [SMALL, v1.Compose([BIG, lambda image: image.mul_(2)])])
def test_a_dataset_gives_batches_of_views(tmp_path, last):
    views = [BIG, BIG, last]
    dataset = feedrate.ImageDataset(write_classes(tmp_path, "ab", each=3), views)
    assert "2 views, fused: RandomResizedCrop, RandomHorizontalFlip, ToTensor" in repr(dataset)
    seed_all(0)
    images = [Image.open(path).convert("RGB") for path, _ in dataset.samples]
    expected = torch.utils.data.default_collate([[view(each) for view in views] for each in images])
    seed_all(0)
    batch, labels = dataset.fill_batch(
        range(6), lambda shape, dtype: torch.empty(shape, dtype=dtype)
    )
    assert_same(batch, expected)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("wrap", [lambda step: [v1.ToTensor(), step], feedrate.fuse])
def test_a_wrapped_step_may_not_leave_boxes_behind(tmp_path, wrap):
    with pytest.raises(InputError, match="RandomResizedCrop, which would move the image"):
        feedrate.ImageDataset(write_coco(tmp_path), wrap(BIG))
