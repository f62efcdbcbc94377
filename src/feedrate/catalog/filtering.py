"""Chooses samples by their metadata, without reading any."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import Boxes, Catalog, Integers
from feedrate.catalog.labels import fold
from feedrate.errors import InputError

Where = Mapping[str, Any] | Callable[[dict[str, Any]], object]


def select(catalog: Catalog, where: Where | None) -> Integers:
    """The numbers of the samples that match, in order."""
    matches = np.ones(len(catalog), bool)
    if isinstance(where, Mapping):
        for name, wanted in where.items():
            matches &= _matching(catalog, str(name).strip().lower(), _texts(name, wanted))
    elif callable(where):
        matches = np.fromiter((_holds(where, each) for each in _described(catalog)), bool)
    elif where is not None:
        raise InputError(f'where must be like {{"label": ["dog"]}}, or a function: {where!r}')
    if not matches.any():
        raise InputError(f"none of the {len(catalog):,} samples matches where={where!r}.")
    return np.flatnonzero(matches)


def _holds(predicate: Callable[[dict[str, Any]], object], fields: dict[str, Any]) -> bool:
    try:
        return bool(predicate(fields))
    except Exception as error:
        error.add_note(f"where= failed on the sample {fields!r}")
        raise


def _texts(name: object, wanted: Any) -> set[str]:
    if callable(wanted):
        raise InputError(f"where[{name!r}] must be values. A function goes in place of the dict.")
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    return {_text(each) for each in (wanted if several else [wanted])}


def _text(value: object) -> str:
    """3, 3.0 and "3" are one value."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _spelling(text: str) -> str:
    """`Train` is `train`, but a single letter keeps its case."""
    return fold(text) if len(text) > 1 else text


def _matching(catalog: Catalog, name: str, wanted: set[str]) -> NDArray[np.bool_]:
    if name == "label" and catalog.classes:
        return _with_label(catalog, wanted)
    if name == "path":
        return np.fromiter((key in wanted for key in catalog.keys), bool)
    if name not in catalog.metadata:
        fields = ["path", *["label"] * bool(catalog.classes), *catalog.metadata]
        raise InputError(f"the samples have no field {name!r}. They have: {', '.join(fields)}.")
    column = catalog.metadata[name]
    wanted = set(map(_spelling, wanted))
    return np.array([_spelling(_text(each)) in wanted for each in column.distinct()])[column.codes]


def _with_label(catalog: Catalog, wanted: set[str]) -> NDArray[np.bool_]:
    classes, targets = catalog.classes, catalog.targets
    for label in sorted(wanted.difference(classes)):
        close = difflib.get_close_matches(label, classes, n=3) or classes[:5]
        raise InputError(
            f"there is no label {label!r}. Labels include {', '.join(map(repr, close))}."
        )
    chosen = np.array([name in wanted for name in classes])
    if not isinstance(targets, Boxes):
        return chosen[targets]
    before = np.concatenate([[0], np.cumsum(chosen[targets.rows[:, 4].astype(np.int64)])])
    return np.diff(before[targets.offsets]) > 0


def _described(catalog: Catalog) -> Iterator[dict[str, Any]]:
    classes, targets = catalog.classes, catalog.targets
    columns = [(name, each.distinct(), each.codes) for name, each in catalog.metadata.items()]
    for index, key in enumerate(catalog.keys):
        fields = {name: values[codes[index]] for name, values, codes in columns} | {"path": key}
        if isinstance(targets, Boxes):
            fields["label"] = [classes[int(number)] for number in targets[index][:, 4]]
        elif classes:
            fields["label"] = classes[targets[index]]
        yield fields
