"""Whether the ranking can be trusted, on a quiet machine and beside a busy process.

    python benchmarks/ties.py [BENCHMARKS] [--only quiet|busy] [--keep FOLDER]

Each benchmark is a whole `feedrate bench`, with its tuning, verification and rounds. It has torch's
loader twice, one with three quarters of its speed, and one with half. There are ten quiet and ten
busy ones by default. With `--keep`, results that are in the folder already are used again.

Exits with 1 unless all of these hold:

- The twofold gap is never called a tie.
- The twins are called different at most once in 20.
- Nine in ten benchmarks rank the twins first, and the loader that is 25% slower behind them.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Workload
from feedrate.bench.adapters.torch import Torch


@dataclass
class WithExtraWork:
    """Does one thing in `every` twice. At 3 that takes a quarter off the speed, and at 1 half."""

    data: Workload
    every: int
    samples: int = 0
    batches: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["data"], name)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        self.samples += 1
        if self.samples % self.every == 0:
            self.data[index]
        return self.data[index]

    def collate(self, samples: list[Any]) -> Any:
        self.batches += 1
        if self.batches % self.every == 0:
            self.data.collate(samples)
        return self.data.collate(samples)


class Slowed(Torch):
    name = "slowed"
    every = 3

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        return super().build(WithExtraWork(data, self.every), folder, **settings)


class Halved(Slowed):
    name = "halved"
    every = 1


TWINS = ("torch", "torch #2")
Results = dict[str, dict[str, Any]]

# It computes and rests for random spells, since a steady load would slow all loaders alike.
BUSY = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.5, 4)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0, 1))
"""


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY]) as process:
        try:
            yield
        finally:
            process.kill()


def one_benchmark(output: Path, machine: str) -> Results:
    if not (output.exists() and json.loads(output.read_text())["complete"]):
        here = Path(__file__).resolve()
        command = [sys.executable, "-m", "feedrate", "bench", "--fresh", "--json", str(output)]
        command += ["--loaders", f"torch,torch,{here}:Slowed,{here}:Halved"]
        command += ["--size", "64", "--run-time", "1s", "--batch-sizes", "none"]
        with busy_process() if machine == "busy" else contextlib.nullcontext():
            subprocess.run(command, check=True, capture_output=True)
    return {result["loader"]: result for result in json.loads(output.read_text())["results"]}


def word(results: Results, first: str, second: str) -> str:
    """Return what the benchmark says of the first loader against the second."""
    ours, theirs = results[first], results[second]
    if second in ours["ties_with"]:
        return "tie"
    if second in ours["undecided_with"]:
        return "undecided"
    return "faster" if ours["rank"] < theirs["rank"] else "slower"


def judge(results: Results) -> dict[str, str]:
    twofold = {word(results, twin, "halved") for twin in TWINS}
    ranks = [results[name]["rank"] for name in (*TWINS, "slowed")]
    return {
        "twins": "different" if (said := word(results, *TWINS)) in ("faster", "slower") else said,
        "twofold": next(
            each for each in ("tie", "slower", "undecided", "faster") if each in twofold
        ),
        "25% slower": "right" if ranks == [1, 1, 3] else "wrong",
    }


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("benchmarks", type=int, nargs="?", default=10)
    parser.add_argument("--only", choices=("quiet", "busy"))
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    counts: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for machine in [options.only] if options.only else ["quiet", "busy"]:
            for number in range(options.benchmarks):
                results = one_benchmark(folder / f"{machine}-{number}.json", machine)
                for question, answer in (answers := judge(results)).items():
                    counts.setdefault(question, Counter())[answer] += 1
                rows = [
                    f"{name}: rank {r['rank']}, {r['samples_per_second']:.0f}/s, "
                    f"{len(r['runs'])} runs"
                    for name, r in results.items()
                ]
                print(machine, *answers.values(), *rows, sep=" | ", flush=True)
    for question, answers_given in counts.items():
        print(f"{question}: {dict(answers_given)}")
    total = counts["twins"].total()
    twofold_holds = not (counts["twofold"]["tie"] or counts["twofold"]["slower"])
    twins_hold = counts["twins"]["different"] <= total / 20
    return int(not (twofold_holds and twins_hold and counts["25% slower"]["right"] >= 0.9 * total))


if __name__ == "__main__":
    sys.exit(main())
