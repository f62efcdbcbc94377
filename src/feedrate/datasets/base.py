"""What both data sets share: which samples there are, their targets, and reading them."""

import contextlib
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from feedrate.catalog.catalog import Boxes, Catalog
from feedrate.catalog.filtering import Where, select
from feedrate.catalog.folders import Wanted
from feedrate.catalog.sources import open_catalog
from feedrate.datasets.caching import open_cache
from feedrate.datasets.reading import Reader
from feedrate.datasets.sampling import BlockShuffle
from feedrate.errors import InputError
from feedrate.records.traffic import Traffic
from feedrate.report.text import printable
from feedrate.storage.location import StorageOptions, is_url
from feedrate.units import format_count

Location = str | os.PathLike[str]


def catalog_of(
    source: Location | Catalog,
    wanted: Wanted,
    *,
    rescan: bool = False,
    storage_options: StorageOptions | None = None,
) -> Catalog:
    if isinstance(source, Catalog):
        return source
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"source must be the path of a folder or a file: {source!r}")
    catalog = open_catalog(source, wanted, rescan=rescan, storage_options=storage_options)
    if catalog.notes:
        name = catalog.source if is_url(source) else os.fspath(source)
        logging.getLogger("feedrate").warning("%r: %s", name, printable(" ".join(catalog.notes)))
    return catalog


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            hint = " Put the steps in a Compose." if isinstance(function, list | tuple) else ""
            raise InputError(f"{name} must be callable, not a {type(function).__name__}.{hint}")


class CatalogDataset(Dataset[Any]):
    """It holds no Python object for a sample, so forked workers copy none of it."""

    def __init__(
        self,
        catalog: Catalog,
        where: Where | None,
        cache_dir: Location | None,
        cache_size: int | str | None,
    ) -> None:
        self._catalog, self._rows = catalog, select(catalog, where)
        self._reader = Reader(catalog, open_cache(catalog, cache_dir, cache_size))
        root = catalog.storage.locate("")
        self.root = root.rstrip("/") if is_url(root) else os.path.normpath(root)
        self.classes = list(catalog.classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "targets"}

    def __repr__(self) -> str:
        classes = f" in {len(self.classes):,} class{'es' * (len(self.classes) > 1)}"
        what = format_count(len(self), "sample") + (classes if self.classes else "")
        return f"{type(self).__name__}: {what}, from {self.root!r}"

    @cached_property
    def targets(self) -> list[Any]:
        """Each sample's class number, or the class numbers of its boxes."""
        targets = self._catalog.targets
        if isinstance(targets, Boxes):
            return [targets[row][:, 4].astype(int).tolist() for row in self._rows]
        return list(targets[self._rows].tolist())

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        """Each sample's path and target."""
        return _Samples(self)

    @property
    def traffic(self) -> Traffic | None:
        """What it and its workers have fetched so far. None on a local disk with no cache."""
        return self._reader.counters.read() if self._reader.counters else None

    def block_shuffle(self, block_size: int = 16, *, seed: int = 0) -> BlockShuffle:
        """A sampler that keeps runs of neighbours in a shard together, so each is one request."""
        if (spans := self._catalog.spans) is None:
            raise InputError("a block shuffle needs a pack or tar shards. A file is one request.")
        shards, offsets, _ = spans.rows[self._rows].T
        return BlockShuffle(np.lexsort((offsets, shards)), block_size, seed)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """Under torch's own loader, this makes a batch's requests side by side."""
        return self._get_together if self._samples_ahead else None

    def _get_together(self, indices: Sequence[int]) -> list[Any]:
        self._expect_keys(indices, now=True)
        return [self[index] for index in indices]

    @property
    def _samples_ahead(self) -> int:
        return self._reader.samples_ahead

    def _expect_keys(self, keys: Sequence[int], *, now: bool = False) -> None:
        with contextlib.suppress(IndexError, TypeError):  # A subclass may have keys of its own.
            self._reader.expect(self._rows_of(keys), now=now)

    def _mutable_state(self) -> dict[str, Any]:
        """The attributes that a sample depends on and a user can change, such as the transforms.

        The rest never changes after opening and has no side effects, so the loader need not
        inspect it.
        """
        fixed = ("_catalog", "_rows", "_reader", "classes", "class_to_idx", "targets")
        return {name: value for name, value in vars(self).items() if name not in fixed}

    def _path_of(self, index: int) -> str:
        """The loader names a sample with this."""
        return self._catalog.locate(self._row(index))

    def _row(self, index: int) -> int:
        if not -len(self._rows) <= (index := operator.index(index)) < len(self._rows):
            raise IndexError(f"there is no sample {index} among {len(self):,}.")
        return int(self._rows[index])

    def _rows_of(self, indices: Iterable[int]) -> list[int]:
        listed = list(map(operator.index, indices))
        try:
            return list(self._rows[listed].tolist())
        except IndexError:
            return [self._row(index) for index in listed]

    def _files(self, indices: Sequence[int]) -> Iterator[tuple[int, int, bytes]]:
        """Each sample's index, row and bytes."""
        rows = self._rows_of(indices[:])
        files = self._reader.read(rows)
        for index, row in zip(indices, rows, strict=True):
            try:
                file = next(files)
            except OSError as error:
                why = (
                    f"cannot read sample {index} ({self._catalog.locate(row)!r}): {error.strerror}"
                )
                raise type(error)(error.errno, why) from None
            yield index, row, file

    def _target(self, row: int) -> Any:
        targets = self._catalog.targets
        if not isinstance(targets, Boxes):
            return int(targets[row])
        rows = torch.tensor(targets[row])
        target = {"boxes": rows[:, :4].contiguous(), "labels": rows[:, 4].long()}
        ids = self._catalog.metadata.get("id")
        return target | {"image_id": ids.value(row)} if ids else target


class _Samples(Sequence[tuple[str, Any]]):
    def __init__(self, dataset: CatalogDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._dataset._path_of(index), self._dataset._target(self._dataset._row(index))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
