"""`feedrate.ReuseSampler`."""

import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from feedrate.catalog.texts import Integers
from feedrate.datasets.base import CatalogDataset
from feedrate.datasets.samplers import RankSampler
from feedrate.errors import InputError
from feedrate.protocols.samplers import AdaptiveSampler

_ROUND, _SHORTEST_ROUND = 256, 16  # Samples between two looks at the cache.
_OLDEST_SHARE = 0.1  # These may be overwritten before they are read.
_PERIOD_SECONDS = 1.0
_NOTABLE_WAIT_SHARE = 0.05


class ReuseSampler(RankSampler, AdaptiveSampler):
    """A sampler that mixes cached samples among fresh ones, for a network that is too slow.

    **It gives up the rule of each sample once an epoch.** Fresh samples follow a shuffled order
    that goes on from epoch to epoch, so all are seen in time, and each takes the place of the
    oldest in the cache. A reused sample is transformed anew. An epoch keeps its length.

    Args:
        dataset: An `ImageDataset` or a `FileDataset` with a cache.
        reuse: How often a fetched sample is used, on average. "auto" takes the least that keeps
            the step fed, and needs `feedrate.DataLoader`, which measures the waiting.
        max_reuse: The largest factor that "auto" may take.
        seed: The seed of the order, which must be the same on all ranks.

    Example:
        ```python
        images = feedrate.ImageDataset("s3://bucket/train", transform, cache_size="50GB")
        sampler = feedrate.ReuseSampler(images)
        loader = feedrate.DataLoader(images, 64, sampler=sampler, num_workers="auto")
        ```
    """

    def __init__(
        self,
        dataset: CatalogDataset,
        *,
        reuse: float | Literal["auto"] = "auto",
        max_reuse: float = 8,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, CatalogDataset) or dataset._reader.cache is None:
            raise InputError(
                "ReuseSampler needs an ImageDataset or a FileDataset with a cache_size, and room "
                "in that cache. For a part of one, use `where` and not a Subset."
            )
        super().__init__(len(dataset), seed)
        self._dataset, self._cache = dataset, dataset._reader.cache
        self._cache.evicts_oldest = True
        self._max_reuse = _factor(max_reuse, "max_reuse")
        self._controller = _ReuseController(dataset) if reuse == "auto" else None
        self.reuse = 1.0 if self._controller else _factor(reuse, 'reuse, if it is not "auto",')
        """The reuse factor that is in use now."""
        self._unfetched, self._fresh_credit = np.empty(0, np.int64), 0.0

    def __iter__(self) -> Iterator[int]:
        self._begin_epoch()
        random = np.random.default_rng([self.seed, self.epoch, self.rank])
        left = len(self)
        while left:
            left -= len(order := self._next_round(left, random))
            yield from order.tolist()
        if self._controller and not self._controller.has_steps and len(self) > 4 * _ROUND:
            message = 'reuse="auto" reuses nothing unless the loader is feedrate.DataLoader.'
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def record_step(self, seconds: float, waited: float) -> None:
        """Adapt `reuse` to the time between two batches, and the part of it spent waiting."""
        if self._controller and (factor := self._controller.update(seconds, waited, self.reuse)):
            self.reuse = min(max(factor, 1.0), self._max_reuse)

    def _next_round(self, most: int, random: np.random.Generator) -> Integers:
        count, cached = min(max(_ROUND, self._count // 500), most), np.empty(0, np.int64)
        if self.reuse > 1:
            cached = self._cached_indices()
            count = min(count, max(len(cached) // 2, _SHORTEST_ROUND))
        self._fresh_credit = self._fresh_credit % 1 + count / self.reuse
        wanted = max(count - int(self._fresh_credit), 0)
        reused = self._pick(cached, min(wanted, len(cached)), random)
        order = np.concatenate([self._next_fresh(count - len(reused), random), reused])
        return random.permutation(order)

    def _pick(self, cached: Integers, count: int, random: np.random.Generator) -> Integers:
        return random.choice(cached, count, replace=False)

    def _cached_indices(self) -> Integers:
        """Return the indices of the dataset's samples that are in the cache."""
        rows, ours = self._cache.cached_rows(), self._dataset._rows
        rows = rows[int(len(rows) * _OLDEST_SHARE) :]
        places = ours.searchsorted(rows).clip(max=len(ours) - 1)
        return np.asarray(places[ours[places] == rows], np.int64)

    def _next_fresh(self, count: int, random: np.random.Generator) -> Integers:
        """Return the next samples to fetch. Each rank keeps one share, as their speeds differ."""
        if len(self._unfetched) < count:
            share = self._share_of(np.random.default_rng(self.seed).permutation(self._count))
            self._unfetched = np.concatenate([self._unfetched, random.permutation(share)])
        fresh, self._unfetched = self._unfetched[:count], self._unfetched[count:]
        return fresh


class _CacheCounts(NamedTuple):
    fetched: int
    used: int
    link_seconds: float


class _ReuseController:
    """Finds the factor by which the training loop consumes faster than the network delivers."""

    def __init__(self, dataset: CatalogDataset) -> None:
        self._dataset, self.has_steps = dataset, False
        self._before = self._now()
        self._seconds = self._waited = 0.0

    def update(self, seconds: float, waited: float, factor: float) -> float | None:
        """Record a step. About once a second, return the factor to use from now on."""
        self.has_steps = True
        self._seconds, self._waited = self._seconds + seconds, self._waited + waited
        if self._seconds < _PERIOD_SECONDS:
            return None
        now = self._now()
        fetched, used, link_seconds = (a - b for a, b in zip(now, self._before, strict=True))
        if used < _ROUND:
            return None
        # A step that waits for decoding would wait for reused samples too.
        is_to_blame = link_seconds > self._waited / 2
        starved = is_to_blame * min(self._waited, link_seconds) / self._seconds
        self._before, self._seconds, self._waited = now, 0.0, 0.0
        if starved < _NOTABLE_WAIT_SHARE or not fetched:
            return 0.96 * factor
        # Start from the mix that was delivered, since the sampler is some batches ahead of it.
        return float(1.03 * used / fetched / max(1 - starved, 0.01))

    def _now(self) -> _CacheCounts:
        traffic = self._dataset.traffic
        assert traffic
        return _CacheCounts(traffic.misses, traffic.hits + traffic.misses, traffic.waited_seconds)


def _factor(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) <= 1000:
        raise InputError(f"{name} must be a number from 1 to 1,000: {value!r}")
    return float(value)
