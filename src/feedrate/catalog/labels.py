"""From the cells that people typed, to numbered classes and plain values."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?\d{1,18}(?:\.\d{1,18}|,00?)?(?:[eE]\+?[01]?\d)?")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_NO_VALUE = re.compile(r"nan|-?inf(inity)?|n/?a|null|none|#.*[!?]|#n/a", re.IGNORECASE)


@dataclass(frozen=True)
class Numbered:
    classes: tuple[str, ...]
    """In sorted order, numbers by their value."""
    targets: list[int]
    notes: tuple[str, ...]


def first_without_value(labels: Sequence[str]) -> int | None:
    """Where a label is empty, or is a spreadsheet's word for nothing among numbers."""
    distinct = set(labels)
    words = {label for label in distinct if not _NUMBER.fullmatch(label)}
    among_numbers = words != distinct and all(_NO_VALUE.fullmatch(word) for word in words - {""})
    void = words if among_numbers else {""}
    return next((index for index, label in enumerate(labels) if label in void), None)


def fold(text: str) -> str:
    """What is left of a word whichever way it was typed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def values_of(cells: set[str]) -> dict[str, object]:
    """A column's numbers, if that is all that it has, and else its texts. An empty one is None."""
    texts = {cell: unicodedata.normalize("NFKC", cell) for cell in cells - {""}}
    texts = {cell: text for cell, text in texts.items() if not _NO_VALUE.fullmatch(text)}
    # 1,250 could be a thousand or a fraction. Beside 0,5 it is a fraction.
    if any(re.fullmatch(r"-?\d+,(\d\d?|\d{4,})", text) for text in texts.values()):
        texts = {cell: text.replace(",", ".") for cell, text in texts.items()}
    if texts and all(map(_JSON_NUMBER.fullmatch, texts.values())):
        return {cell: json.loads(texts.get(cell, "null")) for cell in cells}
    return {cell: cell or None for cell in cells}


def number_labels(labels: Sequence[str], keys: Iterable[str]) -> Numbered:
    notes: tuple[str, ...] = ()
    if all(map(_NUMBER.fullmatch, distinct := set(labels))):  # A spreadsheet writes 3 as 3.0 too.
        names = {each: f"{Decimal(each.replace(',', '.')).normalize():f}" for each in distinct}
        classes = sorted(set(names.values()), key=Decimal)
    else:
        names, notes = _spellings(labels, keys)
        classes = sorted(set(names.values()))
    places = {name: place for place, name in enumerate(classes)}
    return Numbered(tuple(classes), [places[names[label]] for label in labels], notes)


def _spellings(
    labels: Sequence[str], keys: Iterable[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """`Cat` is `cat`, unless something says that it is not.

    Single letters are classes of their own, and so are spellings whose files lie in different
    folders: ImageNet has both the Cardigan, a dog, and the cardigan.
    """
    folders: dict[str, set[str]] = {}
    for label, key in zip(labels, keys, strict=True):
        folders.setdefault(label, set()).add(key.rpartition("/")[0])
    names: dict[str, str] = {}
    usual: dict[str, str] = {}
    notes = []
    for label, _ in Counter(labels).most_common():
        names[label] = " ".join(unicodedata.normalize("NFC", label).split())
        folded = fold(label)
        first = usual.setdefault(folded, label)
        if names[first] == names[label] or len(folded) < 2:
            continue
        if folders[first] & folders[label]:
            notes.append(f"Read the label {names[label]!r} as {names[first]!r}.")
            names[label] = names[first]
        else:
            notes.append(
                f"{names[first]!r} and {names[label]!r} are in different folders, so two classes."
            )
    more = [f"{len(notes) - 3:,} more labels have two spellings."] if len(notes) > 3 else []
    return names, (*notes[:3], *more)
