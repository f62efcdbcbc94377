"""From `DATA` to the images that are benchmarked: which ones, how many, and with which recipe."""

import importlib.util
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.workloads.base import BATCHES_PER_CPU, DataSummary, WorkloadRequest
from feedrate.bench.workloads.images import cifar, masks, noise, recipe
from feedrate.bench.workloads.images.files import BoxTable, ImageFiles, MaskFiles
from feedrate.bench.workloads.selection import DEFAULT_BYTES, choose_files, title_of
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.request import Request
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.target_choice import targets_of
from feedrate.catalog.targets import ClassNumbers, Detections, Targets
from feedrate.catalog.texts import Integers
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError
from feedrate.media.image import pillow
from feedrate.notices import Notice
from feedrate.storage.location import is_url


@dataclass(frozen=True)
class SourceDataset:
    """The whole dataset that `DATA` names, with the recipe and the sizes that suit it."""

    title: str
    targets: Targets
    recipe: recipe.Recipe
    default_samples: int
    batch_size: int

    @property
    def catalog(self) -> Catalog:
        return self.targets.catalog

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes without the background. Only class numbers and boxes have any."""
        if self.recipe.has_masks:
            return ()
        if isinstance(self.targets, Detections):
            return self.targets.classes[1:]
        return self.targets.classes if isinstance(self.targets, ClassNumbers) else ()


def open_images(request: WorkloadRequest) -> SourceDataset:
    """Open `DATA`. A file or folder named `random` or `cifar10` comes before the built-in one."""
    options: Any = dict(request.options)
    size = options.pop("size", None)
    asked = _named_recipe(options.pop("recipe", None), options.pop("validation", False), size)
    if options.pop("transform", None):
        if asked or size:
            raise InputError("--transform is the whole recipe. Leave --recipe and --size out.")
        asked = recipe.for_own_transform()
    reading, data = Request.of(options), request.data or "random"
    path = Path(data).expanduser()
    built_in = None if request.data and path.exists() else data.lower().replace("-", "")

    def dataset(title: str, targets: Targets, steps: recipe.Recipe, least: int) -> SourceDataset:
        has_boxes = isinstance(targets, Detections)
        if asked and has_boxes:
            raise InputError(
                "--recipe, --validation and --transform cannot carry boxes along. "
                "Pass --boxes none to load the images alone."
            )
        batch_size = request.batch_size or (4 if has_boxes else 64)
        epoch = _epoch_samples(least, request.cpus, batch_size)
        return SourceDataset(title, targets, asked or steps, epoch, batch_size)

    if built_in == "random":
        if reading != Request():
            raise InputError("options such as --label and --split need DATA to apply to.")
        steps = recipe.for_random(size)
        fitting = DEFAULT_BYTES // steps.size**2  # A JPEG of noise takes under a byte a pixel.
        usual = min(_epoch_samples(2048, request.cpus, request.batch_size or 64), fitting)
        count = min(request.samples or usual, noise.PAPER_SAMPLES)
        catalog = noise.noise_images(int(count), steps.size).catalog()
        return dataset("RANDOM", targets_of(catalog, reading), steps, 2048)
    if built_in == "cifar10":
        catalog = open_catalog(cifar.downloaded(), reading)
    else:
        location = data if is_url(data) else cifar.from_original_files(path) or data
        catalog = open_catalog(location, reading)
    targets = targets_of(catalog, reading).restricted(np.arange(len(catalog)))
    title = title_of(data, catalog)
    if isinstance(targets, Detections):
        return dataset(title, targets, recipe.for_coco(size), 1024)
    if targets.classes and set(targets.classes) <= set(cifar.CLASSES) and _is_32_pixels(catalog):
        return dataset("CIFAR-10", targets, recipe.for_cifar10(size), 10_240)
    return dataset(title, targets, recipe.for_photos(size), 2048)


def _named_recipe(name: str | None, validation: bool, size: int | None) -> recipe.Recipe | None:
    if validation and name not in (None, "validation"):
        raise InputError("--validation is short for --recipe validation. Give one of them.")
    if (name := "validation" if validation else name) is None:
        return None
    if name not in recipe.NAMED:
        raise InputError(f"there is no recipe {name!r}. Choose from {', '.join(recipe.NAMED)}.")
    found = recipe.named(name, size)
    if found.needs_timm and importlib.util.find_spec("timm") is None:
        raise InputError(
            f"--recipe {name} runs timm's own transforms, and timm is not installed. "
            "Run `pip install timm`. The peers' environments then find it too."
        )
    return found


def _epoch_samples(least: int, cpus: int, batch_size: int) -> int:
    return min(max(least, BATCHES_PER_CPU * cpus * batch_size), noise.PAPER_SAMPLES)


def select(dataset: SourceDataset, request: WorkloadRequest) -> tuple[ImageFiles, DataSummary]:
    """Choose an epoch's images, and decode each once."""
    catalog, has_masks, notices = dataset.catalog, dataset.recipe.has_masks, []
    own_masks = SampleReader(catalog.masks) if has_masks and catalog.masks else None
    if has_masks and not own_masks:
        message = "Generated a mask with three regions for each image."
        notices.append(Notice("catalog", message, "--masks takes the dataset's own."))
    elif not (has_masks or isinstance(dataset.targets, ClassNumbers | Detections)):
        message = "Only classes and boxes are benchmarked, so the images have the label 0."
        notices.append(Notice("catalog", message))

    def inspect(index: int, file: bytes) -> Any:
        with warnings.catch_warnings(action="ignore"), pillow.opened(file) as image:
            image.draft("RGB", (1, 1))  # A JPEG is still read to its end, at an eighth of the size.
            image.load()
        return _target(dataset, index, file, own_masks)

    chosen = choose_files(
        catalog,
        request,
        inspect,
        title=dataset.title,
        noun="image",
        default_samples=dataset.default_samples,
        notices=notices,
    )
    targets, count = chosen.facts, len(chosen.keys)
    repeated = [targets[place % len(targets)] for place in range(count)]
    table: Integers | BoxTable | MaskFiles
    if has_masks:
        table = masks.stored(targets, count, chosen.summary.content, own=own_masks is not None)
    elif isinstance(dataset.targets, Detections):
        table = BoxTable.of(repeated)
    else:
        table = np.array(repeated)
    return ImageFiles(chosen.storage, chosen.keys, dataset.classes, table), chosen.summary


def _target(dataset: SourceDataset, row: int, file: bytes, own_masks: SampleReader | None) -> Any:
    """Return a target as an array. A missing or ignored class becomes class 0."""
    if dataset.recipe.has_masks:
        size = pillow.size_of(file)
        return masks.read_own(own_masks, row, size) if own_masks else np.array(size)
    targets = dataset.targets
    if not isinstance(targets, Detections):
        return np.int64(max(targets[row], 0) if dataset.classes else 0)
    found = targets.in_pixels(row, pillow.size_of(file))
    return np.column_stack([found["boxes"], (found["labels"] - 1).clip(0)]).astype(np.float32)


def _is_32_pixels(catalog: Catalog) -> bool:
    try:
        return Image.open(io.BytesIO(SampleReader(catalog).file(0))).size == (32, 32)
    except (OSError, Image.DecompressionBombError):
        return False
