"""TurboLoader: a tar of JPEGs, which C++ threads decode, crop and normalise into the batch."""

import io
import itertools
import random
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.adapter import Adapter, Settings, Space, Workload
from feedrate.bench.raw import too_large_when_decoded


def is_fused(data: Workload) -> bool:
    """Its native pass stretches the whole image, or takes a random crop that it does not report."""
    return data.recipe.crop not in ("centre", "around-boxes")


def as_jpeg(data: Workload, file: bytes) -> bytes:
    """It would deliver any other file as zeros."""
    with Image.open(io.BytesIO(file)) as image:
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            return file
    data.decode(file).save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()


@dataclass
class Samples:
    """For the other recipes: its threads and its decoder, with the shared transform."""

    data: Workload

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        import torch
        import turboloader

        data, side = self.data, self.data.recipe.shorter_side
        file = data.read(index)
        if torch.get_num_threads() > 1:  # Or each of its threads would start one for every CPU.
            torch.set_num_threads(1)
        try:
            if data.recipe.crop == "centre":
                pixels = turboloader.decode_jpeg_scaled(file, side, side)
            else:
                pixels = turboloader.decode_jpeg(file)
        except RuntimeError:  # It reads only JPEGs, and none in CMYK.
            return data.transform(data.decode(file), data.target(index))
        return data.transform(torch.from_numpy(pixels).permute(2, 0, 1), data.target(index))


def finish(data: Workload, batch: Any, about: dict[str, Any], flipped: bool) -> Any:
    """Add what the native pass lacks: labels, a flip without a crop, and a cutout."""
    import torch

    if about.get("decode_failures"):
        raise RuntimeError("TurboLoader could not decode an image, and gave zeros in its place.")
    recipe, images = data.recipe, np.asarray(batch)
    if not flipped:
        for image in itertools.compress(images, np.random.random(len(images)) < 0.5):
            image[:] = image[:, :, ::-1]
    if side := recipe.cutout:
        corners = np.random.randint(recipe.size - side + 1, size=(len(images), 2))
        for image, (top, left) in zip(images, corners.tolist(), strict=True):
            image[:, top : top + side, left : left + side] = 0
    return torch.from_numpy(images), torch.tensor([data.target(i) for i in about["indices"]])


@dataclass
class Epochs:
    data: Workload
    loader: Any
    flipped: bool
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(next(self.numbers))  # Or it would repeat its order and its crops.
        fused = is_fused(self.data)
        for batch in self.loader:
            yield finish(self.data, batch[0], batch[1], self.flipped) if fused else batch


class TurboLoader(Adapter):
    name = "turboloader"
    requires = ("turboloader>=2.39,<3",)
    decoder = "libjpeg-turbo"

    def space(self, data: Workload) -> Space:
        if not is_fused(data):
            return {"num_workers": self.worker_counts(data), "prefetch_batches": [2, 4]}
        # The native pass has a thread for each CPU. `pin_memory` also makes it reuse its buffers.
        return {"prefetch_batches": [2, 4], "pin_memory": [True] if data.gpu else [False, True]}

    def queue(self, data: Workload, settings: Settings) -> int:
        return int(settings["prefetch_batches"])

    def uses_processes(self, settings: Settings) -> bool:
        return False  # Its workers are threads.

    def convert(self, data: Workload, folder: Path) -> None:
        if not is_fused(data):
            return
        with tarfile.open(folder / "data.tar", "w") as tar:
            for i in range(len(data)):
                file, member = as_jpeg(data, data.read(i)), tarfile.TarInfo(f"{i:09}.jpg")
                member.size = len(file)
                tar.addfile(member, io.BytesIO(file))

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        import torch
        import turboloader

        recipe = data.recipe
        settings |= {"batch_size": data.batch_size, "shuffle": True, "seed": random.getrandbits(30)}
        if is_fused(data):
            loader = turboloader.DataLoader(
                str(folder / "data.tar"),
                output_format="pytorch",
                image_size=recipe.size,
                train_aug=recipe.crop == "random-resized",
                antialias=True,
                transform=turboloader.Normalize(recipe.mean, recipe.std),
                **settings,
            )
        else:
            torch.get_num_threads()  # Fixes this thread's count, before the workers lower theirs.
            loader = turboloader.MapDataLoader(Samples(data), collate_fn=data.collate, **settings)
        return Epochs(data, loader, flipped=recipe.crop == "random-resized")


class Raw(TurboLoader):
    name = "turboloader-raw"
    decoder = "none: raw pixels"

    def unsupported(self, data: Workload) -> str | None:
        if data.recipe.crop not in ("none", "resize"):
            return "its raw format stretches all images to one size, so crops would be other ones"
        return too_large_when_decoded(data)

    def convert(self, data: Workload, folder: Path) -> None:
        from turboloader.tbl import preprocess_to_tbl

        super().convert(data, folder)
        tar, table = folder / "data.tar", folder / "data.tbl"
        preprocess_to_tbl(str(tar), str(table), data.recipe.size, num_workers=data.cpus)
        tar.unlink()

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from turboloader.tbl import TblRawImageLoader

        recipe = data.recipe
        settings |= {"mean": recipe.mean, "std": recipe.std, "seed": random.getrandbits(30)}
        loader = TblRawImageLoader(folder / "data.tbl", data.batch_size, hflip_prob=0.5, **settings)
        return Epochs(data, loader, flipped=True)
