"""Checks `diagnose` and `watch` against a plain training loop with a stopwatch.

python benchmarks/diagnosis.py [accuracy] [predictions] [overhead] [--only TEXT,TEXT] [--busy]

The part `names` is `accuracy` without the timing of the true gains, and takes half as long.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

import feedrate
from feedrate.diagnosis.remedies import Remedy
from feedrate.measure.steps import EmulatedStep
from feedrate.system.machine import allowed_cpus
from planted import Made, Planted, make_files, pipelines


def train(loader: Any, step_seconds: float, seconds: float) -> tuple[float, float]:
    """The share of waiting and the batches a second: of whole epochs, if they are short."""
    step, epochs = EmulatedStep(step_seconds), list[list[float]]()
    if getattr(loader, "persistent_workers", False):
        next(iter(loader))
        time.sleep(0.5)  # A real epoch leaves no batches in the making for the next to wait on.
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        epochs.append(marks := [time.perf_counter()])
        for batch in loader:
            step(batch)
            marks.append(time.perf_counter())
            if len(epochs) == 1 and marks[-1] - began > seconds:
                # The rest of this epoch would go as its later part did.
                half, length = len(marks) // 3, _length(loader)
                rest = (length - half) * (marks[-1] - marks[half]) / (len(marks) - 1 - half)
                rate = length / (marks[half] - began + rest)
                return 1 - rate * step_seconds, rate
    rate = sum(len(marks) - 1 for marks in epochs) / (time.perf_counter() - began)
    return 1 - rate * step_seconds, rate


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 10**6


def pasted(loader: DataLoader[Any], advice: Any) -> Any:
    """The loader as it would be after following the advice."""
    pairs = [part.strip(" .)").split("=") for part in advice.change.split(",") if "=" in part]
    settings = {
        name: {"True": True, "False": False}.get(v) or (v.isdigit() and int(v)) for name, v in pairs
    }
    ours, images = ("DataLoader" in advice.change), ("ImageDataset" in advice.change)
    return Remedy(advice, settings, ours, images).apply(loader)


def true_gain(planted: Planted, advice: Any) -> float:
    """The median of three pairs, taken in turns."""

    def rate(loader: Any) -> float:
        return train(loader, planted.step, 1.5)[1]

    build = planted.build
    return statistics.median(rate(pasted(build(), advice)) / rate(build()) for _ in range(3))


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    started = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def chosen(folder: Path, only: str) -> Iterator[Planted]:
    """Yield the pipelines, each while the busy processes that it asks for are running."""
    for each in pipelines(folder):
        if any(text in each.name for text in only.split(",")):
            with busy_processes(each.crowd * len(allowed_cpus())):
                yield each


def promised(advice: Any) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(advice.gain, *advice.interval)


def mostly_kept(promises: list[tuple[Any, float]]) -> bool:
    """Whether nine in ten true gains lie within the interval that their advice stated."""
    kept = sum(advice.interval[0] <= gain <= advice.interval[1] for advice, gain in promises)
    print(f"Gains within their stated interval: {kept} of {len(promises)}.")
    return kept >= 0.9 * len(promises)


def accuracy(folder: Path, only: str, *, times_gains: bool = True) -> bool:
    print("| pipeline | planted | named | waiting | true | advice | gain | true | s |")
    print("| --- | --- | --- | ---: | ---: | --- | ---: | ---: | ---: |")
    right, shares, gains, promises = [], [], [], []
    for each in chosen(folder, only):
        began = time.perf_counter()
        found = feedrate.diagnose(each.build(), step=each.step, progress=False)
        took = time.perf_counter() - began
        share = train(each.build(), each.step, 2)[0]
        is_noted = each.notice in ("", *(notice.code for notice in found.notices))
        right.append(found.bottleneck == each.bottleneck and is_noted)
        named = found.bottleneck + ("" if is_noted else f", without {each.notice}")
        shares.append(abs(found.wait_share - share))
        cells = []
        for advice in (
            advice for advice in found.advice if times_gains and advice.basis != "bound"
        ):
            gain = true_gain(each, advice)
            gains.append(abs(advice.gain / gain - 1))
            cells.append((f"`{advice.change}`", promised(advice), f"{gain:.2f}x"))
            promises.append((advice, gain))
        advised = " | ".join(
            "<br>".join(column) for column in zip(*cells or [[""] * 3], strict=True)
        )
        print(
            f"| {each.name} | {each.bottleneck} | {named} | {found.wait_share:.0%} | "
            f"{max(share, 0):.0%} | {advised} | {took:.0f} |",
            flush=True,
        )
    print(f"\nNamed rightly: {sum(right)} of {len(right)}.")
    print(f"Waiting within 3 points: {sum(s <= 0.03 for s in shares)}, at worst {max(shares):.1%}.")
    if not times_gains:
        return all(right)
    print(f"Gains within 20%: {sum(g <= 0.2 for g in gains)} of {len(gains)}.")
    return (
        mostly_kept(promises)
        and all(right)
        and max(shares) <= 0.03
        and max(gains, default=0) <= 0.2
    )


def names(folder: Path, only: str) -> bool:
    return accuracy(folder, only, times_gains=False)


def predictions(folder: Path, only: str) -> bool:
    """The gains that `watch` and `run` work out without trying them."""
    errors, promises = [], []
    for each in chosen(folder, only):
        train(watched := feedrate.watch(each.build()), each.step, 3)
        for advice in (each for each in watched.diagnosis().advice if each.basis == "predicted"):
            gain = true_gain(each, advice)
            errors.append(abs(advice.gain / gain - 1))
            promises.append((advice, gain))
            print(
                f"{each.name}: {advice.change}: {promised(advice)}, and truly {gain:.2f}x",
                flush=True,
            )
    print(f"Predictions within 20%: {sum(e <= 0.2 for e in errors)} of {len(errors)}.")
    print(f"The worst is off by {max(errors, default=0):.0%}.")
    return mostly_kept(promises) and max(errors, default=0) <= 0.2


def overhead() -> bool:
    """With a step that computes in Python, so that it also pays for the GIL."""

    def epoch(loader: Any) -> float:
        periods, last = [], None
        for _ in loader:
            until = time.thread_time() + 0.01
            while time.thread_time() < until:
                pass
            periods += [time.perf_counter() - last] if last else []
            last = time.perf_counter()
        return statistics.fmean(periods)

    ratios = []
    for workers in (0, 1):
        plain = DataLoader(Made(lambda _: torch.zeros(8), 600), 4, num_workers=workers)
        watched = feedrate.watch(plain)
        ratios.append(statistics.median(epoch(watched) / epoch(plain) for _ in range(15)))
        print(f"With {workers} workers, watching costs {ratios[-1] - 1:.2%} at 10 ms a step.")
    sizes = []
    for number, _ in enumerate(feedrate.watch(DataLoader(range(1_000_001), None))):
        sizes += [psutil.Process().memory_info().rss] if number in (10_000, 1_000_000) else []
    print(f"Over a million steps, memory grew by {(sizes[1] - sizes[0]) / 1e6:.2f} MB.")
    return max(ratios) < 1.01 and sizes[1] - sizes[0] < 5e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["accuracy", "predictions", "overhead"])
    parser.add_argument(
        "--only", default="", help="Only the pipelines with one of these in their name."
    )
    parser.add_argument("--busy", action="store_true", help="Run a busy process beside them.")
    options, met = parser.parse_args(), []
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for part in (accuracy, names, predictions):
        if part.__name__ in options.parts:
            with tempfile.TemporaryDirectory() as folder, busy_processes(int(options.busy)):
                make_files(Path(folder))
                met.append(part(Path(folder), options.only))
    if "overhead" in options.parts:
        met.append(overhead())
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
