"""The CPU time of each published recipe, beside that of torchvision's or timm's own steps.

    python benchmarks/recipes.py PHOTOS [RECIPE...]

The reference opens each file with Pillow, and calls the transform. feedrate gets the same
transform and the same seed: in `fuse`, in `ImageDataset` on the files, and on a pack. They take
turns on each sample, on one core, and a figure is the median of the rounds. Everything is then
repeated on copies of the photos with 4:2:0 chroma. Exits with 1 if a target is missed.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors

import feedrate
from feedrate.bench.workloads.images.reference import reference_transform

ROUNDS = 3
TARGETS = {"deit": 2, "timm": 2, "timm-eval": 1.6, "simclr": 4, "dino": 4, "segmentation": 1.8}
Load = Callable[[int], Any]


def copy_photos(source: Path, folder: Path, *, subsampled: bool) -> None:
    """Lay the photos out in `images`, with a mask of a few regions for each in `masks`."""
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number, (path, _) in enumerate(feedrate.ImageDataset(source).samples):
        image, copy = Image.open(path), folder / "images" / f"{number:06}.jpg"
        if subsampled:
            image.convert("RGB").save(copy, quality=90, subsampling="4:2:0")
        else:
            copy.write_bytes(Path(path).read_bytes())
        mask = Image.new("L", image.size)
        for label in range(1, 6):
            corners = np.sort(rng.random((2, 2)), 0) * image.size
            ImageDraw.Draw(mask).ellipse(corners.ravel().tolist(), label)
        mask.save(folder / "masks" / f"{number:06}.png")


def contenders(recipe: str, folder: Path) -> dict[str, Load]:
    transform, paths = reference_transform(recipe), sorted((folder / "images").iterdir())
    fused, has_masks = feedrate.fuse(transform), recipe == "segmentation"

    def targets(index: int) -> list[Any]:
        path = folder / "masks" / f"{paths[index].stem}.png"
        return [tv_tensors.Mask(np.array(Image.open(path)))] if has_masks else []

    def reference(index: int) -> Any:
        image = Image.open(paths[index]).convert("RGB")
        if isinstance(transform, list):
            return [view(image) for view in transform]
        return transform(image, *targets(index))

    steps = {"transforms" if has_masks else "transform": transform}
    masks = {"masks": str(folder / "masks")} if has_masks else {}
    pack = folder / f"pack-{has_masks}"
    if not pack.exists():
        feedrate.pack(folder / "images", pack, progress=False, **masks)
    return {
        "reference": reference,
        "fuse": lambda index: fused(paths[index], *targets(index)),
        "files": feedrate.ImageDataset(folder / "images", **steps, **masks).__getitem__,
        "pack": feedrate.ImageDataset(pack, **steps).__getitem__,
    }


def one_round(loads: dict[str, Load], samples: int, number: int) -> Counter[str]:
    seconds, names = Counter[str](), list(loads)
    for index in range(samples):
        for name in random.Random(index).sample(names, len(names)):
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(number * samples + index)
            started = time.process_time()
            loads[name](index)
            seconds[name] += (time.process_time() - started) / samples
    return seconds


def main(source: Path, recipes: list[str], scratch: Path) -> int:
    torch.set_num_threads(1)
    print("| recipe | photos | reference | `fuse` | files | pack |\n| --- | --- |" + " ---: |" * 4)
    missed = []
    for kind in ("original", "4:2:0"):
        copy_photos(source, folder := scratch / kind[0], subsampled=kind != "original")
        samples = len(list((folder / "images").iterdir()))
        for recipe in recipes:
            loads = contenders(recipe, folder)
            one_round(loads, min(samples, 10), ROUNDS)
            rounds = [one_round(loads, samples, number) for number in range(ROUNDS)]
            gains = {
                name: statistics.median(each["reference"] / each[name] for each in rounds)
                for name in ("fuse", "files", "pack")
            }
            cost = statistics.median(each["reference"] for each in rounds)
            cells = " | ".join(f"{gain:.2f}x" for gain in gains.values())
            print(f"| {recipe} | {kind} | {cost * 1e3:.1f} ms | {cells} |", flush=True)
            if min(gains.values()) < TARGETS[recipe]:
                missed.append(f"{recipe}, {kind}: below {TARGETS[recipe]}x")
            if gains["pack"] <= gains["files"]:
                missed.append(f"{recipe}, {kind}: the pack is no faster")
    print("\n".join(missed) or "All targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2:] or list(TARGETS), Path(name)))
