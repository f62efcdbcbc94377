"""The image workload, and the two variants of it whose samples show their own index."""

import io
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
from PIL import Image

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import ModelInfo, TrainingStep, Workload, WorkloadRequest
from feedrate.bench.workloads.images import marked
from feedrate.bench.workloads.images.files import BoxTable, ImageFiles
from feedrate.bench.workloads.images.recipe import Recipe, for_coco
from feedrate.bench.workloads.images.selection import open_images, select
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import any_in_row
from feedrate.catalog.request import SourceOptions
from feedrate.catalog.texts import Integers, Texts
from feedrate.storage.local import LocalStorage
from feedrate.storage.remote import RemoteStorage

if TYPE_CHECKING:
    import torch

    from feedrate.bench.workloads.images.transforms import RecipeTransform

ImageTarget = int | list[list[float]]
"""A class number; or for detection, a row of left, top, right, bottom and class for each box."""
Variant = TypeVar("Variant", bound="ImageWorkload")

_PAPER_FILTERS = (("pizza", "couch", "cat"), ("dog", "truck"), ("0", "13"))
_BAD_SAMPLE = 123


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageWorkload(Workload):
    """Image files with a class or with boxes, and a recipe that crops, flips and normalises them.

    A batch is a pair. The first is a float32 tensor of shape `(batch, 3, size, size)`. The second
    is an int64 tensor of labels, or for detection a list with `{"boxes", "labels"}` for each image.

    Example:
        ```python
        def load(data: ImageWorkload, index: int):
            return data.transform(data.decode(data.read(index)), data.target(index))
        ```
    """

    name = "images"
    kinds = ("images", "dataset")
    option_names = ("size", "validation", *SourceOptions.__optional_keys__)
    modules = tuple(f"{__package__}.{each}" for each in ("transforms", "models", "verification"))

    samples: ImageFiles
    recipe: Recipe

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        dataset = open_images(request)
        samples, summary = select(dataset, request)
        return cls(
            summary=summary, recipe=dataset.recipe, batch_size=dataset.batch_size, samples=samples
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> "tuple[torch.Tensor, Any]":
        return self.transform(self.decode(self.read(index)), self.target(index))

    @property
    def task(self) -> Literal["classification", "detection"]:
        return "detection" if isinstance(self.samples.targets, BoxTable) else "classification"

    # What an adapter for images uses.

    def read(self, index: int) -> bytes:
        """Return the bytes of an image's file."""
        return self.samples.storage.read(self.samples.keys[index])

    def path(self, index: int) -> str:
        """Return the local path of an image's file."""
        return self.samples.storage.locate(self.samples.keys[index])

    def target(self, index: int) -> ImageTarget:
        """Return a class number, or a list of `[left, top, right, bottom, class]`."""
        target: ImageTarget = self.samples.targets[index].tolist()
        return target

    def decode(self, file: bytes) -> Image.Image:
        """Decode a file into an RGB Pillow image."""
        image = Image.open(io.BytesIO(file))
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")

    def transform(self, image: Any, target: Any) -> "tuple[torch.Tensor, Any]":
        """Apply the recipe to a Pillow image or a uint8 tensor, and to its target."""
        return self._transform(image, target)

    def collate(self, samples: "list[tuple[torch.Tensor, Any]]") -> "tuple[torch.Tensor, Any]":
        from feedrate.bench.workloads.images.transforms import collate

        return collate(samples)

    def keeps(self, target: ImageTarget) -> bool:
        """Whether a sample passes the filter. For detection, one of its boxes has to."""
        if not self.where:
            return True
        if self.task == "classification":
            return target in self.where
        return any(int(row[4]) in self.where for row in np.reshape(target, (-1, 5)))

    def kept(self) -> list[int]:
        if self.where and isinstance(boxes := self.samples.targets, BoxTable):
            matches = any_in_row(np.isin(boxes.rows[:, 4], self.where), boxes.offsets)
            return list(np.flatnonzero(matches).tolist())
        return super().kept()

    def object_name(self, index: int) -> str:
        """Return a sample's name under `remote.url`."""
        suffix = PurePosixPath(self.samples.keys[index]).suffix
        return f"{index:09}{suffix if suffix[1:].isalnum() and suffix.isascii() else ''}"

    def remote_catalog(self) -> Catalog:
        """Return a catalog of the samples under `remote.url`, listed as opening a URL would."""
        assert self.remote
        storage = RemoteStorage(f"{self.remote.url}/", {})
        storage.entries()
        storage.inventory.freeze()
        names = Texts.of(map(self.object_name, range(len(self))))
        return replace(self.samples.catalog(), storage=storage, keys=names)

    # What the benchmark uses.

    def batch_length(self, batch: Any) -> int:
        return len(batch[0] if isinstance(batch, tuple | list) else batch)

    @cached_property
    def batch_bytes(self) -> int:
        return self.batch_size * 3 * self.recipe.size**2 * 4

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (1, 2, 4) if self.task == "detection" else (16, 64, 128)

    def check_batch(self, batch: Any) -> None:
        from feedrate.bench.workloads.images.verification import check_batch

        check_batch(batch, self)

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.images.verification import verify_real

        return verify_real(loader, self, map(self.target, self.kept()))

    def marked(self) -> "MarkedImages":
        where = marked.WHERE if self.where else ()
        return self._variant(MarkedImages, samples=marked.marked_files(self.recipe), where=where)

    @property
    def model(self) -> ModelInfo:
        scale = max((self.recipe.size / 224) ** 2, 0.1)  # The times are for 224 pixels.
        if self.task == "detection":
            return ModelInfo("fasterrcnn", "Faster R-CNN", 10 * scale)
        return ModelInfo("resnet18", "ResNet-18", 0.15 * scale)

    def training_step(self, device: str) -> TrainingStep:
        from feedrate.bench.workloads.images.models import FasterRCNNStep, ResNet18Step

        if self.task == "detection":
            return FasterRCNNStep(len(self.classes), self.recipe.size, device)
        return ResNet18Step(len(self.classes), device)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.samples.classes

    def labels(self) -> Integers:
        assert not isinstance(self.samples.targets, BoxTable)
        return self.samples.targets

    @property
    def usual_filter(self) -> tuple[str, ...]:
        fitting = (labels for labels in _PAPER_FILTERS if set(labels) <= set(self.classes))
        return next(fitting, super().usual_filter)

    def sorted_by_class(self) -> "SortedImages | None":
        if self.task == "detection":
            return None
        labels = self.labels()
        order = np.argsort(labels, kind="stable")
        names = tuple(f"{labels[index]}/{position}" for position, index in enumerate(order))
        keys, positions = self.samples.keys.take(order), np.arange(len(order))
        samples = replace(self.samples, keys=keys, classes=names, targets=positions)
        return self._variant(SortedImages, samples=samples)

    def files(self) -> dict[str, str]:
        # A sample that is repeated to fill an epoch is another object each time.
        return {self.object_name(index): self.path(index) for index in range(len(self))}

    def state(self) -> dict[str, Any]:
        state = super().state()
        state |= state.pop("samples").state()
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        rest = {name: value for name, value in state.items() if name not in ImageFiles.STATE}
        return super().from_state(rest | {"samples": ImageFiles.from_state(state)})

    @cached_property
    def _transform(self) -> "RecipeTransform":
        from feedrate.bench.workloads.images.transforms import RecipeTransform

        return RecipeTransform(self.recipe)

    def _variant(self, variant: type[Variant], **changes: Any) -> Variant:
        return variant(**Workload.state(self) | changes)


class MarkedImages(ImageWorkload):
    """Generated images whose pixels show their index, their crop and their flip."""

    def identify(self, batch: Any) -> Sequence[int]:
        from feedrate.bench.workloads.images.verification import read_marks

        return list(read_marks(batch, self.recipe).ids.tolist())

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.images.verification import verify_marked

        return verify_marked(loader, self)

    def with_structured_targets(self) -> "MarkedImages":
        return replace(self, recipe=for_coco(None)).marked()

    def with_bad_sample(self, folder: Path) -> tuple[Workload, str]:
        """Cut a JPEG off inside its header, so that no decoder can make an image of it."""
        shutil.copytree(self.samples.storage.locate(""), folder)
        os.truncate(folder / (name := self.samples.keys[_BAD_SAMPLE]), 100)
        return replace(self, samples=replace(self.samples, storage=LocalStorage(str(folder)))), name


class SortedImages(ImageWorkload):
    """Images that are stored class by class, each with its own index as its target.

    Every image thus has a class of its own, whose name is "true class/index".
    """

    def identify(self, batch: Any) -> Sequence[int]:
        return list(batch[1].tolist())

    def labels(self) -> Integers:
        return np.array([int(name.partition("/")[0]) for name in self.classes])
