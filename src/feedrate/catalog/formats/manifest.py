"""A table with a row for each file, or for each box: CSV, TSV, JSON Lines or a JSON list."""

import posixpath
import re
from collections import Counter
from dataclasses import replace
from itertools import islice

from feedrate.catalog.boxes import with_boxes
from feedrate.catalog.catalog import Catalog, Provenance
from feedrate.catalog.columns import NULL, CodedColumn, first_true
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.labels import whole_numbers
from feedrate.catalog.names import IMAGES, SampleFileTypes, quoted, split_in, unit_of
from feedrate.catalog.paths import find_files
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.tables.base import Table
from feedrate.catalog.tables.reading import read_table
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError

_LOOKED_AT = 10_000  # This many rows are searched for a file that is listed twice.
_BESIDE = ("..", "images", "../images", "clips", "wavs", "audio", "../audio", "videos", "data")


def read(source: SourceFiles) -> Catalog | None:
    if not source.key:
        return None
    if source.request.wanted.names(source.key) or IMAGES.names(source.key):
        raise InputError(
            f"{source.key} is one {source.request.wanted.noun}. Give the folder that holds the "
            "dataset."
        )
    catalog = with_boxes(read_manifest(source, source.key), source.request)
    key, rows = Counter(islice(catalog.keys, _LOOKED_AT)).most_common(1)[0]
    return catalog.with_notes(f"Each row is a sample, and {key} has several." if rows > 1 else "")


def read_manifest(source: SourceFiles, key: str) -> Catalog:
    return manifest_catalog(source, key, read_table(source.storage, key, source.request))


def manifest_catalog(source: SourceFiles, key: str, table: Table) -> Catalog:
    request, storage = source.request, source.files or source.storage
    if (title := table.path_column) is None:
        what = f"no column {request.path_column!r}" if request.path_column else "no paths"
        raise InputError(
            f"{key} has {what}. Its columns are {quoted(table.columns)}. Pass the one that names "
            "the files as path_column=."
        )

    def place(row: int) -> str:
        return f"{key}, {unit_of(key)} {table.lines[row]}"

    def found(title: str, wanted: SampleFileTypes, more: tuple[str, ...] = ()) -> tuple[Texts, str]:
        column = table.columns[title]
        if (row := first_true(column.codes == NULL)) is not None:
            raise InputError(f"{place(row)}: the {title} is empty. Give one, or drop the row.")
        folders = None if source.files else [*_folders(key), *more]
        return find_files(storage, column.texts(), folders, wanted, place)

    keys, folder = found(title, request.wanted)
    columns = {
        name: each for name, each in table.columns.items() if name != title or name != "path"
    }
    origin = Provenance(name=key, path_column=title, folder=folder)
    catalog = Catalog(storage, keys, columns, _stated(table), lines=table.lines, origin=origin)
    if isinstance(request.masks, str) and request.masks.lower() in table.columns:
        masks, _ = found(request.masks.lower(), IMAGES, ("masks",))
        catalog = replace(catalog, masks=Catalog(storage, masks))
    return catalog.with_notes(*table.notes)


def _folders(key: str) -> list[str]:
    """List where paths may start: the manifest's folder, then those that are customary."""
    own, name = posixpath.split(key)
    stems = dict.fromkeys(filter(None, (posixpath.splitext(name)[0], split_in(name))))
    named = (
        pattern.format(stem)
        for stem in stems
        for pattern in ("{}", "{}_images", "images/{}", "../{}", "{0}/{0}")
    )
    folders = (posixpath.normpath(join(own, each)) for each in (*named, *_BESIDE))
    return [own, *("" if folder == "." else folder for folder in folders)]


def _stated(table: Table) -> TargetChoice:
    """Choose the label of a table without a header: the only other column, if it holds classes."""
    others = [title for title in table.columns if title != table.path_column]
    if table.has_header or len(others) != 1 or not _holds_classes(table.columns[others[0]]):
        return TargetChoice()
    return TargetChoice(label=others[0])


def _holds_classes(column: CodedColumn) -> bool:
    """Whether a column holds classes, and not fractions, boxes, paths or captions."""
    names = set(column.spellings)
    if column.kind == "float":
        return whole_numbers(names) is not None
    if column.kind == "json" or any(map(IMAGES.names, names)):
        return False
    if any(re.fullmatch(r"[-\d.]+([ ,;]+[-\d.]+)+", name) for name in names):
        return False
    return not any(" " in name for name in names) or 2 * len(names) <= len(column)


FORMAT = Format(
    "manifest",
    read,
    priority=900,
    options=("path_column", "file_root"),
    example=Example(
        "list.csv", ("a.png", "b.png"), {"list.csv": "path,label\na.png,cat\nb.png,dog"}
    ),
)
