"""The sheet of samples shows what the dataset gave, in the right place."""

import base64
import io
from dataclasses import astuple

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedrate
from feedrate.checks.previews import Previewer
from feedrate.checks.result import Checked
from feedrate.errors import InputError
from feedrate.report.json_format import from_json, to_json
from feedrate.report.views import page

MARKUP = '"><script>alert(1)</script>猫'
GREY = torch.full((3, 40, 80), 0.5)
CORNERS = [[20.0, 10.0, 60.0, 30.0]]


def preview(sample):
    (made,) = Previewer(1).take([sample], batched=True)
    return made


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.jpeg)))).astype(int)


class Objects(Dataset):
    def __init__(self):
        self.classes = ["background", MARKUP]
        self.steps = v2.Compose([v2.RandomHorizontalFlip(1), v2.Normalize([0.6] * 3, [0.2] * 3)])

    def __len__(self):
        return 6

    def __getitem__(self, index):
        masks = torch.zeros(1, 40, 80, dtype=torch.uint8)
        masks[..., :20] = 1
        boxes = tv_tensors.BoundingBoxes([[0, 0, 20, 40]], format="XYXY", canvas_size=(40, 80))
        target = {"boxes": boxes, "labels": torch.tensor([1]), "masks": tv_tensors.Mask(masks)}
        return self.steps(GREY, target | {MARKUP: f"{MARKUP}{index}"})


def test_the_page_shows_augmented_samples_and_keeps_text_as_text():
    checked = feedrate.check(DataLoader(Objects(), 2, collate_fn=list), previews=5, progress=False)
    assert from_json(to_json(checked), Checked) == checked
    (picture,) = checked.previews[0].pictures
    assert astuple(*picture.boxes) == (0.75, 0, 0.25, 1, MARKUP)
    shown = pixels(picture)
    assert np.allclose(shown[50, 50], 128, atol=3)  # The normalization is undone.
    assert shown[50, 200, 0] > shown[50, 200, 1] + 60  # The mask has been flipped to the right.
    html = BeautifulSoup(page(checked), "html.parser")
    assert (len(html.select("figure img")), html.select("script")) == (5, [])
    assert html.select_one(".box").text == MARKUP
    assert "left: 75.00%" in html.select_one(".box")["style"]
    assert f"{MARKUP}4" in html.select("figcaption")[4].text


def test_no_sample_is_kept_unasked():
    assert feedrate.check(DataLoader([GREY]), progress=False).previews == ()
    with pytest.raises(InputError, match="previews must be"):
        feedrate.check(DataLoader([GREY]), previews=-1)


@pytest.mark.parametrize(
    "target",
    [
        {"boxes": torch.tensor(CORNERS)},
        {"bboxes": CORNERS},
        {"bboxes": np.array([[0.25, 0.25, 0.75, 0.75]])},
        [{"bbox": [20, 10, 40, 20], "category_id": 3}],
        tv_tensors.BoundingBoxes([[40, 20, 40, 20]], format="CXCYWH", canvas_size=(40, 80)),
    ],
)
def test_boxes_in_each_format(target):
    (box,) = preview((GREY, target)).pictures[0].boxes
    assert astuple(box)[:4] == (0.25, 0.25, 0.5, 0.5)


def test_targets_that_a_crop_left_behind_are_pointed_out():
    sample = {"mask": torch.ones(40, 80), "image": GREY[..., :40], "boxes": CORNERS}
    words = dict(preview(sample).fields)
    assert "not of its image's size" in words["mask"]
    assert "1 past the edge" in words["boxes"]


@pytest.mark.parametrize(
    ("sample", "pictures"),
    [
        ((Image.new("CMYK", (9, 9)), Image.new("P", (9, 9))), 1),
        ({"image": np.zeros((9, 9, 3), np.uint8)}, 1),
        (([GREY, GREY.bfloat16()], 0), 2),
        ((torch.rand(1, 9, 9), torch.rand(1, 9, 9)), 2),
        ((torch.rand(16, 3, 9, 9), 0), 3),
        (torch.full((64, 100), float("nan")), 1),
        ((GREY, {"boxes": torch.zeros(0, 4), "masks": torch.zeros(0, 40, 80)}), 1),
        ({"input_ids": list(range(500)), "text": "long " * 500}, 0),
        ((torch.rand(1, 16_000), None), 1),
        ((np.full((8000, 2), -300, np.int16), torch.zeros(16, 9, 9, 3).byte()), 4),
        ({"audio": torch.full((4000,), float("inf")), "video": torch.rand(3, 16, 9, 9)}, 4),
        ({"input_ids": np.arange(4000, dtype=np.int16), "embedding": torch.rand(768)}, 0),
    ],
)
def test_samples_of_every_kind(sample, pictures):
    made = preview(sample)
    assert len(made.pictures) == pictures
    assert all(name != "cannot be shown" and len(words) < 310 for name, words in made.fields)


def test_a_waveform_is_plotted_a_channel_to_a_row():
    stereo = torch.zeros(2, 24_000)
    stereo[1, 12_000:] = 0.5 * torch.arange(12_000.0).sin()
    (made,) = Previewer(1, sample_rate=16_000).take([(stereo, 3)], batched=True)
    assert dict(made.fields)["[0]"] == "float32 [2, 24000], 1.50 s at 16,000 Hz, peak 0.5"
    is_drawn = pixels(*made.pictures)[..., 0] < 128
    assert [is_drawn[10, 200], is_drawn[66, 20], is_drawn[66, 200]] == [False, False, True]
    assert dict(preview(torch.zeros(8000)).fields)["sample"].endswith("silent")


def test_what_a_dataset_has_batched_itself_is_taken_apart():
    made = Previewer(3).take([(torch.rand(8, 3, 9, 9), np.arange(8))], batched=False)
    assert [dict(each.fields)["[1]"] for each in made] == ["0", "1", "2"]
    made = Previewer(2).take([(torch.rand(8, 16, 3, 9, 9), np.arange(8))], batched=False)
    assert [len(each.pictures) for each in made] == [3, 3]
