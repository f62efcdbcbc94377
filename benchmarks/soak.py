"""Epochs with "auto" under random worker kills, early breaks and Ctrl-C. It needs Linux.

    python benchmarks/soak.py [EPOCHS]

Every batch is held against a loader that ran undisturbed. After a Ctrl-C, which goes to the workers
too, the epoch goes on with the same iterator or from a checkpoint. Exits with 1 if a batch is lost,
repeated or changed, if memory grows, or if a process, thread, file or mapping is left.
"""

import contextlib
import gc
import os
import random
import signal
import statistics
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

import feedrate

SAMPLES, BATCH_SIZE = 320, 4
MOST_GROWTH = 10_000_000
ME = psutil.Process()


class Samples:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds)
        return torch.rand(()).repeat(10_000), index


def build(seconds: float, max_workers: int) -> Any:
    dataset: Any = Samples(seconds)
    return feedrate.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers="auto", max_workers=max_workers
    )


def digest(batch: Any) -> tuple[Any, ...]:
    return batch[1].tolist(), batch[0][:, 0].tolist(), batch[0][:, -1].tolist()


class Saboteur:
    """Strikes from a timer's signal, so at any point of the loader's code."""

    def __init__(self) -> None:
        self.random, self.counts, self.armed = random.Random(0), Counter[str](), False
        signal.signal(signal.SIGALRM, self._strike)
        signal.signal(signal.SIGINT, self._interrupt)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_REAL, self.random.uniform(0.01, 0.3), 0.23)
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _strike(self, *_: object) -> None:
        if os.getpid() != ME.pid or not self.armed:
            return
        workers, ctrl_c = ME.children(), self.random.random() < 0.4
        for worker in workers if ctrl_c else self.random.sample(workers, min(len(workers), 1)):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGINT if ctrl_c else signal.SIGKILL)
                self.counts["kills"] += not ctrl_c
        if ctrl_c:
            signal.raise_signal(signal.SIGINT)

    def _interrupt(self, *_: object) -> None:
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt


def disturbed_epoch(loader: Any, saboteur: Saboteur, length: int | None) -> list[Any]:
    seen, batches = [], iter(loader)
    while True:
        try:
            saboteur.armed = True
            for batch in batches:
                saboteur.armed = False  # A Ctrl-C in the caller's own step is not the loader's.
                seen.append(digest(batch))
                if len(seen) == length:
                    saboteur.counts["early breaks"] += 1
                    return seen
                saboteur.armed = True
            saboteur.armed = False
            return seen
        except KeyboardInterrupt:
            saboteur.counts["Ctrl-C"] += 1
            if saboteur.random.random() < 0.5 and len(seen) < len(loader):
                saboteur.counts["resumes"] += 1
                loader.load_state_dict(loader.state_dict())
                batches = iter(loader)


def holdings() -> dict[str, int]:
    return {
        "processes": len(ME.children(recursive=True)),
        "threads": threading.active_count(),
        "open files": ME.num_fds(),
        "mappings": Path("/proc/self/maps").read_text().count("/memfd:feedrate"),
    }


def main(epochs: int) -> int:
    warnings.filterwarnings("ignore", ".*It is replaced")
    loader, reference, saboteur = build(0.003, 6), build(0, 0), Saboteur()
    list(loader)
    reference.load_state_dict(loader.state_dict())
    gc.collect()
    before, memory, faults, count = holdings(), [], [], 0
    for epoch in range(1, epochs + 1):
        length = saboteur.random.choice([None, None, saboteur.random.randint(1, len(loader))])
        with saboteur.at_work():
            seen = disturbed_epoch(loader, saboteur, length)
        if seen != [digest(batch) for batch in reference][:length]:
            faults.append(f"epoch {epoch} differs")
        if (now := holdings()) != before:
            faults.append(f"after epoch {epoch}: {now}, from {before}")
        count += len(seen)
        memory.append(ME.memory_info().rss)
    quarter = len(memory) // 4
    growth = statistics.median(memory[-quarter:]) - statistics.median(memory[quarter : 2 * quarter])
    faults += ["memory grows"] * (growth > MOST_GROWTH)
    print(f"{epochs} epochs, {count:,} batches, {dict(saboteur.counts)}")
    print(f"Memory from the second quarter to the last: {growth / 1e6:+.1f} MB")
    print("\n".join(faults) or "Nothing is lost, repeated or left behind.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 200))
