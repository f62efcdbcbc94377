import pickle

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import datasets, transforms, tv_tensors

import feedrate
from feedrate.errors import InputError
from support import write_classes, write_coco, write_image

TRAINING = [
    transforms.RandomResizedCrop(160),
    transforms.RandomHorizontalFlip(),
    transforms.ToTensor(),
]


@pytest.fixture
def root(tmp_path):
    write_image(tmp_path / "pets/dog/a/deep.png")
    return write_classes(tmp_path / "pets", ("dog", "cat", "Ant"), each=4)


def test_it_matches_image_folder(root):
    ours, theirs = (
        feedrate.ImageDataset(root, None, str),
        datasets.ImageFolder(str(root), None, str),
    )
    for name in ("classes", "class_to_idx", "targets", "samples", "imgs", "root"):
        assert getattr(ours, name) == getattr(theirs, name)
    for (image, target), (expected, label) in zip(ours, theirs, strict=True):
        assert (np.array_equal(image, expected), target) == (True, label)
    assert ours[-1][1] == ours[torch.tensor(12)][1] == "2"
    assert (
        repr(ours) == f"ImageDataset: 13 samples in 3 classes, from {str(root)!r}\n  fused: decode"
    )


@pytest.mark.parametrize(
    "last",
    [
        [],
        [transforms.RandomErasing(1, inplace=True)],
        [transforms.RandomErasing()],
        [lambda image: (image, image.flip(1))],
        [lambda image: image.transpose(1, 2)],
        [transforms.ToPILImage(), transforms.PILToTensor()],
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_filled_batches_are_those_of_a_stock_loader(root, last, workers):
    dataset = feedrate.ImageDataset(root, transforms.Compose(TRAINING + last))
    results = []
    for kind in (data.DataLoader, feedrate.DataLoader):
        torch.manual_seed(0)
        results.append(list(kind(data.Subset(dataset, range(1, 13)), 5, True, num_workers=workers)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_batch_is_written_once_in_the_layout_asked_for(root, monkeypatch):
    steps = transforms.Compose([*TRAINING[:2], transforms.PILToTensor()])
    dataset = feedrate.ImageDataset(root, steps, channels_last=True)
    torch.manual_seed(0)
    expected, _ = next(iter(data.DataLoader(dataset, 13, num_workers=1)))
    monkeypatch.setattr("feedrate.media.image.transforms.batch_writer.default_collate", None)
    torch.manual_seed(0)
    images, _ = next(iter(feedrate.DataLoader(dataset, 13, num_workers=1)))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert (images.dtype, torch.equal(images, expected)) == (torch.uint8, True)


def test_a_subclass_and_a_changed_transform_are_followed(root):
    class Indexed(feedrate.ImageDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], index

    dataset = Indexed(root, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]))
    loader = feedrate.DataLoader(dataset, 13, num_workers="auto", persistent_workers=True)
    assert next(iter(loader))[1].tolist() == list(range(13))
    dataset.transform.transforms[0].size = (6, 6)
    assert next(iter(loader))[0].shape == (13, 3, 6, 6)
    assert pickle.loads(pickle.dumps(feedrate.ImageDataset(root)))[3][1] == 0


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_bad_sample_is_named_or_skipped(root):
    dataset = feedrate.ImageDataset(root, transforms.Compose(TRAINING))
    (root / "cat/1.jpg").write_bytes((root / "cat/1.jpg").read_bytes()[:900])
    (root / "cat/2.jpg").unlink()
    with pytest.raises(ValueError, match=r"sample 5 \(.*cat/1.jpg'\): the file ends after 900"):
        list(feedrate.DataLoader(dataset, 13, num_workers="auto"))
    with pytest.raises(FileNotFoundError, match=r"sample 6 \(.*cat/2.jpg"):
        dataset[6]
    assert len(next(iter(feedrate.DataLoader(dataset, 13, on_error="skip")))[1]) == 11


def test_litter_takes_one_line_and_content_tells_a_bare_image(root, caplog):
    for name in (".ipynb_checkpoints/a.jpg", "cat/._a.jpg", "cat/bare"):
        write_image(root / name)
    (root / "cat/README").write_text("Cats.")
    assert len(feedrate.ImageDataset(root)) == 14
    (line,) = caplog.messages
    assert line.endswith("Passed over .ipynb_checkpoints/, cat/._a.jpg, cat/README.")


def test_boxes_come_ready_for_v2(tmp_path):
    dataset = feedrate.ImageDataset(write_coco(tmp_path), where={"label": "cat"})
    assert dataset.targets == [[2, 1], [2, 1]]
    _, target = dataset[1]
    assert (type(target["boxes"]), target["boxes"].canvas_size) == (
        tv_tensors.BoundingBoxes,
        (60, 80),
    )
    assert (target["boxes"][0].tolist(), target["image_id"]) == ([10, 10, 30, 40], 105)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"label": ["dog", "Ant"]}, [0, 2]),
        ({"Label": "cat", "year": 2020.0}, [1]),
        ({"year": np.array([2019, 2020])}, [0, 1]),
        ({"code": "007"}, [0]),
        (lambda sample: (sample["year"] or 0) > 2019 or sample["path"].startswith("Ant"), [1, 2]),
        ({"label": "dgo"}, "no label 'dgo'. Labels include 'dog'"),
        ({"colour": "red"}, "They have: path, label, year, code"),
        ({"year": 1}, "none of the 3 samples"),
        ("dog", "where must be like"),
    ],
)
def test_where_filters_on_metadata_without_reading(root, where, expected):
    names = ["dog/0.jpg", "cat/0.jpg", "Ant/0.jpg"]
    rows = map(",".join, zip(names, ["dog,2019,007", "cat,2020,7", "Ant,,8"], strict=True))
    (root / "list.csv").write_text("\n".join(["path,label,Year,code", *rows]))
    for name in names:
        (root / name).write_bytes(b"")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            feedrate.ImageDataset(root / "list.csv", where=where)
    else:
        dataset = feedrate.ImageDataset(root / "list.csv", where=where)
        assert dataset.samples == [(str(root / names[at]), 2 - at) for at in expected]


def test_files_of_any_kind(tmp_path):
    for name in ("yes/a.wav", "yes/a.txt", "no/b.WAV", "no/Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert len(feedrate.FileDataset(tmp_path, bytes)) == 3
    clips = feedrate.FileDataset(tmp_path, bytes.decode, str.upper, extensions="wav")
    assert list(clips) == [("NO/B.WAV", 0), ("YES/A.WAV", 1)]
    (tmp_path / "list.csv").write_text("path,label\nyes/a.wav,y\nno/b.WAV,n\n")
    listed = feedrate.FileDataset(tmp_path / "list.csv", int, where={"label": "y"})
    with pytest.raises(ValueError, match=r"sample 0 \(.*yes/a.wav"):
        listed[0]


def test_metadata_is_read_as_people_type_it(root):
    rows = ["path;label;score;split", "cat/0.jpg;a;0,5;Train", "cat/1.jpg;a;NA;train."]
    (root / "list.csv").write_text("\n".join([*rows, "cat/2.jpg;a;1,250;val"]))
    scores = []
    feedrate.ImageDataset(root / "list.csv", where=lambda each: scores.append(each["score"]) or 1)
    assert scores == [0.5, None, 1.25]
    assert len(feedrate.ImageDataset(root / "list.csv", where={"split": "train"})) == 2
    with pytest.raises(TypeError, match=r"failed on the sample .*cat/1\.jpg"):
        feedrate.ImageDataset(root / "list.csv", where=lambda each: each["score"] > 1)
