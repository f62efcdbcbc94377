"""Computes the batches of a stock sampler over a dataset that has a `ComputedShuffle`.

torch's samplers would build a permutation of the whole dataset, and can only be read from their
start. Here a sampler gives only its seed, its epoch and how it cuts and deals the order, so any
batch is found at once. The sampler itself stays in place, because frameworks go by its class.
"""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from feedrate.loader import rng
from feedrate.loader.order import samplers
from feedrate.protocols.samplers import ComputedShuffle, SeededSampler

_AT_ONCE = 4096  # Samples. Fewer would cost more in calls than in computing.


class SeekableSampler(SeededSampler, abc.ABC):
    """A sampler that can begin at any batch without drawing those before it."""

    def __iter__(self) -> Iterator[Any]:
        return self.iter_from(0)

    @abc.abstractmethod
    def iter_from(self, first: int) -> Iterator[Any]: ...


@dataclass(frozen=True)
class ComputedOrder:
    """An epoch's samples for all ranks together. Without a seed, they are not shuffled."""

    dataset: Any
    seed: int | None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, span: slice) -> list[int]:
        return self.at(np.arange(*span.indices(len(self)), dtype=np.int64))

    def at(self, positions: np.ndarray[Any, Any]) -> list[int]:
        is_shuffled = self.seed is not None and len(positions)
        keys = self.dataset.shuffled(positions, self.seed) if is_shuffled else positions
        return list(keys.tolist())


class ComputedSampler(SeekableSampler):
    """Stands for torch's samplers, and for the wrappers that Accelerate puts around them."""

    def __init__(self, base: Any, batcher: Any, shard: Any, skipped: int) -> None:
        self._base, self._batcher, self._shard, self._skipped = base, batcher, shard, skipped

    @classmethod
    def of(cls, sampler: Any) -> "ComputedSampler | None":
        """Take a sampler apart, or return None if only its own code can say what it gives."""
        skipped, shard, batcher = 0, None, None
        while samplers.is_from(sampler, "SkipBatchSampler"):
            skipped, sampler = skipped + sampler.skip_batches, sampler.batch_sampler
        if samplers.is_from(sampler, "BatchSamplerShard"):
            shard, sampler = sampler, sampler.batch_sampler
        if type(sampler) is data.BatchSampler:
            batcher, sampler = sampler, sampler.sampler
        if computed_dataset(sampler) is None or (shard is not None and batcher is None):
            return None
        return cls(sampler, batcher, shard, skipped)

    def begin(self) -> ComputedOrder:
        """Return the next epoch's order. From the global generator, this draws what torch does."""
        base, seed = self._base, None
        if type(base) is data.RandomSampler:
            seed = rng.draw_seed(base.generator)
        elif type(base) is data.DistributedSampler:
            seed = _epoch_seed(base.seed, base.epoch) if base.shuffle else None
        elif _is_seedable(base):
            seed = _epoch_seed(base.initial_seed, base.epoch)
        return ComputedOrder(computed_dataset(base), seed)

    def iter_from(self, first: int) -> Iterator[Any]:
        order, base, shard = self.begin(), self._base, self._shard
        size = 1 if self._batcher is None else self._batcher.batch_size
        ranks, rank = (1, 0) if shard is None else (shard.num_processes, shard.process_index)
        size //= ranks if shard is not None and shard.split_batches else 1
        outer = next(each for each in (shard, self._batcher, base) if each is not None)
        count, at_once = len(outer), -(-_AT_ONCE // size)
        for start in range(self._skipped + first, count, at_once):
            steps = np.arange(start, min(start + at_once, count), dtype=np.int64)
            places = np.add.outer((steps * ranks + rank) * size, np.arange(size)).ravel()
            # Both kinds of sharding fill up their last step from the start of the order.
            pads = shard is not None and shard.even_batches
            places = places % len(base) if pads else places[places < len(base)]
            if type(base) is data.DistributedSampler:
                places = (base.rank + places * base.num_replicas) % len(order)
            keys = order.at(places)
            if self._batcher is None:
                yield from keys
            else:
                yield from [keys[at : at + size] for at in range(0, len(keys), size)]
        if _is_seedable(base):
            base.set_epoch(base.epoch + 1)


def computed_dataset(sampler: Any) -> Any:
    """Return the dataset of a stock sampler that gives each sample once, if it shuffles itself."""
    if type(sampler) is data.DistributedSampler:
        dataset = sampler.dataset
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler) or _is_seedable(sampler):
        dataset = sampler.data_source
    else:
        return None
    if not issubclass(type(dataset), ComputedShuffle):
        return None
    is_random = isinstance(sampler, data.RandomSampler)
    return None if is_random and (sampler.replacement or len(sampler) != len(dataset)) else dataset  # type: ignore[arg-type]


def _is_seedable(sampler: Any) -> bool:
    return samplers.is_from(sampler, "SeedableRandomSampler")


def _epoch_seed(seed: int, epoch: int) -> int:
    return rng.derive_seed("shuffle", int(seed), int(epoch))
