"""Awkward datasets under "auto", with killed workers, Ctrl-C and resumes. It needs Linux.

    python benchmarks/soak.py [FAULTS [SEED]]

It draws cases from `awkward.py` until so many faults have been injected, 10,000 by default, and
forces random worker counts on top of those. Every batch is held against a run that was not
disturbed. Exits with 1 if a batch is lost, repeated or changed, if memory grows, or if a process,
thread, file or mapping is left.
"""

import contextlib
import gc
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from awkward import Case, Disturber, Saboteur, loader_processes, run, write_rows

FAULTS = ("kills", "Ctrl-C", "resumes")
MOST_GROWTH = 20_000_000
ME = psutil.Process()


class Interrupter(Disturber):
    """Also presses Ctrl-C from a timer's signal, so at any point of the loader's code."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed, rate=0.7)
        self.is_armed = False
        signal.signal(signal.SIGALRM, self._press)
        signal.signal(signal.SIGINT, self._interrupt)

    def next_batch(self, batches: Iterator[Any]) -> Any:
        if self.choices.random() < 0.5:
            signal.setitimer(signal.ITIMER_REAL, 10 ** self.choices.uniform(-4.5, -1.5))
        try:
            while True:
                try:
                    self.is_armed = True
                    # A call of next() would give Python a place to act on Ctrl-C, with the batch
                    # delivered and not yet stored. That is the caller's loss, not the loader's.
                    for batch in batches:
                        self.is_armed = False
                        return batch
                    self.is_armed = False
                    return None
                except KeyboardInterrupt:
                    self.counts["Ctrl-C"] += 1
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _press(self, *_: object) -> None:
        if os.getpid() == ME.pid and self.is_armed:
            for worker in loader_processes():  # A terminal sends it to all.
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.send_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    def _interrupt(self, *_: object) -> None:
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt


def holdings() -> dict[str, int]:
    gc.collect()
    return {
        "processes": len(ME.children(recursive=True)),
        "threads": threading.active_count(),
        "open files": ME.num_fds(),
        "mappings": Path("/proc/self/maps").read_text().count("/memfd:feedrate"),
    }


def check(case: Case, path: Path, saboteur: Interrupter) -> tuple[int, str | None]:
    """Return the number of batches, and what went wrong."""
    expected = run(case, path, Saboteur(), epochs=3)
    try:
        with saboteur.steering():
            seen = run(case, path, saboteur, epochs=3)
    except Exception:
        return 0, traceback.format_exc()
    pairs = enumerate(itertools.zip_longest(seen, expected))
    first = next((at for at, (got, wanted) in pairs if got != wanted), None)
    return len(seen), None if first is None else f"batch {first} differs"


def main(faults: int = 10_000, seed: int = 0) -> int:
    for message in (".*It is replaced", "to resume a stream", "the sampler gives another order"):
        warnings.filterwarnings("ignore", message)
    choices, saboteur, started = random.Random(seed), Interrupter(seed), time.monotonic()
    problems, memory, batches = [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(Path(folder))
        run(Case.draw(choices), path, Saboteur())
        gc.freeze()
        before = holdings()
        while sum(saboteur.counts[name] for name in FAULTS) < faults:
            count, problem = check(case := Case.draw(choices), path, saboteur)
            if not problem and (now := holdings()) != before:
                problem, before = f"it left {now}, from {before}", now
            if problem:
                problems.append(f"{case}: {problem}")
                print(problems[-1], file=sys.stderr, flush=True)
            batches += count
            if len(memory) % 25 == 24:
                print(dict(saboteur.counts), file=sys.stderr, flush=True)
            memory.append(ME.memory_info().rss)
    quarter = max(len(memory) // 4, 1)
    growth = statistics.median(memory[-quarter:]) - statistics.median(
        memory[-3 * quarter :][:quarter]
    )
    problems += ["memory grows"] * (growth > MOST_GROWTH)
    print(f"{len(memory):,} cases, {batches:,} batches, {time.monotonic() - started:.0f} s")
    print(", ".join(f"{count:,} {name}" for name, count in saboteur.counts.items()))
    print(f"Memory from the second quarter to the last: {growth / 1e6:+.1f} MB")
    print(f"{len(problems)} problems." if problems else "Nothing is lost, repeated or left behind.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
