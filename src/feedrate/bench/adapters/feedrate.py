"""feedrate's ImageDataset under its DataLoader: on the files, on a pack, and on raw pixels."""

import io
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedrate
from feedrate.bench.adapter import Adapter, Settings, Workload


@dataclass
class Cutout:
    side: int

    def __call__(self, image: Any) -> Any:
        pixels, side = image.numpy(), self.side
        room = pixels.shape[1] - side + 1
        top, left = divmod(random.randrange(room * room), room)
        pixels[:, top : top + side, left : left + side] = 0
        return image


def crop_around_boxes(image: Any, target: Any) -> Any:
    """Each edge of the crop falls at random between the boxes and the image's own edge."""
    from torchvision.tv_tensors import BoundingBoxes

    far = np.array(image.shape[:0:-1])
    corners = target["boxes"].numpy().reshape(-1, 2).clip(0, far)
    inner = corners if len(corners) else np.outer([0.25, 0.75], far)
    start = np.minimum(inner.min(0) * np.random.rand(2), far - 1).astype(int)
    end = np.maximum(np.ceil(far - (far - inner.max(0)) * np.random.rand(2)), start + 1).astype(int)
    image = image[:, start[1] : end[1], start[0] : end[0]]
    moved = (corners - start).reshape(-1, 4).astype(np.float32)
    boxes = BoundingBoxes(moved, format="XYXY", canvas_size=image.shape[1:])
    return image, {"boxes": boxes, "labels": target["labels"]}


class Feedrate(Adapter):
    name = "feedrate"
    decoder = "libjpeg-turbo"

    def source(self, data: Workload, folder: Path) -> Any:
        return data.catalog  # In a program of your own, the path of the data.

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        import torch
        from torchvision import transforms
        from torchvision.transforms import v2

        recipe, source = data.recipe, self.source(data, folder)
        if detection := data.task == "detection":
            steps = [v2.PILToTensor(), crop_around_boxes, v2.Resize([recipe.size] * 2)]
            steps += [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
            steps += [v2.Normalize(recipe.mean, recipe.std), v2.ToPureTensor()]
            images = feedrate.ImageDataset(source, transforms=v2.Compose(steps))
        else:
            steps = {
                "none": [],
                "resize": [transforms.Resize([recipe.size] * 2)],
                "random-resized": [transforms.RandomResizedCrop(recipe.size)],
                "centre": [
                    transforms.Resize(recipe.shorter_side),
                    transforms.CenterCrop(recipe.size),
                ],
            }[recipe.crop]
            steps += [transforms.RandomHorizontalFlip()] if recipe.flips else []
            steps += [transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)]
            steps += [Cutout(recipe.cutout)] if recipe.cutout else []
            images = feedrate.ImageDataset(source, transforms.Compose(steps))
        return feedrate.DataLoader(
            images,
            batch_size=data.batch_size,
            shuffle=True,
            num_workers="auto",
            collate_fn=data.collate if detection else None,
            pin_memory=data.gpu,
            persistent_workers=True,
        )

    def queue(self, data: Workload, settings: Settings) -> int:
        return 2 * data.cpus + 2


class Packed(Feedrate):
    name = "feedrate-packed"

    def convert(self, data: Workload, folder: Path) -> None:
        feedrate.pack(data.catalog, folder / "pack", progress=False)

    def source(self, data: Workload, folder: Path) -> Any:
        return folder / "pack"


class Raw(Packed):
    name = "feedrate-raw"
    decoder = "none: raw pixels"

    def unsupported(self, data: Workload) -> str | None:
        sizes = [Image.open(io.BytesIO(data.read(i))).size for i in range(min(len(data), 20))]
        if 3 * np.prod(sizes, axis=1).mean() * len(data) > 8e9:
            return "the sample's decoded pixels would take more than 8 GB"
        return None

    def convert(self, data: Workload, folder: Path) -> None:
        feedrate.pack(data.catalog, folder / "pack", raw=True, progress=False)
