"""The reference workloads for tuning and loading, and the one way in which they are timed."""

import os
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Settings, Trial, timing_of
from feedrate.measure.torch_loader import rebuild
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_forked

EPOCH_BATCHES = 4096  # Indices repeat, so that the longest timing fits into one epoch.


@dataclass(frozen=True)
class Workload:
    dataset: Any
    batch_size: int
    step: float | None = None
    collate: Callable[[Any], Any] | None = None
    max_memory: int | None = None

    def loader(self, kind: Any = DataLoader, batches: int = EPOCH_BATCHES, **settings: Any) -> Any:
        sampler = RandomSampler(self.dataset, num_samples=batches * self.batch_size)
        return kind(
            self.dataset, self.batch_size, sampler=sampler, collate_fn=self.collate, **settings
        )

    def time(self, settings: Settings) -> Trial:
        """In a process of its own, for 3 s or three queue lengths, whichever is longer."""
        workers = settings["num_workers"]
        queue = workers * (settings.get("prefetch_factor") or 0)
        span = TimingSpec(3, queue=queue, workers=workers, min_batches=max(3 * queue, 2))

        def job() -> Any:
            torch.seed()  # Each fork would otherwise draw the same samples.
            return time_batches(
                lambda: rebuild(self.loader(), settings),
                span,
                step=EmulatedStep(self.step) if self.step else None,
                count=lambda _: self.batch_size,
            )

        outcome = run_forked(job, JobLimits(900, self.max_memory))
        if (timing := timing_of(outcome)) is None:
            return Trial.failed(settings, outcome.code, outcome.reason)
        return Trial(settings, "ok", timing, samples_per_second=timing.samples_per_second)


class Ready:
    def __init__(self) -> None:
        self.images = torch.rand(256, 3, 224, 224)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index], index


class Sleeping:
    def __init__(self, seconds: np.ndarray) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds[index])
        return torch.zeros(64), index


class Hungry(Sleeping):
    """Each process that reads from it holds 1 GB from then on."""

    owner: int | None = None

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.owner != os.getpid():
            self.owner, self.held = os.getpid(), np.ones(10**9, np.uint8)
        return super().__getitem__(index)


class Spectrograms:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.wav"))
        self.window = torch.hann_window(256)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with wave.open(str(self.paths[index])) as clip:
            sound = np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / np.float32(32768)
        spectrum = torch.stft(torch.from_numpy(sound), 256, window=self.window, return_complex=True)
        return spectrum.abs().log1p().T, int(self.paths[index].parent.name)


def pad(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    frames, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(list(frames), batch_first=True), torch.tensor(labels)


def photos(folder: Path, size: int = 224) -> Any:
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def _table() -> TensorDataset:
    return TensorDataset(torch.rand(200_000, 64), torch.randint(10, (200_000,)))


def _straggling() -> np.ndarray:
    return np.where(np.random.default_rng(0).random(16_384) < 0.04, 0.2, 0.002)


# Each is given the folder that holds photos/ and spoken-digits/, both in class folders.
WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "photos": lambda data: Workload(photos(data / "photos"), 64),
    "keeps-up": lambda data: Workload(photos(data / "photos"), 64, step=0.3),
    "tensors": lambda _: Workload(Ready(), 64),
    "table": lambda _: Workload(_table(), 256),
    "latency": lambda _: Workload(Sleeping(np.full(4096, 0.02)), 32),
    "stragglers": lambda _: Workload(Sleeping(_straggling()), 4, step=0.01),
    "audio": lambda data: Workload(Spectrograms(data / "spoken-digits"), 16, 0.005, pad),
    "hungry": lambda _: Workload(Hungry(np.full(4096, 0.02)), 32, max_memory=4 * 10**9),
}
