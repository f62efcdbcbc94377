"""The timing loop's own cost and accuracy, and how soon `feedrate --help` answers.

    python benchmarks/loop.py

Exits with 1 if a target is missed.
"""

import queue
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.steps import EmulatedStep

ROUNDS = 5
BATCH = [torch.zeros(64, 3, 8, 8), torch.zeros(64)]


def cost_per_batch(count: int = 50_000) -> float:
    """Seconds that the loop adds to a bare `for` over the same batches."""
    batches = [BATCH] * count
    started = time.perf_counter()
    for batch in batches:
        id(batch)
    bare = time.perf_counter() - started
    timing = time_batches(lambda: batches, TimingSpec(3600, max_epochs=1), step=id)
    return (timing.total_seconds - bare) / count


def paced(*gaps: float) -> Iterator[Any]:
    """Batches on a fixed schedule, so that oversleeping does not change the true speed."""
    due = time.perf_counter()
    for gap in cycle(gaps):
        due += gap
        time.sleep(max(0, due - time.perf_counter()))
        yield BATCH


def behind_a_full_queue() -> Iterator[Any]:
    """A second of start-up fills a queue of fifty batches, which the loop is not told about."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    producer = threading.Thread(target=lambda: list(map(ready.put, islice(paced(0.02), 170))))
    producer.start()
    time.sleep(1)
    try:
        while True:
            yield ready.get()
    finally:
        producer.join()


class Slow:
    def __len__(self) -> int:
        return 10**6

    def __getitems__(self, indices: list[int]) -> list[int]:
        time.sleep(0.2)
        return indices


KNOWN: dict[str, tuple[float, Callable[[], Iterable[Any]], dict[str, Any]]] = {
    "steady, 10 ms a batch": (64 / 0.01, partial(paced, 0.01), {}),
    "100 ms and 1 ms in turn": (128 / 0.101, partial(paced, 0.1, 0.001), {}),
    "behind a full queue": (64 / 0.02, behind_a_full_queue, {}),
    "8 workers, 200 ms a batch": (8 * 64 / 0.2, partial(DataLoader, Slow(), 64, num_workers=8), {}),
    "behind a 25 ms step": (64 / 0.025, partial(cycle, [BATCH]), {"step": EmulatedStep(0.025)}),
}


def help_seconds() -> float:
    started = time.perf_counter()
    command = Path(sys.executable).with_name("feedrate")
    subprocess.run([command, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> int:
    costs, helps, errors = [], [], {name: [] for name in KNOWN}
    for _ in range(ROUNDS):
        costs.append(cost_per_batch())
        helps.append(help_seconds())
        for name, (truth, build, options) in KNOWN.items():
            measured = time_batches(build, TimingSpec(2), **options).samples_per_second
            errors[name].append(abs(measured / truth - 1))
    cost, answer = statistics.median(costs), statistics.median(helps)
    print(f"loop cost: {cost * 1e6:.1f} microseconds a batch (target: under 20)")
    print(f"feedrate --help: {answer:.2f} s (target: under 0.3)")
    for name, each in errors.items():
        print(f"{name}: off by {max(each):.2%} at worst (target: under 3%)")
    return int(cost >= 20e-6 or answer >= 0.3 or max(map(max, errors.values())) >= 0.03)


if __name__ == "__main__":
    sys.exit(main())
