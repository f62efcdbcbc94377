"""`feedrate.DataLoader(num_workers="auto")` beside the best point of the stock loader's grid.

    python benchmarks/loader.py DATA WORKLOAD...            after reference_grid.py and tuner.py
    python benchmarks/loader.py --epochs DATA WORKLOAD...   measure only the whole epochs again
    python benchmarks/loader.py                             print what is saved

The stock loader gets the point that was fastest when tuner.py timed the grid's best three again, or
any other setting that was clearly faster in those rounds. The two take turns, each in a fresh
process. Each is given 5 s from the moment that it is built, and its steady speed is that of the
seconds after.

Whole epochs are about 2 s long for the stock loader. They are timed from the second on, with all
that happens between them. The stock loader runs them with and without persistent workers, and the
faster counts. "auto" runs them with default settings, which is what the target is for, and then
with `persistent_workers=True`. Exits with 1 if a target is missed.
"""

import json
import math
import statistics
import sys
import time
import warnings
from bisect import bisect
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import feedrate
import tuner
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.rate import sustained_rate
from feedrate.measure.stats import speed_ratio
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Settings, Timing
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_forked
from feedrate.system.own_folder import write_atomically
from feedrate.system.plain_data import from_data
from workloads import WORKLOADS, Workload

FILE = tuner.FILE.with_name("loader.json")
ROUNDS, SETTLE_SECONDS, STEADY_SECONDS = 5, 5, 5
EPOCH_ROUNDS, EPOCH_SECONDS, TIMED_EPOCHS, FEWEST_BATCHES = 3, 2, 2, 8
TARGETS = {"tensors": 4, "table": 10, "photos": 1.1, "stragglers": 1.0}
Row = dict[str, Any]


def run(workload: Workload, settings: Settings) -> Row:
    auto = settings["num_workers"] == "auto"
    workers = 0 if auto else settings["num_workers"]
    queue = workers * (settings.get("prefetch_factor") or 0)
    seconds = SETTLE_SECONDS + STEADY_SECONDS

    def job() -> Row:
        torch.seed()
        limits = {"max_memory": workload.max_memory} if auto else {}
        loader = workload.loader(feedrate.DataLoader if auto else DataLoader, **settings, **limits)
        choices, started = [(0.0, workers)], time.perf_counter()

        def count(_: object) -> int:
            if auto and (now := time.perf_counter() - started) > choices[-1][0] + 0.1:
                choices.append((now, loader.stats.workers))
            return workload.batch_size

        span = TimingSpec(seconds, queue, workers, min_batches=max(3 * queue, 2), max_batches=10**6)
        step = EmulatedStep(workload.step) if workload.step else None
        return {
            "timing": time_batches(lambda: loader, span, step=step, count=count),
            "choices": choices,
        }

    outcome = run_forked(job, JobLimits(900))
    if not outcome.ok:
        sys.exit(f"{settings}: {outcome.reason}")
    return summary(from_data(outcome.value["timing"], Timing), outcome.value["choices"], workers)


def summary(timing: Timing, choices: list[Any], workers: int) -> Row:
    def speed(start: float, end: float) -> float:
        first, last = bisect(timing.arrivals, start), bisect(timing.arrivals, end)
        ends = [each - first for each in timing.epoch_ends if first < each < last]
        arrivals, sizes = timing.arrivals[first:last], timing.batch_sizes[first:last]
        return round(sustained_rate(arrivals, sizes, ends, workers=workers), 1)

    steady = [count for at, count in choices if at > SETTLE_SECONDS] or [workers]
    return {
        "steady": speed(SETTLE_SECONDS, float("inf")),
        "at_five_seconds": speed(SETTLE_SECONDS - 1.5, SETTLE_SECONDS + 1.5),
        "workers": round(statistics.fmean(steady), 1),
        "peak_bytes": timing.peak_memory_bytes,
    }


def best_stock(timed: Row) -> Settings:
    best = tuner.reference(timed)
    fastest = max(timed["rows"].values(), key=lambda row: statistics.median(row["speeds"]))
    gain = speed_ratio(fastest["speeds"], best["speeds"])
    settings: Settings = (fastest if gain.value > 1.02 and gain.differs else best)["settings"]
    return settings


def measure(name: str, workload: Workload) -> Row:
    best = best_stock(json.loads(tuner.FILE.read_text())[name])
    contenders = {"stock": best, "auto": {"num_workers": "auto"}}
    runs: dict[str, list[Row]] = {each: [] for each in contenders}
    for number in range(ROUNDS):
        for each in list(contenders)[:: -1 if number % 2 else 1]:
            runs[each].append(run(workload, contenders[each]))
            print(name, each, runs[each][-1], file=sys.stderr, flush=True)
    full_speed = workload.batch_size / workload.step if workload.step else None
    return {"settings": best, "full_speed": full_speed, "limit": workload.max_memory, **runs}


def run_epochs(workload: Workload, settings: Settings, batches: int) -> float:
    auto = settings["num_workers"] == "auto"

    def job() -> float:
        torch.seed()
        limits = {"max_memory": workload.max_memory} if auto else {}
        kind = feedrate.DataLoader if auto else DataLoader
        loader, ends = workload.loader(kind, batches, **settings, **limits), []
        step = EmulatedStep(workload.step) if workload.step else id
        for _ in range(1 + TIMED_EPOCHS):
            for batch in loader:
                step(batch)
            ends.append(time.perf_counter())
        return round(TIMED_EPOCHS * batches * workload.batch_size / (ends[-1] - ends[0]), 1)

    outcome = run_forked(job, JobLimits(900))
    if not outcome.ok:
        sys.exit(f"{settings}: {outcome.reason}")
    return float(outcome.value)


def measure_epochs(name: str, workload: Workload, steady: Row) -> Row:
    best, speed = steady["settings"], median(steady["stock"], "steady")
    batches = max(FEWEST_BATCHES, round(EPOCH_SECONDS * speed / workload.batch_size))
    contenders = {"stock": best, "auto": {"num_workers": "auto"}}
    if best["num_workers"]:
        contenders["persistent"] = best | {"persistent_workers": True}
        contenders["auto persistent"] = {"num_workers": "auto", "persistent_workers": True}
    speeds: dict[str, list[float]] = {each: [] for each in contenders}
    for number in range(EPOCH_ROUNDS):
        for each in list(contenders)[:: -1 if number % 2 else 1]:
            speeds[each].append(run_epochs(workload, contenders[each], batches))
            print(name, each, speeds[each][-1], file=sys.stderr, flush=True)
    return {"batches": batches, "speeds": speeds}


def epochs_ratio(result: Row, contender: str) -> Any:
    """Return its speed over the faster stock loader's, or None if it was not run."""
    if contender not in (speeds := result.get("epochs", {}).get("speeds", {})):
        return None
    stock = (speeds[each] for each in ("stock", "persistent") if each in speeds)
    return speed_ratio(speeds[contender], max(stock, key=statistics.median))


def with_interval(ratio: Any) -> str:
    return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})" if ratio else ""


def median(runs: list[Row], field: str) -> float:
    return float(statistics.median(each[field] for each in runs))


def report(results: dict[str, Row]) -> int:
    steady_columns = "best stock loader | auto | ratio | workers | at 5 s | waiting"
    print(f"| workload | {steady_columns} | whole epochs | the same, persistent |")
    print("| --- |" + " ---: |" * 8)
    missed = []
    for name, result in results.items():
        stock, auto, settings = result["stock"], result["auto"], result["settings"]
        ratio = speed_ratio(*([each["steady"] for each in runs] for runs in (auto, stock)))
        early = statistics.median(each["at_five_seconds"] / each["steady"] for each in auto)
        workers, theirs = median(auto, "workers"), settings["num_workers"]
        waiting = (
            max(0, 1 - median(auto, "steady") / full) if (full := result["full_speed"]) else None
        )
        whole = epochs_ratio(result, "auto")
        cells = [
            f"{tuner.short(settings)}: {median(stock, 'steady'):,.0f}/s",
            f"{median(auto, 'steady'):,.0f}/s",
            with_interval(ratio),
            f"{workers:g}",
            f"{early:.0%}",
            "" if waiting is None else f"{waiting:.1%}",
            with_interval(whole) or "not run",
            with_interval(epochs_ratio(result, "auto persistent")),
        ]
        print(f"| {name} |", " | ".join(cells), "|")
        checks = {
            "too slow": ratio.value < TARGETS.get(name, 0.95),
            "slower over whole epochs": whole and whole.value < 0.95,
            "not settled in 5 s": early < 0.9,
            "as many workers as the stock loader": name == "stragglers" and workers >= theirs,
            "passed its memory limit": max(each["peak_bytes"] for each in auto)
            > (result.get("limit") or math.inf),
            "waits": name == "keeps-up" and (waiting or 0) >= 0.02,
            "more workers than are needed": name == "keeps-up" and workers > theirs,
        }
        missed += [f"{name}: {miss}" for miss, is_missed in checks.items() if is_missed]
    print("\n".join(missed) or "All targets are met.")
    return int(bool(missed))


def main(arguments: list[str]) -> int:
    results = json.loads(FILE.read_text()) if FILE.exists() else {}
    only_epochs = arguments[:1] == ["--epochs"]
    for name in arguments[1 + only_epochs :]:
        workload = WORKLOADS[name](Path(arguments[only_epochs]))
        steady = results[name] if only_epochs else measure(name, workload)
        results[name] = steady | {"epochs": measure_epochs(name, workload, steady)}
        write_atomically(FILE, json.dumps(results, separators=(",", ":")) + "\n")
    return report({name: results[name] for name in WORKLOADS if name in results})


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sys.exit(main(sys.argv[1:]))
