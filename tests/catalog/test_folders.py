import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

import feedrate
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from support import linux_only, write_classes, write_image


def test_classes_and_order_match_image_folder(tmp_path):
    write_classes(tmp_path, ("dog", "Cat", "10", "9"), each=11)
    for name in ("dog/more/a.PNG", "dog/z.JPEG", "dog/more.x/b.jpg", "dog/more/deep/c.jpg"):
        write_image(tmp_path / name)
    ours, theirs = feedrate.ImageDataset(tmp_path), ImageFolder(tmp_path)
    assert (ours.classes, ours.samples) == (theirs.classes, theirs.samples)


def test_an_empty_class_keeps_its_number(tmp_path, caplog):
    write_classes(tmp_path, ("ant", "cat"))
    (tmp_path / "bee").mkdir()
    ours, theirs = feedrate.ImageDataset(tmp_path), ImageFolder(tmp_path, allow_empty=True)
    assert (ours.class_to_idx, ours.targets) == (theirs.class_to_idx, theirs.targets)
    assert "bee/ keeps its number" in caplog.text


def test_folders_that_differ_in_case_are_two_classes(tmp_path):
    write_classes(tmp_path, ("Cardigan", "cardigan"), each=1)
    if len(os.listdir(tmp_path)) == 2:
        assert feedrate.ImageDataset(tmp_path).class_to_idx == {"Cardigan": 0, "cardigan": 1}


def test_numbered_folders_are_labels_as_they_stand(tmp_path, caplog):
    write_classes(tmp_path, ("0", "10", "2"), each=1)
    assert feedrate.ImageDataset(tmp_path).targets == [0, 10, 2]
    assert "pass classes=sorted(names)" in caplog.text
    counted = feedrate.ImageDataset(tmp_path, classes=sorted(os.listdir(tmp_path)))
    assert counted.samples == ImageFolder(tmp_path).samples


def test_it_takes_image_folders_own_arguments(tmp_path):
    for number, name in enumerate(("a/0.npy", "a/1.npy", "b/2.npy", "b/3.bad.npy")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full(2, number))
    arguments = {"root": tmp_path, "transform": torch.from_numpy, "loader": np.load}
    arguments |= {"is_valid_file": lambda path: "bad" not in os.path.basename(path)}
    ours, theirs = feedrate.ImageDataset(**arguments), ImageFolder(**arguments)
    assert ours.samples == theirs.samples
    batches = [next(iter(feedrate.DataLoader(each, 3))) for each in (ours, theirs)]
    torch.testing.assert_close(*batches)
    with pytest.raises(InputError, match="root is another name"):
        feedrate.ImageDataset(tmp_path, root=tmp_path)


def test_litter_is_passed_over_in_one_line(tmp_path):
    write_classes(tmp_path)
    for name in (".ipynb_checkpoints/a.jpg", "cat/._a.jpg", "__MACOSX/cat/b.jpg", "Thumbs.db"):
        write_image(tmp_path / name)
    catalog = open_catalog(tmp_path)
    assert (catalog.choice.classes, len(catalog)) == (("cat", "dog"), 6)
    assert catalog.notes == ("Passed over .ipynb_checkpoints/, Thumbs.db, __MACOSX/, cat/._a.jpg.",)


@pytest.mark.parametrize("others", [(), ("val",), ("Test", "valid", "scripts")])
def test_the_training_split_is_used(tmp_path, others):
    for split in ("Train", *others):
        write_classes(tmp_path / split)
    catalog = open_catalog(tmp_path)
    assert (catalog.choice.classes, len(catalog), catalog.keys[0]) == (
        ("cat", "dog"),
        6,
        "Train/cat/0.jpg",
    )


def test_a_train_may_be_a_class(tmp_path):
    names = ["bullet_train", "bus", "test_tube", "train"]
    assert feedrate.ImageDataset(write_classes(tmp_path, names)).classes == names


@pytest.mark.parametrize(("split", "folder"), [(None, "seg_train"), ("val", "seg_validation")])
def test_a_split_is_chosen_by_its_name(tmp_path, split, folder):
    for name in ("seg_train", "seg_validation"):
        write_classes(tmp_path / name)
    dataset = feedrate.ImageDataset(tmp_path, split=split)
    assert {path.split(os.sep)[-3] for path, _ in dataset.samples} == {folder}
    assert f"split {folder!r}" in repr(dataset)
    with pytest.raises(InputError, match=r"no split 'test'.* seg_train, seg_validation"):
        feedrate.ImageDataset(tmp_path, split="test")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/0.jpg", "masks/0.png"], "masks='masks'"),
        (["train/Images/0.jpg", "train/gtFine/0.png"], "masks='gtFine'"),
        (
            ["flu/images/0.jpg", "flu/masks/0.png", "well/images/1.jpg"],
            "flu/images/ and flu/masks/",
        ),
        (["VOC2012/JPEGImages/0.jpg", "VOC2012/SegmentationClass/0.png"], "their annotations"),
        (["ill/0.png", "ill/0_mask.png", "well/1.png"], "0_mask.png seems to be the mask of"),
        (["set/cat/0.jpg", "set/dog/0.jpg"], "Give that folder itself"),
        (
            ["a_train/a_train/x/0.jpg", "a_train/a_train/y/0.jpg", "a_test/0.jpg", "pred/0.jpg"],
            "itself",
        ),
        (
            ["2007/JPEGImages/0.jpg", "2007/Annotations/0.xml", "2012/0.jpg"],
            "Give their own folder",
        ),
        (["7_sat.jpg", "7_mask.png"], "seems to be the mask of"),
        (["images/cat/0.jpg", "images/dog/0.jpg"], "Give that folder itself"),
        (["images/0.jpg", "thumbnails/0.jpg"], "seems to be no class"),
        (["images/0.jpg", "labels.csv"], "beside labels.csv"),
        (["val/cat/0.jpg", "test/cat/0.jpg"], "none to train on. Pass split="),
        (["train/cat/0.jpg", "extra/cat/0.jpg"], "a split or a class. Pass split="),
    ],
)
def test_folders_that_could_be_read_in_two_ways_are_refused(tmp_path, files, message):
    for name in files:
        write_image(tmp_path / name)
    with pytest.raises(InputError, match=message):
        feedrate.ImageDataset(tmp_path)


def test_a_class_called_train_hides_no_split(tmp_path):
    names = ["bullet_train", "tank", "train"]
    write_classes(tmp_path / "train", names, each=1)
    assert feedrate.ImageDataset(tmp_path, classes=names).targets == [0, 1, 2]
    assert feedrate.ImageDataset(tmp_path / "train", split="train").targets == [0, 1, 2]


def test_masks_inside_classes_are_never_samples(tmp_path):
    for name in ("flu/images/0.jpg", "flu/masks/0.png", "well/images/1.jpg", "well/masks/1.png"):
        write_image(tmp_path / name)
    for options in ({"classes": ["flu", "well"]}, {"is_valid_file": bool}):
        with pytest.raises(InputError, match="their annotations"):
            feedrate.ImageDataset(tmp_path, **options)
    images = {"classes": ["flu", "well"], "is_valid_file": lambda path: path.endswith("jpg")}
    assert feedrate.ImageDataset(tmp_path, **images).targets == [0, 1]
    pairs = feedrate.ImageDataset(
        tmp_path, masks=lambda path: path.replace("images", "masks").replace("jpg", "png")
    )
    assert pairs.targets == [str(tmp_path / "flu/masks/0.png"), str(tmp_path / "well/masks/1.png")]


def test_classes_settles_that_folders_are_classes(tmp_path):
    write_classes(tmp_path, ("images", "masks"), each=1)
    assert feedrate.ImageDataset(tmp_path, classes=["masks", "images"]).targets == [1, 0]


@pytest.mark.parametrize("names", [["a.png", "b.jpg"], ["images/a.png", "images/b.jpg"]])
def test_images_without_classes_have_a_target_that_a_loss_refuses(tmp_path, names):
    for name in names:
        write_image(tmp_path / name)
    dataset = feedrate.ImageDataset(tmp_path)
    assert (dataset.classes, dataset.targets) == ([], [-1, -1])
    with pytest.raises(IndexError, match="out of bounds"):
        torch.nn.functional.cross_entropy(torch.zeros(2, 3), torch.tensor(dataset.targets))
    assert feedrate.ImageDataset(tmp_path, target="path").targets == names


def test_a_stray_folder_in_a_flat_one_is_no_class(tmp_path):
    for name in ("b.jpg", "a.png", "thumbnails/a.jpg"):
        write_image(tmp_path / name)
    catalog = open_catalog(tmp_path)
    assert (list(catalog.keys), catalog.notes) == (
        ["a.png", "b.jpg"],
        ("Passed over thumbnails/.",),
    )


@linux_only
def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    root = write_classes(tmp_path / "data", ["cat"])
    (root / "dog").symlink_to(write_classes(tmp_path / "elsewhere", ["dog"]) / "dog")
    (root / "cat" / "up").symlink_to(root)
    assert feedrate.ImageDataset(root).targets == [0, 0, 0, 1, 1, 1]


@linux_only
def test_a_name_that_is_not_unicode_is_read(tmp_path):
    path = write_image(tmp_path / os.fsdecode(b"caf\xe9.jpg"))
    assert open_catalog(tmp_path).read(0) == path.read_bytes()


def test_taking_samples_keeps_their_labels(tmp_path):
    some = open_catalog(write_classes(tmp_path)).take(np.array([4, 0, 4]))
    assert list(some.keys) == ["dog/1.jpg", "cat/0.jpg", "dog/1.jpg"]
    assert list(some.columns["label"]) == ["dog", "cat", "dog"]


@given(st.lists(st.text(st.characters())))
def test_texts_come_back_as_they_went_in(texts):
    assert list(Texts.of(texts)) == texts


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match="no image under"):
        open_catalog(tmp_path)
    with pytest.raises(InputError, match="no file or folder"):
        open_catalog(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no login") as refusal:
        open_catalog("s3://key:secret@bucket")
    assert "secret" not in str(refusal.value)
    with pytest.raises(InputError, match="is one image"):
        open_catalog(write_image(tmp_path / "a.jpg"))
    tmp_path.joinpath(*"d" * 70).mkdir(parents=True)
    with pytest.raises(InputError, match="more than 64 deep"):
        open_catalog(tmp_path)
