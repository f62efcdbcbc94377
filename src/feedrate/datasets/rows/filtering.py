"""Implements `where=` for rows. It reads only the columns that it looks at, and never media."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.filtering import Where, matcher, wanted_texts
from feedrate.catalog.labels import refuse_unknown, whole_number
from feedrate.catalog.names import listed, of_split
from feedrate.catalog.rows import Rows, as_list
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError


def select_rows(source: Rows, where: Where | None, split: str | None) -> Integers | None:
    """Return the rows that match and whose column `split` has that split, or None for all."""
    in_split = _in_split(source, split) if split else None
    if where is None and in_split is None:
        return None
    matches = np.ones(len(source), bool) if in_split is None else in_split
    if isinstance(where, Mapping):
        for column, wanted in where.items():
            matches &= _matching(source, str(column), wanted)
    elif callable(where):
        matches &= np.fromiter(_holding(source, where), bool, len(source))
    elif where is not None:
        raise InputError(f'where must be like {{"label": ["dog"]}}, or a function: {where!r}')
    if not matches.any():
        raise InputError(f"none of the {len(source):,} rows matches where={where!r}.")
    return np.flatnonzero(matches)


def _in_split(source: Rows, split: str) -> NDArray[np.bool_] | None:
    if not (column := next((name for name in source.features if name.lower() == "split"), None)):
        if of_split([source.name.rpartition("/")[2]], split) or split == "train":
            return None  # As in `datasets`, files that name no split are all for training.
        raise InputError(f"{source.name} has no split {split!r}, and no column called split.")
    names = {str(name) for part in source.scan(column) for name in as_list(part)}
    if not (found := of_split(names, split)):
        raise InputError(f"{source.name} has no split {split!r}. It has: {listed(names)}.")
    return _matching(source, column, found)


def _matching(source: Rows, column: str, wanted: Any) -> NDArray[np.bool_]:
    """A class is matched by its name, or else by its number."""
    _check_no_media(source, column)
    feature, texts = source.feature(column), wanted_texts(column, wanted)
    if classes := (feature.item or feature).classes:
        numbers = {text for text in texts.difference(classes) if whole_number(text) is not None}
        refuse_unknown(texts - numbers, classes)
        texts = numbers | {str(number) for number, name in enumerate(classes) if name in texts}
    matches, parts = matcher(texts), []
    for values in source.scan(column):
        if isinstance(values, list):
            parts.append(np.fromiter(map(matches, values), bool, len(values)))
        else:
            distinct, inverse = np.unique(values, return_inverse=True)
            parts.append(np.fromiter(map(matches, distinct.tolist()), bool)[inverse])
    return np.concatenate(parts)


def _holding(source: Rows, predicate: Any) -> Iterator[bool]:
    row = _LazyRow(source)
    try:
        for row.number in range(len(source)):
            yield bool(predicate(row))
    except Exception as error:
        error.add_note(f"where= failed on {source.place(row.number)}")
        raise


class _LazyRow(Mapping[str, Any]):
    """The row `number`, which only grows. A column is read from when it is first looked at."""

    def __init__(self, source: Rows) -> None:
        self._source, self.number = source, 0
        self._names = [name for name, each in source.features.items() if not each.has_media]
        self._cursors: dict[str, tuple[Iterator[Any], int, list[Any]]] = {}

    def __getitem__(self, column: str) -> Any:
        if column not in self._cursors:
            _check_no_media(self._source, column)
            self._cursors[column] = self._source.scan(column), 0, []
        parts, start, values = self._cursors[column]
        while self.number >= start + len(values):
            start, values = start + len(values), as_list(next(parts))
            self._cursors[column] = parts, start, values
        return values[self.number - start]

    def __contains__(self, column: object) -> bool:
        return column in self._names

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self._source.features else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _check_no_media(source: Rows, column: str) -> None:
    if source.feature(column).has_media:
        raise InputError(f"where= reads no media, so it cannot look at the column {column!r}.")
