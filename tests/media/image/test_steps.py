"""Random pipelines of torchvision's steps against torchvision: the same draws, the same pixels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedrate
from feedrate.media.image.encoding import encode
from feedrate.media.image.kernels import color
from pictures import assert_same, by_pillow, level_difference, picture, run_both, saved, seed_all

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NEAREST, BILINEAR, BICUBIC = map(v1.InterpolationMode, ("nearest", "bilinear", "bicubic"))
POLICIES = ("RandAugment", "TrivialAugmentWide", "AutoAugment", "AugMix")


def step(name, **options):
    return st.tuples(st.just(name), st.fixed_dictionaries(options))


def one(*values):
    return st.sampled_from(values)


sides = st.integers(1, 90)
sizes = st.one_of(sides, st.tuples(sides, sides))
chances, filters, fills = one(0.5, 1), one(BILINEAR, BICUBIC), one(0, 128, (1, 2, 3))
warping = {"interpolation": one(NEAREST, NEAREST, BILINEAR, BICUBIC), "fill": fills}
centres = one(None, None, [3, 20])

GEOMETRY = st.one_of(
    step("CenterCrop", size=sizes),
    step("RandomHorizontalFlip", p=chances),
    step("RandomVerticalFlip", p=chances),
    step(
        "RandomCrop",
        size=sizes,
        padding=one(None, 4, (1, 5), (1, 2, 30, 4)),
        pad_if_needed=st.just(True),
        fill=fills,
        padding_mode=one("constant", "edge", "reflect", "symmetric"),
    ),
    step("RandomResizedCrop", size=sizes, interpolation=filters),
    step("RandomResizedCrop", size=sizes, scale=st.just((0.9, 1)), ratio=one((1, 2), (0.2, 0.5))),
    step("Resize", size=sizes, interpolation=filters),
    step("Resize", size=st.integers(40, 90), max_size=st.just(120)),
    step("RandomRotation", degrees=one(30, 180, (90, 90)), expand=st.booleans(), **warping),
    step(
        "RandomAffine",
        degrees=one(0, 40),
        translate=one(None, (0.3, 0.2)),
        scale=one(None, (0.5, 1.7)),
        shear=one(None, 20, (0, 0, -9, 30)),
        center=centres,
        **warping,
    ),
)
COLORS = st.one_of(
    step("ColorJitter", **dict.fromkeys(("brightness", "contrast", "saturation"), one(0, 0.8))),
    step("ColorJitter", contrast=st.just(0.4), saturation=st.just(0.4), hue=one(0.1, 0.5)),
    step("Grayscale", num_output_channels=st.just(3)),
    *(step(f"Random{name}", p=chances) for name in ("Grayscale", "Invert", "Equalize")),
    step("RandomAutocontrast", p=chances),
    step("RandomSolarize", threshold=one(0, 128, 200.5), p=chances),
    step("RandomPosterize", bits=st.integers(1, 8), p=chances),
    step("RandomAdjustSharpness", sharpness_factor=one(0, 0.3, 2), p=chances),
)
AUGMENTATIONS = st.one_of(
    step("RandAugment", num_ops=st.integers(1, 5), magnitude=st.integers(0, 30), **warping),
    step("TrivialAugmentWide", **warping),
    step("AutoAugment", policy=one(*v1.AutoAugmentPolicy), **warping),
    step("AugMix", severity=one(3, 7), chain_depth=one(-1, 2), all_ops=st.booleans()),
)


def nested(steps):
    kinds = one("Compose", "RandomApply", "RandomChoice", "RandomOrder")
    return st.recursive(
        steps, lambda inner: st.tuples(kinds, st.lists(inner, min_size=1, max_size=3)), max_leaves=4
    )


def build(version, recipe):
    name, options = recipe
    if isinstance(options, list):
        return getattr(version, name)([build(version, each) for each in options])
    return getattr(version, name)(**options)


def source_of(size, contrast):
    """A dull image gives autocontrast and equalising something to do."""
    return saved(picture(*size).point(lambda level: 40 + level * contrast))


images = st.builds(source_of, st.tuples(st.integers(1, 130), st.integers(1, 130)), one(0.5, 0.84))
seeds = st.integers(0, 10_000)
versions = one((v1, []), (v2, []), (v2, [v2.ToImage()]))
pipelines = st.lists(nested(st.one_of(GEOMETRY, COLORS, AUGMENTATIONS)), min_size=1, max_size=4)


def compare(transform, file, seed, **options):
    """Compare results. Where torchvision refuses, as it does for some thin images, so may we."""
    try:
        seed_all(seed)
        transform(by_pillow(file))
    except (ValueError, RuntimeError, ZeroDivisionError, IndexError):
        return
    assert_same(*run_both(transform, file, seed, **options))


@settings(max_examples=300)
@given(versions, pipelines, images, seeds, st.booleans())
def test_a_random_pipeline_gives_torchvisions_levels(version, recipes, file, seed, is_packed):
    library, first = version
    steps = [*first, *(build(library, each) for each in recipes), library.PILToTensor()]
    compare(library.Compose(steps), file, seed, stored=encode(file).data if is_packed else file)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("version", [(v1, []), (v2, []), (v2, [v2.ToImage()])], ids=range(3))
def test_each_operation_of_a_policy(name, version):
    transform = version[0].Compose([*version[1], getattr(version[0], name)()])
    assert "as it is" not in repr(feedrate.fuse(transform))
    for seed in range(12 if name == "AugMix" else 60):
        assert_same(*run_both(transform, source_of((57, 40), 0.7), seed))


@given(one(v1, v2), st.lists(st.one_of(GEOMETRY, COLORS), min_size=1, max_size=3))
def test_every_such_step_is_fused_on_a_pillow_image(version, recipes):
    assert "as it is" not in repr(feedrate.fuse(build(version, ("RandomApply", recipes))))


@given(versions, one(3, 9, 23, (5, 1)), one(0.1, (0.1, 2), 5), st.booleans(), seeds)
def test_a_blur_is_off_by_one_level_at_most(version, size, sigma, is_flipped, seed):
    library, first = version
    steps = [*first, library.RandomVerticalFlip(is_flipped), library.GaussianBlur(size, sigma)]
    difference = level_difference(*run_both(library.Compose(steps), saved(picture(40, 12)), seed))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_a_blur_that_is_wider_than_the_image_is_refused_as_by_torchvision():
    with pytest.raises(RuntimeError, match="adding size"):
        feedrate.fuse(v1.GaussianBlur(23))(saved(picture(40, 11)))


@given(
    versions,
    st.lists(COLORS, max_size=2),
    one(0, (1, 2, 3), "random"),
    st.integers(0, 2),
    st.booleans(),
    seeds,
)
def test_floats_are_normalised_and_erased(version, recipes, value, erasures, channels_last, seed):
    library, first = version
    to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, True)] if first else [v1.ToTensor()]
    steps = [
        *(*first, library.RandomHorizontalFlip(), *(build(library, each) for each in recipes)),
        *(
            *to_floats,
            library.Normalize(MEAN, STD),
            *[library.RandomErasing(0.8, value=value)] * erasures,
        ),
    ]
    transform = library.Compose(steps)
    assert "as it is" not in repr(feedrate.fuse(transform))
    assert_same(*run_both(transform, saved(picture(33, 20)), seed, channels_last=channels_last))


def test_hues_are_those_of_pillow_and_of_v2_across_the_colour_cube():
    colours = np.arange(0, 2**24, 29, dtype="<u4").view(np.uint8).reshape(1, -1, 4)[..., :3].copy()
    image, tensor = Image.fromarray(colours), torch.from_numpy(colours).permute(2, 0, 1)
    for turns in (0.13, -0.31):
        ours = color.shift_hue_as_pillow(colours, int(turns * 255))
        assert np.array_equal(ours, v1.functional.adjust_hue(image, turns))
        ours = color.shift_hue_as_v2(colours, turns)
        assert np.array_equal(ours, v2.functional.adjust_hue(tensor, turns).permute(1, 2, 0))


@pytest.mark.parametrize("interpolation", [BILINEAR, BICUBIC])
@pytest.mark.parametrize("size", [(16, 1), (1, 1), (1, 16), (3, 700)])
def test_a_thin_image_gives_torchvisions_crop_even_if_it_is_empty(size, interpolation):
    crop = v1.RandomResizedCrop(23, (0.9, 1), (0.2, 0.5), interpolation)
    for seed in range(10):
        for transform in (crop, v1.Resize((23, 23), interpolation)):
            assert_same(*run_both(transform, saved(picture(*size)), seed))


def objects(height, width):
    canvas, rng = {"canvas_size": (height, width)}, np.random.default_rng(0)
    target = {
        "boxes": tv_tensors.BoundingBoxes([[2.0, 3, 40, 35]], format="XYXY", **canvas),
        "masks": tv_tensors.Mask(rng.integers(5, size=(2, height, width), dtype=np.uint8)),
        "labels": torch.tensor([3]),
        "image_id": 7,
    }
    if hasattr(tv_tensors, "KeyPoints"):
        target["keypoints"] = tv_tensors.KeyPoints([[[5.0, 9], [30, 2]]], **canvas)
    return target


TO_FLOATS = v2.Compose(
    [
        v2.ToImage(),
        v2.ToDtype(
            {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, True
        ),
        v2.Normalize(MEAN, STD),
    ]
)
RESIZES = st.one_of(
    step("ScaleJitter", target_size=st.just((60, 60))),
    step("RandomShortestSize", min_size=st.just([30, 50]), max_size=st.just(70)),
    step(
        "RandomCrop",
        size=st.just(80),
        pad_if_needed=st.just(True),
        fill=st.just({tv_tensors.Mask: 255, Image.Image: 9, "others": 70}),
    ),
)


@settings(max_examples=120)
@given(st.booleans(), st.lists(nested(st.one_of(GEOMETRY, RESIZES, COLORS)), max_size=3), seeds)
def test_masks_boxes_and_keypoints_follow_their_image(is_tensor, recipes, seed):
    steps = [*[v2.ToImage()] * is_tensor, *(build(v2, each) for each in recipes), TO_FLOATS]
    transform, file = (
        v2.Compose([*steps, *[v2.ToPureTensor()] * (seed % 2)]),
        saved(picture(70, 50)),
    )
    try:
        seed_all(seed)
        transform(by_pillow(file), objects(50, 70))
    except (ValueError, RuntimeError):  # Such as a fill of three channels for a mask.
        return
    ours, theirs = run_both(transform, file, seed, targets=[objects(50, 70)])
    assert_same(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)
    assert [*map(type, ours[1].values())] == [*map(type, theirs[1].values())]


@settings(max_examples=200)
@given(st.integers(1, 3000), st.integers(1, 3000), one(torch.uint8, torch.int64))
def test_a_mask_takes_the_nearest_pixels_that_torch_takes(length, size, dtype):
    mask = tv_tensors.Mask(torch.arange(2 * length).view(2, length).to(dtype))
    file = saved(Image.new("RGB", (length, 2)), "PPM")
    ours, theirs = run_both(v2.Resize((3, size)), file, targets=[mask])
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize(
    ("transform", "target", "message"),
    [
        (v2.RandAugment(), objects(50, 70), "not supported"),
        (v2.RandomResizedCrop(20), objects(51, 70), "multiple HxW"),
    ],
)
def test_a_target_that_cannot_follow_gets_torchvisions_error(transform, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        feedrate.fuse(transform)(saved(picture(70, 50)), target)
