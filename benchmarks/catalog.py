"""A million files: opening them, filtering them, the workers' memory, and the first batch.

    python benchmarks/catalog.py [SAMPLES]

The files are hard links to a few small JPEGs, in 1,000 class folders. Exits with 1 if a target is
missed. It needs Linux.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from PIL import Image
from torchvision import transforms

import feedrate
from feedrate.catalog.filtering import select

CLASSES, ROUNDS = 1000, 5
FIRST_BATCH = """
import sys, time, torch, feedrate
from torchvision.transforms import *
started = time.perf_counter()
images = feedrate.ImageDataset(sys.argv[1], Compose([RandomResizedCrop(224), ToTensor()]))
built = time.perf_counter()
batches = iter(feedrate.DataLoader(images, 64, shuffle=True, num_workers="auto"))
next(batches)
print(built - started, time.perf_counter() - built)
"""


def write_links(root: Path, samples: int) -> None:
    for label in range(CLASSES):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        Image.new("RGB", (16, 16), label).save(first := folder / f"n{label:08}_0.JPEG")
        for number in range(1, samples // CLASSES):
            os.link(first, folder / f"n{label:08}_{number}.JPEG")


def seconds(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def worker_growth(dataset: Any) -> float:
    """Of the memory that is a worker's own, from a tenth of an epoch to its end."""
    loader, sizes = feedrate.DataLoader(dataset, 256, shuffle=True, num_workers=2), []
    for number, _ in enumerate(loader):
        if number in (len(loader) // 10, len(loader) - 2):
            sizes.append(max(each.memory_full_info().uss for each in psutil.Process().children()))
    return float(sizes[1] - sizes[0])


def first_batch(root: Path) -> list[float]:
    command = [sys.executable, "-c", FIRST_BATCH, root]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout for _ in range(3)]
    return [
        statistics.median(map(float, each)) for each in zip(*map(bytes.split, runs), strict=True)
    ]


def main(root: Path, samples: int) -> int:
    write_links(root, samples)
    time.sleep(2.1)  # What has only just changed is not remembered.
    open_dataset = feedrate.ImageDataset
    listing = seconds(lambda: open_dataset(root), rounds=1)
    dataset = open_dataset(root, transforms.ToTensor())
    two = {"label": dataset.classes[3:5]}
    building, batch = first_batch(root)
    figures = {
        "listing, the first time (s)": (listing, None),
        "opening, remembered (s)": (seconds(lambda: open_dataset(root)), 1),
        "the same in a new process, with loading the kernels (s)": (building, None),
        "from building the loader to its first batch (s)": (batch, 1),
        "filtering to two classes (s)": (seconds(lambda: select(dataset._targets, two)), 0.1),
        "a worker's growth over an epoch (MB)": (worker_growth(dataset) / 1e6, 5),
    }
    for name, (value, most) in figures.items():
        print(f"{name}: {value:.3g}" + (f", target {most}" if most else ""))
    return int(any(most and value > most for value, most in figures.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{name}/cache"
        sys.exit(main(Path(name, "data"), int(sys.argv[1]) if sys.argv[1:] else 10**6))
