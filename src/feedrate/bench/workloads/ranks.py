"""Shares an epoch among the ranks of a run, so that all of them take the same number of steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class EpochSampler:
    """Does the work of torch's DistributedSampler, but moves on to the next epoch by itself.

    It drops fewer samples than there are ranks, so that all ranks get equal shares.
    """

    indices: list[int]
    rank: int
    ranks: int
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.indices) // self.ranks

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.indices)
        self.epoch += 1
        yield from order[self.rank :: self.ranks][: len(self)].tolist()


@dataclass(frozen=True)
class InStep:
    """A stream of unknown length, whose epoch ends on all ranks as soon as it does on one."""

    loader: Iterable[Any]
    all_agree: Callable[[bool], bool]

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            if not self.all_agree(True):
                return
            yield batch
        self.all_agree(False)
