"""A catalog of ten million samples against one of a million: its time, and its peak memory.

    python benchmarks/catalog_scale.py [FOLDER] [ROUNDS]

The files are hard links in class folders of a thousand, which FOLDER keeps for the next time. Each
opening has a process of its own, and the sizes take turns. Exits with 1 if a target is missed.
It needs Linux.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

SIZES, EACH = (10**6, 10**7), 1000
MOST_BYTES, MOST_RATIO = 1.5e9, 12
OPEN = """
import resource, sys, time
from feedrate.catalog.sources import open_catalog
started = time.perf_counter()
assert len(open_catalog(sys.argv[1], rescan=sys.argv[2] == "read")) == int(sys.argv[3])
print(time.perf_counter() - started, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def write(root: Path, samples: int) -> None:
    (root / "data").mkdir(parents=True)
    with open(root / "partial.csv", "w") as manifest:
        manifest.write("path,label\n")
        for label in range(samples // EACH):
            (folder := root / "data" / f"n{label:08}").mkdir()
            names = [f"{folder.name}_{number}.JPEG" for number in range(EACH)]
            Image.new("RGB", (16, 16), label).save(first := f"{folder}/{names[0]}")
            for name in names[1:]:
                os.link(first, f"{folder}/{name}")
            manifest.writelines(f"data/{folder.name}/{name},{folder.name}\n" for name in names)
    (root / "partial.csv").rename(root / "manifest.csv")


def opened(source: Path, how: str, samples: int) -> list[float]:
    command = [sys.executable, "-c", OPEN, str(source), how, str(samples)]
    return [float(each) for each in subprocess.check_output(command).split()]


def main(root: Path, rounds: int) -> int:
    missed = False
    for samples in SIZES:
        if not (root / str(samples) / "manifest.csv").exists():
            write(root / str(samples), samples)
    for source in ("data", "manifest.csv"):
        for how in ("read", "remembered"):
            runs = [[opened(root / str(n) / source, how, n) for n in SIZES] for _ in range(rounds)]
            small, large = (statistics.median(run[size][0] for run in runs) for size in (0, 1))
            ratio = statistics.median(run[1][0] / run[0][0] for run in runs)
            peak = max(run[1][1] for run in runs)
            print(
                f"{source}, {how}: {small:.3g} s and {large:.3g} s, {ratio:.1f}x (target "
                f"{MOST_RATIO}x), {peak / 1e9:.2f} GB (target {MOST_BYTES / 1e9} GB)",
                flush=True,
            )
            missed |= ratio > MOST_RATIO or peak > MOST_BYTES
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{name}/cache"
        folder, rounds = [*sys.argv[1:], *[f"{name}/files", "3"][len(sys.argv) - 1 :]]
        sys.exit(main(Path(folder), int(rounds)))
