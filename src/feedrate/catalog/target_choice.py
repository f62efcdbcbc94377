"""The one place where columns become targets.

A column is taken as the target only if the caller, the format or its own name says that it is.
"""

from dataclasses import replace

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import (
    CodedColumn,
    Column,
    Lists,
    as_floats,
)
from feedrate.catalog.labels import (
    Labels,
    read_labels,
    whole_number,
    whole_numbers,
    with_background_class,
)
from feedrate.catalog.names import (
    IMAGES,
    LABEL_COLUMNS,
    TRANSCRIPT_COLUMNS,
    label_column,
    named,
    plain,
    quoted,
)
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.segments import describes_time
from feedrate.catalog.targets import (
    ClassNumbers,
    Detections,
    Masks,
    MultiHot,
    Targets,
    Values,
    unused_columns,
)
from feedrate.errors import InputError

_MADE_BY_FORMATS = {"folder", "shard"}


def targets_of(catalog: Catalog, request: Request) -> Targets:
    """Choose the kind of target, from the caller's options and the catalog's columns."""
    choice, is_timed = _merged(catalog, request.choice), request.wanted.is_timed
    if is_timed and choice == TargetChoice() and not named(catalog.columns, LABEL_COLUMNS):
        choice = TargetChoice(target=next(iter(named(catalog.columns, TRANSCRIPT_COLUMNS)), None))
    if choice.target:  # Any labels are only for `classes` and `where`.
        return _values(catalog, choice, _labels(catalog, choice) if choice.label else None)
    if catalog.masks and not request.choice.label:  # A pack has both, and its reader may choose.
        classes = request.choice.classes or (None if choice.label else choice.classes)
        return Masks(catalog, TargetChoice(classes=classes), None, catalog.masks)
    if not (title := choice.label or _label_column(catalog, is_timed)):
        return ClassNumbers(catalog, choice, None)
    labels = _labels(catalog, replace(choice, label=title))
    objects = None if request.boxes is False else catalog.objects
    labels = _of_objects(catalog, labels, choice) if objects else labels
    choice = replace(choice, label=labels.title)
    if objects:
        return Detections(catalog, choice, labels, objects)
    return (ClassNumbers if labels.offsets is None else MultiHot)(catalog, choice, labels)


def _merged(catalog: Catalog, asked: TargetChoice) -> TargetChoice:
    """Combine the source's choice of target with the caller's, which takes precedence."""
    stated = catalog.choice
    if asked.target or asked == TargetChoice():
        return replace(stated, target=asked.target or stated.target)
    if asked.label and catalog.find_column(asked.label) != stated.label:
        return asked
    # A separator makes other labels, which the stated classes know nothing of.
    classes = asked.classes or (None if asked.label_separator else stated.classes)
    separator = asked.label_separator or stated.label_separator
    return TargetChoice(stated.label, separator, None, classes)


def _label_column(catalog: Catalog, is_timed: bool) -> str | None:
    titles = [title for title in catalog.columns if title != catalog.origin.path_column]
    found = label_column(titles, catalog.name)
    if found and (cell := _no_class_in(catalog.columns[found], found)):
        raise InputError(
            f"in {catalog.name}, the column {found!r} holds {cell!r:.60}, which seems to be no "
            f"class. Pass target={found!r} for its values as they are, masks={found!r} for masks, "
            f"or label={found!r} for classes."
        )
    # A shard's fields are metadata that came with it, but a manifest was written for its columns.
    is_manifest = catalog.origin.path_column and not catalog.spans
    others = unused_columns(catalog) if is_manifest and not found else []
    others = [title for title in others if not (is_timed and describes_time(title))]
    if set(others) - _MADE_BY_FORMATS:
        raise InputError(
            f"{catalog.name} has no column called label. Its columns are {quoted(others)}. Pass "
            "label= with a column of classes, or target= with a column whose values are the "
            'targets as they are. For inference, target="path" gives the name of each file.'
        )
    return found


def _no_class_in(column: Column, title: str) -> str | None:
    """Return a value that is no class: a mask's path, or a fraction in a column called target."""
    if not isinstance(column, CodedColumn):
        return None
    if column.kind == "float" and plain(title) == "target":
        return next((each for each in column.spellings if whole_number(each) is None), None)
    return next(filter(IMAGES.names, column.spellings), None)


def _labels(catalog: Catalog, choice: TargetChoice) -> Labels:
    title = catalog.find_column(choice.label or "label")
    column = catalog.column(title)
    return read_labels(column, title, choice.classes, choice.label_separator, catalog.name)


def _of_objects(catalog: Catalog, labels: Labels, choice: TargetChoice) -> Labels:
    boxes = catalog.columns["boxes"]
    assert isinstance(boxes, Lists)
    if labels.offsets is None or not np.array_equal(labels.offsets, boxes.offsets):
        raise InputError(
            f"in {catalog.name}, the column {labels.title!r} has no label for each box. Pass "
            "boxes=False to classify whole images by it."
        )
    keeps_numbers = choice.classes is None and whole_numbers(filter(None, labels.names)) is not None
    return with_background_class(labels, keeps_numbers=keeps_numbers, source=catalog.name)


def _values(catalog: Catalog, choice: TargetChoice, labels: Labels | None) -> Values:
    assert choice.target
    names = [choice.target] if isinstance(choice.target, str) else choice.target
    columns = {name: catalog.column(name) for name in names}
    numbers = [] if isinstance(choice.target, str) else [*map(as_floats, columns.values())]
    floats = [each for each in numbers if each is not None]
    is_vector = len(floats) == len(columns)
    matrix = np.stack(floats, axis=1, dtype=np.float32) if is_vector else None
    return Values(catalog, choice, labels, columns, matrix)
