"""Fused steps beside others, and what is said about them."""

import logging
import time

import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedrate
from feedrate.media.image.encoding import encode
from feedrate.media.image.transforms.steps import registry
from pictures import assert_same, level_difference, picture, run_both, saved
from support import write_classes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILE = saved(picture(150, 110))


def described(transform):
    return [line.strip() for line in repr(feedrate.fuse(transform)).splitlines()[1:]]


def invert(image):
    return v2.functional.invert(image)


class Mirrored(v1.RandomResizedCrop):
    def forward(self, image):
        return super().forward(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
RECIPES = {
    "v1": (
        [
            v1.RandomResizedCrop(48),
            v1.RandomHorizontalFlip(),
            v1.ToTensor(),
            v1.Normalize(MEAN, STD),
        ],
        ["fused: decode, RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize"],
    ),
    "v2, tensors first": (
        [v2.ToImage(), v2.RandomResizedCrop(48), *TO_FLOATS[1:], v2.ToPureTensor()],
        ["fused: decode, ToImage, RandomResizedCrop, ToDtype, Normalize, ToPureTensor"],
    ),
    "others in between": (
        [v2.Resize(64), invert, v2.Compose([v2.RandomCrop(48), *TO_FLOATS]), invert],
        [
            "fused: decode, Resize",
            "as it is: invert",
            "fused: RandomCrop, ToImage, ToDtype, Normalize",
            "as it is: invert",
        ],
    ),
    "another on a tensor": (
        [v2.PILToTensor(), invert, v2.CenterCrop(40), v1.ConvertImageDtype(torch.float32)],
        ["fused: decode, PILToTensor", "as it is: invert", "fused: CenterCrop, ConvertImageDtype"],
    ),
    "a subclass": (
        [Mirrored(48), v1.ToTensor(), v1.Normalize([0.5], [0.25]), v1.Normalize(MEAN, [1] * 3)],
        [
            "fused: decode",
            "as it is: Mirrored",
            "fused: ToTensor, Normalize",
            "as it is: Normalize",
        ],
    ),
    "options that are not fused": (
        [v1.Resize(40, v1.InterpolationMode.NEAREST), v1.ToTensor(), v1.CenterCrop(30)],
        ["fused: decode", "as it is: Resize", "fused: ToTensor", "as it is: CenterCrop"],
    ),
    "chosen by chance": (
        [
            v1.RandomApply([v1.ColorJitter(0.4), v1.RandomChoice([invert, v1.Resize(9)])]),
            v1.ToTensor(),
        ],
        ["fused: decode, ColorJitter", "as it is: invert", "fused: Resize, ToTensor"],
    ),
    "a very long chain": (
        [*[v1.RandomAdjustSharpness(1.01, 1)] * 400, v1.ToTensor()],
        [f"fused: decode, {'RandomAdjustSharpness, ' * 400}ToTensor"],
    ),
    "grey on the way": (
        [v1.RandAugment(), v1.Grayscale(), v1.CenterCrop(30), v1.ToTensor()],
        ["fused: decode, RandAugment", "as it is: Grayscale", "fused: CenterCrop, ToTensor"],
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_described_and_followed(name):
    steps, description = RECIPES[name]
    assert described(v1.Compose(steps)) == description
    for seed in range(3):
        assert_same(*run_both(v1.Compose(steps), FILE, seed))


def test_without_a_tensor_step_the_result_is_pillows():
    for file in (FILE, saved(picture(150, 110), "PNG")):
        assert_same(*run_both(v1.Compose([]), file))
        assert_same(*run_both(v1.Compose([v1.CenterCrop(20), v1.RandomVerticalFlip(1)]), file))


def test_a_changed_step_runs_as_it_is(monkeypatch):
    hooked, patched = v2.CenterCrop(30), v1.RandomResizedCrop(30)
    assert described(v1.Compose([hooked, patched])) == [
        "fused: decode, CenterCrop, RandomResizedCrop"
    ]
    hooked.register_forward_hook(lambda step, inputs, output: invert(output))
    monkeypatch.setattr(type(patched), "get_params", staticmethod(lambda *_: (1, 2, 9, 9)))
    assert described(v1.Compose([hooked, patched]))[1] == "as it is: CenterCrop, RandomResizedCrop"
    assert_same(*run_both(v1.Compose([hooked, patched]), FILE))


@pytest.mark.parametrize(
    ("step", "name", "value"),
    [
        (v2.RandAugment(), "_AUGMENTATION_SPACE", {"Invert": (lambda *_: None, False)}),
        (v1.RandAugment(), "_augmentation_space", lambda *_: {"Invert": (torch.zeros(()), False)}),
        (v1.RandomResizedCrop(9), "get_params", lambda *_: (1, 2, 9, 9)),
        (v2.RandomRotation(9), "make_params", lambda _: {"angle": 90.0}),
    ],
)
def test_a_step_that_is_patched_itself_runs_as_it_is(step, name, value):
    setattr(step, name, value)
    assert_same(*run_both(step, FILE))


@pytest.mark.parametrize("library", [torchvision, Image], ids=["torchvision", "PIL"])
def test_a_version_that_was_not_verified_runs_as_it_is(library, monkeypatch, caplog, request):
    for cache in (registry._is_verified, registry._find_class):
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    monkeypatch.setattr(f"{library.__name__.partition('.')[0]}.__version__", "99.0")
    transform = v2.Compose([v2.RandomResizedCrop(30), v2.ColorJitter(0.4), *TO_FLOATS])
    assert described(transform) == ["fused: decode", "as it is: Compose"]
    assert_same(*run_both(transform, FILE))
    assert len([each for each in caplog.messages if "99.0 run as they are" in each]) == 1


def dawdle(image):
    time.sleep(0.02)
    return image


@pytest.mark.parametrize("workers", [0, 2])
def test_one_line_names_the_steps_that_keep_the_gain_away(tmp_path, workers):
    handler = logging.FileHandler(tmp_path / "said")
    logging.getLogger("feedrate").addHandler(handler)
    try:
        for steps in ([dawdle, v1.Lambda(lambda image: image)], []):
            transform = v1.Compose([v1.Resize((9, 9)), *steps, v1.ToTensor()])
            dataset = feedrate.ImageDataset(
                write_classes(tmp_path / "pets", "ab", each=2), transform
            )
            sampler = [0, 1, 2, 3] * 9 * max(workers, 1)
            context = "fork" if workers else None
            loader = torch.utils.data.DataLoader(
                dataset, 4, sampler=sampler, num_workers=workers, multiprocessing_context=context
            )
            for _ in range(2):
                list(loader)
    finally:
        logging.getLogger("feedrate").removeHandler(handler)
        handler.close()
    (line,) = [each for each in (tmp_path / "said").read_text().splitlines() if "fuse" in each]
    assert "expect little gain: dawdle (" in line
    assert "Lambda" not in line


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shortcut", [{"scaled_decoding": True}, {"antialias": False}])
def test_a_shortcut_changes_pixels_but_not_the_picture(shortcut, packed):
    file = saved(picture(40, 30).resize((801, 603), Image.Resampling.BICUBIC), quality=95)
    for interpolation in (v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC):
        crop = v1.RandomResizedCrop(100, (0.3, 1), interpolation=interpolation)
        results = []
        for options in ({}, shortcut):
            torch.manual_seed(1)
            results.append(feedrate.fuse(crop, **options)(encode(file).data if packed else file))
        applies = "scaled_decoding" in shortcut or interpolation.value == "bilinear"
        assert level_difference(*results).any() == applies
        assert level_difference(*results).mean() < 5
