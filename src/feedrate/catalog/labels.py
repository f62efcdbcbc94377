"""Turns a column of labels into class numbers."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.cells import NO_VALUE, json_column, text_column
from feedrate.catalog.columns import CodedColumn, Column, Lists, Numbers, any_in_row
from feedrate.catalog.names import fold, tidy
from feedrate.catalog.texts import Integers, offsets_of
from feedrate.errors import InputError

BACKGROUND = "__background__"
MAX_CLASSES = 1_000_000
"""Integer labels from this value up are taken for ids, and no list of classes is made."""
UNKNOWN = np.iinfo(np.int64).min
"""The class number of a label that is missing, or is not among the classes."""

_NUMBER = re.compile(r"[-+]?\d{1,18}(\.\d{0,18}|,00?)?([eE][-+]?[01]?\d)?")
_JOINERS = "|;, "


@dataclass(frozen=True, eq=False)
class Labels:
    """A column of labels with their class numbers: one a row, or a list if there are `offsets`."""

    title: str
    classes: tuple[str, ...]
    names: tuple[str | None, ...]
    """The label of each code, and None at the end."""
    numbers: Integers
    """The class number of each code."""
    codes: NDArray[np.int32]
    offsets: Integers | None

    def of_rows(self) -> Iterator[Any]:
        """Yield each row's class name, or its list of them."""
        column = CodedColumn.of_names(self.codes, (name or "" for name in self._class_names()[:-1]))
        return iter(column if self.offsets is None else Lists(self.offsets, column))

    def rows_with(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Flag the rows that have one of the chosen codes."""
        matches = chosen[self.codes]
        return matches if self.offsets is None else any_in_row(matches, self.offsets)

    def rows_named(self, wanted: set[str]) -> NDArray[np.bool_]:
        refuse_unknown(wanted, [*self.classes, *filter(None, self.names)])
        pairs = zip(self.names, self._class_names(), strict=True)
        return self.rows_with(np.array([not wanted.isdisjoint(pair) for pair in pairs]))

    def in_row(self, row: int) -> NDArray[np.int32]:
        if self.offsets is None:
            return self.codes[row : row + 1]
        return self.codes[self.offsets[row] : self.offsets[row + 1]]

    def numbers_in_use(self) -> dict[str, int]:
        """Map the name of each class that occurs in the source to its number."""
        used = {number for number in self.numbers.tolist() if 0 <= number < len(self.classes)}
        return {self.classes[number]: number for number in sorted(used)}

    def look_like_values(self) -> bool:
        """Whether the labels seem to be scores or captions, and not classes."""
        names = set(filter(None, self.names))
        if all(map(_NUMBER.fullmatch, names)):
            return whole_numbers(names) is None and bool(names)
        words = sum(name.count(" ") + 1 for name in names)
        return len(names) > 0.9 * len(self.codes) and words >= 2 * len(names)

    def _class_names(self) -> list[str | None]:
        return [
            self.classes[number] if 0 <= number < len(self.classes) else name
            for name, number in zip(self.names, self.numbers.tolist(), strict=True)
        ]


def read_labels(
    column: Column, title: str, classes: Sequence[str] | None, separator: str | None, source: str
) -> Labels:
    """Number labels. Integers keep their value, and text follows `classes` or is sorted."""
    column, offsets = _flattened(column, separator)
    written = list(column.spellings)
    names = _cleaned(written)
    if classes is None and column.kind == "boolean":
        classes = ("False", "True")
    if classes is None:
        where = f"the column {title!r} of {source}"
        classes, known = _own_classes(sorted(set(filter(None, names))), where, offsets is None)
        numbers = [known.get(name or "", UNKNOWN) for name in names]
    elif list(classes) in (written, [BACKGROUND, *written]):  # Two may even have one name.
        numbers = list(range(len(classes) - len(written), len(classes)))
    else:
        numbers = _numbers_among(written, names, classes)
    table = np.array([*numbers, UNKNOWN], np.int64)
    return Labels(title, tuple(classes), (*names, None), table, column.codes, offsets)


def with_background_class(labels: Labels, *, keeps_numbers: bool, source: str) -> Labels:
    """Make room for the background, which detectors train as class 0.

    With `keeps_numbers`, the labels are the source's own integers and are not shifted.
    """
    if labels.classes[:1] == (BACKGROUND,):
        return labels
    if not keeps_numbers:
        numbers = np.where(labels.numbers < 0, labels.numbers, labels.numbers + 1)
        return replace(labels, classes=(BACKGROUND, *labels.classes), numbers=numbers)
    if (labels.numbers == 0).any():
        raise InputError(
            f"{source} has boxes with the label 0, which detectors train as the background. Pass "
            f"classes=range({len(labels.classes)}) to count the classes from 1."
        )
    return replace(labels, classes=(BACKGROUND, *labels.classes[1:]))


def whole_number(name: str) -> int | None:
    """Parse an integer, which a spreadsheet may write as "3.0". Return None for other text."""
    if (value := _decimal(name)) is None or abs(value) >= 10**18:
        return None
    return int(value) if value == value.to_integral_value() else None


def whole_numbers(names: Iterable[str]) -> list[int] | None:
    """Parse integers. Return None if there are no names, or if any is no integer."""
    numbers = []
    for name in names:
        if (number := whole_number(name)) is None:
            return None
        numbers.append(number)
    return numbers or None


def refuse_unknown(labels: Iterable[str], classes: Sequence[str]) -> None:
    for label in sorted(set(labels).difference(classes)):
        known = list(dict.fromkeys(classes))
        close = difflib.get_close_matches(label, known[:10_000], n=3) or known[:5]
        raise InputError(
            f"there is no label {label!r}. Labels include {', '.join(map(repr, close))}."
        )


def _flattened(column: Column, separator: str | None) -> tuple[CodedColumn, Integers | None]:
    """Return all labels in one column, and each row's offset if any row has a list."""
    offsets = None
    if isinstance(column, Lists):
        offsets, column = column.offsets, column.items
    if isinstance(column, Numbers):
        column = json_column(column)
    if offsets is not None or not (separator or column.kind == "json"):
        return column, offsets
    values: list[Any] = column.dictionary()[:-1] if column.kind == "json" else [*column.spellings]
    if separator:
        values = [[*filter(str.strip, v.split(separator))] if type(v) is str else v for v in values]
    # Among lists, an empty cell of a table is an empty list. A null of JSON is no list at all.
    lists = [each if isinstance(each, list) else [each] for each in values]
    lists.append([] if separator else [None])
    items = text_column(None if each is None else str(each) for each in chain(*lists))
    rows = Lists(offsets_of(map(len, lists)), items).take(column.codes.astype(np.int64))
    assert isinstance(rows.items, CodedColumn)
    return rows.items, rows.offsets if separator or list in map(type, values) else None


def _cleaned(written: Sequence[str]) -> list[str | None]:
    """Strip the labels. An empty one becomes None, and so does "N/A" among numbers."""
    names = list(map(tidy, written))
    values = [name for name in names if not NO_VALUE.fullmatch(name)]
    if values and all(map(_NUMBER.fullmatch, values)):
        return [None if NO_VALUE.fullmatch(name) else name for name in names]
    return [name or None for name in names]


def _own_classes(
    names: list[str], where: str, may_be_joined: bool
) -> tuple[tuple[str, ...], dict[str, int]]:
    if numbers := whole_numbers(names):
        # 3 and 3.0 are one number, but 03 beside 3 may be another code.
        _refuse_near_duplicates(
            {name: (number, _padding(name)) for name, number in zip(names, numbers, strict=True)},
            where,
        )
        count = max(numbers) + 1 if max(numbers) < MAX_CLASSES else 0
        padded = {n: name for name, n in zip(names, numbers, strict=True) if _padding(name)}
        classes = tuple(padded.get(number, str(number)) for number in range(count))
        return classes, dict(zip(names, numbers, strict=True))
    _refuse_near_duplicates({name: (fold(name), name) for name in names}, where)
    if may_be_joined:
        _refuse_joined(names, where)
    if all(map(_NUMBER.fullmatch, names)):
        names = sorted(names, key=lambda name: _decimal(name) or 0)
    return tuple(names), {name: number for number, name in enumerate(names)}


def _refuse_near_duplicates(forms: dict[str, tuple[object, object]], where: str) -> None:
    """Refuse two names that mean the same but are spelled differently.

    `forms` maps each name to its meaning, and to the detail that sets it apart.
    """
    first: dict[object, str] = {}
    for name, (meaning, detail) in forms.items():
        if forms[twin := first.setdefault(meaning, name)][1] != detail:
            raise InputError(
                f"{where} has both {twin!r} and {name!r}. Pass classes= with both if they are two "
                "classes, or with one of them if they are the same."
            )


def _refuse_joined(names: list[str], where: str) -> None:
    """Refuse labels that may be lists, such as `cat|dog`.

    The signs are a bar, parts that are labels themselves, or many mixtures of a few words.
    """
    known = set(names)
    for joiner in _JOINERS:
        lists = [list(map(str.strip, name.split(joiner))) for name in names if joiner in name]
        words = set(chain(*lists))
        are_mixtures = len(lists) > 2 * len(words) and len(set(map(len, lists))) > 1
        for parts in filter(all, lists):
            if joiner == "|" or are_mixtures or known.issuperset(parts):
                raise InputError(
                    f"{where} has {joiner.join(parts)!r}, which could be one class or several. "
                    f"Pass label_separator={joiner!r} for several, or list the classes in classes=."
                )


def _numbers_among(
    written: Sequence[str], names: Sequence[str | None], classes: Sequence[str]
) -> list[int]:
    """Find each label's class: the one with its exact spelling, or else the only similar one.

    If the classes have names, an integer label is an index into them. A negative one is kept.
    """
    ways = [_places(map(form, classes)) for form in (str, tidy, _canonical)]
    first = int(list(classes[:1]) == [BACKGROUND])  # A source's own numbers do not count it.
    are_named = not any(map(_NUMBER.fullmatch, classes))
    are_places = are_named and whole_numbers(filter(None, names)) is not None

    def number(label: str, name: str | None) -> int:
        if name is None:
            return UNKNOWN
        for places, form in zip(ways, (label, name, _canonical(name)), strict=True):
            if form in places:
                return places[form]
        whole = whole_number(name)
        if whole is not None and whole < 0:
            return whole
        if whole is not None and are_places and first + whole < len(classes):
            return first + whole
        return UNKNOWN

    return list(map(number, written, names))


def _places(forms: Iterable[object]) -> dict[object, int]:
    """Map each form that only one class has to that class's index."""
    counts = Counter(listed := list(forms))
    return {form: place for place, form in enumerate(listed) if counts[form] == 1}


def _canonical(name: str) -> object:
    return fold(name) if (whole := whole_number(name)) is None else whole


def _decimal(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else None


def _padding(name: str) -> int:
    return len(found[0]) if (found := re.match(r"0+(?=\d)", name)) else 0
