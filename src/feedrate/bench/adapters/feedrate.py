"""feedrate's ImageDataset under its DataLoader: on the files, on a pack, and on raw pixels."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import feedrate
from feedrate.bench.adapter import Adapter, Settings, Workload


@dataclass
class Cutout:
    side: int

    def __call__(self, image: Any) -> Any:
        pixels = image.numpy()
        top, left = (int(random.random() * (each - self.side + 1)) for each in pixels.shape[1:])
        pixels[:, top : top + self.side, left : left + self.side] = 0
        return image


@dataclass
class WithBoxes:
    data: Workload

    def __call__(self, image: Any, target: Any) -> Any:
        rows = zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)
        return self.data.transform(image, [[*box, label] for box, label in rows])


class Feedrate(Adapter):
    name = "feedrate"
    decoder = "libjpeg-turbo"

    def source(self, data: Workload, folder: Path) -> Any:
        return data.catalog  # In a program of your own, the path of the data.

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torchvision import transforms
        from torchvision.transforms import v2

        recipe, source = data.recipe, self.source(data, folder)
        if detection := data.task == "detection":
            together = v2.Compose([v2.PILToTensor(), WithBoxes(data)])
            images = feedrate.ImageDataset(source, transforms=together)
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

    def convert(self, data: Workload, folder: Path) -> None:
        feedrate.pack(data.catalog, folder / "pack", raw=True, progress=False)
