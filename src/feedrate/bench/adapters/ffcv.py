"""FFCV: one file of images that it encodes again, and a pipeline that Numba compiles."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedrate.bench.adapter import (
    Adapter,
    ImageWorkload,
    Settings,
    Space,
    decoded_bytes,
    too_large_when_decoded,
)


@dataclass
class DecodedImages:
    data: ImageWorkload

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.data.decode(self.data.read(index)), self.data.target(index)


class FFCV(Adapter[ImageWorkload]):
    name = "ffcv"
    requires = ("ffcv==1.0.2", "numba", "opencv-python-headless")
    modules = ("ffcv", "ffcv.transforms", "ffcv.fields.decoders")
    system_packages = ("g++", "pkg-config", "libopencv-dev", "libturbojpeg0-dev")
    install_hint = (
        "FFCV compiles against OpenCV and libjpeg-turbo. On Debian or Ubuntu: "
        f"apt install {' '.join(system_packages)}"
    )
    decoder = "libjpeg-turbo"
    filters = splits_ranks = True
    write_mode = "jpg"

    def unsupported(self, data: ImageWorkload) -> str | None:
        if data.recipe.is_own:
            return "it compiles operations of its own, and cannot call a Python transform"
        if data.task == "detection":
            return "each field has a pipeline of its own, so boxes cannot follow a crop or a flip"
        if data.task == "segmentation":
            return "each field has a pipeline of its own, so a mask cannot follow a crop or a flip"
        if any(view.rand_augment for view in data.recipe.views):
            return "it has no RandAugment, and lacks most of its operations"
        if any(view.strengths[3] or view.grey or view.blur for view in data.recipe.views):
            return "it has no operations for hue, grey or blur"
        return None

    def space(self, data: ImageWorkload) -> Space:
        return {"num_workers": self.worker_counts(data), "batches_ahead": [3]}

    def queue(self, data: ImageWorkload, settings: Settings) -> int:
        return int(settings["batches_ahead"])

    def uses_processes(self, settings: Settings) -> bool:
        return False  # Its workers are threads.

    def room(self, data: ImageWorkload, index: int) -> int:
        return 4 * Path(data.path(index)).stat().st_size

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        from ffcv.fields import IntField, RGBImageField
        from ffcv.writer import DatasetWriter

        # It cannot keep a JPEG as it is. A page has to hold the largest image once encoded again.
        fields = {"image": RGBImageField(self.write_mode, jpeg_quality=90), "label": IntField()}
        page_size = 1 << max(23, max(self.room(data, i) for i in range(len(data))).bit_length())
        writer = DatasetWriter(str(folder / "data.beton"), fields, page_size, data.cpus)
        writer.from_indexed_dataset(DecodedImages(data))

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from ffcv import transforms
        from ffcv.fields import decoders
        from ffcv.loader import Loader, OrderOption

        recipe = data.recipe
        size, mean, std = (recipe.size,) * 2, np.array(recipe.mean), np.array(recipe.std)
        decoder = {
            "none": decoders.SimpleRGBImageDecoder(),
            "resize": decoders.CenterCropRGBImageDecoder(size, ratio=1),
            "random-resized": decoders.RandomResizedCropRGBImageDecoder(size),
            "centre": decoders.CenterCropRGBImageDecoder(size, recipe.size / recipe.shorter_side),
        }[recipe.crop]
        image = [decoder, transforms.RandomHorizontalFlip()] if recipe.flips else [decoder]
        for view in recipe.views:  # Only timm's jitter gets past `unsupported`.
            image += [
                transforms.RandomBrightness(view.strengths[0], view.jitter),
                transforms.RandomContrast(view.strengths[1], view.jitter),
                transforms.RandomSaturation(view.strengths[2], view.jitter),
            ]
        if recipe.cutout:
            image.append(transforms.Cutout(recipe.cutout, tuple(round(255 * m) for m in mean)))
        image += [
            transforms.NormalizeImage(255 * mean, 255 * std, np.float32),
            transforms.ToTensor(),
            transforms.ToTorchImage(),
        ]
        label = [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)]
        loader: Iterable[Any] = Loader(
            str(folder / "data.beton"),
            batch_size=data.batch_size,
            order=OrderOption.RANDOM,
            # Its `filter` finds the same indices, but compiles and runs a second loader for them.
            indices=np.array(data.kept(), np.uint64) if data.where else None,
            distributed=data.ranks > 1,
            seed=data.seed,
            os_cache=True,
            drop_last=False,
            pipelines={"image": image, "label": label},
            **settings,
        )
        return loader


class FFCVRaw(FFCV):
    name = "ffcv-raw"
    decoder = "none: raw pixels"
    write_mode = "raw"

    def unsupported(self, data: ImageWorkload) -> str | None:
        return super().unsupported(data) or too_large_when_decoded(data)

    def room(self, data: ImageWorkload, index: int) -> int:
        return decoded_bytes(data, index)
