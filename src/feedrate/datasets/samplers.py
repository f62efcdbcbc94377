"""The base of feedrate's samplers, and the block shuffle."""

import math
from collections.abc import Iterator

import numpy as np

from feedrate.catalog.texts import Integers
from feedrate.protocols.samplers import SeededSampler
from feedrate.system.ranks import rank, world_size
from feedrate.units import checked_integer


class RankSampler(SeededSampler):
    """Gives this rank's share of the samples, in another order in each epoch."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self.seed = count, checked_integer(seed, "seed", 0)
        self.epoch, self.rank, self.num_replicas = 0, rank(), world_size()

    def __len__(self) -> int:
        return math.ceil(self._count / self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch's number. Without this call, epochs count up by themselves."""
        self.epoch = epoch

    def _begin_epoch(self) -> np.random.Generator:
        self.epoch += 1
        return np.random.default_rng([self.seed, self.epoch])

    def _share_of(self, order: Integers) -> Integers:
        """Return this rank's slice of an order, padded so that all ranks have as many samples."""
        return np.resize(order, self.num_replicas * len(self))[self.rank * len(self) :][: len(self)]


class BlockShuffle(RankSampler):
    """Shuffles blocks of stored neighbours, and within each. Each epoch cuts them elsewhere.

    The order follows from the seed, the epoch and the arguments. The number of ranks only cuts it.

    Args:
        stored_order: The dataset's indices, in the order in which their samples are stored.
        block_size: The number of neighbours in a block.
        seed: The seed of the order.
        groups: For each index, the number of what must be fetched whole to read it, such as its row
            group. The groups are then shuffled, and blocks only among `window` groups at a time.
        window: How many groups are mixed, and so must be at hand together.
    """

    shards_in_blocks = True

    def __init__(
        self,
        stored_order: Integers,
        block_size: int,
        seed: int,
        groups: Integers | None = None,
        window: int = 4,
    ) -> None:
        super().__init__(len(stored_order), seed)
        self._stored, self.block_size = stored_order, checked_integer(block_size, "block_size", 1)
        self.window = checked_integer(window, "window", 1)
        # Numbered from 0 without gaps, so that a filter that empties some leaves windows full.
        self._groups = (
            None if groups is None else np.unique(groups[stored_order], return_inverse=True)[1]
        )

    def __iter__(self) -> Iterator[int]:
        random, size = self._begin_epoch(), min(self.block_size, self._count)
        blocks = (np.arange(self._count) + random.integers(size)) // size
        turns = random.permutation(blocks[-1] + 1)[blocks] + random.random(self._count) / 2
        if self._groups is not None:
            windows = random.permutation(self._groups.max() + 1) // min(self.window, self._count)
            order = np.lexsort((turns, windows[self._groups]))
        else:
            order = turns.argsort()
        yield from map(int, self._share_of(self._stored[order]))
