"""Hugging Face's image and audio folders: a table such as `metadata.jsonl` names each file."""

import contextlib
import posixpath
from dataclasses import replace

import numpy as np

from feedrate.catalog.boxes import with_boxes
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.cells import text_column
from feedrate.catalog.columns import NULL, CodedColumn, concatenated
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.formats.columnar import read_columnar_manifest
from feedrate.catalog.formats.folders import samples_under
from feedrate.catalog.formats.manifest import read_manifest
from feedrate.catalog.names import listed
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError

_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_HEAD = 65_536  # Bytes in which the header or the first record has to name `file_name`.


def read(source: SourceFiles) -> Catalog | None:
    if source.key:
        return None
    split = source.split_folder
    if not (keys := _metadata_files(source, split)):
        return None
    parts = [
        (read_columnar_manifest if key.endswith(".parquet") else read_manifest)(source, key)
        for key in keys
    ]
    catalog = _joined(parts) if parts[1:] else parts[0]
    if split and "/" not in keys[0]:  # One file at the top describes all splits.
        rows = np.flatnonzero([key.startswith(f"{split}/") for key in catalog.keys])
        if not len(rows):
            raise InputError(f"{keys[0]} names no file in {split}/.")
        catalog = catalog.take(rows)

    folders = (posixpath.basename(posixpath.dirname(key)) for key in catalog.keys)
    columns = {"folder": text_column(name if name != split else None for name in folders)}
    columns = columns if any(columns["folder"].spellings) else {}
    origin = replace(catalog.origin, split=split or None)
    catalog = replace(catalog, columns={**columns, **catalog.columns})
    named = {*catalog.keys, *keys, *(catalog.masks.keys if catalog.masks else ())}
    unnamed = [key for key in samples_under(source, split, []) if key not in named]
    return with_boxes(replace(catalog, origin=origin), source.request).with_notes(
        f"Using the {split}/ folder." if split else "",
        f"Passed over {listed(unnamed)}, which {keys[0]} does not name." if unnamed else "",
    )


def _metadata_files(source: SourceFiles, split: str) -> list[str]:
    """Find the metadata in the split's folder, or above it, or in each of its subfolders."""
    for folder in dict.fromkeys((split, "")):
        if key := _metadata_in(source, folder):
            return [key]
    folders = [join(split, name) for name in sorted(source.listing(split).folders)]
    # Class folders may be many and large, so the first one decides.
    if not folders or not any(source.storage.size(join(folders[0], name)) for name in _NAMES):
        return []
    return [key for folder in folders if (key := _metadata_in(source, folder))]


def _metadata_in(source: SourceFiles, folder: str) -> str | None:
    keys = [join(folder, name) for name in source.listing(folder).files if name in _NAMES]
    with contextlib.suppress(OSError):
        heads = source.storage.read_ranges((key, _titles_at(source, key), _HEAD) for key in keys)
        keys = [k for k, head in zip(keys, heads, strict=True) if _names_files(head, source)]
    if keys[1:]:
        raise InputError(f"there are both {listed(keys)}. Give the one to use as the source.")
    return keys[0] if keys else None


def _titles_at(source: SourceFiles, key: str) -> int:
    """Return where a table names its columns, which Parquet does at its end."""
    return max((source.storage.size(key) or 0) - _HEAD, 0) if key.endswith(".parquet") else 0


def _names_files(head: bytes, source: SourceFiles) -> bool:
    """Whether this is Hugging Face's metadata. Other datasets have a `metadata.csv` too."""
    return bool(source.request.path_column) or b"file_name" in head.replace(b"\0", b"").lower()


def _joined(parts: list[Catalog]) -> Catalog:
    first = parts[0]

    def column(part: Catalog, title: str) -> CodedColumn:
        found = part.columns.get(title)
        return (
            found
            if isinstance(found, CodedColumn)
            else CodedColumn.of_names([NULL] * len(part), ())
        )

    titles = dict.fromkeys(title for part in parts for title in part.columns)
    masks = [part.masks.keys for part in parts if part.masks]
    return replace(
        first,
        keys=Texts.joined([part.keys for part in parts]),
        columns={title: concatenated([column(part, title) for part in parts]) for title in titles},
        masks=first.masks and replace(first.masks, keys=Texts.joined(masks)),
        lines=None,
        origin=replace(first.origin, folder=""),
        notes=tuple(note for part in parts for note in part.notes),
    )


FORMAT = Format(
    "Hugging Face folder",
    read,
    priority=500,
    options=("path_column",),
    example=Example(
        "", ("a.png", "b.png"), {"metadata.csv": "file_name,label\na.png,cat\nb.png,dog"}
    ),
)
