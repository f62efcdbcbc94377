"""timm's, lightly's and albumentations' transforms against the libraries themselves."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors

import feedrate
from feedrate.errors import InputError
from feedrate.loader.inspection.traits import DatasetTraits
from pictures import assert_same, by_pillow, level_difference, picture, run_both, saved
from support import write_classes, write_coco

pytestmark = pytest.mark.slow

FILE = saved(picture(90, 70).point(lambda level: 30 + level * 0.8))
POLICIES = [
    *(None, "rand-m9-mstd0.5-inc1", "rand-m7-n4-p1", "rand-t3aw-n3", "v0", "originalr", "3a"),
    *("augmix-m5-w4-d2", "augmix-b1"),
]


def one(*values):
    return st.sampled_from(values)


shared = {
    "input_size": one(32, (3, 24, 40)),
    "interpolation": one("bilinear", "bicubic", "lanczos"),
    "use_prefetcher": st.booleans(),
}
training = st.fixed_dictionaries(
    shared
    | {
        "is_training": st.just(True),
        "interpolation": one("random", "bicubic", "nearest"),
        "train_crop_mode": one("rrc", "rrc", "rkrc", "rkrr"),
        "auto_augment": one(*POLICIES),
        "color_jitter": one(None, 0.4, (0.4, 0.4, 0.4, 0.1)),
        "color_jitter_prob": one(None, 0.8),
        "grayscale_prob": one(0, 0.3),
        "vflip": one(0, 0.5),
        "re_prob": one(0, 0.8),
        "re_mode": one("const", "rand", "pixel"),
        "re_count": one(1, 3),
    }
)
evaluation = st.fixed_dictionaries(shared | {"crop_mode": one("center", "squash", "border")})


@settings(max_examples=600)
@given(st.one_of(training, training, training, evaluation), st.integers(0, 10_000))
def test_timms_transforms_give_timms_pixels(options, seed):
    from timm.data import create_transform

    transform = create_transform(**options)
    if options["interpolation"] != "lanczos":
        assert "as it is" not in repr(feedrate.fuse(transform))
    assert_same(*run_both(transform, FILE, seed))


def test_timms_transforms_are_known_to_have_no_side_effects(tmp_path):
    from timm.data import create_transform

    transform = create_transform(32, is_training=True, auto_augment="rand-m9", re_prob=0.25)
    dataset = feedrate.ImageDataset(write_classes(tmp_path, "ab", each=2), transform)
    spec = feedrate.DataLoader(dataset, 2, num_workers="auto")._epoch_config().spec
    assert DatasetTraits.of(spec).unknown is None


@pytest.mark.parametrize(
    "name",
    [
        *("BYOL", "DINO", "FastSiam", "IBOT", "IJEPA", "MMCR", "MoCoV2", "MSN", "SimCLR"),
        *("SimSiam", "SMoG", "SwaV", "TiCo", "VICReg", "WMSE"),
    ],
)
def test_lightlys_transforms_are_fused_and_give_lightlys_views(name):
    from lightly import transforms
    from lightly.transforms.ijepa_transform import IJEPATransform

    transform = getattr(transforms, f"{name}Transform", IJEPATransform)()
    assert "as it is" not in repr(feedrate.fuse(transform))
    for seed in range(3):
        ours, theirs = run_both(transform, FILE, seed)
        for pair in zip(ours, theirs, strict=True):
            assert level_difference(*pair).max() < 1e-5


@pytest.fixture
def A(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    return albumentations


def test_albumentations_is_called_in_its_own_way_or_in_ours(A):
    def pipeline():
        return A.Compose([A.RandomCrop(30, 40), A.HueSaturationValue(p=1)], seed=0)

    mask = np.arange(70 * 90).reshape(70, 90).astype(np.uint8)
    theirs = pipeline()(image=np.array(by_pillow(FILE)), mask=mask)
    np.testing.assert_equal(feedrate.fuse(pipeline())(image=FILE, mask=mask), theirs)
    np.testing.assert_equal(feedrate.fuse(pipeline())(FILE), theirs["image"])


@pytest.mark.parametrize("name", ["transform", "transforms"])
@pytest.mark.parametrize("to_tensor", [False, True])
def test_albumentations_moves_a_datasets_mask(A, tmp_path, name, to_tensor):
    image = picture(90, 70)
    for folder, content in (("images", image), ("masks", image.getchannel(0))):
        (tmp_path / folder).mkdir()
        content.save(tmp_path / folder / "a.png")
    steps = A.Compose([A.RandomCrop(30, 40), A.HorizontalFlip(), *[A.ToTensorV2()] * to_tensor])
    dataset = feedrate.ImageDataset(tmp_path / "images", masks=tmp_path / "masks", **{name: steps})
    images, masks = next(iter(feedrate.DataLoader(dataset, batch_sampler=[[0] * 8])))
    assert masks.shape == (8, 30, 40)
    assert torch.equal(images[:, 0] if to_tensor else images[..., 0], masks)


@pytest.fixture
def coco(tmp_path):
    """An image of 80 x 60 with two objects, each with a square mask and two keypoints."""
    Image.new("RGB", (80, 60)).save(tmp_path / "a.jpg")
    objects = [
        {
            "id": x,
            "image_id": 1,
            "category_id": number,
            "bbox": [x, 10, 20, 20],
            "area": x,
            "segmentation": [[x, 10, x + 20, 10, x + 20, 30, x, 30]],
            "keypoints": [x + 2, 12, 2, x + 15, 20, 1],
        }
        for number, x in ((1, 5), (2, 50))
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 80, "height": 60}],
        "categories": [{"id": n, "name": f"c{n}", "keypoints": ["a", "b"]} for n in (1, 2)],
        "annotations": objects,
    }
    (tmp_path / "objects.json").write_text(json.dumps(content))
    return tmp_path / "objects.json"


@pytest.mark.parametrize("kind", ["pascal_voc", "coco", "albumentations", "yolo"])
@pytest.mark.parametrize("label_fields", [None, ["class_labels"]])
def test_albumentations_moves_and_drops_objects_whole(A, coco, kind, label_fields):
    def target_after(*region):
        steps = A.Compose(
            [A.Crop(*region)],
            bbox_params=A.BboxParams(kind, label_fields),
            keypoint_params=A.KeypointParams("xy"),
        )
        return feedrate.ImageDataset(coco, steps, masks=True, keypoints=True)[0][1]

    target = target_after(40, 5, 60, 45)
    np.testing.assert_allclose(target["boxes"], [[10, 5, 20, 25]], atol=1e-3)
    assert (target["labels"].tolist(), target["area"].tolist()) == ([2], [50])
    assert (target["masks"].shape, int(target["masks"].sum())) == ((1, 40, 20), 200)
    assert target["keypoints"].tolist() == [[[12, 7], [0, 0]]]
    assert target["visibility"].tolist() == [[2, 0]]
    empty = target_after(0, 40, 80, 60)
    assert (empty["boxes"].shape, empty["masks"].shape) == ((0, 4), (0, 20, 80))


def test_albumentations_may_not_leave_boxes_behind(A, tmp_path):
    source = write_coco(tmp_path)
    with pytest.raises(InputError, match=r"HorizontalFlip would move .* bbox_params"):
        feedrate.ImageDataset(source, A.Compose([A.OneOf([A.HorizontalFlip()])]))
    with pytest.raises(InputError, match="HorizontalFlip, which would move"):
        feedrate.ImageDataset(source, [A.Compose([A.HorizontalFlip()])])
    _, target = feedrate.ImageDataset(source, A.Compose([A.ToGray()]))[0]
    assert torch.equal(target["boxes"], feedrate.ImageDataset(source)[0][1]["boxes"])


def test_a_fused_albumentations_pipeline_moves_a_target_or_refuses_it(A):
    plain = feedrate.fuse(A.Compose([A.HorizontalFlip(p=1)]))
    boxed = feedrate.fuse(A.Compose([A.HorizontalFlip(p=1)], bbox_params=A.BboxParams("yolo")))
    boxes = tv_tensors.BoundingBoxes([[20.0, 20, 30, 30]], format="XYWH", canvas_size=(70, 90))
    moved = boxed(FILE, {"boxes": boxes})[1]["boxes"]
    assert (moved.format, moved.round().tolist()) == (boxes.format, [[40, 20, 30, 30]])
    assert plain(FILE, 7, "a name")[1:] == (7, "a name")
    mask = np.zeros((70, 90), np.uint8)
    for target in (mask, Image.fromarray(mask), {"masks": tv_tensors.Mask(mask)}, boxes):
        with pytest.raises(InputError, match="leave this target behind"):
            boxed(FILE, target)
    with pytest.raises(InputError, match="leave its boxes behind"):
        plain(FILE, {"boxes": boxes})
