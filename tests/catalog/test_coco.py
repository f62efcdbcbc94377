import json

import pytest

from feedrate.catalog.sources import open_catalog
from feedrate.errors import InputError
from support import write_coco


@pytest.fixture
def edited(tmp_path):
    path = write_coco(tmp_path)

    def read(edit, encoding="utf-8"):
        document = json.loads(path.read_text())
        edit(document)
        path.write_text(json.dumps(document, indent=1), encoding=encoding)
        return open_catalog(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_become_corners_and_classes_follow_their_ids(edited, encoding):
    catalog = edited(lambda _: None, encoding)
    assert catalog.classes == ("cat", "pizza")
    assert catalog.targets[0].shape == (0, 5)
    assert catalog.targets[2].tolist() == [[7, 10, 27, 40, 1], [7, 10, 27, 40, 0]]
    assert catalog.read(2).startswith(b"\xff\xd8")


def test_the_folder_stands_for_its_instances_file(tmp_path):
    write_coco(tmp_path)
    assert list(open_catalog(tmp_path).keys) == [f"val2017/{i}.jpg" for i in range(6)]


def test_images_may_lie_beside_the_file(tmp_path):
    path = write_coco(tmp_path).rename(tmp_path / "val2017" / "_annotations.coco.json")
    assert open_catalog(path).keys[0] == "0.jpg"


def test_crowds_and_empty_boxes_are_left_out(edited):
    def edit(document):
        document["annotations"][1]["iscrowd"] = 1
        document["annotations"][2]["bbox"][2] = 0

    catalog = edited(edit)
    assert len(catalog.targets[2]) == 0
    assert catalog.notes == ("Passed over 1 annotation with no valid box.",)


def test_numbers_may_be_text(edited):
    catalog = edited(lambda d: d["annotations"][0].update(image_id="101", bbox=["1", 2, 3, 4]))
    assert catalog.targets[1].tolist() == [[1, 2, 4, 6, 1]]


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
        (lambda d: d["images"][1].update(file_name="x.jpg"), "1 of the 6 images .* such as x.jpg"),
    ],
)
def test_a_broken_file_names_the_cause(edited, edit, message):
    with pytest.raises(InputError, match=message):
        edited(edit)
