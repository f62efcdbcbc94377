"""The CPU time and the memory that opening a million rows takes, in two source trees by turns.

    python benchmarks/manifest_cost.py src OTHER/src [FOLDER] [ROUNDS]

FOLDER keeps the files for the next time, as `catalog_scale.py` does. The memory is the whole
process's peak, with torch. Exits with 1 unless the first tree takes at most a fifth of the other's
time, and no more memory. It needs Linux.
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from catalog_scale import write

ROWS, MOST_TIME, MOST_MEMORY = 10**6, 0.2, 1.0
OPEN = """
import resource, sys, time
from feedrate import ImageDataset
started = time.process_time()
assert len(ImageDataset(sys.argv[1], rescan=True)) == int(sys.argv[2])
print(time.process_time() - started, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def opened(tree: str, manifest: Path) -> list[float]:
    command = [sys.executable, "-c", OPEN, str(manifest), str(ROWS)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": tree})
    return [float(each) for each in printed.split()]


def main(trees: list[str], root: Path, rounds: int) -> int:
    if not (root / "manifest.csv").exists():
        write(root, ROWS)
    with open(root / "manifest.csv") as table, open(root / "manifest.jsonl", "w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in csv.DictReader(table))
    missed = False
    for name in ("manifest.csv", "manifest.jsonl"):
        runs = [[opened(tree, root / name) for tree in trees] for _ in range(rounds)]
        for place, (what, unit, most) in enumerate((("s", 1, MOST_TIME), ("MB", 1e6, MOST_MEMORY))):
            ours, other = (statistics.median(run[t][place] for run in runs) / unit for t in (0, 1))
            ratio = statistics.median(run[0][place] / run[1][place] for run in runs)
            print(f"{name}: {ours:.4g} {what} against {other:.4g}, {ratio:.3f}x (target {most}x)")
            missed |= ratio > most
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{name}/cache"
        folder, rounds = [*sys.argv[3:], *[f"{name}/files", "3"][len(sys.argv) - 3 :]]
        sys.exit(main(sys.argv[1:3], Path(folder, str(ROWS)), int(rounds)))
