import json

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedrate
from feedrate.errors import InputError
from support import write_coco


@pytest.fixture
def edited(tmp_path):
    path = write_coco(tmp_path)

    def read(edit, encoding="utf-8", **options):
        document = json.loads(path.read_text())
        edit(document)
        path.write_text(json.dumps(document, indent=1), encoding=encoding)
        return feedrate.ImageDataset(path, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_become_corners_and_labels_count_from_1(edited, encoding):
    dataset = edited(lambda d: d["annotations"][1].update(area=9.5), encoding)
    assert (dataset.classes, dataset.category_ids) == (
        ["__background__", "cat", "pizza"],
        [-1, 7, 90],
    )
    assert dataset[0][1]["boxes"].shape == (0, 4)
    assert plain(dataset[2][1]) == {
        "boxes": [[7, 10, 27, 40], [7, 10, 27, 40]],
        "labels": [2, 1],
        "image_id": 102,
        "area": [9.5, 600],
        "iscrowd": [0, 0],
    }


def plain(target):
    return {name: torch.as_tensor(value).tolist() for name, value in target.items()}


def test_classes_renumbers_boxes_too(edited):
    train = edited(lambda _: None, classes=["pizza", "dog", "cat"])
    val = edited(lambda _: None, classes=train.classes)
    assert train.targets[2] == val.targets[2] == [1, 3]
    assert val.category_ids == [-1, 90, -1, 7]


def test_a_background_of_its_own_is_ours(edited):
    dataset = edited(lambda d: d["categories"].append({"id": 0, "name": "_background_"}))
    assert dataset.classes == ["__background__", "cat", "pizza"]


def test_the_folder_stands_for_the_file_of_its_split(tmp_path):
    path = write_coco(tmp_path)
    assert feedrate.ImageDataset(tmp_path).samples[0][0] == str(tmp_path / "val2017/0.jpg")
    path.with_name("instances_train2017.json").write_text("{}")
    assert len(feedrate.ImageDataset(tmp_path, split="val")) == 6
    with pytest.raises(InputError, match=r"instances_train2017.json is not a COCO"):
        feedrate.ImageDataset(tmp_path)


def test_images_may_lie_beside_the_file(tmp_path):
    path = write_coco(tmp_path).rename(tmp_path / "val2017" / "_annotations.coco.json")
    for source in (path, path.parent):
        assert feedrate.ImageDataset(source).samples[0][0] == str(tmp_path / "val2017/0.jpg")


def test_crowds_and_empty_boxes_are_left_out_with_a_note(edited, caplog):
    def edit(document):
        document["annotations"][1]["iscrowd"] = 1
        document["annotations"][2]["bbox"][2] = 0

    assert edited(edit).targets[2] == []
    assert "1 annotation with no valid box. Passed over 1 crowd" in caplog.text
    assert edited(edit, crowds=True)[2][1]["iscrowd"].tolist() == [1]


def test_numbers_may_be_text(edited):
    dataset = edited(lambda d: d["annotations"][0].update(image_id="101", bbox=["1", 2, 3, 4]))
    assert dataset[1][1]["boxes"].tolist() == [[1, 2, 4, 6]]


def test_an_image_of_another_size_than_stated_is_an_error(edited, tmp_path):
    dataset = edited(lambda d: d["images"][1].update(width=160, height=120))
    with pytest.raises(InputError, match=r"1.jpg has 80 x 60 pixels, but .* drawn at 160 x 120"):
        dataset[1]
    with pytest.raises(InputError, match="drawn at 160 x 120"):
        feedrate.pack(tmp_path, tmp_path / "pack", max_side=40, progress=False)


@pytest.mark.parametrize(
    "step",
    [
        v1.Resize(32),
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()]),
        v1.RandomApply(torch.nn.ModuleList([v1.RandomRotation(9)])),
        v2.RandomChoice([v2.ColorJitter(), v2.TrivialAugmentWide()]),
        v2.functional.horizontal_flip,
        v1.Lambda(v1.functional.hflip),
        lambda image: image.resize((9, 9)),
    ],
)
def test_a_transform_may_not_leave_the_boxes_behind(edited, step):
    with pytest.raises(InputError, match="as transforms="):
        edited(lambda _: None, transform=step)[1]
    assert edited(lambda _: None, transform=step, target="path")[1][1] == "../val2017/1.jpg"


def test_steps_that_cannot_take_boxes_are_refused(edited):
    with pytest.raises(InputError, match="needs v2's steps"):
        edited(lambda _: None, transforms=v1.Compose([v1.Resize(32)]))


def test_a_transform_of_colours_goes_with_boxes(edited):
    colours = v2.Compose([v2.ColorJitter(0.2), v2.ToImage(), v2.RandomErasing()])
    image, target = edited(lambda _: None, transform=colours, transforms=v2.Resize((30, 40)))[1]
    assert (image.shape, target["boxes"].tolist()) == ((3, 30, 40), [[3, 5, 13, 20]])


def test_without_boxes_the_labels_are_multi_hot(edited):
    assert [y.tolist() for y in edited(lambda _: None, boxes=False).targets[:3]] == [
        [0, 0],
        [0, 1],
        [1, 1],
    ]


def with_shapes(document):
    for each in document["images"]:
        each.update(width=80, height=60)
    for each in document["annotations"]:
        x, y, w, h = each["bbox"]
        each["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        each["keypoints"] = [x, y, 2, 0, 0, 0]
    document["annotations"][2]["segmentation"] = {"size": [60, 80], "counts": [120, 60, 4620]}


def test_masks_follow_the_geometry_on_request(edited, tmp_path):
    assert "masks" not in edited(with_shapes)[2][1]
    _, target = edited(with_shapes, masks=True, transforms=v2.RandomHorizontalFlip(1))[2]
    expected = torch.zeros(2, 60, 80, dtype=torch.uint8)
    expected[0, 10:40, 7:27] = expected[1, :, 2] = 1
    assert type(target["masks"]) is tv_tensors.Mask
    assert torch.equal(target["masks"], expected.flip(2))
    packed = feedrate.pack(tmp_path, tmp_path / "pack", masks=True, max_side=40, progress=False)
    assert torch.equal(feedrate.ImageDataset(packed)[2][1]["masks"], expected[:, 1::2, 1::2])


@pytest.mark.skipif(not hasattr(tv_tensors, "KeyPoints"), reason="needs torchvision 0.23")
def test_keypoints_follow_the_geometry_on_request(edited):
    _, target = edited(with_shapes, keypoints=True, transforms=v2.Resize((30, 40)))[1]
    assert (target["keypoints"][0, 0].tolist(), target["visibility"].tolist()) == ([3, 5], [[2, 0]])


@pytest.mark.parametrize("option", ["masks", "keypoints"])
def test_what_a_file_lacks_cannot_be_asked_for(edited, option):
    with pytest.raises(InputError, match=f"has no {option}"):
        edited(lambda _: None, **{option: True})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("categories"), "missing required field `categories`"),
        (lambda d: d["annotations"][1].pop("bbox"), r"`bbox` - at `\$.annotations\[1\]`"),
        (
            lambda d: d["annotations"][0].update(image_id=5),
            "annotation 0 has an unknown image_id, 5",
        ),
        (lambda d: d["images"][1].update(id=100), "image id 100 twice"),
        (lambda d: d["images"][1].update(file_name="x.jpg"), "image 1: .*x.jpg is missing"),
    ],
)
def test_a_broken_file_names_the_cause(edited, edit, message):
    with pytest.raises(InputError, match=message):
        edited(edit)
