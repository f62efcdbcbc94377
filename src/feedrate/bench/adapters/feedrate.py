"""feedrate's ImageDataset under its DataLoader: on the files, on a pack, and on raw pixels."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedrate
from feedrate.bench.adapter import Adapter, Settings, Workload
from feedrate.bench.raw import too_large_when_decoded


@dataclass
class AroundBoxes:
    """Each edge of the crop falls at random between the boxes and the image's own edge."""

    size: int

    def __call__(self, image: Any, target: Any) -> Any:
        import torch

        far, drawn = np.array(image.size), np.random.rand(5)
        corners = target["boxes"].numpy().reshape(-1, 2).clip(0, far)
        inner = corners if len(corners) else np.outer([0.25, 0.75], far)
        start = np.minimum(inner.min(0) * drawn[:2], far - 1).astype(int)
        end = np.maximum(np.ceil(far - (far - inner.max(0)) * drawn[2:4]), start + 1).astype(int)
        image = image.crop((*start, *end))
        boxes = ((corners - start) * (self.size / (end - start))).reshape(-1, 4)
        if drawn[4] < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes[:, [0, 2]] = self.size - boxes[:, [2, 0]]
        return image, {
            "boxes": torch.tensor(boxes, dtype=torch.float32),
            "labels": target["labels"] - 1,  # The benchmark has no class for the background.
        }


@dataclass
class Epochs:
    """A DistributedSampler has to be told each epoch, as in any training loop."""

    loader: Any
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(next(self.numbers))
        yield from self.loader


class Feedrate(Adapter):
    name = "feedrate"
    decoder = "libjpeg-turbo"
    modules = ("feedrate.datasets.images", "feedrate.loader.dataloader")
    reads_remote = filters = splits_ranks = True

    def source(self, data: Workload, folder: Path) -> Any:
        """In a program of your own, the path or the URL of the data."""
        return data.remote_catalog() if data.remote else data.samples.catalog()

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DistributedSampler
        from torchvision import transforms
        from torchvision.transforms import v2

        recipe, detection = data.recipe, data.task == "detection"
        stretch = transforms.Resize([recipe.size] * 2)
        steps = {
            "none": [],
            "resize": [stretch],
            "around-boxes": [],
            "random-resized": [transforms.RandomResizedCrop(recipe.size)],
            "centre": [transforms.Resize(recipe.shorter_side), transforms.CenterCrop(recipe.size)],
        }[recipe.crop]
        steps += [transforms.RandomHorizontalFlip()] if recipe.flips and not detection else []
        steps += [transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)]
        if share := (recipe.cutout / recipe.size) ** 2:
            steps += [transforms.RandomErasing(1, (share, share), (1, 1))]
        with_boxes = v2.Compose([AroundBoxes(recipe.size), v2.Resize([recipe.size] * 2)])
        images = feedrate.ImageDataset(
            self.source(data, folder),
            transforms.Compose(steps),
            transforms=with_boxes if detection else None,
            where={"label": data.where_labels} if data.where else None,
        )
        split: Any = DistributedSampler(images, drop_last=True) if data.ranks > 1 else None
        loader = feedrate.DataLoader(
            images,
            batch_size=data.batch_size,
            shuffle=not split,
            sampler=split,
            num_workers=(workers := settings.get("num_workers", "auto")),
            collate_fn=data.collate if detection else None,
            pin_memory=data.gpu,
            persistent_workers=workers != 0,
        )
        return Epochs(loader) if split else loader

    def queue(self, data: Workload, settings: Settings) -> int:
        return 2 * data.cpus + 2


class Packed(Feedrate):
    name = "feedrate-packed"

    def convert(self, data: Workload, folder: Path) -> None:
        feedrate.pack(data.samples.catalog(), folder / "pack", progress=False)

    def source(self, data: Workload, folder: Path) -> Any:
        return f"{data.remote.url}/pack" if data.remote else folder / "pack"


class Raw(Packed):
    name = "feedrate-raw"
    decoder = "none: raw pixels"

    def unsupported(self, data: Workload) -> str | None:
        return too_large_when_decoded(data)

    def convert(self, data: Workload, folder: Path) -> None:
        feedrate.pack(data.samples.catalog(), folder / "pack", raw=True, progress=False)
