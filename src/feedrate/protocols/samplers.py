"""What feedrate's own samplers and datasets tell the loader of their order. This is not public."""

import abc

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler


class ComputedShuffle:
    """A dataset that computes any part of a shuffle by itself, and so has none to store.

    Given one of torch's samplers over such a dataset, the loader takes the sampler's seed, epoch
    and sharding, and asks the dataset for the order.
    """

    def shuffled(self, positions: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        """Return the indices at those positions of a permutation of all the dataset's indices.

        It must follow from the seed alone, in every process and in every release.
        """
        raise NotImplementedError


class SeededSampler(Sampler[int]):
    """A sampler that draws from no global generator, and that the loader may read far ahead."""

    shards_in_blocks = False
    """Whether rank `rank` of `num_replicas` gets one contiguous block of an order that all share.

    The loader can then deal what is left of an epoch to another number of ranks.
    """


class AdaptiveSampler(SeededSampler, abc.ABC):
    """A sampler that adapts to the loop's timing, so that a resumed pass may give other keys."""

    @abc.abstractmethod
    def record_step(self, seconds: float, waited: float) -> None:
        """Take in the time between two batches, and the part of it that the loop waited."""
