"""The automatic tuner beside the reference grid, DPT, Optuna's TPE and the cores-minus-one rule.

    python benchmarks/tuner.py DATA WORKLOAD...   measure, after reference_grid.py
    python benchmarks/tuner.py                    print what is saved

The tuner runs twice, for a user with no workers and for one with two. It and TPE get the same
budget: a tenth of the grid's time, or the default of 60 s if that is less. DPT may finish. Then all
of their choices, the user's own settings and the grid's best three are timed again in turns, since
the best of many noisy trials is too high. Exits with 1 if a target is missed.
"""

import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import feedrate
import reference_grid
import rivals
from feedrate.measure.stats import speed_ratio
from feedrate.measure.timing import Trial
from feedrate.measure.torch_loader import worker_settings
from feedrate.measure.trials import TrialRunner
from feedrate.system.machine import describe_machine
from feedrate.system.own_folder import write_atomically
from feedrate.tuning.search.space import distinct, key_of
from workloads import WORKLOADS, Workload

FILE = reference_grid.FILE.with_name("tuner.json")
ROUNDS, OWN = 5, (0, 2)
Row = dict[str, Any]


def with_feedrate(workload: Workload, own: int, budget: float) -> Row:
    options = {
        "step": workload.step,
        "max_memory": workload.max_memory,
        "budget": budget,
        "progress": False,
    }
    started = time.monotonic()
    best = feedrate.tune(workload.loader(num_workers=own), fresh=True, **options)
    tuned = time.monotonic()
    again = feedrate.tune(workload.loader(num_workers=own), **options)
    return {
        "settings": best.settings,
        "seconds": round(tuned - started, 2),
        "trials": len(best.trials),
        "notices": [notice.code for notice in best.notices],
        "overflows": sum(trial.status == "memory" for trial in best.trials),
        "peak_bytes": max(t.timing.peak_memory_bytes for t in best.trials if t.timing),
        "remembered_seconds": round(time.monotonic() - tuned, 2) if again.remembered else None,
    }


def with_rival(workload: Workload, search: Callable[[TrialRunner], Sequence[Trial]]) -> Row:
    started = time.monotonic()
    taken = search(rivals.trials_of(workload.loader(), workload.step, workload.max_memory))
    return {
        "settings": rivals.fastest(taken),
        "seconds": round(time.monotonic() - started, 2),
        "trials": len(taken),
        "overflows": sum(trial.status == "memory" for trial in taken),
    }


def measure(workload: Workload, grid: list[Row]) -> Row:
    fitting = [point for point in grid if point["status"] == "ok"]
    grid_seconds = sum(point["seconds"] for point in fitting)
    budget = min(grid_seconds / 10, 60)
    rows = {f"auto from {own}": with_feedrate(workload, own, budget) for own in OWN}
    rows["DPT"] = with_rival(workload, rivals.dpt)
    rows["TPE"] = with_rival(workload, lambda trials: rivals.tpe(trials, budget))
    rows["cores - 1"] = {"settings": worker_settings(describe_machine().cpus - 1)}
    rows |= {f"own {own}": {"settings": worker_settings(own)} for own in OWN}
    # Of the points within 1% of the top, the smallest come first, as they do in the grid.
    near_top = 0.99 * max(point["samples_per_second"] for point in fitting)
    fitting.sort(key=lambda point: -min(point["samples_per_second"], near_top))
    for place, point in enumerate(fitting[:3], start=1):
        rows[f"grid {place}"] = {"settings": worker_settings(0) | point["settings"]}

    contenders = distinct(row["settings"] for row in rows.values())
    speeds: dict[str, list[float]] = {key_of(each): [] for each in contenders}
    for number in range(ROUNDS):
        for each in contenders[::-1] if number % 2 else contenders:
            speeds[key_of(each)].append(round(workload.time(each).samples_per_second or 0, 1))
    for row in rows.values():
        row["speeds"] = speeds[key_of(row["settings"])]
    return {"grid_seconds": round(grid_seconds, 1), "limit": workload.max_memory, "rows": rows}


def reference(result: Row) -> Row:
    best = [row for name, row in result["rows"].items() if name.startswith("grid")]
    if not (timed := [row for row in best if all(row["speeds"])]):
        sys.exit("Each of the grid's best settings failed a timing. Run reference_grid.py again.")
    return max(timed, key=lambda row: statistics.median(row["speeds"]))


def misses(result: Row) -> list[str]:
    found = []
    for own in OWN:
        row, own_row = result["rows"][f"auto from {own}"], result["rows"][f"own {own}"]
        if not all(row["speeds"] + own_row["speeds"]):
            found.append(f"from {own} workers: a timing failed")
            continue
        to_grid = speed_ratio(row["speeds"], reference(result)["speeds"])
        to_own = speed_ratio(row["speeds"], own_row["speeds"])
        checks = {
            "behind the grid": to_grid.value < 0.95 and to_grid.differs,
            "took too long": row["seconds"] > result["grid_seconds"] / 10,
            "slower than the user's own": to_own.value < 1 and to_own.differs,
            "not remembered within a second": (row["remembered_seconds"] or 1) >= 1,
            "passed its memory limit": row["overflows"]
            or row["peak_bytes"] > (result["limit"] or 1e18),
        }
        found += [f"from {own} workers: {miss}" for miss, missed in checks.items() if missed]
    return found


def short(settings: Row) -> str:
    count = settings["num_workers"]
    return f"{count}x{settings['prefetch_factor']}" if count else "0"


def cell(row: Row, best: Row) -> str:
    text = short(row["settings"])
    if row is best:
        return f"{text}: {statistics.median(row['speeds']):,.0f}/s"
    if not all(row["speeds"]):
        return f"{text}: failed"
    ratio = speed_ratio(row["speeds"], best["speeds"])
    took = f", {row['seconds']:.0f} s" if "seconds" in row else ""
    return f"{text}: {ratio.value:.2f}{'' if ratio.differs else ' ='}{took}"


def report(results: dict[str, Row]) -> int:
    columns = ["auto from 0", "auto from 2", "DPT", "TPE", "cores - 1", "own 0", "own 2"]
    print("| workload | grid's best |", " | ".join(columns), "|\n|" + " --- |" * (len(columns) + 2))
    for name, result in results.items():
        best = reference(result)
        cells = [f"{cell(best, best)}, {result['grid_seconds']:.0f} s"]
        cells += [cell(result["rows"][column], best) for column in columns]
        print(f"| {name} |", " | ".join(cells), "|")
    missed = [f"{name}, {miss}" for name, result in results.items() for miss in misses(result)]
    print("\n".join(missed) or "All targets are met.")
    return int(bool(missed))


def main(arguments: list[str]) -> int:
    results = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in arguments[1:]:
        if not reference_grid.is_finished(grid := reference_grid.saved().get(name, [])):
            sys.exit(f"Run reference_grid.py on {name} first.")
        results[name] = measure(WORKLOADS[name](Path(arguments[0])), grid)
        write_atomically(FILE, json.dumps(results, separators=(",", ":")) + "\n")
    return report({name: results[name] for name in WORKLOADS if name in results})


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as os.environ["FEEDRATE_CACHE_DIR"]:
        sys.exit(main(sys.argv[1:]))
