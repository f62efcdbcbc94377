"""Finds the header of a manifest, and which columns hold the path and the label."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from feedrate.catalog.folders import is_image_name
from feedrate.catalog.tables import Row
from feedrate.errors import InputError

# Each name is compared in lower case, without spaces or punctuation. An earlier group wins.
_PATH_NAMES = (
    {"path"},
    {"filepath", "imagepath", "imgpath", "relativepath", "fullpath", "paths", "filepaths"},
    {"file", "filename", "fname", "image", "img", "imagefile", "imagename", "files", "filenames"},
)
_LABEL_NAMES = (
    {"label"},
    {"labels", "class", "category", "target"},
    {"classname", "labelname", "categoryname", "classid", "labelid", "categoryid", "classindex"},
)
_NOT_LABELS = {"", "id", "index", "unnamed0", "imageid", "split", "width", "height", "size"}
_MAX_TITLE_ROWS = 50


@dataclass(frozen=True)
class Columns:
    first_row: int
    """Where the samples begin, after any title and header."""
    path: int
    label: int | None
    header: list[str] | None


def find_columns(rows: Iterable[Row], name: str) -> Columns:
    top = [cells for _, cells in islice(rows, _MAX_TITLE_ROWS)]
    # The header is the nearest row above the samples that names a path column. A title is none,
    # and it is no sample either, even if it ends in the name of an image.
    headers = [i for i, row in enumerate(top) if _named(row, _PATH_NAMES) and not _is_sample(row)]
    title_rows = headers[0] if headers and headers[0] < 5 else 0
    first = next((i for i in range(title_rows, len(top)) if _is_sample(top[i])), None)
    named = [i for i in headers if first is None or i < first]
    if first is None:  # Files without an ending are fine, if a header says where they are.
        if not named:
            raise InputError(
                f"{name} lists no image files. A manifest has a `path` column, and may have a "
                "`label` column."
            )
        return _by_header(top[named[0]], named[0] + 1, [], name)
    samples = top[first:]
    if named:
        return _by_header(top[named[-1]], named[-1] + 1, samples, name)
    if first and sum(map(bool, top[first - 1])) >= max(2, sum(map(bool, top[first])) - 1):
        return _by_header(top[first - 1], first, samples, name)
    path = _one(_image_columns(samples), None, "path", name)
    others = sorted({i for cells in samples for i, cell in enumerate(cells) if cell} - {path})
    return Columns(first, path, _one(others, None, "label", name) if others else None, None)


def _by_header(header: list[str], first_row: int, samples: list[list[str]], name: str) -> Columns:
    images = _image_columns(samples)
    paths = _named(header, _PATH_NAMES)
    if images and not set(paths) & set(images):
        # R leaves the column of row names out of its header.
        if paths and paths[0] + 1 in images and all(len(row) > len(header) for row in samples):
            return _by_header(["", *header], first_row, samples, name)
        paths = images
    path = _one([i for i in paths if i in images] or paths, header, "path", name)
    labels = _named(header, _LABEL_NAMES) or [
        i for i, cell in enumerate(header) if i != path and _plain(cell) not in _NOT_LABELS
    ]
    return Columns(first_row, path, _one(labels, header, "label", name) if labels else None, header)


def _one(candidates: list[int], header: list[str] | None, role: str, name: str) -> int:
    if len(candidates) == 1:
        return candidates[0]
    if header is None:
        listed = " and ".join(str(i + 1) for i in candidates)
        raise InputError(
            f"{name} has no header, and columns {listed} could each be the {role}. "
            "Add a first line that names one column `path` and one `label`."
        )
    listed = " and ".join(repr(header[i] if i < len(header) else "") for i in candidates[:6])
    raise InputError(
        f"in {name}, the columns {listed} could each be the {role}. Name just one of them `{role}`."
    )


def _is_sample(cells: list[str]) -> bool:
    return any(map(is_image_name, cells)) and not is_comment(cells)


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:]))


def _image_columns(samples: list[list[str]]) -> list[int]:
    found = [i for cells in samples for i, cell in enumerate(cells) if is_image_name(cell)]
    return sorted({i for i in found if found.count(i) * 2 > max(map(found.count, set(found)))})


def _named(header: list[str], groups: tuple[set[str], ...]) -> list[int]:
    matches = ([i for i, cell in enumerate(header) if _plain(cell) in group] for group in groups)
    return next((found for found in matches if found), [])


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())
