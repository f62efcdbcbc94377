"""What feedrate's own samplers promise the loader, and what they ask of it. This is not public."""

import abc

from torch.utils.data import Sampler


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
