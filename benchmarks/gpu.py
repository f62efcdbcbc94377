"""The last step to the GPU: whether its idle share is told truly, and how fast batches reach it.

    python benchmarks/gpu.py [idle] [speed]

`idle` compares what `watch`, `diagnose` and `tune` say with the idle share of a plain loop.
`speed` takes turns with torch's pinned loader. Without a GPU both run on the stand-in in `gpus.py`,
whose speeds mean nothing. Exits with 1 if a target is missed.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

import feedrate
from feedrate.measure import cuda
from feedrate.measure.device import DeviceTimer
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.system.machine import describe_machine
from gpus import RealGpu, StandIn

MOST_POINTS = 3
EPOCH_BATCHES, BATCH_SIZE = 100, 64


class Case(NamedTuple):
    name: str
    load_seconds: float
    step_seconds: float
    workers: int = 0
    reads_the_loss: bool = False
    """Whether the step waits for the GPU at its end, as `loss.item()` does."""


CASES = [
    Case("loading hides behind the queue", 0.015, 0.02),
    Case("loading is slower than the step", 0.03, 0.02),
    Case("the step reads its loss", 0.015, 0.02, reads_the_loss=True),
    Case("two workers are too few", 0.06, 0.02, workers=2),
]


class Waiting:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return EPOCH_BATCHES

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds)
        return index


def idle_shares(gpu: Any, case: Case) -> dict[str, float]:
    def step(batch: torch.Tensor) -> None:
        gpu.work(case.step_seconds)
        if case.reads_the_loss:
            gpu.synchronize()

    def train(loader: Iterable[Any]) -> float:
        started = time.perf_counter()
        for batch in loader:
            step(batch)
        gpu.synchronize()
        return time.perf_counter() - started

    loader = DataLoader(Waiting(case.load_seconds), num_workers=case.workers)
    truth = 1 - EPOCH_BATCHES * case.step_seconds / train(loader)
    train(watched := feedrate.watch(loader))
    found = feedrate.diagnose(loader, step=step, budget=8, progress=False)
    space = {"num_workers": [case.workers]}
    tuning = feedrate.tune(loader, step=step, space=space, budget=8, fresh=True, progress=False)
    own = [each for each in tuning.trials if each.settings["num_workers"] == case.workers]
    return {
        "truth": truth,
        "watch": watched.figures()["wait_share"],
        "diagnose": found.wait_share,
        "tune": statistics.median(each.wait_share for each in own if each.status == "ok"),
    }


def check_idle(gpu: Any) -> bool:
    worst = 0.0
    for case in CASES:
        shares = idle_shares(gpu, case)
        worst = max(worst, *(100 * abs(each - shares["truth"]) for each in shares.values()))
        print(f"{case.name:32}", *(f"{name} {each:6.1%} " for name, each in shares.items()))
    print(f"The largest error is {worst:.1f} points. The target is {MOST_POINTS}.")
    return worst <= MOST_POINTS


class Decoded:
    """Floats that cost nothing to load, which leaves only their way to the GPU."""

    image = torch.rand(3, 224, 224)

    def __len__(self) -> int:
        return 1000 * BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.image


def write_photos(root: Path, count: int) -> None:
    (root / "class").mkdir()
    coarse = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((500, 375)).save(first := root / "class" / "0.jpg", quality=90)
    for number in range(1, count):
        (root / "class" / f"{number}.jpg").hardlink_to(first)


def speed_ratio(name: str, theirs: Callable[[], Any], ours: Callable[[], Any], real: bool) -> float:
    speeds: dict[Callable[[], Any], list[float]] = {theirs: [], ours: []}
    for _ in range(3 if real else 1):
        for build, each in speeds.items():
            spec = TimingSpec(
                3 if real else 0.3, queue=2 * workers(), max_seconds=15 if real else 1
            )
            timing = time_batches(build, spec, device=DeviceTimer(moves=True))
            each.append(timing.samples_per_second)
    torch_speed, our_speed = map(statistics.median, speeds.values())
    ratio = our_speed / torch_speed
    print(f"{name:16} torch {torch_speed:,.0f}, feedrate {our_speed:,.0f} samples/s: {ratio:.2f}x")
    return ratio


def workers() -> int:
    return min(describe_machine(with_gpus=False).cpus, 8)


def check_speed(gpu: Any) -> bool:
    is_real = isinstance(gpu, RealGpu)
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers()}
    pinned = partial(DataLoader, pin_memory=is_real, **options)
    moving = partial(feedrate.DataLoader, device=gpu.device, **options)
    steps = v2.Compose(
        [
            *(v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()),
            v2.ToDtype(torch.float32, scale=True),
            *(v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), v2.RandomErasing(0.25)),
        ]
    )
    with tempfile.TemporaryDirectory() as root:
        write_photos(Path(root), 30_000 if is_real else 1000)
        folder = datasets.ImageFolder(root, steps)
        pairs = {
            "decoded floats": (Decoded(), Decoded()),
            "photos": (folder, feedrate.ImageDataset(root, steps)),
        }
        ratios = [
            speed_ratio(name, partial(pinned, theirs), partial(moving, ours), is_real)
            for name, (theirs, ours) in pairs.items()
        ]
    return min(ratios) >= 1 or not is_real


def main() -> None:
    checks = {"idle": check_idle, "speed": check_speed}
    with contextlib.ExitStack() as stack:
        os.environ["FEEDRATE_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        gpu = RealGpu() if cuda.device_count() else stack.enter_context(StandIn().installed())
        cuda.set_device(gpu.device)
        model = torch.ones(1).to(gpu.device)
        print(f"On {cuda.device_name(model.device)}, with {workers()} CPUs.")
        passed = [checks[name](gpu) for name in sys.argv[1:] or checks]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
