"""Whether the ranking can be trusted: twins must tie, and a loader slowed by 25% must lose.

    python benchmarks/ties.py [BENCHMARKS]

Each benchmark is a whole `feedrate bench`, with its tuning, verification and runs.
Exits with 1 if fewer than nine in ten come out right.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Workload
from feedrate.bench.adapters.torch import Torch


@dataclass
class WithExtraWork:
    """Does each third thing twice, which takes a quarter off the workers' speed."""

    data: Workload
    samples: int = 0
    batches: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["data"], name)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        self.samples += 1
        if self.samples % 3 == 0:
            self.data[index]
        return self.data[index]

    def collate(self, samples: list[Any]) -> Any:
        self.batches += 1
        if self.batches % 3 == 0:
            self.data.collate(samples)
        return self.data.collate(samples)


class Slowed(Torch):
    name = "slowed"

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        return super().build(WithExtraWork(data), folder, **settings)


def one_benchmark(output: Path) -> dict[str, dict[str, Any]]:
    command = [sys.executable, "-m", "feedrate", "bench", "--fresh", "--json", str(output)]
    command += ["--loaders", f"torch,torch,{Path(__file__).resolve()}:Slowed"]
    command += ["--size", "64", "--run-time", "1s", "--batch-sizes", "none"]
    subprocess.run(command, check=True, capture_output=True)
    return {result["loader"]: result for result in json.loads(output.read_text())["results"]}


def main(count: int) -> int:
    right = 0
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(count):
            results = one_benchmark(Path(folder, "bench.json"))
            trio = [results[name] for name in ("torch", "torch #2", "slowed")]
            good = [result["rank"] for result in trio] == [1, 1, 3]
            right += good
            rows = [
                f"{r['loader']}: rank {r['rank']}, {r['samples_per_second']:.0f}/s, "
                f"{len(r['runs'])} runs"
                for r in trio
            ]
            print("right" if good else "WRONG", *rows, sep=" | ", flush=True)
    print(f"{right} of {count} benchmarks were right (target: nine in ten)")
    return int(right < 0.9 * count)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 10))
