"""`feedrate.BucketSampler`."""

import heapq
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.columns import first_true
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError
from feedrate.protocols.samplers import SeededSampler
from feedrate.system import ranks
from feedrate.units import checked_integer

_JITTER = 0.05
"""An epoch sorts by lengths that are each up to this much too high, so neighbours change."""


class BucketSampler(SeededSampler):
    """A `batch_sampler` whose batches hold samples of like length, within a budget.

    In every batch, the longest length times the number of samples is at most `max_total`. Each
    epoch has every sample once, in other batches and in another order. Every epoch and every rank
    has the same number of batches, and the ranks share the samples out by themselves.

    Args:
        lengths: Each sample's length in any unit, such as `AudioDataset.durations`, or its tokens.
        max_total: The budget of a batch, in that unit. A longer sample is an error.
        max_count: The most samples that a batch may have, however short they are.
        shuffle: False gives the same batches in each epoch, the longest first.
        seed: The seed of the order, which must be the same on all ranks.
        rank: This process's place among `num_replicas`. By default it is its rank in the job.
        num_replicas: The number of processes that share the samples. By default, all the ranks do.

    Example:
        ```python
        batches = feedrate.BucketSampler(speech.durations, max_total=200)  # Seconds a batch.
        pad = feedrate.PadCollate()
        loader = feedrate.DataLoader(speech, batch_sampler=batches, collate_fn=pad)
        ```
    """

    def __init__(
        self,
        lengths: Sequence[float] | NDArray[Any],
        max_total: float,
        *,
        max_count: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        self._lengths = _checked_lengths(lengths, max_total)
        self.max_total, self.shuffle = max_total, shuffle
        self.seed, self.epoch = checked_integer(seed, "seed", 0), 0
        if num_replicas is not None:
            num_replicas = checked_integer(num_replicas, "num_replicas", 1)
        if rank is not None and checked_integer(rank, "rank", 0) >= (num_replicas or 0):
            raise InputError(f"rank needs a num_replicas above it: {rank!r} and {num_replicas!r}")
        self._rank, self._num_replicas = 0 if num_replicas == 1 else rank, num_replicas
        most = (
            len(self._lengths) if max_count is None else checked_integer(max_count, "max_count", 1)
        )
        self._counts = _batch_counts(self._lengths, max_total, most, _JITTER * bool(shuffle))

    @property
    def num_replicas(self) -> int:
        """It is looked up when needed, since Lightning starts the ranks after making a loader."""
        return self._num_replicas or ranks.world_size()

    @property
    def rank(self) -> int:
        return ranks.rank() if self._rank is None else self._rank

    @property
    def sampler(self) -> "BucketSampler":
        """The object on which Lightning and Accelerate look for `set_epoch`."""
        return self

    @property
    def padding(self) -> float:
        """The share of the first epoch's padded batches that is padding."""
        order = self._order(np.random.default_rng([self.seed, 1]))
        longest = np.maximum.reduceat(self._lengths[order], self._counts.cumsum() - self._counts)
        padded = longest @ self._counts
        return float(1 - self._lengths.sum() / padded) if padded else 0.0

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch's number. Without this call, epochs count up by themselves."""
        self.epoch = epoch

    def __len__(self) -> int:
        replicas, share = self._sharing()
        return math.ceil(len(self._counts) / replicas) * replicas // (share.step or 1)

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        return self._batches(*self._sharing())

    def _sharing(self) -> tuple[int, slice]:
        """Return the number of ranks, and which of all their batches the caller is to get.

        Accelerate deals out a sampler's batches itself, and does not tell the sampler. Were it
        given one rank's share, most samples would never be loaded.
        """
        caller: Any = sys._getframe(2).f_locals.get("self")
        if type(caller).__name__ == "BatchSamplerShard":
            if self._num_replicas not in (None, 1, caller.num_processes):
                raise InputError(
                    f"num_replicas is {self._num_replicas}, but Accelerate deals the batches to "
                    f"{caller.num_processes} processes. Leave rank and num_replicas out."
                )
            return caller.num_processes, slice(None)
        if self.rank >= (replicas := self.num_replicas):
            raise InputError(f"rank {self.rank} is not among {replicas} replicas. Pass rank= too.")
        return replicas, slice(self.rank, None, replicas)

    def _batches(self, replicas: int, share: slice) -> Iterator[list[int]]:
        self.epoch += 1  # Not in `__iter__`, which torch's loader calls twice for an epoch.
        random = np.random.default_rng([self.seed, self.epoch])
        order, counts = self._order(random), _split_for(self._counts, replicas)
        turns = random.permutation(len(counts)) if self.shuffle else np.arange(len(counts))
        if repeats := -len(counts) % replicas:
            warnings.warn(
                f"{len(order):,} samples, one a batch, do not divide among {replicas} ranks. So "
                f"that all take the same steps, an epoch repeats {repeats} of them.",
                stacklevel=2,
            )
        ends = counts.cumsum()
        for turn in np.resize(turns, len(turns) + repeats)[share]:
            yield order[ends[turn] - counts[turn] : ends[turn]].tolist()

    def _order(self, random: np.random.Generator) -> Integers:
        """Return the samples, roughly the longest first."""
        keys = self._lengths
        if self.shuffle:
            keys = keys * (1 + _JITTER * random.random(len(keys)))
        return (-keys).argsort(kind="stable")


def _checked_lengths(lengths: Any, max_total: Any) -> NDArray[np.float64]:
    is_number = isinstance(max_total, int | float | np.number) and type(max_total) is not bool
    if not (is_number and 0 < max_total < math.inf):
        raise InputError(f"max_total must be a number above 0: {max_total!r}")
    try:
        values = np.asarray(lengths).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise InputError(f"lengths must have a number for each sample: {lengths!r:.80}")
    if (at := first_true(~(values >= 0))) is not None:
        raise InputError(f"sample {at} has the length {values[at]:g}. A length is 0 or more.")
    if too_long := int((values > max_total).sum()):
        raise InputError(
            f"sample {values.argmax()} has the length {values.max():g}, and max_total is "
            f"{max_total:g}. Raise that, or crop or leave out the {too_long:,} that do not fit."
        )
    return values


def _batch_counts(
    lengths: NDArray[np.float64], max_total: float, max_count: int, jitter: float
) -> Integers:
    """Cut the sorted samples into batches that keep to the budget under any jitter.

    Jitter cannot move a sample down to a place whose own length is more than `jitter` below its.
    So the cuts hold for every epoch, and the number of steps never changes.
    """
    ascending, counts, left = np.sort(lengths), [], len(lengths)
    while left:
        reach = ascending.searchsorted(ascending[left - 1] * (1 + jitter), side="right")
        longest, count = float(ascending[reach - 1]), min(left, max_count)
        counts.append(count if longest * count <= max_total else int(max_total // longest))
        left -= counts[-1]
    return np.array(counts)


def _split_for(counts: Integers, replicas: int) -> Integers:
    """Halve the fullest batches until the ranks can share them equally, if any can be halved."""
    starts, extra = (counts.cumsum() - counts).tolist(), -len(counts) % replicas
    fullest = heapq.nsmallest(extra, zip((-counts).tolist(), starts, strict=True))
    for _ in range(extra):
        if (count := -fullest[0][0]) > 1:
            start, half = fullest[0][1], count // 2
            heapq.heapreplace(fullest, (-half, start))
            heapq.heappush(fullest, (half - count, start + half))
            starts.append(start + half)
    return np.diff(np.sort(starts), append=counts.sum())
