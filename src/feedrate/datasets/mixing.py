"""`feedrate.mix`, and the dataset that it returns."""

import logging
import math
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence, Sized
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from feedrate.catalog.texts import Integers
from feedrate.datasets.base import GetItems, unless_forwarded
from feedrate.datasets.ordering.permutation import permute
from feedrate.datasets.ordering.schedule import MAX_LENGTH, MixSchedule
from feedrate.errors import InputError
from feedrate.protocols.batch_source import BatchSource, can_fill
from feedrate.protocols.joining import Allocate
from feedrate.protocols.samplers import ComputedShuffle
from feedrate.protocols.tracked_keys import tracked_like
from feedrate.report.text import printable
from feedrate.storage.traffic import Traffic
from feedrate.system.own_folder import digest
from feedrate.system.ranks import rank
from feedrate.units import checked_integer, format_count

_NOTABLE_REPEATS = 1.01


def mix(
    datasets: Sequence[Any],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    seed: int = 0,
) -> "Mix":
    """Interleave indexed datasets, so that every stretch of samples has them in given shares.

    A dataset's samples come in a random order, and all come once before any comes again. Sample
    `i` follows from the seed and `i`, and no order is stored.

    The shares also hold under `feedrate.DataLoader(..., shuffle=True)`, which reshuffles each
    dataset within its own positions. Any other loader's shuffle would leave them true only on
    average, so turn it off there: a mix is shuffled already.

    Args:
        datasets: Any datasets with a length, such as `TokenDataset`s or other mixes.
        weights: Each dataset's share of the samples. They need not add up to 1. By default they
            follow the datasets' lengths.
        length: The number of samples. By default it is the least that leaves no sample out.
        seed: The seed of the order, which must be the same on all ranks.

    Returns:
        An indexed dataset. Its `counts` are the samples that it takes from each dataset, and its
        `repeats` say how often it goes through each.

    Example:
        ```python
        blend = feedrate.mix([web, code], weights=[0.8, 0.2], length=1_000_000)
        print(blend.repeats)  # Such as (0.4, 2.5): the code comes two and a half times.
        ```
    """
    datasets = _parse_datasets(datasets)
    sizes = list(map(len, datasets))
    shares = _parse_weights(sizes if weights is None else weights, sizes)
    if length is None:
        pairs = zip(sizes, shares, strict=True)
        length = max(math.ceil(size / share) for size, share in pairs if share)
    if (length := checked_integer(length, "length", 1)) > MAX_LENGTH:
        raise InputError(f"a mix can have {MAX_LENGTH:,} samples at most. Pass a lower length=.")
    mixed = Mix(datasets, _apportion(length, shares), checked_integer(seed, "seed", 0))
    is_left_out = any(share and not n for share, n in zip(shares, mixed.counts, strict=True))
    if (max(mixed.repeats) >= _NOTABLE_REPEATS or is_left_out) and not rank():
        logging.getLogger("feedrate").warning("%r", mixed)
    return mixed


class Mix(Dataset[Any], BatchSource, ComputedShuffle):
    """What `feedrate.mix` returns.

    Attributes:
        datasets: The datasets that are mixed.
        counts: How many samples come from each.
        repeats: How often each is gone through. Under 1, some of its samples are left out.
    """

    constant_attributes = frozenset({"_schedule", "_sizes", "_firsts"})

    def __init__(self, datasets: list[Any], counts: list[int], seed: int) -> None:
        self._joined: ConcatDataset[Any] = ConcatDataset(datasets)
        self.counts = tuple(counts)
        self._sizes = np.array(list(map(len, datasets)), np.int64)
        self._firsts, self._seed = self._sizes.cumsum() - self._sizes, _derive_seed(seed)
        self._schedule, self._length = MixSchedule(counts, self._seed), sum(counts)
        self._nested = [number for number, each in enumerate(datasets) if isinstance(each, Mix)]
        self.repeats = tuple(np.divide(counts, self._sizes.clip(1)).tolist())
        self.samples_ahead = self._source.samples_ahead

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        number, key = self.locate(index)
        return self.datasets[number][key]

    @property
    def __getitems__(self) -> GetItems | None:
        return unless_forwarded(self._samples)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}: {format_count(len(self), 'sample')}"]
        for dataset, count, repeats in zip(self.datasets, self.counts, self.repeats, strict=True):
            share = f"{count / len(self):.1%}"
            lines.append(f"{share:>6}, {repeats:,.2f} times through {_describe(dataset)}")
        return "\n  ".join(lines)

    @property
    def datasets(self) -> list[Any]:
        return self._joined.datasets

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of a sample's dataset, and its index there."""
        (number,), (key,) = (each.tolist() for each in self._locate([index]))
        return number, key

    def shuffled(self, positions: Integers, seed: int) -> Integers:
        """Shuffle each pass over a dataset within its own positions. See `ComputedShuffle`."""
        sources, draws = self._schedule.draws_at(positions)
        places = self._permute_passes(sources, draws, _derive_seed(seed), among_drawn=True)
        return self._schedule.positions_of(sources, draws - draws % self._sizes[sources] + places)

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the datasets that take it."""
        for dataset in self.datasets:
            if callable(set_epoch := getattr(dataset, "set_epoch", None)):
                set_epoch(epoch)

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        return self._source.fill_batch(tracked_like(keys, self._joined_keys(keys[:])), allocate)

    def fill_compact(self, keys: Sequence[int], allocate: Allocate) -> Any:
        return self._source.fill_compact(tracked_like(keys, self._joined_keys(keys[:])), allocate)

    def read_ahead(self, keys: Sequence[int]) -> None:
        self._source.read_ahead(self._joined_keys(keys))

    def sample_path(self, key: int) -> str | None:
        return self._source.sample_path(self._joined_keys([key])[0])

    @property
    def is_deterministic(self) -> bool:  # type: ignore[override]
        return self._source.is_deterministic

    @property
    def traffic(self) -> Traffic | None:
        return self._source.traffic

    @property
    def _source(self) -> BatchSource:
        return BatchSource.of(self._joined)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        """Return those samples. A dataset that is quicker at many gets all its keys at once."""
        located = list(zip(*(each.tolist() for each in self._locate(indices)), strict=True))
        found: dict[int, Any] = {}
        for number in sorted({number for number, _ in located}):
            places = [at for at, each in enumerate(located) if each[0] == number]
            samples = _get_together(self.datasets[number], [located[at][1] for at in places])
            found.update(zip(places, samples, strict=False))
        return [
            found[at] if at in found else self.datasets[number][key]
            for at, (number, key) in enumerate(located)
        ]

    def _joined_keys(self, indices: Sequence[int]) -> list[int]:
        sources, keys = self._locate(indices)
        return list((self._firsts[sources] + keys).tolist())

    def _locate(self, indices: Sequence[int]) -> tuple[Integers, Integers]:
        for index in (min(indices, default=0), max(indices, default=0)):
            if not -self._length <= operator.index(index) < self._length:
                raise IndexError(f"there is no sample {index} among {self._length:,}.")
        positions = np.frombuffer(array("q", indices), np.int64) % self._length
        sources, draws = self._schedule.draws_at(positions)
        return sources, self._permute_passes(sources, draws, self._seed, among_drawn=False)

    def _permute_passes(
        self, sources: Integers, draws: Integers, seed: int, *, among_drawn: bool
    ) -> Integers:
        """Return each draw's place in its pass, after a permutation of each pass.

        With `among_drawn`, a last pass that is cut short keeps the places that it has.
        """
        passes, places = np.divmod(draws, sizes := self._sizes[sources])
        seeds = seed + passes * len(self._sizes) + sources
        left = np.take(self.counts, sources) - passes * sizes if among_drawn else sizes
        permuted = permute(places, np.minimum(left, sizes), seeds)
        for number in self._nested:
            # A mix keeps its shares only under its own shuffle, and that needs a whole pass.
            is_inside = sources == number
            permuted[is_inside] = places[is_inside]
            for each in set(seeds[is_inside & (left >= sizes)].tolist()):
                permuted[seeds == each] = self.datasets[number].shuffled(
                    places[seeds == each], each
                )
        return permuted


def _get_together(dataset: Any, keys: list[int]) -> list[Any]:
    """Return the samples, or none if they are to be loaded one by one.

    That goes for a dataset that fills batches, whose random draws must keep the order of the keys.
    """
    if (source := BatchSource.of(dataset)).samples_ahead:
        source.read_ahead(keys)
    if can_fill(dataset):
        return []
    samples = get(keys) if (get := getattr(dataset, "__getitems__", None)) else None
    return samples if type(samples) is list and len(samples) == len(keys) else []


def _derive_seed(seed: int) -> int:
    """Return 60 bits, so that the seeds that count up from it never meet another's."""
    return int(digest("mix", seed), 16) >> 4


def _parse_datasets(datasets: Any) -> list[Any]:
    if not (isinstance(datasets, list | tuple) and datasets):
        raise InputError(f"mix takes a list of one or more datasets, not {datasets!r:.60}.")
    for number, each in enumerate(datasets):
        is_indexed = isinstance(each, Sized) and hasattr(each, "__getitem__")
        if not is_indexed or isinstance(each, IterableDataset | str | bytes):
            raise InputError(
                f"mix needs datasets with a length and an index, but number {number} is a "
                f"{type(each).__name__}."
            )
    return list(datasets)


def _parse_weights(weights: Any, sizes: list[int]) -> list[Fraction]:
    """Return exact shares that add up to 1. A weight of 0.1 counts as one tenth."""
    weights = weights.tolist() if hasattr(weights, "tolist") else weights
    is_list = isinstance(weights, Iterable) and not isinstance(weights, Mapping)
    if not is_list or len(weights := list(weights)) != len(sizes):
        raise InputError(
            f"weights must be a list of {format_count(len(sizes), 'number')}: {weights!r}"
        )
    if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in weights):
        raise InputError(f"weights must be numbers that are 0 or more: {weights!r}")
    exact = [Fraction(str(each + 0)) for each in weights]
    for number, (weight, size) in enumerate(zip(exact, sizes, strict=True)):
        if weight and not size:
            raise InputError(f"dataset number {number} is empty, so its weight must be 0.")
    if not (total := sum(exact)):
        raise InputError("a mix needs a dataset that has samples and a weight above 0.")
    return [each / total for each in exact]


def _apportion(length: int, shares: list[Fraction]) -> list[int]:
    """Round each share down, and give what is left to those that lost the most."""
    counts = [math.floor(length * share) for share in shares]
    by_loss = sorted(range(len(shares)), key=lambda at: counts[at] - length * shares[at])
    for number in by_loss[: length - sum(counts)]:
        counts[number] += 1
    return counts


def _describe(dataset: Any) -> str:
    if type(dataset).__module__.startswith("feedrate."):
        return printable(repr(dataset).partition("\n")[0])
    return f"{type(dataset).__name__}: {format_count(len(dataset), 'sample')}"
