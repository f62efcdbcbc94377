"""Implements `where=`: chooses samples by their columns, without reading any file."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.cells import json_column
from feedrate.catalog.columns import Column, Lists, Numbers, any_in_row
from feedrate.catalog.labels import Labels
from feedrate.catalog.names import fold
from feedrate.catalog.targets import Targets
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError, redact

Where = Mapping[str, Any] | Callable[[dict[str, Any]], object]

_FRACTION = re.compile(r"-?\d+\.\d+(e-\d+)?|-?\de-\d+")


def select(targets: Targets, where: Where | None) -> Integers:
    """Return the rows of the targets' catalog that match, in order."""
    count = len(targets.catalog)
    matches = np.ones(count, bool)
    if isinstance(where, Mapping):
        for name, wanted in where.items():
            matches &= _matching(targets, str(name).strip().lower(), wanted_texts(name, wanted))
    elif callable(where):
        matches = np.fromiter((_holds(where, each) for each in _described(targets)), bool)
    elif where is not None:
        raise InputError(f'where must be like {{"label": ["dog"]}}, or a function: {where!r}')
    if not matches.any():
        raise InputError(f"none of the {count:,} samples matches where={where!r}.")
    return np.flatnonzero(matches)


def rows_with(column: Column, wanted: Iterable[str]) -> NDArray[np.bool_]:
    """Flag the rows that hold one of the wanted values, alone or in a list."""
    if isinstance(column, Lists):
        return any_in_row(rows_with(column.items, wanted), column.offsets)
    if isinstance(column, Numbers):
        column = json_column(column)
    return np.array([*map(matcher(wanted), column.dictionary())])[column.codes]


def matcher(wanted: Iterable[str]) -> Callable[[Any], bool]:
    """Return a function that tells whether a value is wanted, or is a list with one that is."""
    texts = list(wanted)
    with np.errstate(over="ignore"):  # A column of float32 holds 0.1 as another number.
        rounded = [_text(float(np.float32(each))) for each in texts if _FRACTION.fullmatch(each)]
    spellings = set(map(_spelling, texts + rounded))

    def matches(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return any(_spelling(_text(item)) in spellings for item in items)

    return matches


def _holds(predicate: Callable[[dict[str, Any]], object], fields: dict[str, Any]) -> bool:
    try:
        return bool(predicate(fields))
    except Exception as error:
        error.add_note(redact(f"where= failed on the sample {fields!r}"))
        raise


def wanted_texts(name: object, wanted: Any) -> set[str]:
    if callable(wanted):
        raise InputError(f"where[{name!r}] must be values. A function goes in place of the dict.")
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    return {_text(each) for each in (wanted if several else [wanted])}


def _text(value: object) -> str:
    """Format a value so that 3, 3.0 and "3" are equal."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _spelling(text: str) -> str:
    """Fold case so that `Train` matches `train`. A single letter keeps its case."""
    return fold(text) if len(text) > 1 else text


def _labels(targets: Targets) -> Labels | None:
    """Return the labels that the field `label` means, unless another column has that name."""
    labels = targets.labels
    is_free = labels and (labels.title == "label" or "label" not in targets.catalog.columns)
    return labels if is_free else None


def _matching(targets: Targets, name: str, wanted: set[str]) -> NDArray[np.bool_]:
    catalog, labels = targets.catalog, _labels(targets)
    if targets.labels and name in (targets.labels.title, labels and "label"):
        return targets.labels.rows_named(wanted)
    if name in catalog.columns:
        return rows_with(catalog.columns[name], wanted)
    if name == "path":
        return np.fromiter((key in wanted for key in catalog.keys), bool)
    fields = dict.fromkeys(["path", *["label"] * bool(labels), *catalog.columns])
    raise InputError(f"the samples have no field {name!r}. They have: {', '.join(fields)}.")


def _described(targets: Targets) -> Iterator[dict[str, Any]]:
    fields: dict[str, Iterable[Any]] = {"path": targets.catalog.keys, **targets.catalog.columns}
    if labels := _labels(targets):
        fields["label"] = labels.of_rows()
    return (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True))
