"""The order for libraries that take indices. It does the work of torch's DistributedSampler."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass
class EpochSampler:
    """Each pass is the next epoch. Fewer samples than there are ranks may be left out of one."""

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
