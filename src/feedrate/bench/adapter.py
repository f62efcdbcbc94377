"""Everything that an adapter imports. These names are public, so that adapters can be copied."""

import io
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from feedrate.bench.loader_adapter import LoaderAdapter, WrapperAdapter
from feedrate.bench.runner.base_adapter import Adapter
from feedrate.bench.workloads.arrays import ArrayWorkload
from feedrate.bench.workloads.arrow import ArrowWorkload
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.images import ImageWorkload
from feedrate.bench.workloads.images.arrow import file_and_target
from feedrate.bench.workloads.images.recipe import BLUR_SIGMAS, Recipe, View
from feedrate.bench.workloads.own import snippets
from feedrate.bench.workloads.own.workload import LoaderWorkload
from feedrate.bench.workloads.ranks import EpochSampler
from feedrate.bench.workloads.speech import SpeechWorkload
from feedrate.bench.workloads.tokens import TokenWorkload
from feedrate.bench.workloads.video import VideoWorkload
from feedrate.measure.timing import Settings
from feedrate.system.jobs.supervisor import can_fork
from feedrate.tuning.search.space import Space

__all__ = [
    "BLUR_SIGMAS",
    "Adapter",
    "ArrayWorkload",
    "ArrowWorkload",
    "EpochCounter",
    "EpochSampler",
    "ImageWorkload",
    "LoaderAdapter",
    "LoaderWorkload",
    "Recipe",
    "Settings",
    "Space",
    "SpeechWorkload",
    "TokenWorkload",
    "VideoWorkload",
    "View",
    "Workload",
    "WrapperAdapter",
    "can_fork",
    "decoded_bytes",
    "file_and_target",
    "loader_over",
    "pinned",
    "snippets",
    "too_large_when_decoded",
]


@dataclass
class EpochCounter:
    """Calls `set_epoch` before each pass over a loader, as a training loop would.

    Args:
        loader: A loader that would otherwise repeat its order.
        set_epoch: The method that takes the number of the epoch.
        epoch: The number of the next epoch.

    Example:
        ```python
        return EpochCounter(DataLoader(dataset, sampler=sampler), sampler.set_epoch)
        ```
    """

    loader: Iterable[Any]
    set_epoch: Callable[[int], object]
    epoch: int = 0

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(self.epoch)
        self.epoch += 1
        yield from self.loader


@dataclass
class _Loaded:
    load: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def loader_over(data: Workload, load: Callable[[int], Any], **settings: Any) -> Iterable[Any]:
    """Return torch's DataLoader over `load(index)`, for a library that only decodes."""
    from torch.utils.data import DataLoader

    dataset: Any = _Loaded(load)
    return DataLoader(
        dataset,
        batch_sampler=data.batch_sampler(),
        collate_fn=data.collate,
        pin_memory=data.gpu,
        persistent_workers=settings["num_workers"] > 0,
        **settings,
    )


def pinned(batch: Any) -> Any:
    """Return a batch with its images, each of its views, or each column in pinned memory."""
    if isinstance(batch, dict):
        return {name: values.pin_memory() for name, values in batch.items()}
    images, targets = batch
    if isinstance(images, list):
        return [view.pin_memory() for view in images], targets
    return images.pin_memory(), targets


def decoded_bytes(data: ImageWorkload, index: int) -> int:
    """Return the size of an image's RGB pixels, without decoding it."""
    with Image.open(io.BytesIO(data.read(index))) as image:
        return 3 * image.width * image.height


def too_large_when_decoded(data: ImageWorkload) -> str | None:
    """Return a reason for `unsupported` if storing the decoded pixels would take too much room."""
    usual = statistics.fmean(decoded_bytes(data, index) for index in range(min(len(data), 20)))
    if usual * len(data) > 8e9:
        return "the sample's decoded pixels would take more than 8 GB"
    return None
