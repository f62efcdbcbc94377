"""Awkward datasets, and a training loop that can be disturbed while it reads them.

`soak.py` and the loader's property test share these. A `Case` describes a loader, `run` trains on
it for some epochs, and whatever a `Saboteur` does meanwhile must not show in the batches.
"""

import contextlib
import io
import os
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from torch.utils import data

import feedrate
from feedrate.loader import autoscaler
from feedrate.loader.controller import Controller

SAMPLES, SHARDS, ROW_BYTES = 96, 3, 16
HABITS = (
    *("edits in place", "reseeds torch", "multiplies", "owns generators", "makes a generator"),
    *("reads a file", "changes between epochs", "has a state", "needs CUDA"),
)
SAMPLERS = ("shuffle", "reads the loop", "shuffles in place", "has a state")
KINDS = ("indexed", "tensors", "stream", "stream with a state")


@dataclass(frozen=True)
class Case:
    kind: str
    habits: frozenset[str]
    sampler: str
    batch_size: int
    masks: bool
    persistent: bool
    seed: int

    @classmethod
    def draw(cls, choices: random.Random) -> "Case":
        kind = choices.choices(KINDS, weights=(6, 1, 1, 1))[0]
        habits = {each for each in HABITS if choices.random() < (0.1 if "CUDA" in each else 0.4)}
        if "needs CUDA" in habits:  # In the caller, nothing can keep the data from being edited.
            habits -= {"edits in place", "has a state"}
        return cls(
            kind,
            frozenset(habits),
            choices.choice(SAMPLERS),
            batch_size=choices.choice([5, 8]),
            masks=kind != "tensors" and choices.random() < 0.4,
            persistent=choices.random() < 0.3 and "has a state" not in habits,
            seed=choices.randrange(2**32),
        )


def write_rows(folder: Path) -> Path:
    path = folder / "rows.bin"
    path.write_bytes(b"".join(bytes([index]) * ROW_BYTES for index in range(SAMPLES)))
    return path


def global_draws() -> list[float]:
    return [torch.rand(()).item(), np.random.rand(), random.random()]


class Jitter:
    """A transform with a generator of each kind."""

    def __init__(self) -> None:
        self.numpy, self.python = np.random.default_rng(), random.Random(0)
        self.others = {"torch": torch.Generator(), "legacy": np.random.RandomState(0)}

    def __call__(self) -> list[float]:
        own = torch.rand((), generator=self.others["torch"]).item(), self.others["legacy"].rand()
        return [self.numpy.random(), self.python.random(), *own]


class Indexed:
    def __init__(self, habits: frozenset[str], path: Path) -> None:
        self.habits, self.path, self.file, self.rng = habits, path, None, None
        self.rows = [np.full(2, 100.0 + index) for index in range(SAMPLES)]
        self.labels = dict.fromkeys(range(SAMPLES), 0)
        self.jitter = Jitter() if "owns generators" in habits else list
        if "reads a file" in habits:
            self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": self.file and True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, file=state["file"] and open(state["path"], "rb", 0))  # noqa: SIM115

    def __del__(self) -> None:
        if self.file:
            self.file.close()

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        habits, row = self.habits, self.rows[index]
        values = [index, self.labels[index], *global_draws(), *self.jitter()]
        if "edits in place" in habits:
            row -= 1
        if "reseeds torch" in habits:
            torch.manual_seed(index)
        if "multiplies" in habits:  # Under autocast, the product would be rounded.
            values.append((torch.full((1, 1), index / 7) @ torch.ones(1, 1)).item())
        if "makes a generator" in habits:
            self.rng = self.rng or np.random.default_rng(0)
            values.append(self.rng.random())
        if self.file:
            self.file.seek(index * ROW_BYTES)
            time.sleep(0.0005)
            values.append(self.file.read(1)[0])
        if "needs CUDA" in habits and index % 16 == 0 and data.get_worker_info():
            torch.cuda.init()
        return torch.tensor([*values, *row], dtype=torch.float64)


class Counting(Indexed):
    calls = 0

    def __getitem__(self, index: int) -> torch.Tensor:
        self.calls += 1
        return torch.cat([super().__getitem__(index), torch.tensor([self.calls])])

    def state_dict(self) -> dict[str, int]:
        return {"calls": self.calls}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.calls = state["calls"]


class Stream(data.IterableDataset[torch.Tensor]):
    """Its shards have different lengths, so its workers end one after another."""

    num_shards = SHARDS

    def __init__(self) -> None:
        self.jitter = Jitter()

    def rows(self) -> list[int]:
        worker = data.get_worker_info()
        shards = range(SHARDS)[worker.id :: worker.num_workers] if worker else range(SHARDS)
        return [100 * shard + row for shard in shards for row in range(15 + 16 * shard)]

    def sample(self, row: int) -> torch.Tensor:
        return torch.tensor([row, *global_draws(), *self.jitter()], dtype=torch.float64)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.sample, self.rows())


class SeekingStream(Stream):
    done = 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        for row in self.rows()[self.done :]:
            self.done += 1
            yield self.sample(row)
        self.done = 0

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


class Masking:
    """Makes its generator in its first call, as transformers' seeded collators do."""

    generator: torch.Generator | None = None

    def __call__(self, samples: list[torch.Tensor]) -> torch.Tensor:
        self.generator = self.generator or torch.Generator().manual_seed(42)
        mask = torch.rand(len(samples), 1, generator=self.generator, dtype=torch.float64)
        return torch.cat([torch.stack(samples), mask], dim=1)


class Curriculum(data.Sampler[int]):
    """Gives the later of each two samples first, on the loop's odd steps."""

    step = 0

    def __len__(self) -> int:
        return SAMPLES

    def __iter__(self) -> Iterator[int]:
        for first in range(0, SAMPLES, 2):
            yield from (first, first + 1)[:: -1 if self.step % 2 else 1]


class InPlace(data.Sampler[int]):
    def __init__(self) -> None:
        self.indices = list(range(SAMPLES))

    def __len__(self) -> int:
        return SAMPLES

    def __iter__(self) -> Iterator[int]:
        random.shuffle(self.indices)
        return iter(self.indices)


class Seeking(data.Sampler[int]):
    passes = done = 0

    def __len__(self) -> int:
        return SAMPLES

    def __iter__(self) -> Iterator[int]:
        for index in np.random.default_rng(self.passes).permutation(SAMPLES)[self.done :].tolist():
            self.done += 1
            yield index
        self.passes, self.done = self.passes + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def build(case: Case, path: Path) -> Any:
    options: dict[str, Any] = {}
    dataset: Any
    if "stream" in case.kind:
        dataset = Stream() if case.kind == "stream" else SeekingStream()
    else:
        indexed = Counting if "has a state" in case.habits else Indexed
        tensors = torch.arange(SAMPLES * 2.0).view(SAMPLES, 2)
        dataset = tensors if case.kind == "tensors" else indexed(case.habits, path)
        own = {"shuffles in place": InPlace, "has a state": Seeking}
        # Pairs must not straddle batches, or a resumed pass could not know the last one's order.
        own |= {"reads the loop": Curriculum} if case.batch_size % 2 == 0 else {}
        options = {"sampler": own[case.sampler]()} if case.sampler in own else {"shuffle": True}
    return feedrate.DataLoader(
        dataset,
        case.batch_size,
        num_workers="auto",
        collate_fn=Masking() if case.masks else None,
        persistent_workers=case.persistent,
        sampler_ahead=4,
        **options,
    )


class Saboteur:
    """Does nothing. `Disturber` overrides this."""

    def strikes(self) -> str | None:
        """Between two batches: "kill", "resume" or nothing."""
        return None

    def next_batch(self, batches: Iterator[Any]) -> Any:
        return next(batches, None)


class Disturber(Saboteur):
    """Kills workers, resumes from checkpoints, and runs some steps under autocast."""

    def __init__(self, seed: int, rate: float) -> None:
        # How often `choices` is asked depends on timing, so the strikes have their own generator.
        self.choices, self._strikes = random.Random(seed), random.Random(-seed - 1)
        self.rate, self.counts = rate, Counter[str]()

    def strikes(self) -> str | None:
        if self._strikes.random() >= self.rate:
            return None
        if self._strikes.random() < 0.4:
            self.counts["resumes"] += 1
            return "resume"
        self.kill_a_worker()
        return "kill"

    def next_batch(self, batches: Iterator[Any]) -> Any:
        with torch.autocast("cpu", enabled=self.choices.random() < 0.5):
            return next(batches, None)

    def kill_a_worker(self) -> None:
        if victims := loader_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                self.choices.choice(victims).kill()
                self.counts["kills"] += 1

    @contextlib.contextmanager
    def steering(self) -> Iterator[None]:
        """In place of the controller: any number of workers and any depth, anew at every batch."""

        def decide(controller: Controller, budget: Any) -> None:
            wanted = self.choices.choice([0, 1, 2, 3, *[controller.workers] * 6])
            workers = max(budget.fewest, min(wanted, budget.most))
            self.counts["changes of workers"] += workers != controller.workers
            controller.workers = workers
            controller.depth = workers and workers + self.choices.randrange(4)

        with (
            mock.patch.object(Controller, "decide", decide),
            mock.patch.object(autoscaler, "_TICK_SECONDS", 0),
            mock.patch.object(autoscaler, "_SHORT_EPOCH_SECONDS", self.choices.choice([0, 10])),
        ):
            yield


def loader_processes() -> list[psutil.Process]:
    """This process's live descendants, less the helpers that multiprocessing keeps for good."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_helper = process.ppid() == os.getpid() and "multiprocessing." in str(
                process.cmdline()
            )
            if process.status() != psutil.STATUS_ZOMBIE and not is_helper:
                found.append(process)
    return found


def run(case: Case, path: Path, saboteur: Saboteur, epochs: int = 2) -> list[Any]:
    """Return every batch, and each epoch's end, as plain values."""
    _seed_all(case.seed)
    loader, seen, epoch = build(case, path), list[Any](), 0
    batches = iter(loader)
    while epoch < epochs:
        batch = saboteur.next_batch(batches)
        seen.append(None if batch is None else batch.tolist())
        global_draws()
        if batch is None:
            epoch += 1
        if resumes := saboteur.strikes() == "resume":
            loader = _restarted(case, path, loader.state_dict(), seed=len(seen))
        _update(case, loader, epoch, step=len(seen))
        if resumes or batch is None:
            batches = iter(loader)
    return seen


def _restarted(case: Case, path: Path, state: dict[str, Any], seed: int) -> Any:
    """A new program, which owes nothing to the last but its checkpoint."""
    torch.save(state, file := io.BytesIO())
    _seed_all(seed)
    loader = build(case, path)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return loader


def _update(case: Case, loader: Any, epoch: int, step: int) -> None:
    """What the loop itself keeps up to date."""
    if isinstance(loader.sampler, Curriculum):
        loader.sampler.step = step
    if isinstance(loader.dataset, Indexed) and "changes between epochs" in case.habits:
        loader.dataset.labels[SAMPLES - 7] = epoch


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
