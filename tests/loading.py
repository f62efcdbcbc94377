"""Datasets for the loader's tests, and ways to compare what it gives."""

import itertools
import os
import random
import time
from collections.abc import Mapping

import numpy as np
import psutil
import torch
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import feedrate


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Noisy:
    """Each sample has its index, and a draw from each global generator."""

    def __init__(self, size=24, seconds=0.0, log=None):
        self.size, self.seconds, self.log, self.epoch = size, seconds, log, 0

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        time.sleep(self.seconds)
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        return {"index": int(index), "draws": torch.tensor(draws()), "epoch": self.epoch}


class Of:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Forwarding:
    """Forwards every attribute, and reverses the keys."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, key):
        return self.dataset[-1 - key]


class Stream(IterableDataset):
    """Worker `n` gives `lengths[n]` samples."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        number = info.id if (info := get_worker_info()) else 0
        start = draws()
        return (
            (100 * number + at, torch.tensor(start + draws())) for at in range(self.lengths[number])
        )


class OneShot(IterableDataset):
    def __init__(self, *iterators):
        self.sources = {"all": list(iterators)}

    def __iter__(self):
        return itertools.chain(*self.sources["all"])


def plain(value):
    """Something to compare with ==, which keeps every bit, type and shape."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return np.ndarray, value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(name, plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return value


def as_lists(batches):
    parts = (batch.values() if isinstance(batch, dict) else batch for batch in batches)
    return [[part.tolist() for part in each] for each in parts]


def _stored(dataset, **options):
    return feedrate.DataLoader(dataset, 2, num_workers="auto", **options)


# The loaders whose states are kept in formats. Never change them.
STORED_LOADERS = {
    "generator": lambda: _stored(Noisy(6), shuffle=True, generator=torch.Generator()),
    "second of two": lambda: _stored(Noisy(6), shuffle=True),
    "distributed": lambda: _stored(Noisy(12), sampler=DistributedSampler(range(12), 2, 0)),
    "stream": lambda: _stored(Stream([6])),
}


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def workers_of(process=None):
    helpers = ("resource_tracker", "forkserver")
    found = []
    for child in (process or psutil.Process()).children():
        try:
            if not any(name in " ".join(child.cmdline()) for name in helpers):
                found.append(child)
        except psutil.ZombieProcess:
            found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def where(index):
    return index, os.getpid()


def steer_at_random(monkeypatch, seed):
    """In place of the controller: any number of workers and any depth, anew at every batch."""
    from feedrate.loader import autoscaler
    from feedrate.loader.controller import Controller

    choices = random.Random(seed)

    def decide(self, budget):
        wanted = choices.choice([0, 0, 0, self.workers, self.workers, 1, 3])
        self.workers = max(budget.fewest, min(wanted, budget.most))
        self.depth = self.workers and self.workers + choices.randrange(4)

    monkeypatch.setattr(Controller, "decide", decide)
    monkeypatch.setattr(autoscaler, "_TICK_SECONDS", 0)
    monkeypatch.setattr(autoscaler, "_SHORT_EPOCH_SECONDS", 0)
