"""Plain bucketing, for libraries that have none, and the checks of anyone's batches."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from feedrate.bench.result import Fault
from feedrate.bench.workloads.verification import SampleIds
from feedrate.catalog.texts import Integers

_JITTER = 0.03  # Of a length. It gives a sample other neighbours in each epoch.
_ENOUGH_BATCHES = 12
"""Fewer may come in the order of their lengths by chance."""
_FULLNESS = (0.6, 1.1)


def bucketed(indices: Sequence[int], lengths: Integers, budget: int) -> list[list[int]]:
    """Cut shuffled indices into batches of like length. Their order seeds that of the batches."""
    pool = np.array(indices, np.int64)
    rng = np.random.default_rng(zlib.crc32(pool.tobytes()))
    blurred = lengths[pool] * rng.uniform(1 - _JITTER, 1 + _JITTER, len(pool))
    batches = list(_cut(pool[blurred.argsort()].tolist(), lengths, budget))
    return [batches[at] for at in rng.permutation(len(batches))]


@dataclass
class BucketedEpochs:
    """A batch sampler that moves on to the next epoch by itself."""

    lengths: Integers
    budget: int
    rank: int
    ranks: int
    seed: int
    epoch: int = 0

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.lengths))
        self.epoch += 1
        batches = bucketed(order.tolist(), self.lengths, self.budget)
        while len(batches) % self.ranks:  # All ranks need as many, so the largest are halved.
            batches.remove(largest := max(batches, key=len))
            batches += [largest[::2], largest[1::2]] if largest[1:] else []
        yield from batches[self.rank :: self.ranks]


def size_faults(
    batches: Sequence[SampleIds], lengths: Integers, budget: int, *, is_long: bool
) -> Iterator[Fault]:
    """Check that batches fill the budget with samples of like length.

    Only an epoch that `is_long` is held to that, since each worker may end on a few odd batches.
    """
    padded = _padded(batches, lengths)
    fullness = padded / (len(batches) * budget)
    if fullness > _FULLNESS[1] or (is_long and fullness < _FULLNESS[0]):
        yield Fault("shape", f"a batch takes {fullness:.0%} of its budget, on average")
    elif is_long:
        ids = np.concatenate(batches)
        orders = ids[lengths[ids].argsort()], np.random.default_rng(0).permutation(ids)
        least, most = (_padded(_cut(each.tolist(), lengths, budget), lengths) for each in orders)
        if padded > 1.02 * (least + most) / 2:
            own, best = (1 - lengths[ids].sum() / each for each in (padded, least))
            yield Fault("padding", f"{own:.0%} of a batch is padding, where {best:.0%} would do")


def shuffle_faults(
    first: Sequence[SampleIds], second: Sequence[SampleIds], lengths: Integers
) -> Iterator[Fault]:
    """Check that batches come in a random order, and are made anew for each epoch."""
    if len(first) < _ENOUGH_BATCHES:
        return
    rises = np.mean(np.diff([lengths[batch].mean() for batch in first]) > 0)
    before, after = ([frozenset(batch.tolist()) for batch in epoch] for epoch in (first, second))
    kept = {batch for batch in set(before) & set(after) if len(batch) > 3}
    if not 0.1 < rises < 0.9:
        yield Fault("shuffle", "the batches come in the order of their lengths")
    elif max(len(kept), sum(map(frozenset.__eq__, before, after))) > len(before) / 2:
        yield Fault("shuffle", "the second epoch repeats the batches of the first")


def _cut(order: list[int], lengths: Integers, budget: int) -> Iterator[list[int]]:
    batch: list[int] = []
    longest = 0
    for index, length in zip(order, lengths[order].tolist(), strict=True):
        if batch and (len(batch) + 1) * max(longest, length) > budget:
            yield batch
            batch, longest = [], 0
        batch.append(index)
        longest = max(longest, length)
    if batch:
        yield batch


def _padded(batches: Iterable[Sequence[int] | SampleIds], lengths: Integers) -> int:
    return sum(len(batch) * int(lengths[batch].max()) for batch in batches)
