"""Typed columns, laid out as Arrow's are: a dictionary, a plain array, or lists of either."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.texts import CHUNK, Integers, Texts, offsets_of

Kind = Literal["text", "boolean", "integer", "float", "json"]
NULL = -1
"""The code of a missing value. It picks the last entry of any table that is indexed by codes."""

PARSERS: dict[Kind, Callable[[str], Any]] = {
    "text": str,
    "boolean": "True".__eq__,
    "integer": int,
    "float": float,
    "json": json.loads,
}


@dataclass(frozen=True, eq=False)
class CodedColumn:
    """A dictionary-encoded column: each row's code picks a spelling, and spellings may repeat.

    Values keep their spelling, since as labels 1.1 and 1.10 are two classes.
    """

    codes: NDArray[np.int32]
    spellings: Texts
    kind: Kind = "text"

    @classmethod
    def of_names(cls, codes: Any, names: Iterable[str]) -> "CodedColumn":
        return cls(np.asarray(codes, np.int32), Texts.of(names))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> Any:
        code = int(self.codes[row])
        return None if code == NULL else PARSERS[self.kind](self.spellings[code])

    def __iter__(self) -> Iterator[Any]:
        dictionary = self.dictionary()
        for start in range(0, len(self), CHUNK):
            yield from map(dictionary.__getitem__, self.codes[start : start + CHUNK].tolist())

    def dictionary(self) -> list[Any]:
        """Return the value of each code, with None at the end for `NULL`."""
        return [*map(PARSERS[self.kind], self.spellings), None]

    def take(self, rows: Integers) -> "CodedColumn":
        return replace(self, codes=self.codes[rows])

    def compacted(self) -> "CodedColumn":
        """Drop the dictionary entries that no row uses."""
        used = np.unique(self.codes[self.codes != NULL])
        codes = np.where(self.codes == NULL, NULL, used.searchsorted(self.codes))
        return CodedColumn(
            codes.astype(np.int32), self.spellings.take(used.astype(np.int64)), self.kind
        )

    def texts(self) -> Texts:
        """Return each row's spelling. No row may be null."""
        is_plain = np.array_equal(self.codes, np.arange(len(self.spellings), dtype=np.int32))
        return self.spellings if is_plain else self.spellings.take(self.codes.astype(np.int64))


@dataclass(frozen=True, eq=False)
class Numbers:
    """A column with a number, or an array of a fixed shape, for each row."""

    array: NDArray[Any]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int) -> Any:
        return self.array[row].tolist()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: Integers) -> "Numbers":
        return Numbers(self.array[rows])


@dataclass(frozen=True, eq=False)
class Lists:
    """A column of lists. Row `i` holds the items from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: Integers
    items: CodedColumn | Numbers

    @classmethod
    def of_arrays(cls, arrays: Sequence[Integers]) -> "Lists":
        values = np.concatenate([np.empty(0, np.int64), *arrays])
        return cls(offsets_of(map(len, arrays)), Numbers(values))

    @classmethod
    def joined(cls, parts: Sequence["Lists"]) -> "Lists":
        """Concatenate columns whose items are numbers."""
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(offsets_of(lengths), Numbers(np.concatenate([part.values for part in parts])))

    @property
    def values(self) -> NDArray[Any]:
        """All the items end to end, in a column whose items are numbers."""
        assert isinstance(self.items, Numbers)
        return self.items.array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> list[Any]:
        return [self.items[at] for at in range(self.offsets[row], self.offsets[row + 1])]

    def __iter__(self) -> Iterator[list[Any]]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: Integers) -> "Lists":
        starts, lengths = self.offsets[:-1][rows], np.diff(self.offsets)[rows]
        offsets = offsets_of(lengths)
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Lists(offsets, self.items.take(places))


Column = CodedColumn | Numbers | Lists


def first_true(flags: NDArray[np.bool_]) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def concatenated(columns: Sequence[CodedColumn]) -> CodedColumn:
    """Concatenate columns. The result is text unless they agree on a type."""
    kinds = {each.kind for each in columns if len(each.spellings)}
    kind: Kind = (
        "float" if kinds == {"integer", "float"} else kinds.pop() if len(kinds) == 1 else "text"
    )
    starts = offsets_of(len(each.spellings) for each in columns)
    codes = [
        np.where(c.codes == NULL, NULL, c.codes + at)
        for c, at in zip(columns, starts, strict=False)
    ]
    spellings = Texts.joined([each.spellings for each in columns])
    return CodedColumn(np.concatenate(codes).astype(np.int32), spellings, kind)


def any_in_row(matches: NDArray[np.bool_], offsets: Integers) -> NDArray[np.bool_]:
    """Given whether each item of a list column matches, return whether each row has a match."""
    return np.diff(np.concatenate([[0], np.cumsum(matches)])[offsets]) > 0


def as_floats(column: Column) -> NDArray[np.float64] | None:
    """Convert a column of numbers or booleans, with NaN for null. Return None for any other."""
    if isinstance(column, Numbers):
        return column.array.astype(np.float64) if column.array.ndim == 1 else None
    if isinstance(column, Lists) or (column.kind in ("text", "json") and len(column.spellings)):
        return None
    return np.array(column.dictionary(), np.float64)[column.codes]


def grouped(owners: Sequence[int] | Integers, count: int) -> tuple[Integers, Integers]:
    """Return the order that groups items by their owner, and the offsets of each owner's list."""
    owners = np.asarray(owners, np.int64)
    return owners.argsort(kind="stable"), offsets_of(np.bincount(owners, minlength=count))
