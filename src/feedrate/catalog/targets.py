"""The kinds of target: what each gives for a row, and what it checks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import BoxInfo, Catalog
from feedrate.catalog.cells import why_no_numbers
from feedrate.catalog.columns import (
    NULL,
    CodedColumn,
    Column,
    Lists,
    Numbers,
    first_true,
)
from feedrate.catalog.labels import (
    BACKGROUND,
    UNKNOWN,
    Labels,
)
from feedrate.catalog.names import (
    listed,
    plain,
    quoted,
)
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError

Size = tuple[int, int]
"""A width and a height."""

NO_LABEL = -1
"""The target of an unlabelled sample. A loss refuses -1, whereas it would train on 0."""
OBJECT_FIELDS = ("area", "iscrowd", "difficult", "segmentation", "keypoints")
"""The columns that have an item for each box."""

_NO_TARGETS = {"id", "index", "unnamed0", "imageid", "split", "width", "height", "size"}
_numbered: dict[tuple[str, str | None, bool], dict[str, int]] = {}
"""The class numbers of each source that this process has opened."""


@dataclass(frozen=True, eq=False)
class Targets:
    """Gives each row's target, as plain values and NumPy arrays."""

    catalog: Catalog
    choice: TargetChoice
    """The resolved choice, which a pack stores so that it gives the same targets."""
    labels: Labels | None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.classes if self.labels else self.choice.classes or ()

    def __getitem__(self, row: int) -> Any:
        raise NotImplementedError

    def summary(self, rows: Integers) -> list[Any]:
        """Return the values of `dataset.targets`, without reading any file."""
        return [self[row] for row in rows.tolist()]

    def notes(self, *, is_filtered: bool) -> list[str]:
        """Return remarks on what the source holds and the caller may have overlooked."""
        splits = self.catalog.columns.get("split")
        if is_filtered or self.catalog.origin.split or not isinstance(splits, CodedColumn):
            return []
        names = set(filter(None, splits.spellings))
        return [f"Using all splits: {listed(names)}. Pass split= for one."] * (len(names) > 1)

    def restricted(self, rows: Integers) -> "Targets":
        """Check the rows in use, and return the targets for them. Other rows may lack a target."""
        if self.labels:
            _check_labels(self.catalog, self.labels, rows)
        return self


@dataclass(frozen=True, eq=False)
class ClassNumbers(Targets):
    """One class number for each sample."""

    def __getitem__(self, row: int) -> int:
        return int(self.labels.numbers[self.labels.codes[row]]) if self.labels else NO_LABEL

    def of_rows(self, rows: Sequence[int] | Integers) -> Integers:
        if not self.labels:
            return np.full(len(rows), NO_LABEL, np.int64)
        return self.labels.numbers[self.labels.codes.take(rows)]

    def summary(self, rows: Integers) -> list[Any]:
        return list(self.of_rows(rows).tolist())

    def notes(self, *, is_filtered: bool) -> list[str]:
        notes = super().notes(is_filtered=is_filtered)
        if not self.labels and (others := unused_columns(self.catalog)):
            notes.append(f"There are no labels. label= or target= can take {quoted(others)}.")
        if self.labels and not self.choice.classes and self.labels.look_like_values():
            title, count = self.labels.title, len(self.classes)
            notes.append(
                f"Each of the {count:,} values in {title!r} is a class. If they are scores or "
                f"captions, pass target={title!r}."
            )
        return notes

    def restricted(self, rows: Integers) -> Targets:
        """Allow a split with no labels at all, as a test split may be."""
        labels = self.labels
        if labels and all(labels.names[code] is None for code in np.unique(labels.codes[rows])):
            return replace(self, labels=None, choice=replace(self.choice, classes=self.classes))
        return super().restricted(rows)


@dataclass(frozen=True, eq=False)
class MultiHot(Targets):
    """A vector with a 1 for each of a sample's classes."""

    labels: Labels

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        vector = np.zeros(len(self.classes), np.float32)
        vector[self.labels.numbers[self.labels.in_row(row)]] = 1
        return vector

    def restricted(self, rows: Integers) -> Targets:
        super().restricted(rows)
        numbers = self.labels.numbers
        outside = self.labels.rows_with((numbers < 0) | (numbers >= len(self.classes)))
        if (at := first_true(outside[rows])) is not None:
            raise InputError(
                f"{self.catalog.place(rows[at])}: a label has no place in a multi-hot vector, "
                "since it is negative or very large. List the classes in classes=."
            )
        return self


@dataclass(frozen=True, eq=False)
class Values(Targets):
    """One column's value; or for several, a vector of numbers or else a dict."""

    columns: dict[str, Column]
    matrix: NDArray[np.float32] | None

    def __getitem__(self, row: int) -> Any:
        if self.matrix is not None:
            return self.matrix[row].copy()
        values = {name: column[row] for name, column in self.columns.items()}
        return values.popitem()[1] if isinstance(self.choice.target, str) else values

    def notes(self, *, is_filtered: bool) -> list[str]:
        notes = super().notes(is_filtered=is_filtered)
        for name, column in self.columns.items():
            if isinstance(column, CodedColumn) and (row := why_no_numbers(column)) is not None:
                cell = f"{self.catalog.place(row)} has {column[row]!r:.60}"
                notes.append(f"The targets from {name!r} are not numbers, since {cell}.")
        return notes

    def restricted(self, rows: Integers) -> Targets:
        for name, column in self.columns.items():
            if (
                isinstance(column, CodedColumn)
                and (at := first_true(column.codes[rows] == NULL)) is not None
            ):
                raise InputError(
                    f"{self.catalog.place(rows[at])}: {name!r} has no value. Give one, or leave "
                    "the sample out with where=."
                )
        return self


@dataclass(frozen=True, eq=False)
class Masks(Targets):
    """The path of each sample's mask, which the dataset then reads."""

    files: Catalog

    def __getitem__(self, row: int) -> str:
        return self.files.locate(row)


@dataclass(frozen=True, eq=False)
class Detections(Targets):
    """A dict of `boxes`, `labels`, `image_id` and those of `OBJECT_FIELDS` that the source has."""

    labels: Labels
    objects: BoxInfo

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return the target in the source's units, which are pixels unless `needs_size`."""
        columns, target = self.catalog.columns, dict[str, Any]()
        for name in ("boxes", *OBJECT_FIELDS):
            if isinstance(column := columns.get(name), Lists):
                items, (start, end) = column.items, column.offsets[row : row + 2]
                if isinstance(items, Numbers):
                    target[name] = items.array[start:end].copy()
                else:
                    target[name] = column[row]
        boxes, ids = target["boxes"], self.objects.id_column
        return {
            "boxes": boxes,
            "labels": self.labels.numbers[self.labels.in_row(row)],
            "image_id": columns[ids][row] if ids else row,
            "area": target["area"] if "area" in target else (boxes[:, 2:] - boxes[:, :2]).prod(1),
            "iscrowd": np.zeros(len(boxes), np.int64),
        } | target

    @property
    def needs_size(self) -> bool:
        return self.objects.is_relative or self.objects.is_shrunk

    def stated_size(self, row: int) -> Size | None:
        columns = [self.catalog.columns.get(side) for side in ("width", "height")]
        size = [int(each.array[row]) if isinstance(each, Numbers) else 0 for each in columns]
        return (size[0], size[1]) if all(size) else None

    def in_pixels(self, row: int, size: Size) -> dict[str, Any]:
        """Return the target in the pixels of the decoded image, whose size must match."""
        target, stated = self[row], self.stated_size(row) or size
        if stated != size and not (self.objects.is_shrunk and _is_shrunk_from(stated, size)):
            turned = " If its EXIF orientation turns it, pass exif_transpose=True."
            raise InputError(
                f"{self.catalog.locate(row)} has {size[0]} x {size[1]} pixels, but its boxes were "
                f"drawn at {stated[0]} x {stated[1]}. Use the image that was annotated, or correct "
                f"the annotation.{turned * (stated == size[::-1])}"
            )
        if (frame := (1, 1) if self.objects.is_relative else stated) != size:
            scale = np.divide(size, frame).astype(np.float32)
            target["boxes"] *= np.tile(scale, 2)
            target["area"] *= scale.prod()
            if "keypoints" in target:
                target["keypoints"][..., :2] *= scale
        return target

    def summary(self, rows: Integers) -> list[Any]:
        return [self.labels.numbers[self.labels.in_row(row)].tolist() for row in rows]

    @property
    def category_ids(self) -> list[int | str] | None:
        """The source's own id for each class number, and -1 where it has none."""
        if not (stated := self.objects.category_ids):
            return None
        ids: list[int | str] = [-1] * len(self.classes)
        for number, own in zip(self.labels.numbers.tolist(), stated, strict=False):
            if number > 0:
                ids[number] = own
        return ids


def unused_columns(catalog: Catalog) -> list[str]:
    """Return the columns that could hold a target."""
    return [
        title
        for title, column in catalog.columns.items()
        if plain(title) not in _NO_TARGETS
        and title != catalog.origin.path_column
        and not (isinstance(column, CodedColumn) and not len(column.spellings))
    ]


def warn_if_numbering_differs(targets: Targets, request: Request, stacklevel: int) -> None:
    """Warn if this source numbers a class differently from one that was opened earlier."""
    catalog = targets.catalog
    if isinstance(targets, Values) or not catalog.source:
        return
    this = (catalog.source, request.split or catalog.origin.split, isinstance(targets, Detections))
    _numbered.pop(this, None)
    ours = targets.labels.numbers_in_use() if targets.labels else {}
    for (source, split, has_boxes), theirs in [*_numbered.items()][::-1]:
        shared = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
        if shared and has_boxes == this[2] and request.choice.classes is None:
            name, other = shared[0], repr(source) + (f" (split {split})" if split else "")
            more = f" So do {listed(map(repr, shared[1:]))}." if shared[1:] else ""
            warnings.warn(
                f"the class {name!r} has the number {ours[name]} in {catalog.source!r}, and "
                f"{theirs[name]} in {other}: the numbers differ.{more} Pass classes=train.classes "
                "to give both the same numbers.",
                stacklevel=stacklevel + 1,
            )
            break
    if ours:
        _numbered[this] = ours


def _is_shrunk_from(stated: Size, size: Size) -> bool:
    """Whether both sizes have the same aspect ratio, up to rounding."""
    return abs(stated[0] * size[1] - stated[1] * size[0]) <= max(stated)


def _check_labels(catalog: Catalog, labels: Labels, rows: Integers) -> None:
    if (at := first_true(labels.rows_with(labels.numbers == UNKNOWN)[rows])) is None:
        return
    codes, place = labels.in_row(rows[at]), catalog.place(rows[at])
    if (name := labels.names[codes[labels.numbers[codes].argmin()]]) is None:
        raise InputError(f"{place}: the label is empty. Give one, or leave the sample out.")
    known = [each for each in labels.classes if each != BACKGROUND]
    raise InputError(
        f"{place}: the label {name!r} is not one of the classes, which are "
        f"{listed(map(repr, known), 10)}. Add it to classes=, or leave out the samples that have "
        "it with where=."
    )
