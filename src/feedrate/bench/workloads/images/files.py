"""Images and their targets in a form that every library can take: local files and numbers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import BoxInfo, Catalog
from feedrate.catalog.columns import CodedColumn, Column, Lists, Numbers
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.texts import Integers, Texts, offsets_of
from feedrate.storage.local import LocalStorage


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
class MaskFiles:
    """Each sample's mask, as the number of an 8-bit grey PNG in one folder."""

    folder: str
    numbers: Integers

    def path(self, index: int) -> str:
        return str(Path(self.folder, f"{self.numbers[index]}.png"))

    def catalog(self) -> Catalog:
        return Catalog(LocalStorage(self.folder), Texts.of(f"{n}.png" for n in self.numbers))


@dataclass(frozen=True, eq=False)
class ImageFiles:
    STATE: ClassVar = ("root", "keys", "key_offsets", "classes", "targets", "box_offsets", "masks")

    storage: LocalStorage
    keys: Texts
    classes: tuple[str, ...]
    targets: Integers | BoxTable | MaskFiles
    """Classes count from 0, for boxes too. Libraries need a label, so unlabelled images have 0."""

    def __len__(self) -> int:
        return len(self.keys)

    def catalog(self) -> Catalog:
        """Return the samples as a source for `ImageDataset`, which counts box classes from 1."""
        names, targets = self.classes or ("0",), self.targets
        if isinstance(targets, MaskFiles):
            return Catalog(self.storage, self.keys, masks=targets.catalog())
        choice, objects = TargetChoice("label", classes=names), None
        columns: dict[str, Column]
        if isinstance(targets, BoxTable):
            boxes, labels = (
                Numbers(targets.rows[:, :4]),
                CodedColumn.of_names(targets.rows[:, 4], names),
            )
            offsets, objects = targets.offsets, BoxInfo()
            columns = {"boxes": Lists(offsets, boxes), "label": Lists(offsets, labels)}
        else:
            columns = {"label": CodedColumn.of_names(targets, names)}
        return Catalog(self.storage, self.keys, columns, choice, objects=objects)

    def state(self) -> dict[str, Any]:
        """Return arrays and plain values under the names in `STATE`."""
        targets: tuple[object, object, object] = (self.targets, None, None)
        if isinstance(self.targets, BoxTable):
            targets = (self.targets.rows, self.targets.offsets, None)
        elif isinstance(self.targets, MaskFiles):
            targets = (self.targets.numbers, None, self.targets.folder)
        values = (self.storage.root, self.keys.data, self.keys.offsets, self.classes, *targets)
        return dict(zip(self.STATE, values, strict=True))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        root, keys, key_offsets, classes, targets, box_offsets, masks = map(
            state.__getitem__, cls.STATE
        )
        if box_offsets is not None:
            targets = BoxTable(targets, box_offsets)
        elif masks is not None:
            targets = MaskFiles(masks, targets)
        return cls(LocalStorage(root), Texts(keys, key_offsets), tuple(classes), targets)
