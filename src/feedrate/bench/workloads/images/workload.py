"""The image workload, and the variants of it whose samples show their own index."""

import base64
import io
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from PIL import Image

from feedrate.bench.result import Fault
from feedrate.bench.workloads.arrow import ArrowWorkload
from feedrate.bench.workloads.base import ModelInfo, TrainingStep, Workload, WorkloadRequest
from feedrate.bench.workloads.images import marked, ramps, striped
from feedrate.bench.workloads.images.arrow import file_and_target, image_rows
from feedrate.bench.workloads.images.files import BoxTable, ImageFiles, MaskFiles
from feedrate.bench.workloads.images.recipe import (
    Output,
    Recipe,
    for_coco,
    for_own_transform,
    named,
)
from feedrate.bench.workloads.images.selection import open_images, select
from feedrate.bench.workloads.own import snapshot
from feedrate.bench.workloads.own.child import call_in_child
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import any_in_row
from feedrate.catalog.request import SourceOptions
from feedrate.catalog.texts import Integers, Texts
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import digest

ImageTarget = int | list[list[float]] | str
"""A class number; a row of left, top, right, bottom and class for each box; or a mask's file."""
Variant = TypeVar("Variant", bound="ImageWorkload")

_PAPER_FILTERS = (("pizza", "couch", "cat"), ("dog", "truck"), ("0", "13"))
_BAD_SAMPLE = 123


@dataclass(frozen=True)
class OwnSteps:
    """The user's own transform, as far as the supervising process knows it."""

    address: str
    """Of the store that has it."""
    libraries: tuple[str, ...]
    outputs: tuple[Output, ...]
    marked_outputs: tuple[Output, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageWorkload(ArrowWorkload):
    """Image files with a class, boxes or a mask, and a recipe that augments and normalises them.

    A batch is a pair. The first is a float32 tensor of shape `(batch, 3, size, size)`, or a list
    with one for each view. The second is an int64 tensor of labels. For detection it is a list with
    `{"boxes", "labels"}` for each image, and for segmentation a uint8 tensor of masks.

    Example:
        ```python
        def load(data: ImageWorkload, index: int):
            return data.transform(data.decode(data.read(index)), data.target(index))
        ```
    """

    name = "images"
    decoder = "Pillow"
    kinds: ClassVar[Sequence[str]] = ("images", "arrow", "dataset")
    option_names = ("size", "recipe", "validation", "transform", *SourceOptions.__optional_keys__)

    samples: ImageFiles
    recipe: Recipe
    own: OwnSteps | None = None

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        dataset = open_images(request)
        samples, summary = select(dataset, request)
        data = cls(
            summary=summary, recipe=dataset.recipe, batch_size=dataset.batch_size, samples=samples
        )
        return data._with_own_transform(request) if data.recipe.is_own else data

    @property
    def modules(self) -> list[str]:
        ours = ("transforms", "models", "verification", "view_verification", "own_transform")
        theirs = self.own.libraries if self.own else ["timm.data"] * self.recipe.needs_timm
        return [*(f"{__package__}.{each}" for each in ours), *theirs]

    def environ(self) -> dict[str, str]:
        return snapshot.environ(self.own.address) if self.own else {}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.transform(self.decode(self.read(index)), self.target(index))

    @property
    def task(self) -> Literal["classification", "detection", "segmentation"]:
        if isinstance(self.samples.targets, MaskFiles):
            return "segmentation"
        return "detection" if isinstance(self.samples.targets, BoxTable) else "classification"

    # What an adapter for images uses.

    def read(self, index: int) -> bytes:
        """Return the bytes of an image's file."""
        return self.samples.storage.read(self.samples.keys[index])

    def path(self, index: int) -> str:
        """Return the local path of an image's file."""
        return self.samples.storage.locate(self.samples.keys[index])

    def target(self, index: int) -> ImageTarget:
        """Return a class number, a list of `[left, top, right, bottom, class]`, or a mask's PNG.

        The PNG is in base64, so that any format that can hold JSON can hold any target.
        """
        if isinstance(self.samples.targets, MaskFiles):
            return base64.b64encode(Path(self.mask_path(index)).read_bytes()).decode()
        target: ImageTarget = self.samples.targets[index].tolist()
        return target

    def mask_path(self, index: int) -> str:
        """Return the local path of an image's mask, which is an 8-bit grey PNG."""
        assert isinstance(self.samples.targets, MaskFiles)
        return self.samples.targets.path(index)

    def decode(self, file: bytes) -> Image.Image:
        """Decode a file into an RGB Pillow image."""
        image = Image.open(io.BytesIO(file))
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")

    def transform(self, image: Any, target: Any) -> tuple[Any, Any]:
        """Apply the recipe to a Pillow image or a uint8 tensor, and to its target."""
        return self._transform(image, target)

    def reference_transform(self) -> Any:
        """Return a recipe that has a `name` as torchvision's or timm's own steps.

        With several views it is a list. For segmentation it takes an image and its mask.
        """
        from feedrate.bench.workloads.images.reference import reference_transform

        return snapshot.restore(self.own.address) if self.own else reference_transform(self.recipe)

    def collate(self, samples: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        from feedrate.bench.workloads.images.transforms import collate

        return collate(samples)

    def to_arrow(self, indices: range) -> Any:
        files, targets = list(map(self.read, indices)), list(map(self.target, indices))
        return image_rows(files, targets, self.task, self.classes)

    def from_arrow(self, rows: Any) -> tuple[Any, Any]:
        stored = map(file_and_target, rows.to_pylist())
        return self.collate([self.transform(self.decode(file), target) for file, target in stored])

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

    def mask_object_name(self, index: int) -> str:
        """Return the name of a sample's mask under `remote.url`."""
        return f"masks/{index:09}.png"

    def remote_catalog(self) -> Catalog:
        """Return a catalog of the samples under `remote.url`, listed as opening a URL would."""
        assert self.remote
        storage = self.remote.storage()
        names = Texts.of(map(self.object_name, range(len(self))))
        catalog = replace(self.samples.catalog(), storage=storage, keys=names)
        if catalog.masks is None:
            return catalog
        masks = Catalog(storage, Texts.of(map(self.mask_object_name, range(len(self)))))
        return replace(catalog, masks=masks)

    # What the benchmark uses.

    def batch_length(self, batch: Any) -> int:
        while isinstance(batch, tuple | list) and batch:
            batch = batch[0]
        return len(batch)

    @cached_property
    def batch_bytes(self) -> int:
        if self.own:
            return self.batch_size * 4 * sum(math.prod(each.shape) for each in self.own.outputs)
        pixel_bytes = 3 * 4 + self.recipe.has_masks
        return self.batch_size * pixel_bytes * sum(size**2 for size in self.recipe.sizes)

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (1, 2, 4) if self.task == "detection" else (16, 64, 128)

    def check_batch(self, batch: Any) -> None:
        from feedrate.bench.workloads.images import own_transform, verification

        if self.own:
            own_transform.check_batch(batch, self.own.outputs)
        else:
            verification.check_batch(batch, self)

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.images.verification import verify_real, verify_real_masks

        if self.task == "segmentation":
            return verify_real_masks(loader, self, map(self.mask_path, self.kept()))
        return verify_real(loader, self, map(self.target, self.kept()))

    def marked(self) -> "MarkedImages":
        summary = replace(self.summary, content=digest("marked", self.parquet))
        kept = np.isin(marked.label_of(np.arange(striped.COUNT)), marked.WHERE)
        by_index = tuple(np.flatnonzero(kept).tolist()) if self.where else ()
        if self.own:
            own = replace(self.own, outputs=self.own.marked_outputs)
            files = ramps.ramp_files(self.recipe.size)
            return self._variant(
                RampImages, summary=summary, samples=files, own=own, where=by_index
            )
        if self.recipe.views:
            return self._variant(
                StripedImages,
                summary=summary,
                samples=striped.striped_files(),
                recipe=named(self.recipe.name),  # At a smaller --size, the stripes would merge.
                where=by_index,
            )
        where = marked.WHERE if self.where else ()
        samples = marked.marked_files(self.recipe)
        return self._variant(MarkedImages, summary=summary, samples=samples, where=where)

    @property
    def model(self) -> ModelInfo | None:
        if self.recipe.has_masks or self.recipe.has_several_views:
            return None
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
        assert isinstance(self.samples.targets, np.ndarray)
        return self.samples.targets

    @property
    def usual_filter(self) -> tuple[str, ...]:
        fitting = (labels for labels in _PAPER_FILTERS if set(labels) <= set(self.classes))
        return next(fitting, super().usual_filter)

    def sorted_by_class(self) -> "SortedImages | None":
        if self.task != "classification" or len(self.classes) < 2:
            return None
        labels = self.labels()
        order = np.argsort(labels, kind="stable")
        names = tuple(f"{labels[index]}/{position}" for position, index in enumerate(order))
        keys, positions = self.samples.keys.take(order), np.arange(len(order))
        samples = replace(self.samples, keys=keys, classes=names, targets=positions)
        return self._variant(SortedImages, samples=samples)

    def files(self) -> dict[str, str]:
        # A sample that is repeated to fill an epoch is another object each time.
        images = {self.object_name(index): self.path(index) for index in range(len(self))}
        masked = range(len(self) * self.recipe.has_masks)
        return images | {self.mask_object_name(index): self.mask_path(index) for index in masked}

    def state(self) -> dict[str, Any]:
        state = super().state()
        state |= state.pop("samples").state()
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        rest = {name: value for name, value in state.items() if name not in ImageFiles.STATE}
        data = super().from_state(rest | {"samples": ImageFiles.from_state(state)})
        if data.own:
            snapshot.restore(data.own.address)  # Now, before any clock starts.
        return data

    def _with_own_transform(self, request: WorkloadRequest) -> Self:
        address, libraries = request.options["transform"]
        paths = [self.path(index) for index in range(min(len(self), 8))]
        outputs, marked_outputs, side = call_in_child(
            f"{__package__}.own_transform:probe_outputs",
            {"address": address, "paths": paths},
            tuple[tuple[Output, ...], tuple[Output, ...], int],
            "your transform",
            request.timeout_seconds,
        )
        own = OwnSteps(address, libraries, outputs, marked_outputs)
        return replace(self, recipe=for_own_transform(side, outputs), own=own)

    @cached_property
    def _transform(self) -> Callable[[Any, Any], tuple[Any, Any]]:
        from feedrate.bench.workloads.images.own_transform import OwnTransform
        from feedrate.bench.workloads.images.transforms import PublishedTransform, RecipeTransform

        if self.own:
            return OwnTransform(self.own.address)
        return PublishedTransform(self.recipe) if self.recipe.name else RecipeTransform(self.recipe)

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
        return replace(self, recipe=for_coco(None), own=None).marked()

    def with_bad_sample(self, folder: Path) -> tuple[Workload, str]:
        """Cut a JPEG off inside its header, so that no decoder can make an image of it."""
        shutil.copytree(self.samples.storage.locate(""), folder)
        os.truncate(folder / (name := self.samples.keys[_BAD_SAMPLE]), 100)
        return replace(self, samples=replace(self.samples, storage=LocalStorage(str(folder)))), name


class StripedImages(MarkedImages):
    """Generated images for recipes that change colours. Each has its index as its label."""

    def identify(self, batch: Any) -> Sequence[int]:
        return list(batch[1].tolist())

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.images.view_verification import verify_views

        return verify_views(loader, self)


class RampImages(StripedImages):
    """Generated images for the user's own transform."""

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.images import own_transform

        assert self.own
        return own_transform.verify(loader, self, self.own.address)


class SortedImages(ImageWorkload):
    """Images that are stored class by class, each with its own index as its target.

    Every image thus has a class of its own, whose name is "true class/index".
    """

    def identify(self, batch: Any) -> Sequence[int]:
        return list(batch[1].tolist())

    def labels(self) -> Integers:
        return np.array([int(name.partition("/")[0]) for name in self.classes])
