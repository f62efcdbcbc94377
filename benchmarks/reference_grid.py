"""Times torch's own DataLoader at every point of a wide grid: the yardstick for the tuner.

    python benchmarks/reference_grid.py DATA WORKLOAD

It takes up to half an hour. Each point is saved as it comes, and a second call goes on from there.
Delete a workload from the file to measure it again.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from feedrate.system.own_folder import write_atomically
from workloads import WORKLOADS

FILE = Path(__file__).parents[1] / "docs" / "results" / "reference-grid.json"
WORKERS, PREFETCH = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), (1, 2, 4, 8)
GRID = [{"num_workers": 0}] + [
    {"num_workers": workers, "prefetch_factor": depth} for workers in WORKERS for depth in PREFETCH
]


def saved() -> dict[str, list[dict[str, Any]]]:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def is_finished(points: list[dict[str, Any]]) -> bool:
    return next_settings(points) is None


def next_settings(points: list[dict[str, Any]]) -> dict[str, int] | None:
    """A point is left out if a smaller one did not fit in memory."""
    done = [point["settings"] for point in points]
    too_large = [point["settings"] for point in points if point["status"] == "memory"]
    for settings in GRID:
        larger = (all(settings.get(k, 0) >= v for k, v in each.items()) for each in too_large)
        if settings not in done and not any(larger):
            return settings
    return None


def main(data: Path, name: str) -> None:
    workload, results = WORKLOADS[name](data), saved()
    points = results.setdefault(name, [])
    while settings := next_settings(points):
        started = time.monotonic()
        trial = workload.time(settings)
        points.append(
            {
                "settings": settings,
                "status": trial.status,
                "samples_per_second": round(trial.samples_per_second or 0, 1),
                "seconds": round(time.monotonic() - started, 2),
            }
        )
        print(name, *points[-1].values(), trial.reason, flush=True)
        FILE.parent.mkdir(exist_ok=True)
        write_atomically(FILE, json.dumps(results, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    main(Path(sys.argv[1]), sys.argv[2])
