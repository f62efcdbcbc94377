"""Which part of a recording or a video each row of a manifest stands for."""

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import as_floats, first_true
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
    are_of_segments = catalog.lines is not None and named(catalog.columns, _STARTS)
    values = as_floats(catalog.columns[titles[0]]) if titles and not are_of_segments else None
    if values is None:
        return np.full(len(catalog), np.nan)
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def describes_time(title: str) -> bool:
    return bool(named([title], (*_STARTS, *_ENDS, *_DURATIONS)))


def _seconds(catalog: Catalog, names: tuple[set[str], ...]) -> Seconds | None:
    if not (titles := named(catalog.columns, names)):
        return None
    if (values := as_floats(catalog.columns[titles[0]])) is None:
        raise InputError(f"in {catalog.name}, {titles[0]!r} does not hold numbers. {_REMEDY}")
    if (row := first_true((values < 0) | np.isinf(values))) is not None:
        raise InputError(f"{catalog.place(row)}: {titles[0]!r} is {values[row]:g}. {_REMEDY}")
    return values
