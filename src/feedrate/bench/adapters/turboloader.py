"""TurboLoader: a tar of JPEGs, which C++ threads decode, crop and normalise into the batch."""

import contextlib
import io
import itertools
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.adapter import Adapter, ImageWorkload, Settings, Space, too_large_when_decoded

_TAR = "data.tar"


def is_fused(data: ImageWorkload) -> bool:
    """Its native pass stretches the whole image, or takes a random crop that it does not report.

    It is bilinear, and refuses further steps, so it does none of the recipes that have a name.
    """
    return not data.recipe.name and data.recipe.crop not in ("centre", "around-boxes")


def as_jpeg(data: ImageWorkload, file: bytes) -> bytes:
    """Encode a file as a JPEG unless it is one. TurboLoader would deliver any other as zeros."""
    with contextlib.suppress(OSError), Image.open(io.BytesIO(file)) as image:
        if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
            data.decode(file).save(encoded := io.BytesIO(), "JPEG", quality=90)
            return encoded.getvalue()
    return file


def load_sample(data: ImageWorkload, index: int) -> Any:
    """Use its decoder with the shared transform, where the native pass will not do.

    Its own bicubic resize, jitter and blur are no quicker than torchvision's.
    """
    import torch
    import turboloader

    file, side = data.read(index), data.recipe.shorter_side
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


def finish(data: ImageWorkload, batch: Any, about: dict[str, Any], flipped: bool) -> Any:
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


def gather(data: ImageWorkload, pixels: Any, indices: list[int]) -> Any:
    """A batch of chosen rows of the raw format, by the kernel that its own loader has."""
    import turboloader

    recipe, count = data.recipe, len(indices)
    whole = np.tile(np.array([0, 0, recipe.size, recipe.size], np.float32), (count, 1))
    flips = np.random.randint(2, size=count, dtype=np.uint8)
    images = np.empty((count, 3, recipe.size, recipe.size), np.float32)
    turboloader.crop_resize_normalize_u8_gather(
        pixels, np.array(indices), whole, flips, images, recipe.mean, recipe.std
    )
    return finish(data, images, {"indices": indices}, flipped=True)


@dataclass
class NativeLoader:
    """Its native loaders split an epoch between ranks and resume one, but take no indices."""

    data: ImageWorkload
    loader: Any
    flipped: bool
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(next(self.numbers))  # Or it would repeat its order and its crops.
        for images, about in self.loader:
            yield finish(self.data, images, about, self.flipped)

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)
        self.numbers = itertools.count(state["epoch"])


@dataclass
class DecodeOnlyLoader:
    """Its random crop needs a local tar. From a URL it only decodes, and the caller transforms."""

    data: ImageWorkload
    loader: Any
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __iter__(self) -> Iterator[Any]:
        import torch

        data = self.data
        self.loader.set_epoch(next(self.numbers))
        for samples in self.loader:
            images = [torch.from_numpy(each["image"]).permute(2, 0, 1) for each in samples]
            targets = [data.target(each["index"]) for each in samples]
            yield data.collate(list(map(data.transform, images, targets)))


@dataclass
class LazyLoader:
    """Making its loader downloads the whole tar, and that belongs to the first epoch."""

    make: Callable[[], Iterable[Any]]
    loader: Iterable[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.loader = self.loader or self.make()
        return iter(self.loader)


@dataclass
class KeyedDataset:
    load: Callable[[Any], Any]
    keys: list[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Any:
        return self.load(self.keys[position])


@dataclass
class MapStyleLoader:
    """Its loader for any dataset takes no sampler, so each epoch is a dataset, in order."""

    load: Callable[[Any], Any]
    sampler: Iterable[Any]
    options: Settings

    def __iter__(self) -> Iterator[Any]:
        from turboloader import MapDataLoader

        yield from MapDataLoader(KeyedDataset(self.load, list(self.sampler)), **self.options)


def read_tar(data: ImageWorkload, tar: str, settings: Settings) -> Iterable[Any]:
    import turboloader

    recipe = data.recipe
    if data.remote and recipe.crop == "random-resized":
        settings |= {"batch_size": data.batch_size, "shuffle": True}
        return DecodeOnlyLoader(data, turboloader.DataLoader(tar, **settings))
    loader = turboloader.DataLoader(
        tar,
        batch_size=data.batch_size,
        shuffle=True,
        seed=data.seed,
        enable_distributed=data.ranks > 1,
        world_rank=data.rank,
        world_size=data.ranks,
        output_format="pytorch",
        image_size=recipe.size,
        train_aug=recipe.crop == "random-resized",
        antialias=True,
        transform=turboloader.Normalize(recipe.mean, recipe.std),
        **settings,
    )
    return NativeLoader(data, loader, flipped=recipe.crop == "random-resized")


class TurboLoader(Adapter[ImageWorkload]):
    name = "turboloader"
    requires = ("turboloader>=2.39,<3",)
    modules = ("turboloader", "turboloader.tbl")
    decoder = "libjpeg-turbo"
    reads_remote = filters = splits_ranks = True

    def unsupported(self, data: ImageWorkload) -> str | None:
        if data.remote and not is_fused(data):
            return "from a URL it reads only a tar, and this recipe uses the files in place"
        return None

    def space(self, data: ImageWorkload) -> Space:
        if data.remote:
            return {"num_workers": [data.cpus, 2 * data.cpus], "prefetch_batches": [4]}
        if not is_fused(data):
            return {"num_workers": self.worker_counts(data), "prefetch_batches": [2, 4]}
        # The native pass has a thread for each CPU. `pin_memory` also makes it reuse its buffers.
        return {"prefetch_batches": [2, 4], "pin_memory": [True] if data.gpu else [False, True]}

    def queue(self, data: ImageWorkload, settings: Settings) -> int:
        return int(settings["prefetch_batches"])

    def uses_processes(self, settings: Settings) -> bool:
        return False  # Its workers are threads.

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        if not is_fused(data):
            return
        with tarfile.open(folder / _TAR, "w") as tar:
            for i in range(len(data)):
                file, member = as_jpeg(data, data.read(i)), tarfile.TarInfo(f"{i:09}.jpg")
                member.size = len(file)
                tar.addfile(member, io.BytesIO(file))

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import torch

        if data.where or not is_fused(data):
            torch.get_num_threads()  # Fixes this thread's count, before the workers lower theirs.
            options = {
                "batch_size": data.batch_size,
                "collate_fn": data.collate,
                "num_workers": settings.get("num_workers", data.cpus),
                "prefetch_batches": settings["prefetch_batches"],
            }
            return MapStyleLoader(partial(load_sample, data), data.sampler(), options)
        if data.remote:
            # Its wheel cannot sign a request to S3, and it tells a format by the end of the URL.
            return LazyLoader(
                partial(read_tar, data, f"{data.remote.signed([_TAR])[0]}#.tar", settings)
            )
        return read_tar(data, str(folder / _TAR), settings)


class TurboLoaderRaw(TurboLoader):
    name = "turboloader-raw"
    decoder = "none: raw pixels"
    reads_remote = False

    def unsupported(self, data: ImageWorkload) -> str | None:
        if data.recipe.is_own:
            return "its raw format stores resized images, and its kernel calls no Python transform"
        if data.recipe.crop not in ("none", "resize"):
            return "its raw format stretches all images to one size, so crops would be other ones"
        return too_large_when_decoded(data)

    def space(self, data: ImageWorkload) -> Space:
        return {"prefetch_batches": [2, 4], "pin_memory": [data.gpu]}  # Here, pinning needs CUDA.

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        from turboloader.tbl import preprocess_to_tbl

        super().convert(data, folder)
        tar, table = folder / _TAR, folder / "data.tbl"
        preprocess_to_tbl(str(tar), str(table), data.recipe.size, num_workers=data.cpus)
        tar.unlink()

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import BatchSampler
        from turboloader.tbl import TblRawImageLoader, open_raw_view

        recipe, table = data.recipe, folder / "data.tbl"
        if data.where:
            # An item is a whole batch, and the kernel has threads of its own.
            batches = BatchSampler(data.sampler(), data.batch_size, drop_last=False)
            options = {
                "batch_size": 1,
                "collate_fn": itemgetter(0),
                "num_workers": 1,
                "prefetch_batches": settings["prefetch_batches"],
            }
            return MapStyleLoader(partial(gather, data, open_raw_view(table)[0]), batches, options)
        settings |= {"mean": recipe.mean, "std": recipe.std, "seed": data.seed}
        settings |= {"world_rank": data.rank, "world_size": data.ranks}
        loader = TblRawImageLoader(table, data.batch_size, hflip_prob=0.5, **settings)
        return NativeLoader(data, loader, flipped=True)
