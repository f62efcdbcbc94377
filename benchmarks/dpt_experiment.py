"""A reconstruction of DPT's experiment: its gain by batch size and resolution, epoch by epoch.

    python benchmarks/dpt_experiment.py PHOTOS

For each batch size and resolution, DPT's grid chooses workers and prefetch. Its choice and both
baselines then load two whole epochs in a fresh process, in turns, with the files evicted from the
page cache beforehand. The first epoch reads from the disk, and the second from memory.
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import rivals
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.timing import Settings, timing_of
from feedrate.measure.torch_loader import worker_settings
from feedrate.system import pagecache
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_forked
from feedrate.system.machine import describe_machine
from feedrate.system.own_folder import cache_folder, files_in
from feedrate.tuning.search.space import distinct, key_of
from workloads import photos

FILE = Path(__file__).parents[1] / "docs" / "results" / "dpt-experiment.json"
RESOLUTIONS, BATCH_SIZES, SAMPLES, ROUNDS = (64, 224), (16, 64, 128), 512, 3


def copy_photos(source: Path, folder: Path) -> None:
    """Each sample gets a file of its own, so that none is warm before its turn."""
    originals = [path for path, _ in photos(source).samples]
    (folder / "all").mkdir()
    for number in range(SAMPLES):
        shutil.copyfile(originals[number % len(originals)], folder / "all" / f"{number}.jpg")


def two_epochs(dataset: Any, batch_size: int, settings: Settings) -> dict[str, float]:
    pagecache.evict(files_in(Path(dataset.root)))
    span = TimingSpec(float("inf"), max_epochs=2)
    outcome = run_forked(
        lambda: time_batches(lambda: DataLoader(dataset, batch_size, True, **settings), span),
        JobLimits(600),
    )
    if not (timing := timing_of(outcome)):
        sys.exit(outcome.reason)
    first, second = (timing.arrivals[end - 1] for end in timing.epoch_ends)
    return {
        "first": first,
        "second": second - first,
        "disk_read_bytes": timing.disk_read_bytes or 0,
    }


def one_cell(folder: Path, resolution: int, batch_size: int) -> dict[str, Any]:
    dataset = photos(folder, resolution)
    loader = DataLoader(dataset, batch_size, shuffle=True)
    chosen = rivals.fastest(rivals.dpt(rivals.trials_of(loader)))
    names = {
        "DPT": chosen,
        "half": worker_settings(max(describe_machine().cpus // 2, 1)),
        "none": worker_settings(0),
    }
    runs: dict[str, list[Any]] = {key_of(each): [] for each in names.values()}
    for number in range(ROUNDS):
        for settings in distinct(names.values())[:: -1 if number % 2 else 1]:
            runs[key_of(settings)].append(two_epochs(dataset, batch_size, settings))
    return {"resolution": resolution, "batch_size": batch_size, "chosen": chosen} | {
        name: runs[key_of(settings)] for name, settings in names.items()
    }


def row(cell: dict[str, Any]) -> str:
    cells = [cell["resolution"], cell["batch_size"], "x".join(map(str, cell["chosen"].values()))]
    for epoch in ("first", "second"):
        ours, half, none = (
            statistics.median(run[epoch] for run in cell[name]) for name in ("DPT", "half", "none")
        )
        cells += [f"{ours:.2f} s", f"{half / ours:.2f}x", f"{none / ours:.2f}x"]
    return "| " + " | ".join(map(str, cells)) + " |"


def main(source: Path) -> None:
    epochs = "first epoch | over half | over none | second epoch | over half | over none"
    print(f"| pixels | batch | DPT's choice | {epochs} |\n|" + " ---: |" * 9)
    cells = []
    # The temporary folder may lie in memory, from where nothing can be evicted.
    with tempfile.TemporaryDirectory(dir=cache_folder("data")) as name:
        copy_photos(source, Path(name))
        for resolution in RESOLUTIONS:
            for batch_size in BATCH_SIZES:
                cells.append(one_cell(Path(name), resolution, batch_size))
                print(row(cells[-1]), flush=True)
    FILE.write_text(json.dumps(cells, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
