"""Any folder of real images, named by FEEDRATE_TEST_IMAGES, against torchvision on Pillow."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import feedrate

FOLDERS = [each for each in os.environ.get("FEEDRATE_TEST_IMAGES", "").split(os.pathsep) if each]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("folder", FOLDERS)
def test_real_images_give_pillows_pixels_plain_and_packed(folder, tmp_path):
    steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])
    plain, packed = map(feedrate.ImageDataset, (folder, feedrate.pack(folder, tmp_path / "pack")))
    assert len(plain) == len(packed) == sum(len(files) for _, _, files in os.walk(folder))
    for index, (path, _) in enumerate(plain.samples):
        with Image.open(path) as stored:
            is_deep = stored.mode == "I;16"  # `convert` would clip it to white.
            high = (
                Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8)) if is_deep else stored
            )
            image = high.convert("RGB")
        torch.manual_seed(index)
        expected = steps(image).int()
        for dataset in (plain, packed):
            dataset.transform = None
            assert np.array_equal(dataset[index][0], image), path
            dataset.transform = steps
            torch.manual_seed(index)
            assert (dataset[index][0] - expected).abs().max() <= 1, path
