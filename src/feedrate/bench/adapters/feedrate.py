"""feedrate's DataLoader. It reads every kind of sample in place, or from a pack."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

import feedrate
from feedrate.bench.adapter import (
    Adapter,
    ArrayWorkload,
    EpochCounter,
    ImageWorkload,
    LoaderAdapter,
    LoaderWorkload,
    Settings,
    Space,
    SpeechWorkload,
    TokenWorkload,
    VideoWorkload,
    Workload,
    snippets,
    too_large_when_decoded,
)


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


def is_in_parquet(data: Workload) -> bool:
    """Boxes are the exception, which it does not read from Parquet."""
    return bool(getattr(data, "parquet", None)) and data.task != "detection"


def image_dataset(data: ImageWorkload, source: Any, masks: str | None = None) -> Any:
    """Follow the recipe with torchvision's transforms, which an ImageDataset fuses."""
    from torchvision import transforms
    from torchvision.transforms import v2

    recipe, detection = data.recipe, data.task == "detection"
    where = {"label": data.where_labels} if data.where else None
    if recipe.has_masks:
        return feedrate.ImageDataset(source, transforms=data.reference_transform(), masks=masks)
    if recipe.name:
        return feedrate.ImageDataset(source, data.reference_transform(), where=where)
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
    return feedrate.ImageDataset(
        source,
        transforms.Compose(steps),
        transforms=with_boxes if detection else None,
        where=where,
    )


def token_dataset(data: TokenWorkload, outputs: Sequence[str]) -> Any:
    source = f"{data.remote.url}/{min(data.files())}" if data.remote else data.file
    length, dtype = data.tokens_per_sample, data.columns[0].dtype
    return feedrate.TokenDataset(
        source, length, dtype=dtype, end_token=data.end_token, outputs=outputs
    )


def table_dataset(data: ArrayWorkload, source: Any) -> Any:
    """A row has Python's types, and torch collates neither lists nor all of uint64 as a tensor."""
    arrays = [each for each in data.columns if each.shape or each.dtype == "uint64"]
    return feedrate.Dataset(source, {c.name: partial(np.array, dtype=c.dtype) for c in arrays})


def video_dataset(data: VideoWorkload, source: Any) -> Any:
    from torchvision.transforms import v2

    recipe = data.recipe
    crop = v2.RandomCrop if recipe.is_random else v2.CenterCrop
    start: Any = "random" if recipe.is_random else 0
    steps = v2.Compose([v2.Resize(recipe.shorter_side), crop(recipe.size)])
    return feedrate.VideoDataset(source, steps, recipe.frames, recipe.stride, start)


def speech_loader(data: SpeechWorkload, source: Any, **options: Any) -> Iterable[Any]:
    rate = data.recipe.sample_rate
    dataset = feedrate.AudioDataset(source, sample_rate=rate, mono=True)
    buckets = feedrate.BucketSampler(dataset.durations, (data.budget + 1) / rate)
    collate = feedrate.PadCollate()
    return feedrate.DataLoader(dataset, batch_sampler=buckets, collate_fn=collate, **options)


@dataclass
class InStoredTypes:
    """A Dataset's numbers come as int64 and float64, as Python's own do."""

    data: ArrayWorkload
    loader: Any

    def __iter__(self) -> Iterator[Any]:
        import torch

        types = {each.name: getattr(torch, each.delivered) for each in self.data.columns}
        for batch in self.loader:
            yield {name: values.to(types[name]) for name, values in batch.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class Feedrate(Adapter[Any]):
    name = "feedrate"
    workloads: ClassVar[Sequence[str]] = ("dataset", "arrays", "speech")
    decoder = "feedrate's own"
    modules = (
        *(f"feedrate.datasets.{each}" for each in ("images", "rows.dataset", "tokens.dataset")),
        *(f"feedrate.datasets.{each}" for each in ("audio", "videos")),
        "feedrate.loader.dataloader",
    )
    reads_remote = filters = splits_ranks = True
    token_outputs: ClassVar[Sequence[str]] = ("input_ids",)

    def unsupported(self, data: Any) -> str | None:
        own = ImageWorkload | ArrayWorkload | SpeechWorkload | VideoWorkload
        if data.remote and not isinstance(data, own):
            return f"it has no dataset that reads {data.name} from S3"
        return None

    def convert(self, data: Any, folder: Path) -> None:
        if is_in_parquet(data):
            data.write_parquet(folder)

    def source(self, data: Any, folder: Path) -> Any:
        """In a program of your own, this is the path or the URL of the data."""
        if is_in_parquet(data):
            return data.remote.url if data.remote else folder
        if isinstance(data, SpeechWorkload | VideoWorkload):
            return data.catalog()
        return data.remote_catalog() if data.remote else data.samples.catalog()

    def masks(self, data: ImageWorkload) -> str | None:
        """The column that has the masks, if the source does not state it."""
        return "label" if is_in_parquet(data) else None

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DistributedSampler, Subset

        workers = settings.get("num_workers", "auto")
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers != 0}
        options["device"] = "cuda" if data.gpu else None
        if isinstance(data, SpeechWorkload):
            return speech_loader(data, self.source(data, folder), **options)
        dataset: Any = data
        collate: Any = data.collate
        if isinstance(data, ImageWorkload):
            dataset = image_dataset(data, self.source(data, folder), self.masks(data))
            collate = collate if data.task == "detection" else None
        elif isinstance(data, VideoWorkload):
            dataset, collate = video_dataset(data, self.source(data, folder)), None
        elif isinstance(data, TokenWorkload):
            dataset, collate = token_dataset(data, self.token_outputs), None
        elif isinstance(data, ArrayWorkload):
            dataset, collate = table_dataset(data, self.source(data, folder)), None
        elif data.where:
            dataset = Subset(dataset, data.kept())
        split: Any = DistributedSampler(dataset, drop_last=True) if data.ranks > 1 else None
        loader: Any = feedrate.DataLoader(
            dataset,
            batch_size=data.batch_size,
            shuffle=not split,
            sampler=split,
            collate_fn=collate,
            **options,
        )
        if isinstance(data, ArrayWorkload) and data.parquet:
            loader = InStoredTypes(data, loader)
        return EpochCounter(loader, loader.set_epoch) if split else loader

    def queue(self, data: Workload, settings: Settings) -> int:
        return 2 * data.cpus + 2


class FeedrateLabels(Feedrate):
    """Does more work than the others: it also makes what keeps packed documents apart."""

    name = "feedrate-labels"
    workloads = ("tokens",)
    token_outputs = ("input_ids", "position_ids", "labels")


class FeedratePacked(Feedrate):
    name = "feedrate-packed"
    workloads: ClassVar[Sequence[str]] = ("images",)

    def convert(self, data: Any, folder: Path) -> None:
        feedrate.pack(data.samples.catalog(), folder / "pack", progress=False)

    def source(self, data: Any, folder: Path) -> Any:
        return f"{data.remote.url}/pack" if data.remote else folder / "pack"

    def masks(self, data: ImageWorkload) -> None:
        return None


class FeedrateRaw(FeedratePacked):
    name = "feedrate-raw"
    decoder = "none: raw pixels"

    def unsupported(self, data: ImageWorkload) -> str | None:
        return too_large_when_decoded(data)

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        feedrate.pack(data.samples.catalog(), folder / "pack", raw=True, progress=False)


class FeedrateLossy(FeedratePacked):
    """Does less work than the others: its videos are smaller, and have lost detail."""

    name = "feedrate-lossy"
    workloads = ("video",)
    decoder = "feedrate's own, on videos that were encoded again"

    def short_side(self, data: VideoWorkload) -> int:
        return max(data.recipe.shorter_side, 128)  # Less would blur what is verified.

    def convert(self, data: VideoWorkload, folder: Path) -> None:
        side = self.short_side(data)
        feedrate.pack(
            data.catalog(), folder / "pack", reencode=True, short_side=side, progress=False
        )

    def snippet(self, data: VideoWorkload, settings: Settings) -> str:
        return (
            "# This pack is lossy, and other loaders gain from it too: rank them on it with\n"
            "# `feedrate bench PACK`.\n"
            f"feedrate.pack(DATA, PACK, reencode=True, short_side={self.short_side(data)})"
        )


class FeedratePCM(FeedratePacked):
    name = "feedrate-pcm"
    workloads = ("speech",)
    decoder = "none: PCM"

    def convert(self, data: SpeechWorkload, folder: Path) -> None:
        feedrate.pack(data.catalog(), folder / "pack", pcm=True, progress=False)


class FeedrateOnLoader(LoaderAdapter):
    name = "feedrate"
    modules = ("feedrate.loader.dataloader",)

    def space(self, data: LoaderWorkload) -> Space:
        """A stream's samples may depend on its workers, so it gets only numbers that were tried."""
        counts: list[Any] = data.safe_counts([]) if data.facts.is_stream else []
        # A prepared trainer has no way to ask for both "auto" and persistent workers.
        persists = data.facts.can_persist and data.facts.framework != "transformers"
        return [
            {"num_workers": [count], "persistent_workers": [bool(count) and persists]}
            for count in counts or ["auto"]
        ]

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        is_auto = settings["num_workers"] == "auto"
        return 2 * data.cpus + 2 if is_auto else super().queue(data, settings)

    def build(self, data: LoaderWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return data.new_loader(feedrate.DataLoader, settings)

    def snippet(self, data: LoaderWorkload, settings: Settings) -> str:
        return snippets.for_feedrate(data.facts, settings)
