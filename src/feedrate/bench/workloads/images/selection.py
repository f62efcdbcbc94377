"""From `DATA` to the samples that are benchmarked: which ones, how many, and with which recipe."""

import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.workloads.images import cifar, recipe
from feedrate.bench.workloads.images import noise as generated
from feedrate.bench.workloads.images.files import BoxTable, ImageFiles, as_files
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.request import Request
from feedrate.catalog.skipping import MAX_SKIPPED_SHARE, allowed_skips
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.targets import ClassNumbers, Detections, Targets, targets_of
from feedrate.catalog.texts import Integers
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError, Outage, RunError
from feedrate.media.image import pillow
from feedrate.notices import Notice
from feedrate.storage.location import is_url
from feedrate.units import format_bytes, format_count

BATCHES_PER_CPU = 16
"""In an epoch. With fewer, it would be little more than the workers' prefetch queue."""
_DEFAULT_BYTES = 2_000_000_000  # However large the files, a default sample stays below this.


@dataclass(frozen=True)
class Source:
    name: str
    targets: Targets
    recipe: recipe.Recipe
    default_samples: int
    batch_sizes: tuple[int, ...]
    batch_size: int

    @property
    def catalog(self) -> Catalog:
        return self.targets.catalog

    @property
    def classes(self) -> tuple[str, ...]:
        """Without the background. Other targets than classes and boxes are left out."""
        if isinstance(self.targets, Detections):
            return self.targets.classes[1:]
        return self.targets.classes if isinstance(self.targets, ClassNumbers) else ()


@dataclass(frozen=True)
class Selection:
    samples: ImageFiles
    content: str
    size_bytes: int
    notices: tuple[Notice, ...]


def open_source(
    data: str | None,
    size: int | None,
    samples: float | None,
    *,
    request: Request | None = None,
    cpus: int = 2,
    batch_size: int | None = None,
) -> Source:
    """A file or folder of that name comes before the names `random` and `cifar10`."""

    request = request or Request()

    def source(name: str, targets: Targets, steps: recipe.Recipe, least: int) -> Source:
        sizes = (1, 2, 4) if isinstance(targets, Detections) else (16, 64, 128)
        chosen = batch_size or (4 if isinstance(targets, Detections) else 64)
        return Source(name, targets, steps, _epoch(least, cpus, chosen), sizes, chosen)

    name = (data or "random").lower().replace("-", "")
    path = Path(data).expanduser() if data else None
    if name == "random" and not (path and path.exists()):
        steps = recipe.for_random(size)
        fitting = _DEFAULT_BYTES // steps.size**2  # A JPEG of noise takes under a byte a pixel.
        usual = min(_epoch(2048, cpus, batch_size or 64), fitting)
        count = min(samples or usual, generated.PAPER_SAMPLES)
        if request != Request():
            raise InputError("options such as --label and --split need DATA to apply to.")
        catalog = generated.random_set(int(count), steps.size).catalog()
        return source("RANDOM", targets_of(catalog, request), steps, 2048)
    assert data is not None
    assert path is not None
    if name == "cifar10" and not path.exists():
        catalog = open_catalog(cifar.downloaded(), request)
    else:
        location = data if is_url(data) else cifar.from_original_files(path) or data
        catalog = open_catalog(location, request)
    targets = targets_of(catalog, request).restricted(np.arange(len(catalog)))
    name = catalog.source.rstrip("/").rpartition("/")[2] if is_url(data) else path.absolute().name
    if isinstance(targets, Detections):
        return source(name, targets, recipe.for_coco(size), 1024)
    if targets.classes and set(targets.classes) <= set(cifar.CLASSES) and _is_32_pixels(catalog):
        return source("CIFAR-10", targets, recipe.for_cifar10(size), 10_240)
    return source(name, targets, recipe.for_photos(size), 2048)


def _epoch(least: int, cpus: int, batch_size: int) -> int:
    return min(max(least, BATCHES_PER_CPU * cpus * batch_size), generated.PAPER_SAMPLES)


def select(source: Source, samples: float | None, *, skip_bad: bool, repeat: bool) -> Selection:
    """A seeded choice in random order, as libraries that read shards in sequence expect.

    Every chosen image is decoded once. A bad file is then named here, rather than hanging or
    failing each library in its own way.
    """
    catalog = source.catalog
    wanted = source.default_samples if samples is None else samples
    order = np.random.default_rng(0).permutation(len(catalog))[: int(min(wanted, len(catalog)))]
    content = hashlib.sha256()
    good: list[int] = []
    targets: list[Any] = []
    sizes: list[int] = []
    problems: list[str] = []
    total = 0
    reader = SampleReader(catalog)
    for index in reader.in_turn(order.tolist()):
        if samples is None and total > _DEFAULT_BYTES:
            break
        try:
            file = _read_checked(reader, index)
            targets.append(_target(source, index, file))
        except InputError as problem:
            problems.append(str(problem))
            _tolerate(problems, len(order), skip_bad=skip_bad)
            continue
        content.update(hashlib.sha256(file).digest() + targets[-1].tobytes())
        good.append(index)
        sizes.append(len(file))
        total += len(file)

    notices = [Notice("catalog", note) for note in catalog.notes]
    if not isinstance(source.targets, ClassNumbers | Detections):
        message = "Only classes and boxes are benchmarked, so the images have the label 0."
        notices.append(Notice("catalog", message))
    if problems:
        skipped = format_count(len(problems), "bad sample")
        notices.append(Notice("skipped", f"Skipped {skipped}. The first: {problems[0]}"))
    count = len(good)
    if len(good) + len(problems) < len(catalog):
        message = f"Sampled {count:,} of {len(catalog):,} images ({format_bytes(total)})."
        notices.append(Notice("sampled", message, "--samples takes more, or `all`."))
    elif repeat:
        fitting = count * (_DEFAULT_BYTES // total)
        epoch = min(source.default_samples, fitting) if samples in (None, math.inf) else int(wanted)
        count = max(count, epoch)
        if count > len(good):
            message = f"Repeated {format_count(len(good), 'image')} to make an epoch of {count:,}."
            notices.append(Notice("repeated", message))
    content.update(str(count).encode())
    chosen: Integers = np.resize(np.array(good, np.int64), count)
    size_bytes = int(np.resize(sizes, count).sum())
    name = content.hexdigest()[:16]
    repeated = [targets[place % len(good)] for place in range(count)]
    numbers = (
        BoxTable.of(repeated) if isinstance(source.targets, Detections) else np.array(repeated)
    )
    files = ImageFiles(*as_files(catalog.take(chosen), name), source.classes, numbers)
    return Selection(files, name, size_bytes, tuple(notices))


def _target(source: Source, row: int, file: bytes) -> Any:
    """As `Samples` holds it. A sample without a class, or with one to ignore, has the first."""
    targets = source.targets
    if not isinstance(targets, Detections):
        return np.int64(max(targets[row], 0) if source.classes else 0)
    found = targets.in_pixels(row, pillow.size_of(file))
    return np.column_stack([found["boxes"], (found["labels"] - 1).clip(0)]).astype(np.float32)


def _read_checked(reader: SampleReader, index: int) -> bytes:
    key = (catalog := reader.catalog).keys[index]
    if not catalog.spans and catalog.storage.size(key) is None:
        raise InputError(f"cannot read sample {index} ({key}): it is not a file, or a broken link.")
    try:
        file = reader.file(index)
        with warnings.catch_warnings(action="ignore"), pillow.opened(file) as image:
            image.draft("RGB", (1, 1))  # A JPEG is still read to its end, at an eighth of the size.
            image.load()
    except Outage as error:
        raise RunError(f"cannot read {catalog.locate(index)}: {error.strerror}.") from None
    except OSError as error:
        raise InputError(f"cannot read sample {index} ({key}): {error.strerror}.") from None
    except pillow.ImageDecodeError as cause:
        raise InputError(f"cannot decode sample {index} ({key}): {cause}.") from None
    return file


def _tolerate(problems: list[str], count: int, *, skip_bad: bool) -> None:
    if not skip_bad:
        raise InputError(f"{problems[0]}\nReplace the file, or pass --skip-bad.")
    if len(problems) > allowed_skips(count):
        raise InputError(
            f"more than {MAX_SKIPPED_SHARE:.0%} of the samples are bad, which is too many to skip. "
            f"The first: {problems[0]}"
        )


def _is_32_pixels(catalog: Catalog) -> bool:
    try:
        return Image.open(io.BytesIO(SampleReader(catalog).file(0))).size == (32, 32)
    except (OSError, Image.DecompressionBombError):
        return False
