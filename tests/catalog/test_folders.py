import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from feedrate.catalog.catalog import Texts
from feedrate.catalog.sources import open_catalog
from feedrate.errors import InputError
from support import linux_only, write_classes, write_image


def test_classes_and_order_match_image_folder(tmp_path):
    write_classes(tmp_path, ("dog", "Cat", "10", "9"), each=11)
    for name in ("dog/more/a.PNG", "dog/z.JPEG", "dog/more.x/b.jpg", "dog/more/deep/c.jpg"):
        write_image(tmp_path / name)
    catalog, theirs = open_catalog(tmp_path), ImageFolder(tmp_path)
    assert list(catalog.classes) == theirs.classes
    ours = zip(catalog.keys, catalog.targets, strict=True)
    assert [(str(tmp_path / key), target) for key, target in ours] == theirs.samples


def test_litter_is_passed_over_in_one_line(tmp_path):
    write_classes(tmp_path)
    for name in (".ipynb_checkpoints/a.jpg", "cat/._a.jpg", "__MACOSX/cat/b.jpg", "Thumbs.db"):
        write_image(tmp_path / name)
    catalog = open_catalog(tmp_path)
    assert (catalog.classes, len(catalog)) == (("cat", "dog"), 6)
    assert catalog.notes == ("Passed over .ipynb_checkpoints/, Thumbs.db, __MACOSX/, cat/._a.jpg.",)


@pytest.mark.parametrize("others", [(), ("val",), ("Test", "valid", "scripts")])
def test_the_training_split_is_used(tmp_path, others):
    for split in ("Train", *others):
        write_classes(tmp_path / split)
    catalog = open_catalog(tmp_path)
    assert (catalog.classes, len(catalog), catalog.keys[0]) == (
        ("cat", "dog"),
        6,
        "Train/cat/0.jpg",
    )


def test_a_train_may_be_a_class(tmp_path):
    assert open_catalog(write_classes(tmp_path, ("bus", "train"))).classes == ("bus", "train")


def test_a_flat_folder_has_no_classes(tmp_path):
    for name in ("b.jpg", "a.png", "thumbnails/a.jpg"):
        write_image(tmp_path / name)
    catalog = open_catalog(tmp_path)
    assert (list(catalog.keys), catalog.classes) == (["a.png", "b.jpg"], ())
    assert catalog.targets.tolist() == [0, 0]
    assert catalog.notes == ("Passed over thumbnails/.",)


@linux_only
def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    root = write_classes(tmp_path / "data", ["cat"])
    (root / "dog").symlink_to(write_classes(tmp_path / "elsewhere", ["dog"]) / "dog")
    (root / "cat" / "up").symlink_to(root)
    assert open_catalog(root).targets.tolist() == [0, 0, 0, 1, 1, 1]


@linux_only
def test_a_name_that_is_not_unicode_is_read(tmp_path):
    path = write_image(tmp_path / os.fsdecode(b"caf\xe9.jpg"))
    assert open_catalog(tmp_path).read(0) == path.read_bytes()


def test_taking_samples_keeps_their_labels(tmp_path):
    some = open_catalog(write_classes(tmp_path)).take(np.array([4, 0, 4]))
    assert list(some.keys) == ["dog/1.jpg", "cat/0.jpg", "dog/1.jpg"]
    assert some.targets.tolist() == [1, 0, 1]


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
