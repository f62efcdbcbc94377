"""What both data sets share: which samples there are, their targets, and reading them."""

import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import Dataset

from feedrate.catalog.catalog import Boxes, Catalog
from feedrate.catalog.filtering import Where, select
from feedrate.catalog.folders import Wanted
from feedrate.catalog.sources import open_catalog
from feedrate.errors import InputError
from feedrate.report.text import printable
from feedrate.units import format_count

Location = str | os.PathLike[str]


def catalog_of(source: Location | Catalog, wanted: Wanted, *, rescan: bool) -> Catalog:
    if isinstance(source, Catalog):
        return source
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"source must be the path of a folder or a file: {source!r}")
    catalog = open_catalog(source, wanted, rescan=rescan)
    if catalog.notes:
        logging.getLogger("feedrate").warning(
            "%r: %s", os.fspath(source), printable(" ".join(catalog.notes))
        )
    return catalog


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            hint = " Put the steps in a Compose." if isinstance(function, list | tuple) else ""
            raise InputError(f"{name} must be callable, not a {type(function).__name__}.{hint}")


class CatalogDataset(Dataset[Any]):
    """It holds no Python object for a sample, so forked workers copy none of it."""

    def __init__(self, catalog: Catalog, where: Where | None) -> None:
        self._catalog, self._rows = catalog, select(catalog, where)
        self.root = os.path.normpath(catalog.storage.locate(""))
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
        files = self._catalog.read_many(rows)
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
