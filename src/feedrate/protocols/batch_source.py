"""`feedrate.BatchSource`, and its implementations for torch's `Subset` and `ConcatDataset`."""

import bisect
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, default_collate

from feedrate.protocols.joining import Allocate, BatchJoiner, PiecesDiffer, reordered
from feedrate.protocols.tracked_keys import tracked_like
from feedrate.storage.traffic import Traffic


class BatchSource:
    """A base class for indexed datasets that fill whole batches in place, or that read ahead.

    `feedrate.DataLoader` uses these members where a dataset has them, and `__getitem__` otherwise.
    Each is optional. `ImageDataset` and `FileDataset` are batch sources, and torch's `Subset`,
    `ConcatDataset` and `random_split` pass the members on, nested in any way. A wrapper of your own
    passes them on through `BatchSource.of`.

    The invariants:

    1. **`__getitem__` defines the samples.** A batch source changes how fast they come, and never
       what they are.
    2. **A dataset opts in by inheriting.** A wrapper that only forwards attributes is not a batch
       source, because it may map its keys to others.
    3. **Overriding `__getitem__` or `__getitems__` turns an inherited `fill_batch` off**, just as
       overriding `__eq__` turns `__hash__` off. Override `fill_batch` too in order to keep it.
       Overriding any of the three turns an inherited `fill_compact` off.
    4. **`read_ahead` is only a hint.** A key may be loaded without having been announced, and may
       be announced and never loaded.

    Example:
        ```python
        class Repeat(feedrate.BatchSource):
            def __init__(self, dataset, times):
                self.dataset, self.times = dataset, times
                self.samples_ahead = feedrate.BatchSource.of(dataset).samples_ahead

            def __len__(self):
                return self.times * len(self.dataset)

            def __getitem__(self, key):
                return self.dataset[key // self.times]

            def fill_batch(self, keys, allocate):
                inner = [key // self.times for key in keys]
                return feedrate.BatchSource.of(self.dataset).fill_batch(inner, allocate)

            def read_ahead(self, keys):
                inner = [key // self.times for key in keys]
                feedrate.BatchSource.of(self.dataset).read_ahead(inner)
        ```
    """

    samples_ahead: int = 0
    """How many samples early `read_ahead` is to be told of a key. With 0, it is never called."""

    is_deterministic: bool = False
    """Whether loading draws no random number and changes nothing, so that its order cannot show.

    The loader then seeds no generator for `fill_batch`, and a `ConcatDataset` or a mix asks for all
    of a batch's keys in one call. A subclass that overrides any loading has to state it again.
    """

    constant_attributes: ClassVar[frozenset[str]] = frozenset()
    """The names of attributes, such as a large index, that the loader need not inspect.

    They must never change after `__init__`, and using them must have no side effect. The loader
    seeds no generator inside them, and does not hash them to decide whether workers can be kept.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _overrides_loading(cls):
            cls.fill_batch = BatchSource.fill_batch  # type: ignore[method-assign]
        if _has_later_fill(cls, "is_deterministic"):
            cls.is_deterministic = False
        if _has_later_fill(cls, "fill_compact"):
            cls.fill_compact = BatchSource.fill_compact  # type: ignore[method-assign]

    @staticmethod
    def of(dataset: object) -> "BatchSource":
        """Return the batch source for any dataset. This is cheap enough to call for each batch.

        Args:
            dataset: A batch source, which is returned as it is; one of torch's wrappers around
                batch sources; or any other dataset, whose source fills nothing and reads nothing
                ahead.

        Example:
            ```python
            train, _ = torch.utils.data.random_split(images, [0.9, 0.1])
            print(feedrate.BatchSource.of(train).sample_path(0))
            ```
        """
        kind = type(dataset)  # isinstance would ask a proxy for its `__class__`.
        if issubclass(kind, BatchSource):
            # A class decorator can replace `__getitem__` after `__init_subclass__` has run.
            return _NO_SOURCE if _overrides_loading(kind) else dataset  # type: ignore[return-value]
        if loads_like(dataset, Subset):
            return _SubsetSource(dataset)
        return _ConcatSource(dataset) if loads_like(dataset, ConcatDataset) else _NO_SOURCE

    def fill_batch(self, keys: Sequence[Any], allocate: Allocate) -> Any:
        """Return `default_collate([self[key] for key in keys])`, without the copy that it makes.

        It must make the same random draws as that expression, in the same order. The loader calls
        it only with the default `collate_fn`. If it raises, the loader loads the batch sample by
        sample, in order to name or skip the bad one.

        Args:
            keys: The batch's keys. After a crash or a stall, the loader names the key that a loop
                over them had reached.
            allocate: `allocate(shape, dtype)` returns an uninitialised CPU tensor that reaches the
                training loop without a copy. Do not keep it after returning.

        Returns:
            The batch, or None to leave it to `__getitem__`. Return None before drawing anything.

        Example:
            ```python
            def fill_batch(self, keys, allocate):
                batch = allocate((len(keys), self.rows.shape[1]), torch.float32)
                np.take(self.rows, keys, axis=0, out=batch.numpy())
                return batch
            ```
        """
        return None

    def fill_compact(self, keys: Sequence[Any], allocate: Allocate) -> Any:
        """Do as `fill_batch` does, for a batch that has still to reach a GPU or cross a network.

        feedrate's datasets then leave images and clips as uint8, inside objects that the loader
        turns into the same floats on arrival. A wrapper that only maps keys can pass this call on.
        One that looks into the batch must not. By default it calls `fill_batch`.

        Args:
            keys: The batch's keys.
            allocate: As for `fill_batch`.

        Example:
            ```python
            def fill_compact(self, keys, allocate):
                inner = [key // self.times for key in keys]
                return feedrate.BatchSource.of(self.dataset).fill_compact(inner, allocate)
            ```
        """
        return self.fill_batch(keys, allocate)

    def read_ahead(self, keys: Sequence[Any]) -> None:
        """Start to fetch the samples of a later batch, and return at once.

        The loader calls it in the process that will make that batch, and perhaps in another thread
        while an earlier batch is being made. It must draw no random number, and must bound the
        memory that it holds. The loader ignores its errors.

        Args:
            keys: The keys of one batch. Batches are announced in the order of their loading.
        """

    def sample_path(self, key: Any) -> str | None:
        """Return the path or URL that names a sample in errors and reports, if it has one.

        Args:
            key: The sample's key.
        """
        return None

    @property
    def traffic(self) -> Traffic | None:
        """What the dataset and its workers have fetched so far, or None if it does not count."""
        return None


_NO_SOURCE = BatchSource()


def _overrides_loading(kind: type) -> bool:
    """Return whether a class gets its samples from a later definition than its `fill_batch`."""
    for base in kind.__mro__:
        members = vars(base)
        if "fill_batch" in members:
            break
        if "__getitem__" in members or "__getitems__" in members:
            return True
    return False


def _has_later_fill(kind: type, member: str) -> bool:
    """Return whether a class has a later `fill_batch` than its definition of a member."""
    names = (member, "fill_batch")
    return next(name for base in kind.__mro__ for name in names if name in vars(base)) != member


def fill(dataset: object, keys: Sequence[Any], allocate: Allocate, compact: bool) -> Any:
    """Call `fill_compact` or `fill_batch` on any dataset's batch source."""
    source = BatchSource.of(dataset)
    return (source.fill_compact if compact else source.fill_batch)(keys, allocate)


class RowWriter(BatchSource):
    """A deterministic source that can write its samples into any rows of a batch.

    Those with equal `batch_form`s share one batch under a `ConcatDataset` or a mix, which then has
    no rows to join or to reorder. A subclass that overrides any loading is left out of this.
    """

    batch_form: Hashable

    def fill_rows(self, keys: Sequence[Any], rows: NDArray[np.intp], batch: Any) -> None:
        """Write each key's sample into its row of an `empty_batch`, and touch no other row."""
        raise NotImplementedError

    def empty_batch(self, size: int, allocate: Allocate) -> Any:
        raise NotImplementedError


def can_fill(dataset: object) -> bool:
    """Return whether a dataset, or any under torch's wrappers, implements `fill_batch`."""
    return any(type(each).fill_batch is not BatchSource.fill_batch for each in _sources_in(dataset))


def loads_like(dataset: object, stock: Any) -> bool:
    """Return whether a dataset is of that class, and has not changed how samples are loaded."""
    kind = type(dataset)
    return getattr(kind, "__getitem__", None) is stock.__getitem__ and (
        getattr(kind, "__getitems__", None) is getattr(stock, "__getitems__", None)
    )


class _WrapperSource(BatchSource):
    """Stands for one of torch's wrappers, which it reads afresh because the loop may edit it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def fill_batch(self, keys: Sequence[Any], allocate: Allocate) -> Any:
        return self._fill(keys, allocate, compact=False)

    def fill_compact(self, keys: Sequence[Any], allocate: Allocate) -> Any:
        return self._fill(keys, allocate, compact=True)

    def _fill(self, keys: Sequence[Any], allocate: Allocate, compact: bool) -> Any:
        raise NotImplementedError

    @cached_property
    def samples_ahead(self) -> int:  # type: ignore[override]
        return max((each.samples_ahead for each in _sources_in(self._wrapper)), default=0)

    @property
    def traffic(self) -> Traffic | None:
        distinct = {id(each): each for each in _sources_in(self._wrapper)}.values()
        counts = [astuple(traffic) for each in distinct if (traffic := each.traffic)]
        return Traffic(*map(sum, zip(*counts, strict=True))) if counts else None


class _SubsetSource(_WrapperSource):
    @property
    def is_deterministic(self) -> bool:  # type: ignore[override]
        return BatchSource.of(self._wrapper.dataset).is_deterministic

    def _fill(self, keys: Sequence[Any], allocate: Allocate, compact: bool) -> Any:
        inner = tracked_like(keys, self._inner_keys(keys))
        return fill(self._wrapper.dataset, inner, allocate, compact)

    def read_ahead(self, keys: Sequence[Any]) -> None:
        BatchSource.of(self._wrapper.dataset).read_ahead(self._inner_keys(keys))

    def sample_path(self, key: Any) -> str | None:
        return BatchSource.of(self._wrapper.dataset).sample_path(self._wrapper.indices[key])

    def _inner_keys(self, keys: Sequence[Any]) -> list[Any]:
        indices = self._wrapper.indices
        return [indices[key] for key in keys[:]]  # A slice is not tracked.


class _ConcatSource(_WrapperSource):
    """Each run of neighbouring keys from one part fills its own rows of the batch.

    Grouping all of a part's keys makes fewer calls, but reorders the random draws. So that is done
    only where there are none.
    """

    @property
    def is_deterministic(self) -> bool:  # type: ignore[override]
        return all(BatchSource.of(part).is_deterministic for part in self._wrapper.datasets)

    def _fill(self, keys: Sequence[Any], allocate: Allocate, compact: bool) -> Any:
        located = list(map(self._locate, keys[:]))
        numbers = [number for number, _ in located]
        parts = [self._wrapper.datasets[number] for number in set(numbers)]
        if not all(map(can_fill, parts)):
            return None
        if numbers == sorted(numbers) or not all(BatchSource.of(p).is_deterministic for p in parts):
            return self._fill_runs(keys, located, allocate, compact)
        if _write_alike(parts):
            return self._fill_rows(located, allocate)
        rows = sorted(range(len(located)), key=numbers.__getitem__)
        batch = self._fill_runs((), [located[row] for row in rows], allocate, compact)
        return None if batch is None else reordered(batch, np.argsort(rows), allocate)

    def _fill_rows(self, located: list[tuple[int, Any]], allocate: Allocate) -> Any:
        parts, (numbers, keys) = self._wrapper.datasets, np.array(located, np.int64).T
        batch = parts[numbers[0]].empty_batch(len(keys), allocate)
        for number in set(numbers.tolist()):
            rows = np.flatnonzero(numbers == number)
            parts[number].fill_rows(keys[rows].tolist(), rows, batch)
        return batch

    def _fill_runs(
        self, keys: Sequence[Any], located: list[tuple[int, Any]], allocate: Allocate, compact: bool
    ) -> Any:
        parts = self._wrapper.datasets
        runs = [
            (parts[number], [key for _, key in run])
            for number, run in groupby(located, key=lambda each: each[0])
        ]
        if len(runs) == 1:
            part, inner = runs[0]
            return fill(part, tracked_like(keys, inner), allocate, compact)
        draws = not all(BatchSource.of(part).is_deterministic for part, _ in runs)
        before = draws and (torch.get_rng_state(), np.random.get_state(), random.getstate())
        joiner = BatchJoiner(len(located), allocate)
        for part, inner in runs:
            tracked = tracked_like(keys, inner, start=joiner.rows)
            piece = fill(part, tracked, joiner.allocator(len(inner)), compact)
            if piece is None:
                if not joiner.rows:
                    return None
                piece = default_collate([part[key] for key in tracked])
            joiner.add(piece, len(inner))
        try:
            return joiner.join()
        except PiecesDiffer:  # Only `default_collate` knows whether to convert them or to refuse.
            if before:
                torch.set_rng_state(before[0])
                np.random.set_state(before[1])
                random.setstate(before[2])
            return None

    def read_ahead(self, keys: Sequence[Any]) -> None:
        by_part: dict[int, list[Any]] = {}
        for number, key in map(self._locate, keys):
            by_part.setdefault(number, []).append(key)
        for number, inner in by_part.items():
            if (source := BatchSource.of(self._wrapper.datasets[number])).samples_ahead:
                source.read_ahead(inner)

    def sample_path(self, key: Any) -> str | None:
        number, inner = self._locate(key)
        return BatchSource.of(self._wrapper.datasets[number]).sample_path(inner)

    def _locate(self, key: Any) -> tuple[int, Any]:
        """Return the number of a sample's part, and its key in that part."""
        ends = self._wrapper.cumulative_sizes
        if not -ends[-1] <= key < ends[-1]:
            raise IndexError(f"there is no sample {key} among {ends[-1]:,}.")
        key = key + ends[-1] if key < 0 else key
        number = bisect.bisect_right(ends, key)
        return number, key - ends[number - 1] if number else key


def _write_alike(parts: Sequence[Any]) -> bool:
    """Return whether datasets can all write their own rows of one batch."""
    return all(
        issubclass(type(part), RowWriter)
        and not _has_later_fill(type(part), "fill_rows")
        and part.batch_form == parts[0].batch_form
        for part in parts
    )


def _sources_in(dataset: Any) -> Iterator[BatchSource]:
    """Yield the batch sources that lie under any nesting of torch's wrappers."""
    source = BatchSource.of(dataset)
    if type(source) is _SubsetSource:
        yield from _sources_in(dataset.dataset)
    elif type(source) is _ConcatSource:
        for part in dataset.datasets:
            yield from _sources_in(part)
    elif source is not _NO_SOURCE:
        yield source
