"""Small datasets, invented records, and ways to run the command."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from feedrate.bench.result import LoaderResult, Run
from feedrate.measure.timing import Timing

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or bool(os.environ.get("FEEDRATE_TEST_FORKSERVER")),
    reason="needs workers that are forked",
)

COMMAND = [sys.executable, "-m", "feedrate"]
QUICK = ["--run-time", "0.2", "--size", "32", "--batch-size", "16", "--batch-sizes", "none"]


def feedrate(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def torchrun(ranks):
    """The start of a command whose ranks meet on loopback."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return ["env", "GLOO_SOCKET_IFNAME=lo", *launcher, *meeting]


def write_image(path, size=(48, 40), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, "PNG" if path.suffix.lower() == ".png" else "JPEG")
    return path


def write_classes(root, classes=("cat", "dog"), each=3, size=(48, 40)):
    for number, name in enumerate(classes):
        for index in range(each):
            write_image(root / name / f"{index}.jpg", size, seed=number * each + index)
    return root


def write_coco(root, count=6):
    """Image `i` has `i % 3` boxes."""
    images = [{"id": 100 + i, "file_name": f"{i}.jpg"} for i in range(count)]
    for i in range(count):
        write_image(root / "val2017" / f"{i}.jpg", (80, 60), seed=i)
    annotations = [
        {"image_id": 100 + i, "category_id": (90, 7)[box], "bbox": [5 + i % 9, 10, 20, 30]}
        for i in range(count)
        for box in range(i % 3)
    ]
    categories = [{"id": 90, "name": "pizza"}, {"id": 7, "name": "cat"}]
    path = root / "annotations" / "instances_val2017.json"
    path.parent.mkdir()
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def timing(speed=100.0, **changes):
    fields = {
        "samples_per_second": speed,
        "setup_seconds": 0.1,
        "first_batch_seconds": 0.2,
        "total_seconds": 0.3 + 90 / speed,
        "arrivals": tuple(0.3 + 10 * i / speed for i in range(10)),
        "batch_sizes": (10,) * 10,
        "epoch_ends": (),
        "utilisation": None,
        "cpu_seconds": 1.0,
        "cpu_seconds_per_sample": 0.002,
        "disk_read_bytes": 0,
        "later_disk_read_bytes": 0,
        "other_load": 0.0,
        "peak_memory_bytes": 500_000_000,
    }
    return Timing(**fields | changes)


def epoch_timing(speed, restart, samples=1000):
    """An epoch in batches of ten, and the first batch of the next, `restart` seconds late."""
    steady = [0.3 + 10 * i / speed for i in range(samples // 10 + 1)]
    arrivals = (*steady[:-1], steady[-1] + restart)
    shape = {"batch_sizes": (10,) * len(arrivals), "epoch_ends": (len(arrivals) - 1,)}
    return timing(speed, arrivals=arrivals, total_seconds=arrivals[-1], **shape)


def result(loader, speeds, **changes):
    return LoaderResult(loader, "ok", runs=tuple(Run(timing(s), "warm") for s in speeds), **changes)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def alive(processes):
    found = []
    for process in processes:
        try:
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.NoSuchProcess:
            pass
    return found


def new_children(before):
    """Live descendants that are new, less the helpers that multiprocessing keeps for good."""
    children = alive(set(psutil.Process().children(recursive=True)) - set(before))
    return [p for p in children if "resource_tracker" not in " ".join(p.cmdline())]
