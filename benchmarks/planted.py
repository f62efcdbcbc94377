"""Pipelines with one planted bottleneck each, and the step that they feed."""

import gzip
import io
import json
import pickle
import time
import wave
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import feedrate


class Planted(NamedTuple):
    name: str
    bottleneck: str
    step: float
    build: Callable[[], DataLoader[Any]]
    notice: str = ""
    """The code of a note that the verdict must have too."""
    crowd: int = 0
    """The busy processes to run beside it, for each CPU."""


class Made(Dataset[Any]):
    def __init__(self, make: Callable[[int], Any], length: int = 4096) -> None:
        self.make, self.length = make, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


class ByHand(Dataset[Any]):
    def __init__(self, paths: list[Path], latency: float) -> None:
        self.paths, self.latency = paths, latency

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        with open(self.paths[index % len(self.paths)], "rb") as file:
            time.sleep(self.latency)
            content = file.read()
        image = Image.open(io.BytesIO(content)).convert("RGB")
        return np.asarray(image.crop((0, 0, 32, 32))).copy()


class Clips(Dataset[Any]):
    def __init__(self, clip: bytes) -> None:
        self.clip = clip

    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> Any:
        with wave.open(io.BytesIO(self.clip)) as file:
            signal = torch.frombuffer(bytearray(file.readframes(10**6)), dtype=torch.int16).float()
        spectrum = torch.stft(signal, 512, 64, window=torch.hann_window(512), return_complex=True)
        return spectrum.abs().mean(1)


class Remote(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        for index in range(100_000):
            time.sleep(0.002)
            yield index


class OneShard(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        if (worker := get_worker_info()) is None or worker.id == 0:
            yield from Remote()


def tokenize(text: str) -> list[int]:
    """Greedily merge the commonest pair of symbols, as BPE does."""
    symbols = list(text)
    for _ in range(4):
        pair = Counter(pairwise(symbols)).most_common(1)[0][0]
        symbols = "\0".join(symbols).replace("\0".join(pair), "".join(pair)).split("\0")
    return [zlib.crc32(each.encode()) % 50_000 for each in symbols]


def pad_tokens(samples: list[Any]) -> Any:
    rows = [torch.tensor(each["input_ids"]) for each in samples]
    return {"input_ids": pad_sequence(rows, batch_first=True)}


class Mosaic:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.MedianFilter(5))


class Greedy:
    """A batch sampler that thinks hard."""

    def __len__(self) -> int:
        return 300

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(len(self)):
            yield sorted(range(60_000), key=lambda key: key * 7919 % 10_007)[:8]


def pairwise_collate(samples: list[Any]) -> Any:
    rows = [each.tolist() for each in samples]
    distances = [sum(abs(a - b) for a, b in zip(x, y, strict=True)) for x in rows for y in rows]
    return default_collate(samples), torch.tensor(distances)


def make_files(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, side, suffix in (("large", 900, "jpg"), ("small", 64, "jpg"), ("png", 400, "png")):
        (folder / name / "class").mkdir(parents=True)
        coarse = Image.fromarray(rng.integers(256, size=(side // 4, side // 4, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(first := folder / name / f"class/first.{suffix}")
        for number in range(1023):
            first.with_stem(str(number)).hardlink_to(first)


def pipelines(folder: Path) -> list[Planted]:
    rng, clip = np.random.default_rng(0), io.BytesIO()
    with wave.open(clip, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(rng.bytes(64_000))
    text = json.dumps([{"id": n, "score": n / 7} for n in range(3000)])
    packed = gzip.compress(pickle.dumps(rng.integers(16, size=100_000)))
    frame, ready = torch.rand(3, 224, 224), torch.rand(64)
    large, small = (sorted((folder / name).rglob("*.jpg")) for name in ("large", "small"))
    crop = T.Compose([T.CenterCrop(32), T.ToTensor()])
    jitter = [v2.Resize(224), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.PILToTensor()]

    def loader(dataset: Any, size: int = 16, workers: int = 0, **options: Any) -> Any:
        return lambda: DataLoader(dataset, size, num_workers=workers, **options)

    def images(name: str, *steps: Any) -> ImageFolder:
        return ImageFolder(folder / name, T.Compose(steps))

    def slow_start(_: int) -> None:
        time.sleep(0.5)

    def late(index: int) -> Any:
        time.sleep(0.004)
        return ready

    def stragglers(index: int) -> Any:
        time.sleep(0.06 if index % 20 == 7 else 0)
        return ready

    def records(index: int) -> Any:
        return len(json.loads(text))

    def inflate(index: int) -> Any:
        return pickle.loads(gzip.decompress(packed))[:8]

    def warped(index: int) -> Any:
        return np.sort(np.sin(np.arange(100_000) * index))[:8]

    def many(index: int) -> Any:
        return [torch.zeros(4) for _ in range(6)]

    def document(index: int) -> Any:
        return {"input_ids": tokenize(text[:3000])[: 16 + index % 48]}

    def waveform(index: int) -> Any:
        time.sleep(0.004)
        return torch.zeros(16_000 + index)

    groups = [list(range(start, start + 3 + start % 3)) for start in range(0, 4000, 5)]
    table = TensorDataset(torch.rand(100_000, 16), torch.rand(100_000))
    ours = feedrate.ImageDataset(folder / "png", crop)
    return [
        Planted("a slow store", "read", 0.01, loader(Made(late))),
        Planted("a slow store, 2 workers", "read", 0.01, loader(Made(late), workers=2)),
        Planted("files by hand, slow disk", "read", 0.02, loader(ByHand(small, 0.005), workers=1)),
        Planted("stragglers", "read", 0.01, loader(Made(stragglers), 8, workers=1)),
        Planted("a remote stream", "read", 0.02, loader(Remote())),
        Planted("large JPEGs", "decode", 0.02, loader(images("large", crop), 8)),
        Planted("large JPEGs by hand", "decode", 0.01, loader(ByHand(large, 0), 8, workers=1)),
        Planted("PNGs in ImageDataset", "decode", 0.01, loader(ours, 8, workers=1)),
        Planted("JSON records", "decode", 0.01, loader(Made(records))),
        Planted("gzipped pickles", "decode", 0.01, loader(Made(inflate), workers=1)),
        Planted("ColorJitter", "transform", 0.02, loader(images("small", *jitter), workers=1)),
        Planted(
            "a filter of one's own", "transform", 0.02, loader(images("small", Mosaic(), crop))
        ),
        Planted("spectrograms", "features", 0.005, loader(Clips(clip.getvalue()), workers=1)),
        Planted("NumPy by hand", "transform", 0.01, loader(Made(warped))),
        Planted(
            "a quadratic collate",
            "collate",
            0.01,
            loader(Made(lambda _: ready), 64, collate_fn=pairwise_collate),
        ),
        Planted(
            "the same, 1 worker",
            "collate",
            0.005,
            loader(Made(lambda _: ready), 64, 1, collate_fn=pairwise_collate),
        ),
        Planted("large tensors", "transfer", 0.005, loader(Made(lambda _: frame), 64, workers=1)),
        Planted(
            "many small tensors", "transfer", 0.005, loader(Made(many), 16, 2, collate_fn=list)
        ),
        Planted(
            "slow workers, short epochs",
            "startup",
            0.01,
            loader(Made(lambda _: ready, 320), workers=2, worker_init_fn=slow_start),
        ),
        Planted("tiny epochs", "startup", 0.005, loader(Made(lambda _: ready, 64), workers=4)),
        Planted("a slow sampler", "other", 0.005, loader(table, 1, batch_sampler=Greedy())),
        Planted(
            "a short validation loop",
            "first-batch",
            0.15,
            loader(Made(late, 96), 32, 2, persistent_workers=True),
        ),
        Planted(
            "one shard, 4 workers", "read", 0.005, loader(OneShard(), workers=4), "idle-workers"
        ),
        Planted("tokenising", "tokenize", 0.01, loader(Made(document), collate_fn=pad_tokens)),
        Planted(
            "lists of waveforms",
            "read",
            0.005,
            loader(Made(waveform), 1, batch_sampler=groups, collate_fn=list),
        ),
        Planted("a crowded CPU", "transform", 0.01, loader(Made(warped)), "crowded-cpu", crowd=3),
        Planted("a table", "none", 0.02, loader(table, 32)),
        Planted("enough workers", "none", 0.05, loader(Made(late), workers=4)),
        Planted("small JPEGs, a long step", "none", 0.05, loader(images("small", crop), workers=1)),
    ]
