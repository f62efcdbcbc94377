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
_STARVED = 0.05


class ReuseSampler(RankSampler, AdaptiveSampler):
    """Mixes samples that are in the dataset's cache among fresh ones, when the link is too slow.

    **It gives up the rule of each sample once an epoch.** Fresh samples follow a shuffled order
    that goes on from epoch to epoch, so all are seen in time, and each takes the place of the
    oldest in the cache. A reused sample is transformed anew. An epoch keeps its length.

    Args:
        dataset: An `ImageDataset` or a `FileDataset` with a cache.
        reuse: How often a fetched sample is used, on average. "auto" takes the least that keeps
            the step fed, and needs `feedrate.DataLoader`, which measures the waiting.
        max_reuse: The most that "auto" may take.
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
        self._most = _factor(max_reuse, "max_reuse")
        self._pace = _ReuseController(dataset) if reuse == "auto" else None
        self.reuse = 1.0 if self._pace else _factor(reuse, 'reuse, if it is not "auto",')
        """The factor in use."""
        self._due, self._owed = np.empty(0, np.int64), 0.0

    def __iter__(self) -> Iterator[int]:
        self._begin_epoch()
        random = np.random.default_rng([self.seed, self.epoch, self.rank])
        left = len(self)
        while left:
            left -= len(order := self._round(left, random))
            yield from order.tolist()
        if self._pace and not self._pace.has_heard and len(self) > 4 * _ROUND:
            message = 'reuse="auto" reuses nothing unless the loader is feedrate.DataLoader.'
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def record_step(self, seconds: float, waited: float) -> None:
        """The loader tells how long a batch and its step took, and how much of it was waiting."""
        if self._pace and (factor := self._pace.hear(seconds, waited, self.reuse)):
            self.reuse = min(max(factor, 1.0), self._most)

    def _round(self, most: int, random: np.random.Generator) -> Integers:
        count, held = min(max(_ROUND, self._count // 500), most), np.empty(0, np.int64)
        if self.reuse > 1:
            held = self._held()
            count = min(count, max(len(held) // 2, _SHORTEST_ROUND))
        self._owed = self._owed % 1 + count / self.reuse
        wanted = max(count - int(self._owed), 0)
        again = self._pick(held, min(wanted, len(held)), random)
        order = np.concatenate([self._fresh(count - len(again), random), again])
        return random.permutation(order)

    def _pick(self, held: Integers, count: int, random: np.random.Generator) -> Integers:
        return random.choice(held, count, replace=False)

    def _held(self) -> Integers:
        """The indices of this dataset's samples in the cache."""
        rows, ours = self._cache.cached_rows(), self._dataset._rows
        rows = rows[int(len(rows) * _OLDEST_SHARE) :]
        places = ours.searchsorted(rows).clip(max=len(ours) - 1)
        return np.asarray(places[ours[places] == rows], np.int64)

    def _fresh(self, count: int, random: np.random.Generator) -> Integers:
        """Ranks may go at different speeds, so each keeps one share for good."""
        if len(self._due) < count:
            share = self._share_of(np.random.default_rng(self.seed).permutation(self._count))
            self._due = np.concatenate([self._due, random.permutation(share)])
        fresh, self._due = self._due[:count], self._due[count:]
        return fresh


class _CacheCounts(NamedTuple):
    fetched: int
    used: int
    link_seconds: float


class _ReuseController:
    """Finds the factor by which the step's appetite exceeds what the link brings."""

    def __init__(self, dataset: CatalogDataset) -> None:
        self._dataset, self.has_heard = dataset, False
        self._before = self._now()
        self._seconds = self._waited = 0.0

    def hear(self, seconds: float, waited: float, factor: float) -> float | None:
        self.has_heard = True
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
        if starved < _STARVED or not fetched:
            return 0.96 * factor
        # From the mix that was delivered, since the sampler is some batches ahead of it.
        return float(1.03 * used / fetched / max(1 - starved, 0.01))

    def _now(self) -> _CacheCounts:
        traffic = self._dataset.traffic
        assert traffic
        return _CacheCounts(traffic.misses, traffic.hits + traffic.misses, traffic.waited_seconds)


def _factor(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) <= 1000:
        raise InputError(f"{name} must be a number from 1 to 1,000: {value!r}")
    return float(value)
