"""How long the first use of each recipe spends on compiling kernels.

    python benchmarks/first_use.py PHOTOS [RECIPE...]

A new process makes an `ImageDataset` and loads one batch, with an empty cache of kernels. Another
then does the same with that cache. Exits with 1 if ImageNet's recipe, "common", takes over 10 s.
"""

import os
import subprocess
import sys
import tempfile

LIMIT_SECONDS = 10
PROGRAM = """
import sys, time
import feedrate
from feedrate.bench.workloads.images.reference import reference_transform
from workloads import photos

source, recipe = sys.argv[1:]
transform = photos(source).transform if recipe == "common" else reference_transform(recipe)
started = time.perf_counter()
dataset = feedrate.ImageDataset(source, transform)
next(iter(feedrate.DataLoader(dataset, 16, num_workers="auto")))
print(time.perf_counter() - started)
"""


def main(source: str, recipes: list[str]) -> int:
    print("| recipe | the first time | later |\n| --- | ---: | ---: |")
    is_missed = False
    for recipe in recipes:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", PROGRAM, os.path.abspath(source), recipe]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            first, later = (
                float(subprocess.check_output(command, env=environment, cwd=sys.path[0]))
                for _ in range(2)
            )
        print(f"| {recipe} | {first:.1f} s | {later:.1f} s |", flush=True)
        is_missed |= recipe == "common" and first > LIMIT_SECONDS
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:] or ["common", "deit", "dino"]))
