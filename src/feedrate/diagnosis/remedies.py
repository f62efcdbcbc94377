"""The changes that `diagnose` tries out, each as a loader and as text to paste."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from feedrate.diagnosis import advice
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.result import Advice, Diagnosis
from feedrate.errors import InputError
from feedrate.loader.integrations.stock import adopt, can_adopt
from feedrate.measure.frameworks import as_arguments
from feedrate.measure.stats import Estimate
from feedrate.measure.timing import Settings
from feedrate.measure.torch_loader import rebuild


class Remedy(NamedTuple):
    advice: Advice
    settings: Settings
    uses_our_loader: bool = False
    """Whether it takes `feedrate.DataLoader`."""
    images: bool = False
    """Whether it takes `feedrate.ImageDataset` too."""
    caveat: str = ""
    """What is left of the advice's own once it has been tried."""

    def apply(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        changed = rebuild(loader, self.settings)
        changed = adopt(changed) if self.uses_our_loader else changed
        if self.images:
            vars(changed)["dataset"] = _image_dataset(loader.dataset)
        return changed


def load_kernels(loader: DataLoader[Any]) -> float:
    """Load the kernels that a remedy needs, and return the seconds. The first time compiles."""
    started = time.monotonic()
    if can_adopt(loader) and _is_image_folder(loader.dataset):
        _image_dataset(loader.dataset)  # It loads those that its files and its transform need.
    return time.monotonic() - started


def remedies(loader: DataLoader[Any], breakdown: Breakdown, found: Diagnosis) -> Iterator[Remedy]:
    """Yield the changes that are worth trying, from the smallest to the largest."""
    changes = advice.changes(breakdown, found)
    yield from (Remedy(each.advice(), each.settings, caveat=each.caveat) for each in changes)
    if not can_adopt(loader):
        return
    with_workers = (each for each in changes[::-1] if each.settings.get("num_workers", 1))
    change = next(with_workers, advice.SettingsChange({}, Estimate(1, 1, 1)))
    base, images = change.advice(), False
    rest = f", {base.change}" if base.change else ""
    if breakdown.seen.loader.framework == "transformers":
        settings = {"num_workers": loader.num_workers} | change.settings
        if not settings[
            "num_workers"
        ]:  # `prepare` would choose "auto", which is not what is tried.
            return
        text = f"feedrate.prepare(trainer), with {as_arguments(settings, 'transformers')}"
    elif images := bool(_is_image_folder(loader.dataset) and _image_dataset(loader.dataset)):
        text = f"feedrate.DataLoader(feedrate.ImageDataset(root, transform), ...{rest})"
    else:
        text = f"feedrate.DataLoader(...{rest})"
    yield Remedy(replace(base, change=text), change.settings, True, images, change.caveat)


def _is_image_folder(dataset: Any) -> bool:
    if not type(dataset).__module__.startswith("torchvision."):
        return False
    from torchvision.datasets import folder

    return type(dataset) is folder.ImageFolder and dataset.loader is folder.default_loader


def _image_dataset(folder: Any) -> Any:
    """Return an ImageDataset with the same samples as an ImageFolder, or None."""
    from feedrate.datasets.images import ImageDataset

    try:
        images = ImageDataset(folder.root, folder.transform, folder.target_transform)
    except InputError:
        return None
    return images if images.targets == [target for _, target in folder.samples] else None
