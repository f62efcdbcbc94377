"""Where a photo's time goes under ImageNet's training recipe, beside the decoder's floor.

    python benchmarks/stages.py PHOTOS

The forms take turns on one core, on the same crops. Each figure is the median of five rounds.
The floor is libjpeg-turbo's time for a whole file, times the share of it that the crop covers.
"""

import io
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import simplejpeg
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

import feedrate
from feedrate.catalog.catalog import Catalog
from feedrate.media.image import decoding, lazy
from feedrate.media.image.jpeg import decoder, huffman, tiles
from feedrate.media.image.transforms import pending
from feedrate.media.image.transforms.steps import crops
from workloads import photos

ROUNDS = 5
STAGES = {
    "parse the header": (decoding, "read_header"),
    "unstuff the scan": (huffman, "read_runs"),
    "find the tiles": (tiles, "find_runs"),
    "decode": (decoder, "decode_region"),
    "resize": (lazy, "resample"),
    "flip, normalise, write": (pending, "write_image"),
    "draw the crop": (crops, "_draw_crop"),
}


def timed(function: Callable[..., Any], name: str, spent: Counter[str]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent[name] += time.perf_counter() - started

    return call


def one_pass(dataset: Any) -> Counter[str]:
    spent, memory = Counter[str](), torch.zeros(len(dataset), 3, 224, 224)
    for name, (owner, attribute) in STAGES.items():
        wrapped = timed(getattr(owner, attribute), name, spent)
        mock.patch.object(owner, attribute, wrapped).start()
    read_many = Catalog.read_many
    reading = timed(lambda *given: iter(list(read_many(*given))), "read, check", spent)
    mock.patch.object(Catalog, "read_many", reading).start()
    torch.manual_seed(0)
    started = time.perf_counter()
    for start in range(0, len(dataset), 20):
        keys = range(len(dataset))[start : start + 20]
        dataset.fill_batch(keys, lambda shape, _, start=start: memory[start : start + shape[0]])
    total = time.perf_counter() - started
    mock.patch.stopall()
    return Counter({**spent, "the rest": total - spent.total(), "all": total})


def references(folder: Any) -> Counter[str]:
    spent = Counter[str]()
    torch.manual_seed(0)
    for path, _ in folder.samples:
        file, started = Path(path).read_bytes(), time.perf_counter()
        height, width, _ = simplejpeg.decode_jpeg(file).shape
        spent["a whole decode"] += (seconds := time.perf_counter() - started)
        *_, rows, columns = RandomResizedCrop.get_params(
            Image.open(io.BytesIO(file)), [0.08, 1], [3 / 4, 4 / 3]
        )
        torch.rand(1)  # The flip's draw.
        spent["the floor"] += seconds * rows * columns / (height * width)
    for index in range(len(folder)):
        timed(folder.__getitem__, "torchvision on Pillow", spent)(index)
    return spent


def main(source: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    folder = photos(source)
    locations = {
        "files": source,
        "pack": feedrate.pack(source, scratch / "tiles", progress=False),
        "raw pack": feedrate.pack(source, scratch / "raw", raw=True, progress=False),
    }
    print(locations["pack"], locations["raw pack"], sep="\n")
    rounds: dict[str, list[Counter[str]]] = defaultdict(list)
    for _ in range(ROUNDS):
        for name, location in locations.items():
            rounds[name].append(one_pass(feedrate.ImageDataset(location, folder.transform)))
        rounds["references"].append(references(folder))

    def cell(name: str, stage: str) -> str:
        seconds = statistics.median(each[stage] for each in rounds[name])
        return f"{seconds / len(folder) * 1e6:,.0f}" if seconds else ""

    print("| µs a sample |", " | ".join(locations), "|\n| --- |" + " ---: |" * len(locations))
    for stage in ("read, check", *STAGES, "the rest", "all"):
        print(f"| {stage} |", " | ".join(cell(name, stage) for name in locations), "|")
    for stage in rounds["references"][0]:
        print(f"{stage}: {cell('references', stage)} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
