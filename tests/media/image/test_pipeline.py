"""Fused steps against torchvision's own, on Pillow."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedrate.media.image.decoding import open_image
from feedrate.media.image.encoding import encode
from feedrate.media.image.lazy import LossyOptions
from feedrate.media.image.transforms.pipeline import Pipeline
from feedrate.media.image.transforms.steps import split_into_steps
from pictures import by_pillow, picture, saved

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILE = saved(picture(150, 110))

sides = st.integers(1, 90)
sizes = st.one_of(sides, st.tuples(sides, sides))
filters = st.sampled_from([v1.InterpolationMode.BILINEAR] * 3 + [v1.InterpolationMode.BICUBIC])


def step(name, **options):
    return st.tuples(st.just(name), st.fixed_dictionaries(options))


exact_steps = st.one_of(
    step("CenterCrop", size=sizes),
    step("RandomHorizontalFlip", p=st.sampled_from([0.5, 1])),
    step("RandomVerticalFlip", p=st.sampled_from([0.5, 1])),
    step(
        "RandomCrop",
        size=sizes,
        padding=st.sampled_from([None, 4, (1, 5), (1, 2, 30, 4)]),
        pad_if_needed=st.just(True),
        fill=st.sampled_from([0, 128, (1, 2, 3)]),
        padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    ),
)
resizes = st.one_of(
    step("RandomResizedCrop", size=sizes, interpolation=filters),
    step("RandomResizedCrop", size=sizes, scale=st.just((0.9, 1)), ratio=st.just((1, 2))),
    step("Resize", size=sizes, interpolation=filters),
    step("Resize", size=st.integers(40, 90), max_size=st.just(120)),
)


def pipeline(transform, joint=False, channels_last=False, **lossy):
    return Pipeline(
        list(split_into_steps(transform, joint=joint)), LossyOptions(**lossy), channels_last
    )


def run_both(transform, file=FILE, seed=0, **options):
    """Return our result and torchvision's, after checking that both drew the same numbers."""
    torch.manual_seed(seed)
    theirs, state = transform(by_pillow(file)), torch.get_rng_state()
    torch.manual_seed(seed)
    ours, _ = pipeline(transform, **options).run(open_image(file), 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert (
        isinstance(ours, Image.Image)
        if isinstance(theirs, Image.Image)
        else type(ours) is type(theirs)
    )
    return ours, theirs


def level_difference(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, np.float64) - np.asarray(theirs))


@settings(max_examples=250)
@given(
    st.sampled_from([v1, v2]),
    st.tuples(
        st.lists(exact_steps, max_size=2),
        st.lists(resizes, max_size=1),
        st.lists(exact_steps, max_size=2),
    ),
    st.tuples(st.integers(1, 130), st.integers(1, 130)),
    st.booleans(),
    st.integers(0, 1000),
)
def test_geometric_steps_give_torchvisions_draws_and_pixels(
    version, parts, size, channels_last, seed
):
    steps = [getattr(version, name)(**options) for part in parts for name, options in part]
    transform, file = version.Compose([*steps, version.PILToTensor()]), saved(picture(*size))
    assert len(pipeline(transform).describe()) == 1
    try:
        ours, theirs = run_both(transform, file, seed, channels_last=channels_last)
    except ValueError:  # A thin image has been resized to nothing.
        with pytest.raises(ValueError, match="> 0"):
            (torch.manual_seed(seed), transform(by_pillow(file)))
        return
    difference = level_difference(ours, theirs)
    assert difference.max() <= len(parts[1])
    assert difference.mean() < 0.5 or len(np.unique(theirs)) < 30
    torch.manual_seed(seed)
    assert torch.equal(pipeline(transform).run(open_image(encode(file).data), 0)[0], ours)


def invert(image):
    return v2.functional.invert(image)


class Mirrored(v1.RandomResizedCrop):
    def forward(self, image):
        return super().forward(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
NOISE = v2.RandomErasing(1, value="random")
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
        [v2.Resize(64), invert, v2.Compose([v2.RandomCrop(48), *TO_FLOATS]), NOISE],
        [
            "fused: decode, Resize",
            "as it is: invert",
            "fused: RandomCrop, ToImage, ToDtype, Normalize",
            "as it is: RandomErasing",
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
    "grey on the way": (
        [v1.RandAugment(), v1.Grayscale(), v1.CenterCrop(30), v1.ToTensor()],
        ["fused: decode", "as it is: RandAugment, Grayscale", "fused: CenterCrop, ToTensor"],
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_described_and_followed(name):
    steps, description = RECIPES[name]
    assert pipeline(v1.Compose(steps)).describe() == description
    for seed in range(3):
        ours, theirs = run_both(v1.Compose(steps), seed=seed)
        assert ours.dtype == torch.float32
        difference = level_difference(ours, theirs) * 255 * min(STD)
        assert difference.max() < 2.001
        assert difference.mean() < 0.5


def test_without_a_tensor_step_the_result_is_pillows():
    for steps in ([], [v1.CenterCrop(20), v1.RandomVerticalFlip(1)]):
        assert not level_difference(*run_both(v1.Compose(steps))).any()


@pytest.mark.parametrize("extra", [{}, {"mask": tv_tensors.Mask(torch.ones(110, 150))}])
def test_boxes_follow_their_image(extra):
    steps = [
        v2.RandomResizedCrop(60),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(50, 4),
        v2.Resize(70),
    ]
    transform = v2.Compose([*steps, v2.CenterCrop(64), *TO_FLOATS])
    boxes = tv_tensors.BoundingBoxes([[20.0, 30, 90, 80]], format="XYXY", canvas_size=(110, 150))
    target = {"boxes": boxes, "labels": torch.tensor([3]), "image_id": 7} | extra
    for seed in range(5):
        torch.manual_seed(seed)
        image, theirs = transform(by_pillow(FILE), target)
        torch.manual_seed(seed)
        fused, ours = pipeline(transform, joint=True).run(open_image(FILE), target)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert (level_difference(fused, image) * 255 * min(STD)).max() < 2.001


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shortcut", [{"scaled_decoding": True}, {"antialias": False}])
def test_a_shortcut_changes_pixels_but_not_the_picture(shortcut, packed):
    file = saved(picture(40, 30).resize((801, 603), Image.Resampling.BICUBIC), quality=95)
    for interpolation in (v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC):
        crop = v1.RandomResizedCrop(100, (0.3, 1), interpolation=interpolation)
        results = []
        for options in ({}, shortcut):
            torch.manual_seed(1)
            source = open_image(encode(file).data if packed else file)
            results.append(pipeline(crop, **options).run(source, 0)[0])
        applies = "scaled_decoding" in shortcut or interpolation.value == "bilinear"
        assert level_difference(*results).any() == applies
        assert level_difference(*results).mean() < 5
