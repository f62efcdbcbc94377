"""The samples of a benchmark, in a form that every library can take: local files and numbers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import BoxInfo, Catalog
from feedrate.catalog.columns import Coded, Column, Lists, Numbers
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.texts import Integers, Texts, offsets_of
from feedrate.datasets.reading import SampleReader
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import cache_folder, filling, is_complete


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Each sample's objects, as rows of left, top, right, bottom (in pixels) and class."""

    rows: NDArray[np.float32]
    offsets: Integers

    @classmethod
    def of(cls, per_sample: Iterable[object]) -> "BoxTable":
        arrays = [np.asarray(rows, np.float32).reshape(-1, 5) for rows in per_sample]
        return cls(np.concatenate(arrays), offsets_of(map(len, arrays)))

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        return self.rows[self.offsets[index] : self.offsets[index + 1]]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    storage: LocalStorage
    keys: Texts
    classes: tuple[str, ...]
    targets: Integers | BoxTable
    """Classes count from 0, those of boxes too. Libraries need a label, so without any it is 0."""

    def __len__(self) -> int:
        return len(self.keys)

    def catalog(self) -> Catalog:
        """For our own data sets, which count the classes of boxes from 1."""
        names, targets = self.classes or ("0",), self.targets
        choice, objects = TargetChoice("label", classes=names), None
        columns: dict[str, Column]
        if isinstance(targets, BoxTable):
            boxes, labels = Numbers(targets.rows[:, :4]), Coded.of_names(targets.rows[:, 4], names)
            offsets, objects = targets.offsets, BoxInfo()
            columns = {"boxes": Lists(offsets, boxes), "label": Lists(offsets, labels)}
        else:
            columns = {"label": Coded.of_names(targets, names)}
        return Catalog(self.storage, self.keys, columns, choice, objects=objects)


def as_files(catalog: Catalog, content: str) -> tuple[LocalStorage, Texts]:
    """Other libraries need plain local files, so a sample of anything else is copied."""
    if not catalog.spans and isinstance(catalog.storage, LocalStorage):
        return catalog.storage, catalog.keys
    folder = cache_folder("data") / f"unpacked-{content}"
    keys = [f"{index}{PurePosixPath(key).suffix}" for index, key in enumerate(catalog.keys)]
    if not is_complete(folder):
        with filling(folder):
            reader = SampleReader(catalog)
            for index in reader.in_turn(range(len(keys))):
                (folder / keys[index]).write_bytes(reader.file(index))
    return LocalStorage(str(folder)), Texts.of(keys)
