"""A table as it was read, and which of its columns names the files."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.names import IMAGE_SUFFIXES, PATH_COLUMNS, SampleFileTypes, fold, named
from feedrate.catalog.request import Request
from feedrate.errors import InputError

AT_ONCE = 400  # Rows. More would wake the garbage collector, which then doubles the time.
MARGIN = 50  # Rows of titles above a table, and of totals below it.
_USUAL_FILES = (
    *IMAGE_SUFFIXES,
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".mkv", ".webm", ".avi", ".mov"),
    *(".npy", ".npz", ".pt", ".dcm"),
)

Row = list[str]


@dataclass(frozen=True)
class Table:
    columns: dict[str, CodedColumn]
    """By their titles in lower case. One without a title is `column3` if it is the third."""
    lines: NDArray[np.int32]
    path_column: str | None
    """It is never typed, for 007 is not the file 7. None if no column clearly holds paths."""
    has_header: bool
    notes: tuple[str, ...]


def path_column(
    titles: list[str], samples: list[list[str]], request: Request, name: str
) -> int | None:
    """By the caller's word; or by both its title and its cells; or by either of those."""
    if request.path_column:
        folded = list(map(fold, titles))
        return folded.index(wanted) if (wanted := fold(request.path_column)) in folded else None
    files = [titles[at] for at in file_columns(samples, request.wanted) if at < len(titles)]
    images = [
        title for title in files if title != str(request.masks).lower() and "mask" not in title
    ]
    found = named(files, PATH_COLUMNS) or images or named(titles, PATH_COLUMNS) or files
    if len(set(found)) > 1:
        raise InputError(
            f"in {name}, the columns {' and '.join(map(repr, found[:6]))} could each be the path. "
            "Pass path_column= with one of them."
        )
    return titles.index(found[0]) if found else None


def file_columns(samples: list[list[str]], wanted: SampleFileTypes) -> list[int]:
    places = (at for row in samples for at, cell in enumerate(row) if is_file_name(cell, wanted))
    counts = Counter(places)
    most = max(counts.values(), default=0)
    return sorted(at for at, count in counts.items() if 2 * count > most)


def is_file_name(cell: str, wanted: SampleFileTypes) -> bool:
    return wanted.names(cell) if wanted.suffixes else cell.lower().endswith(_USUAL_FILES)
