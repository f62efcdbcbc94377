"""Whole epochs of feedrate with default settings, beside DALI and TurboLoader at their best.

    python benchmarks/epochs.py photos PHOTOS       1,600 photos, against DALI on the CPU
    python benchmarks/epochs.py photos-420 PHOTOS   the same, encoded again as 4:2:0
    python benchmarks/epochs.py cifar10 CIFAR10     all of a CIFAR-10 folder, against TurboLoader

PHOTOS and CIFAR10 have class folders. `feedrate bench --install` makes the peers' environments.

feedrate runs as `DataLoader(ImageDataset(...), 64, shuffle=True, num_workers="auto")`. The peer
runs through its adapter, with the fastest of that adapter's settings. Each loader has a process of
its own, and they take turns. In a turn, the loader is built anew and runs some epochs, which are
timed from outside with all that happens between them. The targets are for the epochs after the
first. The first is shown apart, and includes building the loader. Exits with 1 on a missed target.
"""

import argparse
import contextlib
import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from PIL import Image

import feedrate
from feedrate.bench.adapters import resolve_names
from feedrate.bench.adapters.feedrate import Feedrate, image_dataset
from feedrate.bench.runner.environments import Environment, offline_prefix
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.images.workload import ImageWorkload
from feedrate.measure.experiment import Experiment
from feedrate.measure.timing import Settings
from feedrate.system.machine import describe_machine
from feedrate.system.scratch import scratch_folder
from feedrate.tuning.search.space import points_of

PHOTOS, TIMED_EPOCHS, TUNING_ROUNDS = 1600, 2, 2
# The peer, and the least ratio to it for each of our loaders. None means that it is only shown.
CASES: dict[str, tuple[str, dict[str, float | None]]] = {
    "photos": ("dali", {"feedrate-packed": 2, "feedrate": 1.3}),
    "photos-420": ("dali", {"feedrate-packed": 2, "feedrate": 1.3}),
    "cifar10": ("turboloader", {"feedrate-packed": 1, "feedrate": None}),
}
Turn = Callable[[Settings, int], list[float]]
"""Builds a loader with those settings, and returns the seconds of each of that many epochs."""


def adapter_named(name: str) -> Any:
    module, _, kind = resolve_names([name])[0].partition(":")
    return getattr(import_module(module), kind)()


def copy_photos(source: Path, folder: Path, *, subsampled: bool) -> Path:
    """Make `PHOTOS` files in class folders, repeating the photos if there are fewer."""
    paths = sorted(source.glob("*/*"))
    paths = paths[:: max(1, len(paths) // PHOTOS)]
    first: dict[Path, Path] = {}
    for number, path in zip(range(PHOTOS), cycle(paths)):
        (copy := folder / path.parent.name / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        if subsampled and path not in first:
            Image.open(path).convert("RGB").save(copy, quality=90, subsampling="4:2:0")
            first[path] = copy
        else:
            shutil.copyfile(first.get(path, path), copy)
    return folder


def build(adapter: Any, data: Any, folder: Path, settings: Settings) -> Iterable[Any]:
    if not isinstance(adapter, Feedrate):
        return adapter.build(data, folder, **settings)  # type: ignore[no-any-return]
    dataset = image_dataset(data, adapter.source(data, folder))
    return feedrate.DataLoader(dataset, batch_size=64, shuffle=True, num_workers="auto")


def serve(name: str, saved: Path, folder: Path) -> None:
    """Answer each line of the input with a turn."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # A library may print.
    adapter, data = adapter_named(name), Workload.load(saved)
    adapter.convert(data, folder)
    for line in sys.stdin:
        settings, epochs = json.loads(line)
        ends = [time.perf_counter()]
        loader = build(adapter, data, folder, settings)
        for _ in range(epochs):
            if (count := sum(len(labels) for _, labels in loader)) != len(data):
                sys.exit(f"{name} gave {count} samples of {len(data)}")
            ends.append(time.perf_counter())
        del loader
        gc.collect()  # Its workers must be gone before another loader's turn.
        print(json.dumps([b - a for a, b in pairwise(ends)]), file=answers)


@contextlib.contextmanager
def contender(name: str, saved: Path) -> Iterator[Turn]:
    if (python := Environment(adapter_named(name).requires).python) is None:
        sys.exit(f"Install {name} first: feedrate bench --loaders {name} --install")
    (folder := saved.with_name(name)).mkdir()
    command = [*offline_prefix(), python, __file__, "--serve", name, str(saved), str(folder)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:

        def turn(settings: Settings, epochs: int) -> list[float]:
            assert process.stdout
            print(json.dumps([settings, epochs]), file=process.stdin)
            answer = process.stdout.readline() or sys.exit(f"{name} has failed.")
            return list(json.loads(answer))

        yield turn


def fastest_settings(turn: Turn, points: list[Settings]) -> Settings:
    """Time every point, and then the faster half in turns."""
    turn(points[0], 1)
    seconds = [[turn(point, 2)[1]] for point in points]
    close = sorted(range(len(points)), key=seconds.__getitem__)[: (len(points) + 1) // 2]
    for index in close * (TUNING_ROUNDS - 1):
        seconds[index].append(turn(points[index], 2)[1])
    return points[min(close, key=lambda index: statistics.fmean(seconds[index]))]


def measure(case: str, source: Path, rounds: int, scratch: Path) -> int:
    peer, targets = CASES[case]
    if case != "cifar10":
        source = copy_photos(source, scratch / "photos", subsampled=case == "photos-420")
    request = WorkloadRequest(str(source), float("inf"), 64, repeat=False)
    data = replace(ImageWorkload.open(request), cpus=describe_machine().cpus)
    data.save(saved := scratch / "workload.npz")
    names = [*targets, peer]
    firsts, laters = (Experiment({name: [] for name in names}) for _ in range(2))
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(contender(name, saved)) for name in names}
        for name in targets:
            turns[name]({}, 1)  # For the imports and the kernels.
        best = fastest_settings(turns[peer], points_of(adapter_named(peer).space(data)))
        for _, order in laters.rounds(rounds):
            for name in order:
                first, *later = turns[name](best if name == peer else {}, 1 + TIMED_EPOCHS)
                firsts.record(name, len(data) / first)
                laters.record(name, len(data) / statistics.fmean(later))
    print(f"{case}: {len(data):,} samples, {rounds} rounds, {peer} with {best}")
    print(f"| loader | later epochs | over {peer} | target | first epoch | over {peer} |")
    print("| --- |" + " ---: |" * 5)
    missed = []
    for name in names:
        target, ratio = targets.get(name), laters.ratio(name, peer)
        cells = [*cells_of(laters, name, peer), str(target or ""), *cells_of(firsts, name, peer)]
        print(f"| {name} |", " | ".join(cells), "|")
        missed += [name] if target and ratio and ratio.value < target else []
    print(f"Too slow: {', '.join(missed)}." if missed else "All targets are met.")
    return int(bool(missed))


def cells_of(experiment: Experiment[str], name: str, peer: str) -> tuple[str, str]:
    ratio = experiment.ratio(name, peer)
    assert ratio
    interval = f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"
    return f"{experiment.median(name):,.0f}/s", "" if name == peer else interval


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with scratch_folder() as scratch:
        return measure(arguments.case, arguments.folder, arguments.rounds, scratch)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], *map(Path, sys.argv[3:]))
    else:
        sys.exit(main())
