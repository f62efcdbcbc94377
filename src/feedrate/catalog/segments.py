"""Which part of a recording or a video each row of a manifest stands for."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.cells import FORMULA_ERROR
from feedrate.catalog.columns import CodedColumn, Column, as_floats, first_true
from feedrate.catalog.names import named
from feedrate.errors import InputError

Seconds = NDArray[np.float64]

_ONSETS, _OFFSETS = {"onset"}, {"offset"}
_STARTS = (_ONSETS, _OFFSETS, {"start"}, {"starttime"}, {"begin", "begintime"})
_ENDS = ({"end"}, {"stop"}, {"endtime"}, {"stoptime"})
_DURATIONS = ({"duration"},)
_REMEDY = "Give seconds, or pass segments=False to read whole files."


def segments_of(catalog: Catalog) -> Seconds | None:
    """Return each row's start and end in seconds, with NaN where it states none.

    Only a manifest has segments. Shards and tables hold files that are cut already, and their times
    refer to an original. Without a column of starts, a duration only describes the whole file.
    """
    if catalog.lines is None:
        return None
    if (starts := _seconds(catalog, _STARTS)) is None:
        if titles := named(catalog.columns, _ENDS):
            raise InputError(
                f"{catalog.name} has the column {titles[0]!r}, but none called start. Add it, or "
                "pass segments=False to read whole files."
            )
        return None
    # Lists of sound events go from an onset to an offset. Anywhere else, an offset is a start.
    names = (_OFFSETS, *_ENDS) if named(catalog.columns, [_ONSETS]) else _ENDS
    if (ends := _seconds(catalog, names)) is None:
        durations = _seconds(catalog, _DURATIONS)
        ends = np.nan_to_num(starts) + (np.nan if durations is None else durations)
    if (row := first_true(ends <= np.nan_to_num(starts))) is not None:
        raise InputError(
            f"{catalog.place(row)}: the segment from {np.nan_to_num(starts[row]):g} s to "
            f"{ends[row]:g} s is empty. {_REMEDY}"
        )
    return np.stack([starts, ends], axis=1)


def stated_durations(catalog: Catalog) -> Seconds:
    """Return each whole file's `duration`, with NaN where the source has no positive number."""
    titles = named(catalog.columns, _DURATIONS)
    are_of_segments = catalog.lines is not None and has_starts(catalog.columns)
    values = as_floats(catalog.columns[titles[0]]) if titles and not are_of_segments else None
    if values is None:
        return np.full(len(catalog), np.nan)
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def has_starts(titles: Iterable[str]) -> bool:
    return bool(named(titles, _STARTS))


def describes_time(title: str) -> bool:
    return bool(named([title], (*_STARTS, *_ENDS, *_DURATIONS)))


def failed_time(title: str, column: Column) -> int | None:
    """Return the first row in which a column of times has a spreadsheet's error, if any.

    Such a column has to stay text. As numbers it would have an empty cell, which is a file's edge.
    """
    if not (describes_time(title) and isinstance(column, CodedColumn)):
        return None
    if ord("#") not in column.spellings.data:  # Spares a million rows the pattern.
        return None
    failed = [bool(FORMULA_ERROR.fullmatch(cell.strip())) for cell in column.spellings]
    return first_true(np.array([*failed, False])[column.codes])


def _seconds(catalog: Catalog, names: tuple[set[str], ...]) -> Seconds | None:
    if not (titles := named(catalog.columns, names)):
        return None
    title, column = titles[0], catalog.columns[titles[0]]
    if (values := as_floats(column)) is None:
        if (row := failed_time(title, column)) is not None:
            raise InputError(f"{catalog.place(row)}: {title!r} is {column[row]!r:.60}. {_REMEDY}")
        raise InputError(f"in {catalog.name}, {title!r} does not hold numbers. {_REMEDY}")
    if (row := first_true((values < 0) | np.isinf(values))) is not None:
        raise InputError(f"{catalog.place(row)}: {title!r} is {values[row]:g}. {_REMEDY}")
    return values
